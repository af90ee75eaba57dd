"""Build what tokenizer.json would hold from a SentencePiece model, without the sentencepiece package."""

import base64
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from paddlegen.errors import CheckpointError
from paddlegen.hub import read_bytes
from paddlegen.text._spec import Spec, added_token, merges_of, split_on

_SPACE = "▁"

# Field numbers and enumerations of sentencepiece_model.proto.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _SPACE_IS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_CHARACTER_MAP, _DUMMY_PREFIX, _SQUEEZE_SPACES = 2, 3, 4
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_UNIGRAM, _BPE = 1, 2


class _Piece(NamedTuple):
    text: str
    score: float
    kind: int


def from_sentencepiece(path: Path, appended: list[str], add_prefix_space: bool | None, prefix_only_first: bool) -> Spec:
    """`appended` are more special tokens. With `prefix_only_first`, text after a special token gets no space."""
    pieces, trainer, rules = _read(path)
    known = {piece.text for piece in pieces}
    pieces += [_Piece(text, 0.0, _CONTROL) for text in appended if text not in known]
    if trainer.get(_ALGORITHM, _UNIGRAM) not in (_UNIGRAM, _BPE) or trainer.get(_SPACE_IS_SUFFIX):
        raise CheckpointError(f"{path} is a word, character or suffix model. Only unigram and BPE ones are supported.")
    prefixed = rules.get(_DUMMY_PREFIX, True) and add_prefix_space is not False

    normalizers: list[Spec] = []
    pre_tokenizers: list[Spec] = []
    decoders = [_replace(_SPACE, " ", "String"), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if character_map := rules.get(_CHARACTER_MAP):
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(character_map).decode()})
    if rules.get(_SQUEEZE_SPACES, True):
        normalizers += [_replace(" {2,}", " "), _replace(r"\A | \z", "")]
    if prefixed:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        if prefix_only_first:
            pre_tokenizers.append(
                {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False}
            )
        else:
            normalizers.append({"type": "Prepend", "prepend": _SPACE})
    normalizers.append(_replace(" ", _SPACE, "String"))
    # As added tokens, these would each be followed by a dummy prefix.
    if symbols := sorted((piece.text for piece in pieces if piece.kind == _USER_DEFINED), key=len, reverse=True):
        pre_tokenizers.append(split_on("|".join(re.sub(r"[\\.^$|?*+()\[\]{}]", r"\\\g<0>", text) for text in symbols)))

    return {
        "added_tokens": [
            added_token(piece.text, index) for index, piece in enumerate(pieces) if piece.kind in (_UNKNOWN, _CONTROL)
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers} if pre_tokenizers else None,
        "model": _model(pieces, trainer, has_symbols=bool(symbols)),
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _replace(pattern: str, content: str, kind: str = "Regex") -> Spec:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _model(pieces: list[_Piece], trainer: dict[int, Any], has_symbols: bool) -> Spec:
    unknown = [piece.kind for piece in pieces].index(_UNKNOWN)
    byte_fallback = bool(trainer.get(_BYTE_FALLBACK))
    if trainer.get(_ALGORITHM, _UNIGRAM) == _UNIGRAM:
        vocab = [[piece.text, piece.score] for piece in pieces]
        return {"type": "Unigram", "vocab": vocab, "unk_id": unknown, "byte_fallback": byte_fallback}
    by_score = sorted((piece for piece in pieces if piece.kind == _NORMAL), key=lambda piece: -piece.score)
    return {
        "type": "BPE",
        "vocab": {piece.text: index for index, piece in enumerate(pieces)},
        "merges": merges_of([piece.text for piece in by_score]),
        "unk_token": pieces[unknown].text,
        "fuse_unk": True,
        "byte_fallback": byte_fallback,
        "ignore_merges": has_symbols,  # no merges lead to a user-defined symbol
    }


def _read(path: Path) -> tuple[list[_Piece], dict[int, Any], dict[int, Any]]:
    data = read_bytes(path)
    try:
        fields = list(_fields(data))
        entries = [dict(_fields(value)) for number, value in fields if number == _PIECES]
        pieces = [
            _Piece(entry[_TEXT].decode(), _float(entry.get(_SCORE, bytes(4))), entry.get(_KIND, _NORMAL))
            for entry in entries
        ]
        if not any(piece.kind == _UNKNOWN for piece in pieces):
            raise ValueError("no unknown piece")
        # These two come last, so a file that is cut off between pieces lacks them.
        sections = dict(fields)
        return pieces, dict(_fields(sections[_TRAINER])), dict(_fields(sections[_NORMALIZER]))
    except (AttributeError, LookupError, TypeError, ValueError, struct.error) as error:
        raise CheckpointError(f"{path} is cut off, or is not a SentencePiece model.") from error


def _float(data: bytes) -> float:
    return struct.unpack("<f", data)[0]


def _fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """A protocol buffer's field numbers, each with its integer or its bytes."""
    at = 0

    def varint() -> int:
        nonlocal at
        value = 0
        for shift in range(0, 70, 7):
            byte = message[at]
            at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("an integer of over 64 bits")

    while at < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
            continue
        size = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        if at + size > len(message):
            raise ValueError("a field runs past the end")
        yield number, message[at : at + size]
        at += size
