"""Convert a GGUF file's vocabulary to the tokenizer.json format, so that it gives llama.cpp's ids."""

from pathlib import Path
from typing import Any, NamedTuple

from paddlegen._warnings import warn
from paddlegen.checkpoint.gguf.vocabulary import CONTROL, UNKNOWN, USER_DEFINED
from paddlegen.errors import CheckpointError
from paddlegen.text._byte_level import byte_level_spec
from paddlegen.text._families import WORDS
from paddlegen.text._sentencepiece import space_steps
from paddlegen.text._spec import Spec, added_token, merges_of

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"(?:(?![a-z])[\p{L}\p{M}])", r"(?:(?![A-Z])[\p{L}\p{M}])"
_CASED = rf"[^\r\n\p{{L}}\p{{N}}]?(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_ASIAN = "(?:(?!\\s)[\u0800-\u9fa5\uac00-\ud7ff])+"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK_V3 = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
_QWEN3_5 = _CONTRACTION + r"|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES
# llama.cpp goes by the model's name to drop the spaces after Phi-3's special tokens, except after these.
_PHI3_NAMES, _UNSTRIPPED = ("phi-3", "phi3"), ("<unk>", "<s>", "<|endoftext|>")


class _PreTokenizer(NamedTuple):
    patterns: list[str]  # each splits the pieces of the one before
    whole_words: bool = False  # whether a word that is a token skips the merges
    adds_bos: bool = False  # unless the file says otherwise


_PRE_TOKENIZERS = {
    name: rules
    for names, rules in {
        "default": _PreTokenizer([r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}"]),
        "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum trillion granite-docling exaone4": _PreTokenizer([_GPT2]),
        "smollm command-r starcoder refact codeshell exaone minerva-7b": _PreTokenizer([r"\p{N}", _GPT2]),
        "llama-bpe llama3 llama-v3 falcon3 midm-2.0": _PreTokenizer([WORDS % "{1,3}"], True, True),
        "smaug-bpe dbrx": _PreTokenizer([WORDS % "{1,3}"]),
        "qwen2 deepseek-r1-qwen stablelm2 megrez": _PreTokenizer([WORDS % ""]),
        "tekken": _PreTokenizer([rf"{_CASED}|\p{{N}}{_REST}"], True, True),
        "gpt-4o llama4": _PreTokenizer([rf"{_CASED}{_CONTRACTION}?|\p{{N}}{{1,3}}{_REST}"]),
        "qwen35": _PreTokenizer([_QWEN3_5 + _SPACES]),
        "deepseek-v3": _PreTokenizer([r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", _DEEPSEEK_V3 + _SPACES]),
        "deepseek-coder": _PreTokenizer([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}"]),
    }.items()
    for name in names.split()
}


def from_gguf(vocabulary: dict[str, Any], path: Path) -> tuple[Spec, dict[str, Any]]:
    """The spec, and the defaults for the settings that the file leaves out."""
    tokens, types = vocabulary["tokens"], vocabulary["types"]
    ids = {token: index for index, token in enumerate(tokens)}
    if len(ids) < len(tokens):
        twice = next(token for index, token in enumerate(tokens) if ids[token] != index)
        raise CheckpointError(f"{path} has the token {twice!r:.60} twice.")
    convert = {"gpt2": _byte_level, "llama": _sentencepiece}.get(vocabulary["model"])
    if convert is None:
        raise CheckpointError(
            f"{path} has a tokenizer of the kind {vocabulary['model']!r:.60}, which is not supported. The known kinds "
            "are gpt2 (byte-level BPE) and llama (SentencePiece)."
        )
    spec, adds_bos = convert(vocabulary, ids, path)
    strips = any(name in vocabulary["name"].lower() for name in _PHI3_NAMES)
    spec["added_tokens"] = [
        added_token(tokens[index], index, special=kind != USER_DEFINED, normalized=False)
        | {"rstrip": strips and tokens[index] not in _UNSTRIPPED}
        for index, kind in enumerate(types)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]
    return spec, {"add_bos_token": adds_bos}


def _byte_level(vocabulary: dict[str, Any], ids: dict[str, int], path: Path) -> tuple[Spec, bool]:
    if not vocabulary["pre"]:
        warn(f"{path} names no pre-tokenizer, so text may be split otherwise than in training. Convert it again.")
    if (rules := _PRE_TOKENIZERS.get(vocabulary["pre"] or "default")) is None:
        raise CheckpointError(
            f"{path} has the pre-tokenizer {vocabulary['pre']!r:.60}, which is not supported. "
            "Pass the tokenizer of the model's original folder to LLM."
        )
    merges = [merge.split(" ") for merge in vocabulary["merges"]]
    if not merges:
        raise CheckpointError(f"{path} holds no merges.")
    for pair in merges:
        if len(pair) != 2 or pair[0] not in ids or pair[1] not in ids or pair[0] + pair[1] not in ids:
            raise CheckpointError(f"{path} has the merge {' '.join(pair)!r:.60}, which is no merge of its tokens.")
    model = {"vocab": ids, "merges": merges, "ignore_merges": rules.whole_words}
    return byte_level_spec(model, rules.patterns), rules.adds_bos


def _sentencepiece(vocabulary: dict[str, Any], ids: dict[str, int], path: Path) -> tuple[Spec, bool]:
    types, scores = vocabulary["types"], vocabulary["scores"]
    pieces = [token for token, index in ids.items() if types[index] not in (UNKNOWN, CONTROL)]
    unknown = next((token for token, index in ids.items() if types[index] == UNKNOWN), None)
    merges = merges_of(sorted(pieces, key=lambda token: -scores[ids[token]]))
    model = {"type": "BPE", "vocab": ids, "merges": merges, "unk_token": unknown, "byte_fallback": True}
    normalizers, decoder = space_steps(vocabulary["add_space_prefix"])
    return {"normalizer": {"type": "Sequence", "normalizers": normalizers}, "model": model, "decoder": decoder}, True
