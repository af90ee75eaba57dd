"""Defaults that transformers and PaddleNLP hard-code in each tokenizer class, so saved files leave them out."""

from dataclasses import dataclass, field
from typing import Any

_END_OF_TEXT = "<|endoftext|>"
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class Family:
    # Defaults for the fields that tokenizer_config.json omits.
    settings: dict[str, Any] = field(default_factory=dict)
    # The pre-tokenizer's regex for byte-level BPE. None means GPT-2's.
    word_pattern: str | None = None
    composes_accents: bool = False  # whether text is normalized to Unicode NFC


def _tokens(**tokens: str) -> dict[str, Any]:
    return {f"{role}_token": token for role, token in tokens.items()}


FAMILIES = {
    "gpt2": Family(_tokens(bos=_END_OF_TEXT, eos=_END_OF_TEXT, unk=_END_OF_TEXT)),
    "qwen2": Family(_tokens(eos=_END_OF_TEXT, unk=_END_OF_TEXT, pad=_END_OF_TEXT), WORDS % "", composes_accents=True),
    "bart": Family(
        _tokens(bos="<s>", eos="</s>", unk="<unk>", sep="</s>", pad="<pad>", cls="<s>", mask="<mask>")
        | {"add_bos_token": True, "add_eos_token": True}
    ),
    "t5": Family(_tokens(eos="</s>", unk="<unk>", pad="<pad>") | {"add_eos_token": True, "extra_ids": 100}),
    "llama": Family(_tokens(bos="<s>", eos="</s>", unk="<unk>") | {"add_bos_token": True, "padding_side": "left"}),
    "llama3": Family(
        _tokens(bos="<|begin_of_text|>", eos="<|end_of_text|>") | {"add_bos_token": True, "padding_side": "left"},
        WORDS % "{1,3}",
        composes_accents=True,
    ),
    "cohere": Family(
        _tokens(bos="<BOS_TOKEN>", eos="<|END_OF_TURN_TOKEN|>", unk="<UNK>", pad="<PAD>")
        | _tokens(sep="<SEP>", cls="<CLS>", mask="<MASK_TOKEN>")
        | {"padding_side": "left"}
    ),
}
_OTHER_NAMES = {"gpt": "gpt2", "qwen3": "qwen2", "roberta": "bart", "mistral": "llama", "ernie4_5": "llama"}


def family_name(class_or_model_type: str) -> str | None:
    """The FAMILIES key for a tokenizer class ("GPT2TokenizerFast") or a model type ("gpt2"). None if unknown."""
    name = class_or_model_type.lower().removesuffix("fast").removesuffix("tokenizer").rstrip("_")
    name = _OTHER_NAMES.get(name, name)
    return name if name in FAMILIES else None
