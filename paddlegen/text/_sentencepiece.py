"""Convert a SentencePiece model to the tokenizer.json format."""

import base64
import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from paddlegen.errors import CheckpointError
from paddlegen.hub import read_bytes
from paddlegen.text._spec import Spec, added_token, merges_of, split_on

_SPACE = "▁"

# The part of sentencepiece_model.proto that is read here: each field's name, number, type and default.
# The sentencepiece package's generated module is no substitute: it can require a newer protobuf than is installed,
# and it cannot be imported in the same process as PaddleNLP's copy.
_SCHEMA: dict[str, list[tuple[str, int, str, str | None]]] = {
    "ModelProto": [
        ("pieces", 1, "SentencePiece", None),
        ("trainer_spec", 2, "TrainerSpec", None),
        ("normalizer_spec", 3, "NormalizerSpec", None),
    ],
    "SentencePiece": [("piece", 1, "bytes", None), ("score", 2, "float", None), ("type", 3, "int32", "1")],
    "TrainerSpec": [
        ("model_type", 3, "int32", "1"),
        ("treat_whitespace_as_suffix", 24, "bool", "false"),
        ("byte_fallback", 35, "bool", "false"),
    ],
    "NormalizerSpec": [
        ("precompiled_charsmap", 2, "bytes", None),
        ("add_dummy_prefix", 3, "bool", "true"),
        ("remove_extra_whitespaces", 4, "bool", "true"),
    ],
}
# Values of SentencePiece.type and of TrainerSpec.model_type.
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_UNIGRAM, _BPE = 1, 2


class _SentencePiece(NamedTuple):
    text: str
    score: float
    kind: int


def from_sentencepiece(path: Path, appended: list[str], add_prefix_space: bool | None, prefix_only_first: bool) -> Spec:
    """The spec for a model file, with the special tokens `appended` at the end of its vocabulary.

    SentencePiece puts a space (the "dummy prefix") before the text. With `prefix_only_first`, which is transformers'
    `legacy=False`, it is not repeated after each special token.
    """
    pieces, trainer, rules = _read(path)
    known = {piece.text for piece in pieces}
    pieces += [_SentencePiece(text, 0.0, _CONTROL) for text in appended if text not in known]
    if trainer.model_type not in (_UNIGRAM, _BPE) or trainer.treat_whitespace_as_suffix:
        raise CheckpointError(f"{path} is a word, character or suffix model. Only unigram and BPE ones are supported.")
    prefixed = rules.add_dummy_prefix and add_prefix_space is not False

    normalizers: list[Spec] = []
    pre_tokenizers: list[Spec] = []
    if character_map := rules.precompiled_charsmap:
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": base64.b64encode(character_map).decode()})
    if rules.remove_extra_whitespaces:
        normalizers += [_replace(" {2,}", " "), _replace(r"\A | \z", "")]
    marking, decoder = space_steps(prefixed)
    if prefixed and prefix_only_first:
        del marking[0]
        pre_tokenizers.append({"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False})
    normalizers += marking
    # The pre-tokenizer splits off user-defined symbols. As added tokens, each would be followed by a dummy prefix.
    if symbols := sorted((piece.text for piece in pieces if piece.kind == _USER_DEFINED), key=len, reverse=True):
        pre_tokenizers.append(split_on("|".join(re.sub(r"[\\.^$|?*+()\[\]{}]", r"\\\g<0>", text) for text in symbols)))

    return {
        "added_tokens": [
            added_token(piece.text, index) for index, piece in enumerate(pieces) if piece.kind in (_UNKNOWN, _CONTROL)
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers} if pre_tokenizers else None,
        "model": _model(pieces, trainer, has_symbols=bool(symbols)),
        "decoder": decoder,
    }


def space_steps(prefixed: bool) -> tuple[list[Spec], Spec]:
    """The normalizers that put the dummy prefix, if any, and mark spaces, and the decoder that undoes both."""
    normalizers = [_replace(" ", _SPACE, "String")]
    decoders = [_replace(_SPACE, " ", "String"), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if prefixed:
        normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return normalizers, {"type": "Sequence", "decoders": decoders}


def _replace(pattern: str, content: str, kind: str = "Regex") -> Spec:
    return {"type": "Replace", "pattern": {kind: pattern}, "content": content}


def _model(pieces: list[_SentencePiece], trainer: Any, has_symbols: bool) -> Spec:
    unknown = [piece.kind for piece in pieces].index(_UNKNOWN)
    if trainer.model_type == _UNIGRAM:
        vocab = [[piece.text, piece.score] for piece in pieces]
        return {"type": "Unigram", "vocab": vocab, "unk_id": unknown, "byte_fallback": trainer.byte_fallback}
    by_score = sorted((piece for piece in pieces if piece.kind == _NORMAL), key=lambda piece: -piece.score)
    return {
        "type": "BPE",
        "vocab": {piece.text: index for index, piece in enumerate(pieces)},
        "merges": merges_of([piece.text for piece in by_score]),
        "unk_token": pieces[unknown].text,
        "fuse_unk": True,
        "byte_fallback": trainer.byte_fallback,
        "ignore_merges": has_symbols,  # look words up whole first, since no merge yields a user-defined symbol
    }


def _read(path: Path) -> tuple[list[_SentencePiece], Any, Any]:
    """The model's pieces, its TrainerSpec and its NormalizerSpec."""
    data = read_bytes(path)
    try:
        model = _message_classes()["ModelProto"].FromString(data)
        pieces = [_SentencePiece(entry.piece.decode(), entry.score, entry.type) for entry in model.pieces]
        # A file that is cut off between two pieces still parses, but lacks the two specs, which come last.
        if not (model.HasField("trainer_spec") and model.HasField("normalizer_spec")):
            raise DecodeError("no trainer or normalizer spec")
        if not all(piece.text for piece in pieces) or not any(piece.kind == _UNKNOWN for piece in pieces):
            raise DecodeError("an empty piece, or no unknown piece")
    except (DecodeError, UnicodeDecodeError) as error:
        raise CheckpointError(f"{path} is cut off, or is not a SentencePiece model.") from error
    return pieces, model.trainer_spec, model.normalizer_spec


@functools.cache
def _message_classes() -> dict[str, Any]:
    """The protobuf classes of _SCHEMA. They stay out of the default descriptor pool, which other packages use."""
    file: Any = descriptor_pb2.FileDescriptorProto(name="paddlegen_sentencepiece.proto")
    for message, fields in _SCHEMA.items():
        add_field = file.message_type.add(name=message).field.add
        for name, number, kind, default in fields:
            label = "LABEL_REPEATED" if name == "pieces" else "LABEL_OPTIONAL"
            of_type = (
                {"type": "TYPE_MESSAGE", "type_name": kind} if kind in _SCHEMA else {"type": f"TYPE_{kind.upper()}"}
            )
            add_field(name=name, number=number, label=label, default_value=default, **of_type)
    # Keep all the classes: protobuf 4.22 crashes if those of nested messages are garbage-collected.
    return message_factory.GetMessages([file])
