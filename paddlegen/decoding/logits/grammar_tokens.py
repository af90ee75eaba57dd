"""A tokenizer's tokens as llguidance sees them. A grammar's text matches whatever shows in the answer's text."""

import functools
import importlib
import json
import re
import weakref
from collections.abc import Iterable
from typing import Any

from paddlegen.errors import MissingDependencyError, OptionError
from paddlegen.text._spec import spec_json, spec_of
from paddlegen.text.reasoning import Style

_known: "weakref.WeakKeyDictionary[Any, GrammarTokens]" = weakref.WeakKeyDictionary()


def llguidance() -> Any:
    try:
        return importlib.import_module("llguidance")
    except ImportError:
        raise MissingDependencyError(
            "Constrained output needs llguidance. Install paddlegen's `constraints` extra, or `pip install llguidance`."
        ) from None


def brief(message: str) -> str:
    return " ".join(message.split())[:300]


def bitmask(tokens: Iterable[int]) -> int:
    bits = bytearray()
    for token in tokens:
        bits += bytes(max(token // 8 + 1 - len(bits), 0))
        bits[token // 8] |= 1 << token % 8
    return int.from_bytes(bits, "little")


class GrammarTokens:
    """Each token's bytes, for llguidance. By itself it would take every added token in angle brackets for special."""

    def __init__(self, tokenizer: Any) -> None:
        spec = spec_of(tokenizer)
        if spec is None:
            raise OptionError("Constrained output needs a tokenizer from paddlegen.AutoTokenizer.")
        if (spec.get("decoder") or {}).get("type") == "Metaspace":
            # The same mapping from tokens to bytes, in the one form that llguidance reads.
            spaces = {"type": "Replace", "pattern": {"String": spec["decoder"]["replacement"]}, "content": " "}
            spec["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
        try:
            plain = llguidance().LLTokenizer(spec_json(spec), eos_token=tokenizer.eos_token_id, slices=[])
        except ValueError as error:
            raise OptionError(f"Constrained output does not work with this tokenizer: {brief(str(error))}") from None
        decode = functools.partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        self.style, self.own_end = Style.of(tokenizer), plain.eos_token
        self.bytes: list[bytes] = [plain.decode_bytes([token]) for token in range(plain.vocab_size)]
        self._special: dict[str, int] = {}
        as_text: dict[str, int] = {}
        for token in spec["added_tokens"]:
            index, content = token["id"], token["content"]
            if (token["special"] and content not in self.style.thought) or index == self.own_end:
                self._special[content] = index
            else:
                # The second of two is decoded as in the middle of a text.
                text = decode([index, index])[len(decode([index])) :]
                as_text[text], self.bytes[index] = index, text.encode()
        self._encoder = _Encoder(plain, self.bytes, as_text, self._special)

        # SentencePiece's decoder drops the space before a text's first word.
        spaced = [token for token, own in enumerate(self.bytes) if own.startswith(b" ")]
        word = next((token for token in spaced if self.bytes[token][1:].isalpha()), spaced[0] if spaced else None)
        self.drops_first_space = word is not None and not decode([word]).startswith(" ")
        self.spaced = bitmask(spaced)
        # Some decoders drop all spaces of the first token, so one with more of them cannot begin a text.
        odd = (token for token in spaced if self.drops_first_space and b" " in self.bytes[token][1:])
        self.first_spaced = self.spaced & ~bitmask(t for t in odd if decode([t]).encode() != self.bytes[t][1:])

    @staticmethod
    def of(tokenizer: Any) -> "GrammarTokens":
        """The tokenizer's own instance, which is made once, since that takes about a second."""
        if tokenizer not in _known:
            _known[tokenizer] = GrammarTokens(tokenizer)
        return _known[tokenizer]

    @functools.cached_property
    def index(self) -> Any:
        return llguidance().LLTokenizer(llguidance().TokenizerWrapper(self._encoder))

    def special_id(self, mark: str) -> int | None:
        """The id of a token that is no text, and that a grammar must therefore name as `<[id]>`."""
        return self._special.get(mark)

    def spell(self, literal: str) -> str:
        """The Lark expression for a literal, in which each special token's spelling stands for that token."""
        parts = filter(None, _splitter(self._special).split(literal))
        return " ".join(
            f"<[{self._special[part]}]>" if part in self._special else json.dumps(part, ensure_ascii=False)
            for part in parts
        )


class _Encoder:
    """What llguidance's `TokenizerWrapper` reads. It encodes the text that a grammar leaves no choice about."""

    bos_token_id = None

    def __init__(self, plain: Any, tokens: list[bytes], as_text: dict[str, int], special: dict[str, int]) -> None:
        self._plain, self._as_text, self._added = plain, as_text, _splitter(as_text)
        self._special = set(special.values())
        self.tokens, self.eos_token_id, self.special_token_ids = tokens, plain.eos_token, sorted(self._special)

    def __call__(self, data: bytes) -> list[int]:
        ids: list[int] = []
        for part in filter(None, self._added.split(data.decode())):
            own = [self._as_text[part]] if part in self._as_text else self._plain.tokenize_str(part)
            # A special token would vanish from the answer's text, and a normalizer may add or drop characters.
            if not self._special.isdisjoint(own) or b"".join(self.tokens[token] for token in own) != part.encode():
                own = self._plain.greedy_tokenize(part)
            ids += own
        return ids


def _splitter(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile(f"({'|'.join(map(re.escape, sorted(filter(None, tokens), key=len, reverse=True))) or '(?!)'})")
