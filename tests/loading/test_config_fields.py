"""No field that changes the arithmetic is ignored, and one that is left out has transformers' default."""

import pytest

from paddlegen import AutoConfig, LlamaConfig
from paddlegen.errors import CheckpointError, UnknownOptionError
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
        ("gpt2", "add_cross_attention", True),
        ("bart", "normalize_before", True),
        ("bart", "add_final_layer_norm", True),
        ("bart", "static_position_embeddings", True),
    ],
)
def test_arithmetic_that_we_lack_is_refused(load, tiny, name, field, value):
    assert_refused(load, tiny(name, **{field: value}), "config.json", field, seq2seq=name == "bart")


@pytest.mark.parametrize(("name", "right_class"), [("t5", "AutoModelForSeq2SeqLM"), ("llama", "AutoModelForCausalLM")])
def test_the_wrong_auto_class_names_the_right_one(load, tiny, name, right_class):
    assert_refused(load, tiny(name), right_class, seq2seq=name == "llama")


@pytest.mark.parametrize("reader", [AutoConfig, LlamaConfig])
def test_a_config_by_itself(tiny, reader):
    folder = tiny()
    assert reader.from_pretrained(folder).hidden_size == 60
    with pytest.raises(UnknownOptionError, match=r"num_hidden_layers.*set it"):
        reader.from_pretrained(folder, num_hidden_layers=1)
