"""Helpers for a "spec", the content of a tokenizer.json. Unlike the Python API, it suits every `tokenizers` version."""

import json
from collections.abc import Sequence
from typing import Any

import tokenizers

from paddlegen.errors import InputError

Spec = dict[str, Any]
_LONG_TEXT = 10_000  # characters


def spec_json(spec: Spec) -> str:
    """The spec as JSON, without the padding and truncation that it was saved with, since each call sets its own."""
    return json.dumps({"version": "1.0", **spec, "padding": None, "truncation": None})


def compile_spec(text: str) -> Any:
    """The `tokenizers` object for a spec's JSON, with `encode`, `decode` and the vocabulary look-ups."""
    pipeline = tokenizers.Tokenizer.from_str(text)
    # From tokenizers 1.0 on, a Tokenizer must be compiled before it can encode.
    return pipeline.compile() if hasattr(pipeline, "compile") else pipeline


def spec_of(tokenizer: Any) -> Spec | None:
    """The spec of one of our tokenizers, or of a fast one of transformers or PaddleNLP."""
    if hasattr(tokenizer, "backend_tokenizer"):
        return json.loads(tokenizer.backend_tokenizer.to_str())
    return json.loads(tokenizer._spec_json) if hasattr(tokenizer, "_spec_json") else None


def encode(pipeline: Any, text: str, add_special_tokens: bool) -> list[int]:
    """The ids of a text. Other threads go on running while a long one is encoded."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text is not valid Unicode at character {error.start + 1}.") from None
    # Before tokenizers 1.0, `encode` holds the GIL and computes offsets. The batch method does neither, but starts
    # threads, of which tokenizers then warns at every fork.
    if len(text) > _LONG_TEXT and hasattr(pipeline, "encode_batch_fast"):
        return pipeline.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
    return pipeline.encode(text, add_special_tokens=add_special_tokens).ids


def added_token(content: str, index: int, special: bool = True, **flags: Any) -> Spec:
    """An entry of `added_tokens`: a token that is matched whole, before the rest of the text is split."""
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    chosen = {name: default if flags.get(name) is None else bool(flags[name]) for name, default in defaults.items()}
    return {"id": index, "content": content, "special": special, **chosen}


def vocabulary_of(spec: Spec) -> dict[str, int]:
    """The base vocabulary as token to id, without the added tokens."""
    vocab = spec["model"]["vocab"]
    return dict(vocab) if isinstance(vocab, dict) else {piece: index for index, (piece, _) in enumerate(vocab)}


def merges_of(tokens: Sequence[str]) -> list[list[str]]:
    """Derives BPE merges: every split of a token into two other tokens. `tokens` must be in merge priority order."""
    known = set(tokens)
    halves = ([token[:cut], token[cut:]] for token in tokens for cut in range(1, len(token)))
    return [pair for pair in halves if pair[0] in known and pair[1] in known]


def split_on(pattern: str) -> Spec:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def framing(before: dict[str, int], after: dict[str, int]) -> Spec:
    """The post-processor that puts these special tokens around a text."""

    def around(text: str) -> list[Spec]:
        parts = [("SpecialToken", token) for token in before] + [("Sequence", text)]
        parts += [("SpecialToken", token) for token in after]
        return [{kind: {"id": name, "type_id": 0}} for kind, name in parts]

    tokens = {token: {"id": token, "ids": [index], "tokens": [token]} for token, index in (before | after).items()}
    return {
        "type": "TemplateProcessing",
        "single": around("A"),
        "pair": around("A") + around("B"),
        "special_tokens": tokens,
    }
