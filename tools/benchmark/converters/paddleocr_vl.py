"""PaddleOCR-VL's folder with random weights and a small tokenizer, from its config alone."""

import json
import sys
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.siglip.modeling_siglip import SiglipMultiheadAttentionPoolingHead

from ..prompts import TEXTS

_MARKS = {
    "vision_start_token_id": "<|IMAGE_START|>",
    "image_token_id": "<|IMAGE_PLACEHOLDER|>",
    "vision_end_token_id": "<|IMAGE_END|>",
}
_TEMPLATE = (
    "User: {% for part in messages[0].content %}"
    f"{{{{ '{''.join(_MARKS.values())}' if part.type == 'image' else part.text }}}}"
    "{% endfor %} Assistant:"
)
_IMAGES = {
    **{"min_pixels": 112896, "max_pixels": 1003520, "patch_size": 14, "merge_size": 2, "temporal_patch_size": 1},
    **{"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "resample": 3},
    **{"image_processor_type": "PaddleOCRVLImageProcessor", "processor_class": "PaddleOCRVLProcessor"},
}


def _add_unused_tensors(path: Path, vision: Any) -> None:
    """SigLIP's pooling head and a second table of positions, which the published file has and PaddleX insists on."""
    head = SiglipMultiheadAttentionPoolingHead(vision).state_dict()
    unused = {f"head.{name}": tensor for name, tensor in head.items()}
    unused["embeddings.packing_position_embedding.weight"] = torch.zeros(32768, vision.hidden_size)
    tensors = load_file(path) | {f"visual.vision_model.{name}": x.bfloat16() for name, x in unused.items()}
    save_file(tensors, draft := path.with_suffix(".draft"), {"format": "pt"})
    draft.replace(path)


if __name__ == "__main__":
    target, source = map(Path, sys.argv[1:])
    config = transformers.AutoConfig.from_pretrained(source)
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config, dtype="bfloat16").save_pretrained(target)
    _add_unused_tensors(target / "model.safetensors", config.vision_config)
    pieces = {"vocab_size": 600, "model_type": "bpe", "byte_fallback": True, "user_defined_symbols": [*_MARKS.values()]}
    sentencepiece.SentencePieceTrainer.train(input=TEXTS / "opticks.txt", model_prefix=target / "tokenizer", **pieces)
    ids = {name: index for index, name in enumerate(_MARKS, 3)}
    added = {str(ids[name]): {"content": mark, "special": True} for name, mark in _MARKS.items()}
    tokenizer = {"tokenizer_class": "LlamaTokenizer", "image_token": _MARKS["image_token_id"], "pad_token": "<unk>"}
    files = {
        "config.json": json.loads((source / "config.json").read_text()) | ids,
        "preprocessor_config.json": _IMAGES,
        "tokenizer_config.json": tokenizer | {"added_tokens_decoder": added},
    }
    for name, content in files.items():
        (target / name).write_text(json.dumps(content))
    (target / "chat_template.jinja").write_text(_TEMPLATE)
