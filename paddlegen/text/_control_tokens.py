"""Keeps a control token's spelling in a message, such as "<|im_end|>", from becoming that token.

A gap is put into each spelling before the template is rendered. A second pipeline then matches added tokens, which
the broken spellings no longer are, and removes the gaps before it tokenizes the rest.
"""

import re
import secrets
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from paddlegen.errors import InputError
from paddlegen.text._spec import Spec, compile_spec, encode, spec_json, spec_of
from paddlegen.text.image_parts import IMAGE_MARK
from paddlegen.text.messages import is_text_parts
from paddlegen.text.token_text import special_spelling

# Digits pass unchanged through every filter of a template, and random ones occur in no text.
_GAP = str(10**17 + secrets.randbelow(10**17))
_BRACKETED = re.compile(r"[<\[].+[>\]]")
_known: "weakref.WeakKeyDictionary[Any, dict[str, ControlTokens]]" = weakref.WeakKeyDictionary()


class ControlTokens:
    """The special tokens, and the added marks that the template writes, such as DeepSeek's, which are not special."""

    def __init__(self, added: Mapping[str, bool], template: str) -> None:
        self._tokens = {
            token
            for token, special in added.items()
            if len(token.strip()) > 1 and (special or (_BRACKETED.fullmatch(token) and token in template))
        }
        # The first character of each spelling. Grouping by it keeps the search quick among a thousand tokens.
        rests: dict[str, list[str]] = {}
        for token in self._tokens:
            rests.setdefault(token[0], []).append(re.escape(token[1:]))
        starts = [f"{re.escape(first)}(?={'|'.join(own)})" for first, own in rests.items()]
        self._start = re.compile("|".join(starts) or "(?!)")
        self._pipeline: Any = None
        self._own_ids: dict[int, int] = {}
        self._lock = threading.Lock()

    @staticmethod
    def of(tokenizer: Any, template: str) -> "ControlTokens":
        by_template = _known.setdefault(tokenizer, {})
        if template not in by_template:
            if len(by_template) > 3:  # each may hold a pipeline
                by_template.clear()
            ids: dict[str, int] = getattr(tokenizer, "get_added_vocab", dict)()
            added = {token: bool(special_spelling(tokenizer, index)) for token, index in ids.items()}
            added |= dict.fromkeys(tokenizer.all_special_tokens, True)
            return by_template.setdefault(template, ControlTokens(added, template))
        return by_template[template]

    def broken(self, value: Any) -> Any:
        """A copy of a text, or of any JSON value, with a gap in each control token's spelling."""
        if isinstance(value, str):
            text = self._start.sub(_with_gap, value)
            # A template may write all images first, which would join the halves of a spelling around one.
            joins = IMAGE_MARK in text and self._start.search(text.replace(IMAGE_MARK, ""))
            return text.replace(IMAGE_MARK, _GAP + IMAGE_MARK) if joins else text
        if isinstance(value, Mapping):
            return {self.broken(key): self.broken(item) for key, item in value.items()}
        if not isinstance(value, list | tuple):
            return value
        items = [self.broken(item) for item in value]
        if len(items) > 1 and is_text_parts(items):
            # A template may write the parts end to end, which would join the halves of a spelling.
            joined = "".join(part["text"] for part in items)
            if self._start.search(joined):
                return [{"type": "text", "text": self.broken(joined)}]
        return items

    def encode(self, tokenizer: Any, text: str) -> list[int]:
        """The ids of a rendered conversation."""
        if _GAP not in text:
            return tokenizer.encode(text, add_special_tokens=False)
        with self._lock:
            if self._pipeline is None:
                if (spec := spec_of(tokenizer)) is None:
                    raise InputError(
                        "A message spells a special token, which only paddlegen's tokenizers and transformers' fast "
                        "ones can keep as text. Pass parse_special_tokens=True to let it be that token."
                    )
                self._pipeline = compile_spec(spec_json(self._removing_gaps(spec)))
                # An added token that has left the base vocabulary gets a new id, and may shift those after it.
                self._own_ids = {
                    self._pipeline.token_to_id(each["content"]): each["id"] for each in spec["added_tokens"]
                }
        return [self._own_ids.get(token, token) for token in encode(self._pipeline, text, add_special_tokens=False)]

    def _removing_gaps(self, spec: Spec) -> Spec:
        steps = [{"type": "Replace", "pattern": {"String": _GAP}, "content": ""}, spec.get("normalizer")]
        spec["normalizer"] = {"type": "Sequence", "normalizers": list(filter(None, steps))}
        for token in spec["added_tokens"]:
            token["normalized"] &= token["content"] not in self._tokens
        # The base vocabulary may hold a control token too, as T5's holds "</s>".
        model = spec["model"]
        if isinstance(model["vocab"], list):
            model["vocab"] = [[piece + _GAP * (piece in self._tokens), score] for piece, score in model["vocab"]]
        elif "merges" in model:
            model["merges"] = [merge for merge in model["merges"] if _merged(merge) not in self._tokens]
        return spec


def _with_gap(found: re.Match[str]) -> str:
    return found[0] + _GAP


def _merged(merge: str | list[str]) -> str:
    return merge.replace(" ", "", 1) if isinstance(merge, str) else "".join(merge)
