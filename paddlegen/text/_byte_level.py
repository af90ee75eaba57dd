"""Convert a byte-level BPE vocabulary (vocab.json with merges.txt, or a tiktoken file) to the tokenizer.json format."""

import base64
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from paddlegen.errors import CheckpointError
from paddlegen.hub import read_json
from paddlegen.text._families import Family
from paddlegen.text._files import read_text
from paddlegen.text._spec import Spec, added_token, merges_of, split_on


def from_merges(vocab_path: Path, merges_path: Path, family: Family, add_prefix_space: bool) -> Spec:
    vocab = read_json(vocab_path)
    merges = []
    for number, line in enumerate(read_text(merges_path, CheckpointError).split("\n"), 1):
        pair = line.split()
        if not pair or line.startswith("#version"):
            continue
        if len(pair) != 2 or not all(token in vocab for token in (*pair, "".join(pair))):
            raise CheckpointError(f"{merges_path}, line {number}: {line!r} is no merge of tokens in {vocab_path.name}.")
        merges.append(pair)
    if not merges:
        raise CheckpointError(f"{merges_path} holds no merges.")
    return _spec({"vocab": vocab, "merges": merges}, family, add_prefix_space)


def from_llama3_tiktoken(path: Path, family: Family) -> Spec:
    letters = _letters_of_bytes()
    vocab = {}
    for number, line in enumerate(read_text(path, CheckpointError).strip().split("\n"), 1):
        try:
            token, rank = line.split()
            vocab["".join(letters[byte] for byte in base64.b64decode(token, validate=True))] = int(rank)
        except ValueError as error:
            raise CheckpointError(f"{path}, line {number}: expected a token in Base64 and its rank.") from error
    model = {"vocab": vocab, "merges": merges_of(sorted(vocab, key=vocab.__getitem__)), "ignore_merges": True}
    specials = [added_token(f"<|{name}|>", index) for index, name in enumerate(_llama3_specials(), len(vocab))]
    return _spec(model, family, add_prefix_space=False) | {"added_tokens": specials}


def _llama3_specials() -> Iterable[str]:
    named = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
    reserved = iter(range(256))
    return [named.get(place) or f"reserved_special_token_{next(reserved)}" for place in range(256)]


def _letters_of_bytes() -> list[str]:
    """GPT-2's byte-to-character table: a visible byte maps to itself, and the others to U+0100 onwards."""
    spare = iter(range(256, 512))
    return [chr(byte if chr(byte).isprintable() and byte != 32 else next(spare)) for byte in range(256)]


def _spec(model: dict[str, Any], family: Family, add_prefix_space: bool) -> Spec:
    spec = byte_level_spec(model, [family.word_pattern] if family.word_pattern else [], add_prefix_space)
    return spec | {"normalizer": {"type": "NFC"} if family.composes_accents else None}


def byte_level_spec(model: dict[str, Any], patterns: Sequence[str], add_prefix_space: bool = False) -> Spec:
    """Text is split into words by each of `patterns` in turn, or without any by GPT-2's."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": True}
    pre_tokenizer: dict[str, Any] = byte_level
    if patterns:
        steps = [*map(split_on, patterns), byte_level | {"use_regex": False}]
        pre_tokenizer = {"type": "Sequence", "pretokenizers": steps}
    return {"pre_tokenizer": pre_tokenizer, "model": {"type": "BPE", **model}, "decoder": byte_level}
