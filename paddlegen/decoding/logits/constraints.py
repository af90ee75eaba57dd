"""Holds the new text to a JSON schema, a regular expression or a list of choices, through llguidance."""

import copy
import functools
import importlib
import json
import weakref
from typing import Any

from paddlegen.backends.sampling import LogitEdit
from paddlegen.decoding.config import checks
from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.decoding.hypothesis import Hypothesis
from paddlegen.decoding.logits.processors import BuiltIn, allow
from paddlegen.errors import GenerationError, MissingDependencyError, OptionError

OPTIONS = ("json_schema", "regex", "choices")
# With free white space, a model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_vocabularies: "weakref.WeakKeyDictionary[Any, Any]" = weakref.WeakKeyDictionary()


def chosen(config: GenerationConfig) -> list[str]:
    """The names of the constraints that are set."""
    return [name for name in OPTIONS if vars(config).get(name) is not None]


def make_processor(config: GenerationConfig, tokenizer: Any) -> "ConstraintLogitsProcessor | None":
    names = chosen(config)
    if not names:
        return None
    if len(names) > 1:
        raise OptionError(f"{' and '.join(names)} do not go together: the text can follow only one of them.")
    (name,) = names
    if tokenizer is None:
        raise OptionError(f"{name} needs the model's tokenizer: pass tokenizer= too.")
    ends = [ids[0] for ids in checks.as_lists(config.eos_token_id) if len(ids) == 1]
    if not ends:
        raise OptionError(f"{name} needs an end token with which to close the text: pass eos_token_id.")
    if checks.as_list(config.forced_eos_token_id):
        raise OptionError(f"forced_eos_token_id would end a text that {name} finds incomplete: set it to None.")
    vocabulary = _vocabulary_of(tokenizer)
    try:
        matcher = _compiled(vocabulary, _grammar(name, vars(config)[name]))
    except (ValueError, TypeError, RecursionError) as error:
        raise OptionError(f"{name} cannot be used: {_brief(str(error))}") from None
    return ConstraintLogitsProcessor(name, matcher, vocabulary.eos_token, ends, config.forced_bos_token_id is not None)


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """What a token stands for, which may be a part of a character."""
    return _vocabulary_of(tokenizer).decode_bytes([token])


class ConstraintLogitsProcessor(BuiltIn):
    """Leaves the tokens that can continue each row's new text, and the end tokens once that is complete."""

    def __init__(self, name: str, matcher: Any, own_end: int, ends: list[int], skips_first: bool) -> None:
        self._name, self._start, self._own_end, self._ends = name, matcher, own_end, ends
        self._skipped = int(skips_first)  # a forced first token is no part of the text
        self._cursors: dict[int, _Cursor] = {}

    def _for_request(self) -> "ConstraintLogitsProcessor":
        own = copy.copy(self)
        own._cursors = {}
        return own

    def _edit(self, row: Hypothesis, vocabulary: int) -> LogitEdit | None:
        if row.step < self._skipped:
            return None
        if row.row not in self._cursors:
            self._cursors[row.row] = _Cursor(self._start.deep_copy())
        cursor, allowed = self._cursors[row.row], 0
        if cursor.move_to(row.ids[len(row.prompt.ids) + self._skipped :]):
            # llguidance knows only the tokenizer's end token, and the call may have others.
            ends = sum({1 << token for token in self._ends if token < vocabulary})
            complete = cursor.matcher.is_accepting()
            allowed = int.from_bytes(cursor.matcher.compute_bitmask(), "little") & ~(1 << self._own_end) & ~ends
            allowed |= ends if complete else 0
        if cursor.matcher.is_error():
            raise GenerationError(f"{self._name} cannot be followed: {_brief(cursor.matcher.get_error())}")
        return allow(allowed.to_bytes(-(-allowed.bit_length() // 8), "little"))


class _Cursor:
    """A matcher that follows a row wherever it goes: beams change places, and draft tokens are taken back."""

    def __init__(self, matcher: Any) -> None:
        self.matcher = matcher
        self._tokens: list[int] = []

    def move_to(self, tokens: list[int]) -> bool:
        """Whether the grammar allows these tokens."""
        shared = len(self._tokens)
        if tokens[:shared] != self._tokens:
            pairs = enumerate(zip(tokens, self._tokens, strict=False))
            shared = next((at for at, (new, old) in pairs if new != old), len(tokens))
            self.matcher.rollback(len(self._tokens) - shared)
        self._tokens = tokens[: shared + self.matcher.try_consume_tokens(tokens[shared:])]
        return len(self._tokens) == len(tokens)


def _llguidance() -> Any:
    try:
        return importlib.import_module("llguidance")
    except ImportError:
        raise MissingDependencyError(
            "Constrained output needs llguidance. Run `pip install 'paddlegen[constraints]'`."
        ) from None


def _grammar(name: str, value: Any) -> str:
    matcher = _llguidance().LLMatcher
    if name == "regex":
        return matcher.grammar_from_regex(value)
    if name == "choices":
        quoted = (json.dumps(choice, ensure_ascii=False) for choice in checks.as_list(value))
        return matcher.grammar_from_lark(f"start: CHOICE\nCHOICE: {' | '.join(quoted)}")
    return matcher.grammar_from_json_schema(value if isinstance(value, str) else json.dumps(value), _JSON_STYLE)


@functools.lru_cache(maxsize=16)
def _compiled(vocabulary: Any, grammar: str) -> Any:
    library = _llguidance()
    matcher = library.LLMatcher(vocabulary, grammar, log_level=0, limits=library.LLParserLimits(verbose_errors=False))
    # A warning tells of a part that would not be enforced.
    if problem := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
        raise ValueError(problem)
    return matcher


def _vocabulary_of(tokenizer: Any) -> Any:
    """llguidance's index of the tokens, which takes about a second to build."""
    if tokenizer not in _vocabularies:
        if hasattr(tokenizer, "backend_tokenizer"):
            spec = json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}
        elif hasattr(tokenizer, "_spec_json"):
            spec = json.loads(tokenizer._spec_json)
        else:
            raise OptionError("Constrained output needs a tokenizer from paddlegen.AutoTokenizer.")
        if (spec.get("decoder") or {}).get("type") == "Metaspace":
            # The same mapping from tokens to bytes, in the one form that llguidance reads.
            spaces = {"type": "Replace", "pattern": {"String": spec["decoder"]["replacement"]}, "content": " "}
            spec["decoder"] = {"type": "Sequence", "decoders": [spaces, {"type": "ByteFallback"}]}
        try:
            _vocabularies[tokenizer] = _llguidance().LLTokenizer(json.dumps(spec), eos_token=tokenizer.eos_token_id)
        except ValueError as error:
            raise OptionError(f"Constrained output does not work with this tokenizer: {_brief(str(error))}") from None
    return _vocabularies[tokenizer]


def _brief(message: str) -> str:
    return " ".join(message.split())[:300]
