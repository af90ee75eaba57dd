"""Published models' configs, shrunk: each gives transformers' logits, and none has a field that we overlook."""

import pytest

from paddlegen import AutoConfig
from tests.loading.published_configs import PUBLISHED, write_published
from tests.support.references import Reference, padded

RECORDED = Reference("transformers/published-configs")

# The fields that nothing here reads, by the reason why they cannot change a text model's logits.
IDLE = {
    "describe the files": """model_type architectures auto_map _name_or_path transformers_version dtype torch_dtype
        use_embedding_sharing""",
    "choose an implementation": """use_cache cache_implementation ep_size pretraining_tp use_parallel_embedding moe_gate
        mamba_ssm_dtype output_router_logits""",
    "are for training": "attention_dropout embd_pdrop resid_pdrop router_aux_loss_coef moe_capacity",
    "are for multi-token prediction": "num_nextn_predict_layers mtp_num_hidden_layers mtp_use_dedicated_embeddings",
    "are for images": """vision_config language_model_only mm_tokens_per_image boi_token_index eoi_token_index
        image_token_index image_token_id video_token_id vision_start_token_id vision_end_token_id
        mrope_section mrope_interleaved""",
    "are not read by transformers for that family either": "sliding_window_size max_window_layers",
}
# Each of these has a variant or a tiny model that shows its effect.
READ_IN_ROPE = """type rope_type rope_theta factor original_max_position_embeddings partial_rotary_factor beta_fast
    beta_slow mscale mscale_all_dim short_factor long_factor"""

pytestmark = pytest.mark.parametrize("name", PUBLISHED)


def test_logits(load, tmp_path, name):
    model = load(write_published(tmp_path, name))
    RECORDED.assert_close(model(**padded(RECORDED.prompts)).logits.numpy()[0], RECORDED.arrays[name])


def test_no_field_is_overlooked(tmp_path, name):
    family, fields = type(AutoConfig.from_pretrained(write_published(tmp_path, name))), PUBLISHED[name]["fields"]
    text, idle = fields.get("text_config", fields), set(" ".join(IDLE.values()).split())
    known = {"text_config", *family.declared(), *family.aliases, *family._only}
    assert (fields.keys() | text.keys()) - known - idle == set()
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    assert rope.keys() - set(READ_IN_ROPE.split()) - idle == set()
