"""Tiny seeded checkpoints that read pictures, laid out as their publishers' are, and pictures to show them.

tests/references/transformers/pictures/ depends on all of this: record it again after any change.
"""

import numpy as np
from PIL import Image

from tests.support.tensor_files import write_safetensors
from tests.support.tiny import _SHARP, _decoder, _Weights
from tests.support.tiny_configs import TINY
from tests.text import cases

FAMILIES = ["paddleocr_vl", "idefics3", "smolvlm"]
IMAGE_TOKEN = 600
_TEXT = {**TINY["llama"], "vocab_size": 800, "max_position_embeddings": 2048}
_VISION = {
    "hidden_size": 36,
    "intermediate_size": 53,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "patch_size": 4,
    "layer_norm_eps": 1e-3,
    "hidden_act": "gelu_pytorch_tanh",
}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
# As PaddleOCR-VL's does, this one reads only lists of parts, and writes a message's images before its texts.
_IMAGES_FIRST = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:"
    "{% for part in message.content if message.role == 'user' and part.type == 'image' %}"
    "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>{% endfor %}"
    "{% for part in message.content if part.type == 'text' %}{{ part.text }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_IN_ORDER = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def _paddleocr_vl():
    config = {
        **_TEXT,
        "model_type": "paddleocr_vl",
        "architectures": ["PaddleOCRVLForConditionalGeneration"],
        "head_dim": 14,
        "use_bias": False,
        "rope_scaling": {"mrope_section": [2, 2, 3], "rope_type": "default", "type": "default"},
        "image_token_id": IMAGE_TOKEN,
        "vision_config": {**_VISION, "model_type": "paddleocr_vl", "image_size": 22, "spatial_merge_size": 2},
    }
    images = {"min_pixels": 500, "max_pixels": 12000, "patch_size": 4, "merge_size": 2, "resample": 3}
    names = {"image_processor_type": "PaddleOCRVLImageProcessor", "processor_class": "PaddleOCRVLProcessor"}
    files = {"preprocessor_config.json": images | names | _COLOURS, "chat_template.jinja": _IMAGES_FIRST}
    return config, files, ["<|IMAGE_PLACEHOLDER|>", "<|IMAGE_START|>", "<|IMAGE_END|>"]


def _idefics3(family):
    # SmolVLM's larger models have tiles whose side the patch does not divide, and merge 3 x 3 patches.
    name, tile, merge = ("SmolVLM", 26, 3) if family == "smolvlm" else ("Idefics3", 16, 2)
    config = {
        "model_type": family,
        "architectures": [f"{name}ForConditionalGeneration"],
        "image_token_id": IMAGE_TOKEN,
        "scale_factor": merge,
        "tie_word_embeddings": False,
        "text_config": _TEXT,
        "vision_config": {**_VISION, "model_type": f"{family}_vision", "image_size": tile},
    }
    images = {"size": {"longest_edge": 3 * tile}, "max_image_size": {"longest_edge": tile}, "resample": 1}
    files = {
        "preprocessor_config.json": images | _COLOURS | {"image_processor_type": f"{name}ImageProcessor"},
        "processor_config.json": {"image_seq_len": 4, "processor_class": f"{name}Processor"},
        "chat_template.json": {"chat_template": _IN_ORDER},
    }
    places = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    return config, files, ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *places]


def _tower(weights, name, vision):
    width, patch = vision["hidden_size"], vision["patch_size"]
    weights.normal(f"{name}.embeddings.patch_embedding.weight", (width, 3, patch, patch), 0.15)
    weights.normal(f"{name}.embeddings.patch_embedding.bias", width, 0.1)
    weights.normal(f"{name}.embeddings.position_embedding.weight", ((vision["image_size"] // patch) ** 2, width), 0.7)
    for index in range(vision["num_hidden_layers"]):
        layer = f"{name}.encoder.layers.{index}"
        for part, gain in [("q", _SHARP), ("k", _SHARP), ("v", 1.0), ("out", 0.8)]:
            weights.linear(f"{layer}.self_attn.{part}_proj", width, width, True, gain)
        weights.linear(f"{layer}.mlp.fc1", vision["intermediate_size"], width, True)
        weights.linear(f"{layer}.mlp.fc2", width, vision["intermediate_size"], True)
        for number in (1, 2):
            weights.norm(f"{layer}.layer_norm{number}", width, bias=True)
    weights.norm(f"{name}.post_layernorm", width, bias=True)


def _weights(config):
    weights, text, vision = _Weights(), config.get("text_config", config), config["vision_config"]
    _decoder(weights, text)
    width = vision["hidden_size"]
    if config["model_type"] == "paddleocr_vl":
        _tower(weights, "visual.vision_model", vision)
        weights.norm("mlp_AR.pre_norm", width, bias=True)
        weights.linear("mlp_AR.linear_1", 4 * width, 4 * width, True)
        weights.linear("mlp_AR.linear_2", text["hidden_size"], 4 * width, True)
        # Published, and never used.
        weights.normal("visual.vision_model.head.probe", (1, 1, width), 1)
        weights.normal("visual.vision_model.embeddings.packing_position_embedding.weight", (8, width), 1)
        return weights
    weights = _Weights({name.replace("model.", "model.text_model.", 1): array for name, array in weights.items()})
    _tower(weights, "model.vision_model", vision)
    joined = config["scale_factor"] ** 2 * width
    weights.linear("model.connector.modality_projection.proj", text["hidden_size"], joined, gain=0.6)
    return weights


def write_vision_model(folder, family="paddleocr_vl"):
    """With its tokenizer, chat template and image processor's settings."""
    config, files, specials = _paddleocr_vl() if family == "paddleocr_vl" else _idefics3(family)
    added = {str(index): {"content": token, "special": True} for index, token in enumerate(specials, IMAGE_TOKEN)}
    tokenizer = {"tokenizer_class": "LlamaTokenizer", "added_tokens_decoder": added, "image_token": specials[0]}
    # With the byte tokens, a random model writes broken characters.
    banned = [*range(5, 261), *range(IMAGE_TOKEN, 800)]
    files |= {
        "config.json": config,
        "tokenizer.model": ["recorded", "bpe.model"],
        "tokenizer_config.json": tokenizer | {"pad_token": "<unk>", "add_prefix_space": False, "legacy": False},
        "generation_config.json": {"suppress_tokens": banned, "eos_token_id": 2, "pad_token_id": 0},
    }
    write_safetensors(cases.fill(folder, files) / "model.safetensors", _weights(config))
    return folder


def noise(width, height, seed=0):
    """Blots of colour, three pixels wide."""
    blots = np.random.RandomState(seed).randint(0, 256, (-(-height // 3), -(-width // 3), 3)).astype(np.uint8)
    return Image.fromarray(blots.repeat(3, 0).repeat(3, 1)[:height, :width])


def shape(width, height, kind, colour):
    """A disc or a square in the middle of a white page."""
    y, x = np.abs(np.mgrid[:height, :width] - np.array([height, width])[:, None, None] // 2)
    inside = (np.hypot(x, y) if kind == "disc" else np.maximum(x, y)) < min(width, height) // 3
    return Image.fromarray(np.where(inside[..., None], np.uint8(colour), np.uint8(255)))


def ask(*parts):
    """A conversation of one message, with these texts and images."""
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image", "image": x} for x in parts]
    return [{"role": "user", "content": content}]


def tiny_conversations():
    return {
        "wide": ask(noise(90, 37, 1), "What is this?"),
        "tall": ask("Read the page:", noise(21, 70, 2)),
        "small": ask(noise(5, 7, 3), "And this?"),
        "text": ask("No picture at all."),
        "two": ask(noise(30, 30, 4), "Compare it with", noise(64, 17, 5), "please."),
        # PaddleOCR-VL shrinks it, and its patches still fill more than one slice.
        "large": ask(noise(170, 130, 6), "OCR:"),
        "turns": [
            *ask(noise(40, 24, 7), "One"),
            {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]},
            *ask(noise(24, 40, 8), "Two"),
        ],
    }


SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
# The processor's options for each recording. The checkpoint's own make 13 tiles of a picture, which take a while.
SMOLVLM_OPTIONS = {"few tiles": {"size": {"longest_edge": 1024}}, "as published": {}}


def smolvlm_conversations():
    red, blue = shape(640, 280, "disc", (220, 30, 30)), shape(150, 400, "square", (30, 60, 220))
    return {
        "disc": ask(red, "Describe the shape and its colour."),
        "text": ask("Name three animals of the sea."),
        "square": ask("What do you see?", blue),
    }
