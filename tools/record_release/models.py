"""Stores a tiny seeded model of each family, as the release saves it."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import paddlegen
from tests.releases import probes
from tests.support.tiny import tiny_config
from tests.support.tiny_vision import FAMILIES as VISION_FAMILIES
from tests.support.tiny_vision import IMAGE_TOKEN, noise, write_vision_model
from tools.record_release.api import fields_of

VOCABULARY = 31
SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for message in messages %}<s>{{ message.content }}{% endfor %}{{ mark | default(':') }}"
)
NARROW = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
_BART = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
_PLAIN = ["cohere", "cohere2", "ernie4_5", "ernie4_5_moe", "gemma2", "gemma3", "granite", "granitemoe", "mistral"]
_PLAIN += ["mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe", "smollm3"]
# For each folder, a config of tests/support/tiny_configs.py and the changes that make it small enough to commit.
TEXT_MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    # Constrained output needs a token for each byte, and a tool call a long context.
    "llama": ("llama", NARROW | {"vocab_size": 259, "hidden_size": 16, "max_position_embeddings": 512}),
    "draft": ("llama-tied", NARROW | {"vocab_size": 259, "num_hidden_layers": 1}),
    "thinker": ("mistral", NARROW | {"num_hidden_layers": 1}),
    **{name: (name, NARROW) for name in _PLAIN},
    "deepseek_v3": ("deepseek_v3", NARROW | {"num_key_value_heads": 2, "num_hidden_layers": 2}),
    "gpt2": ("gpt2", {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_inner": 8, "n_positions": 32}),
    "t5": ("t5", {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_decoder_layers": 1}),
    "bart": ("bart", _BART | {"d_model": 8, "max_position_embeddings": 32}),
}
MODELS = [*TEXT_MODELS, *VISION_FAMILIES]
QUANTIZED = ["int8", "int4"]


def config_of(name: str, changes: dict[str, Any]) -> dict[str, Any]:
    return tiny_config(name, **{"vocab_size": VOCABULARY} | changes)


def store_all(stored: Path) -> None:
    for name, recipe in TEXT_MODELS.items():
        fields = config_of(*recipe)
        store_model(stored / name, getattr(paddlegen, fields["architectures"][0]), fields)
    store_tokenizer(stored / "llama")
    for name in VISION_FAMILIES:
        store_vision_model(stored / name)
    noise(30, 21).save(stored / "picture.png")
    for name in QUANTIZED:
        model = probes.load(stored / "llama", quantize=name, backend="native")
        model.save_pretrained(stored / name, keep_quantized=True)
        model.save_pretrained(stored / f"{name}-dequantized")
    families = {name for name in paddlegen.__all__ if hasattr(getattr(paddlegen, name), "base_model_prefix")}
    families -= {"CausalLM", "Seq2SeqLM", *(type(probes.load(stored / name)).__name__ for name in MODELS)}
    if families:
        raise SystemExit(f"Add a model of {', '.join(sorted(families))} to {Path(__file__).name}.")


def store_vision_model(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        fields = json.loads((write_vision_model(Path(scratch), folder.name) / "config.json").read_text())
        paddlegen.AutoProcessor.from_pretrained(scratch).save_pretrained(folder)
    fields.get("text_config", fields).update(NARROW, num_hidden_layers=1, vocab_size=IMAGE_TOKEN + 13)
    fields["vision_config"].update(hidden_size=12, intermediate_size=8, num_hidden_layers=1)
    store_model(folder, getattr(paddlegen, fields["architectures"][0]), fields)


def store_model(folder: Path, family: Any, fields: dict[str, Any]) -> None:
    model = family(family.config_class.from_dict(fields))
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    random = np.random.default_rng(list(folder.name.encode()))

    def draw(shapes: dict[str, Any]) -> dict[str, np.ndarray]:
        scales = [name for name, shape in shapes.items() if len(shape) == 1 and name.endswith("weight")]
        return {name: random.normal(name in scales, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}

    model.set_state_dict(draw(shapes))
    if folder.name == "thinker":
        width = fields["hidden_size"]
        head = {"start_embedding": (2, width), "end_embedding": (2, width), "talk_head.0.0.weight": (1, 2 * width)}
        model.attach_talk_head(draw(head), use_complex_talk_head=False)
    model.generation_config.max_new_tokens = 8
    model.save_pretrained(folder)


def store_tokenizer(folder: Path) -> None:
    # GPT-2's letters for the 256 bytes.
    letters = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    vocab = {token: index for index, token in enumerate([*SPECIAL_TOKENS.values(), *letters])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    spec = {"model": {"type": "BPE", "vocab": vocab, "merges": []}, "pre_tokenizer": byte_level, "decoder": byte_level}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "tokenizer.json").write_text(json.dumps(spec))
        Path(scratch, "tokenizer_config.json").write_text(json.dumps(SPECIAL_TOKENS | {"chat_template": TEMPLATE}))
        paddlegen.AutoTokenizer.from_pretrained(scratch).save_pretrained(folder)


def describe_checkpoint(folder: Path) -> dict[str, Any]:
    model = probes.load(folder)
    return {
        "class": type(model).__name__,
        "config": fields_of(model.config),
        "options": {name: getattr(model.generation_config, name) for name in model.generation_config.to_dict()},
        "weights": probes.weights(model),
    }
