"""No field that changes the arithmetic is ignored, and one that is left out has transformers' default."""

import re
import tracemalloc

import pytest

from paddlegen import AutoConfig, LlamaConfig
from paddlegen.errors import CheckpointError, UnknownOptionError
from paddlegen.loading.auto import families
from tests.loading.folders import assert_is_tiny, assert_names, assert_refused
from tests.support.references import Reference, padded
from tests.support.tiny import TINY, edit_json

RECORDED = Reference("transformers/config-fields")

# Variants that hardly a published model uses may be refused instead, with the field's name.
MAY_BE_REFUSED = {
    "yarn-mscale": "mscale",
    "yarn-untruncated": "truncate",
    "llama-gelu": "hidden_act",
    "llama-relu-squared": "hidden_act",
    "qwen2-window": "use_sliding_window|max_window_layers",
    "qwen3-layer-types": "use_sliding_window|layer_types",
    "gpt2-unscaled": "scale_attn_weights",
    "gpt2-scaled-by-layer": "scale_attn_by_inverse_layer_idx",
    "t5-gated-silu": "feed_forward_proj",
    "t5-gelu": "feed_forward_proj",
}


@pytest.mark.parametrize("label", RECORDED.record["variants"])
def test_variants(load, tiny, backend, label):
    variant = RECORDED.record["variants"][label]
    folder = tiny(variant["tiny"], **variant["overrides"])
    edit_json(folder / "config.json", variant["omitted"])
    seq2seq = TINY[variant["tiny"]].get("is_encoder_decoder", False)
    try:
        model = load(folder, backend, seq2seq=seq2seq)
    except CheckpointError as error:
        if label not in MAY_BE_REFUSED:
            raise
        assert_names(error, folder, "config.json", MAY_BE_REFUSED[label])
        return
    decoder = {"decoder_input_ids": padded(RECORDED.record["decoder_ids"])["input_ids"]} if seq2seq else {}
    RECORDED.assert_close(model(**padded(RECORDED.prompts), **decoder).logits.numpy()[0], RECORDED.arrays[label])


@pytest.mark.parametrize("kind", ["linear", "dynamic", "llama3", "yarn"])
def test_rope_scaling_keyed_by_type(load, tiny, kind):
    scaling = dict(TINY[f"llama-rope-{kind}"]["rope_scaling"])
    scaling["type"] = scaling.pop("rope_type")
    assert_is_tiny(load(tiny(rope_scaling=scaling)), f"llama-rope-{kind}")


@pytest.mark.parametrize(
    ("name", "omit", "fields"),
    [
        ("llama", [], {"rope_scaling": None}),
        ("llama", [], {"rope_scaling": {"rope_type": "default"}}),
        ("llama", ["rope_theta"], {"rope_parameters": {"rope_theta": 500}}),
        ("llama", [], {"head_dim": None}),
        ("llama", [], {"quantization_config": None}),
        ("llama", ["architectures"], {}),
        ("llama", ["pad_token_id", "bos_token_id", "eos_token_id"], {}),
        ("llama", [], {"pretraining_tp": 2, "attention_dropout": 0.5, "a_field_of_some_trainer": [1]}),
        ("llama-mha", ["num_key_value_heads"], {}),
        ("llama-mha", [], {"num_key_value_heads": None}),
        ("llama-tied", ["tie_word_embeddings"], {}),
        ("gemma3", ["sliding_window_pattern"], {"_sliding_window_pattern": 3}),
        ("cohere2", ["sliding_window_pattern"], {"layer_switch": 2}),
        ("qwen3_5", [], {"output_gate_type": "silu"}),
    ],
    ids=str,
)
def test_other_spellings_of_the_same_model(load, tiny, name, omit, fields):
    folder = tiny(name)
    edit_json(folder / "config.json", omit, **fields)
    assert_is_tiny(load(folder), name)


@pytest.mark.parametrize(
    ("omit", "fields", "cause"),
    [
        ([], {"rope_scaling": {"rope_type": "longrope", "factor": 2.0}}, "longrope"),
        ([], {"rope_scaling": {"type": "su", "factor": 2.0}}, r"\bsu\b"),
        (["rope_theta"], {"rope_parameters": {"rope_type": "proportional", "rope_theta": 500}}, "proportional"),
        ([], {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ([], {"hidden_act": "no_such_function"}, "no_such_function"),
        ([], {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantization_config.*qweight"),
        ([], {"model_type": "mamba"}, "mamba.*llama"),
        (["model_type", "architectures"], {}, "model_type"),
        ([], {"hidden_size": "sixty"}, "hidden_size"),
        ([], {"num_hidden_layers": -1}, "num_hidden_layers"),
        ([], {"num_attention_heads": 0}, "num_attention_heads"),
        ([], {"num_key_value_heads": 4}, "num_key_value_heads"),
    ],
    ids=str,
)
def test_refused_configs(load, tiny, omit, fields, cause):
    folder = tiny()
    edit_json(folder / "config.json", omit, **fields)
    assert_refused(load, folder, "config.json", cause)


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("llama", "partial_rotary_factor", 0.5),
        ("mistral", "layer_types", ["full_attention"] * 3),
        ("ernie4_5", "compression_ratio", 2.0),
        ("ernie4_5_moe", "use_rmsnorm", False),
        ("ernie4_5_moe", "scoring_func", "sigmoid"),
        ("ernie4_5_moe", "moe_norm_gate_logits", False),
        ("ernie4_5_moe", "moe_group_experts", True),
        ("deepseek_v3", "scoring_func", "softmax"),
        ("deepseek_v3", "topk_method", "greedy"),
        ("qwen3_5", "output_gate_type", "sigmoid"),
        ("qwen3_5", "attn_output_gate", False),
        ("gemma3", "use_bidirectional_attention", True),
        ("gemma3", "rope_parameters", {"rope_type": "linear", "factor": 2.0}),
        ("cohere2", "use_parallel_block", False),
        ("gpt2", "add_cross_attention", True),
        ("bart", "normalize_before", True),
        ("bart", "add_final_layer_norm", True),
        ("bart", "static_position_embeddings", True),
    ],
)
def test_arithmetic_that_we_lack_is_refused(load, tiny, name, field, value):
    assert_refused(load, tiny(name, **{field: value}), "config.json", field, seq2seq=name == "bart")


def test_every_family_has_a_config_of_defaults():
    for family in families():
        config = family.config_class()
        assert family.config_class.from_dict(config.to_dict()) == config


LONGROPE = TINY["phi3-longrope"]["rope_scaling"]


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("ernie4_5_moe", {"moe_k": 8}, "moe_k=8.*moe_num_experts=7"),
        ("ernie4_5_moe", {"moe_num_experts": [7, 7]}, "moe_num_experts"),
        ("ernie4_5_moe", {"moe_layer_interval": 0}, "moe_layer_interval"),
        ("ernie4_5_moe", {"moe_layer_end_index": -2}, "moe_layer_end_index"),
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok=6"),
        ("granitemoe", {"num_experts_per_tok": 6}, "num_experts_per_tok=6"),
        ("granite", {"logits_scaling": 0}, "logits_scaling"),
        ("qwen3_moe", {"num_experts": 2}, "num_experts=2"),
        ("qwen3_moe", {"mlp_only_layers": ["1"]}, "mlp_only_layers"),
        ("qwen3_5_moe", {"num_experts": 2}, "num_experts=2"),
        ("qwen3_5", {"linear_num_key_heads": 4}, "linear_num_key_heads"),
        ("qwen3_5", {"layer_types": ["linear_attention"]}, "layer_types"),
        ("deepseek_v3", {"n_group": 2}, "n_group"),
        ("deepseek_v3", {"n_group": 9}, "n_group"),
        ("deepseek_v3", {"topk_group": 4}, "topk_group"),
        ("deepseek_v3", {"num_experts_per_tok": 7}, "num_experts_per_tok=7.*topk_group"),
        ("deepseek_v3", {"qk_rope_head_dim": -6}, "qk_rope_head_dim"),
        ("phi3", {"partial_rotary_factor": 1.5}, "partial_rotary_factor"),
        ("phi3-longrope", {"rope_scaling": LONGROPE | {"long_factor": [1.0]}}, "long_factor"),
        ("phi3-longrope", {"rope_scaling": LONGROPE | {"short_factor": [1, 1, 0, 1]}}, "short_factor"),
        ("phi3-longrope", {"rope_scaling": LONGROPE | {"long_mscale": 1.2}}, "long_mscale"),
        ("smollm3", {"no_rope_layers": [1, 2, 1]}, "no_rope_layers"),
        ("gemma3", {"model_type": "gemma3"}, "text_config"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else value,
)
def test_a_damaged_field_is_named(load, tiny, name, fields, cause):
    edit_json((folder := tiny(name)) / "config.json", **fields)
    assert_refused(load, folder, "config.json", cause)


@pytest.mark.parametrize("name", ["ernie4_5_moe", "granitemoe", "deepseek_v3", "qwen3_5_moe", "gemma3", "phi3"])
def test_a_huge_size_is_refused_before_memory_is_spent(load, tiny, name):
    folder = tiny(name)
    clean = (folder / "config.json").read_text()
    sizes = [field for field in TINY[name] if re.search("(_size|_dim|_rank|_heads|experts|_layers)$", field)]
    if name == "qwen3_5_moe":
        sizes.remove("intermediate_size")  # it has no dense MLP
    assert len(sizes) > 5
    for field in sizes:
        (folder / "config.json").write_text(clean)
        edit_json(folder / "config.json", **{field: 2**20 * 1890})  # a multiple of the other sizes' factors
        tracemalloc.start()
        try:
            assert_refused(load, folder)
            assert tracemalloc.get_traced_memory()[1] < 50e6, field
        finally:
            tracemalloc.stop()


@pytest.mark.parametrize(("name", "right_class"), [("t5", "AutoModelForSeq2SeqLM"), ("llama", "AutoModelForCausalLM")])
def test_the_wrong_auto_class_names_the_right_one(load, tiny, name, right_class):
    assert_refused(load, tiny(name), right_class, seq2seq=name == "llama")


@pytest.mark.parametrize("reader", [AutoConfig, LlamaConfig])
def test_a_config_by_itself(tiny, reader):
    folder = tiny()
    assert reader.from_pretrained(folder).hidden_size == 60
    with pytest.raises(UnknownOptionError, match=r"num_hidden_layers.*set it"):
        reader.from_pretrained(folder, num_hidden_layers=1)
