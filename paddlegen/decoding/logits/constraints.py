"""Holds the new text to a JSON schema, a regular expression or a list of choices, through llguidance."""

import copy
import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from paddlegen.backends.sampling import LogitEdit
from paddlegen.decoding.config import checks
from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.decoding.hypothesis import Hypothesis
from paddlegen.decoding.logits.grammar_tokens import GrammarTokens, bitmask, brief, llguidance
from paddlegen.decoding.logits.processors import BuiltIn, allow
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import GenerationError, OptionError
from paddlegen.text.prompts import PromptKind
from paddlegen.text.reasoning import Phase, token_of
from paddlegen.text.tools.schemas import enforceable

_OPTIONS = ("json_schema", "regex", "choices")
# With free white space, a model can write it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_GAP = r"/[ \n]{1,4}/?"  # next to a reasoning mark
_ANY_TOKEN = -1  # as a bitmask


def make_processor(
    config: GenerationConfig, tokenizer: Any, kind: PromptKind = PromptKind.TEXT, grammar: str | None = None
) -> "ConstraintLogitsProcessor | None":
    """The processor for the config's constraint, if it has one. `grammar`, in Lark, takes that constraint's place."""
    names = ["The grammar"] if grammar else [name for name in _OPTIONS if vars(config).get(name) is not None]
    if not names:
        return None
    if len(names) > 1:
        raise OptionError(f"{' and '.join(names)} do not go together: the text can follow only one of them.")
    (name,) = names
    if tokenizer is None:
        raise OptionError(f"{name} needs the model's tokenizer: pass tokenizer= too.")
    ends = checks.single_ids(config.eos_token_id)
    if not ends:
        raise OptionError(f"{name} needs an end token with which to close the text: pass eos_token_id.")
    if checks.as_list(config.forced_eos_token_id):
        raise OptionError(f"forced_eos_token_id would end a text that {name} finds incomplete: set it to None.")
    GrammarTokens.of(tokenizer)  # outside the `try`, so that a fault of the tokenizer is not blamed on the option
    try:
        answer = _Answer(tokenizer, kind, grammar or _grammar(name, vars(config)[name]), name in ("regex", "choices"))
    except (ValueError, TypeError, RecursionError) as error:
        raise OptionError(f"{name} cannot be used: {brief(str(error))}") from None
    return ConstraintLogitsProcessor(name, answer, ends, config.forced_bos_token_id is not None)


def token_bytes(tokenizer: Any, token: int) -> bytes:
    """A token's bytes, which may be a part of a character."""
    known = GrammarTokens.of(tokenizer).bytes
    return known[token] if token < len(known) else b""


class _Route(NamedTuple):
    """One way in which an answer may begin and go on."""

    matcher: Any
    first: int  # the bitmask of the tokens that may come first


class _Answer:
    """Puts a grammar where the answer's content is: after a thought, and after a space that decoding drops."""

    def __init__(self, tokenizer: Any, kind: PromptKind, grammar: str, is_literal: bool) -> None:
        """A grammar that `is_literal` describes the text character by character, as a regular expression does."""
        self._tokenizer, self._kind, self._grammar = tokenizer, kind, grammar
        self.tokens = tokens = GrammarTokens.of(tokenizer)
        self._content = _compiled(tokens, grammar)
        # A grammar that spells a thought's marks is about the whole text.
        self.covers_thought = is_literal and any(mark in grammar.replace("\\", "") for mark in tokens.style.thought)
        blanks = [token for blank in " \n\t\r" for token in tokens.index.tokenize_str(blank)]
        self.keeps_space = (
            is_literal
            and not self.covers_thought
            and any(self._content.deep_copy().validate_tokens([token]) for token in blanks)
        )

    def routes(self, prompt: Prompt) -> list[_Route]:
        tokens, style, tokenizer = self.tokens, self.tokens.style, self._tokenizer
        phase = Phase.CONTENT if self.covers_thought else style.phase_after(tokenizer, prompt.ids, self._kind)
        if phase is Phase.THOUGHT:
            return [_Route(self._matcher(f"thought {self._after_thought()}"), _ANY_TOKEN)]
        routes, others = [], _ANY_TOKEN
        if phase is Phase.START and self._kind is PromptKind.CHAT and style.known:
            # Only the mark's own token opens a thought, or else any "<" would lead into one. A mark that is plain text
            # counts if the prompt asks for it.
            opening = token_of(tokenizer, style.thought.open)
            if opening is not None or style.thought.open in tokenizer.decode(prompt.ids):
                first = _ANY_TOKEN if opening is None else 1 << opening
                routes.append(_Route(self._matcher(f"opening thought {self._after_thought()}"), first))
                others = _ANY_TOKEN if opening is None else ~first
        # A response's marks may stand here too, if they do not show in the text.
        hidden = style.response is not None and tokens.special_id(style.response.open) is not None
        content = "content"
        if hidden and not self.covers_thought and phase is not Phase.CONTENT:
            opened, closed = map(tokens.spell, style.response or ())
            content = f"content {closed}?" if phase is Phase.RESPONSE else f"(content | {opened} content {closed}?)"
        if tokens.drops_first_space and self._begins_text(prompt):
            routes.append(_Route(self._matcher(f'" " {content}'), others & tokens.first_spaced))
            others &= ~tokens.spaced
        return [*routes, _Route(self._matcher(content), others)]

    def _begins_text(self, prompt: Prompt) -> bool:
        if self._kind is PromptKind.CHAT:
            return True
        return not self._tokenizer.decode([token for token in prompt.ids if token >= 0], skip_special_tokens=True)

    def _after_thought(self) -> str:
        response = self.tokens.style.response
        if self.keeps_space:
            return "content"
        if response is None:
            return f"{_GAP} content"
        opened, closed = map(self.tokens.spell, response)
        return f"{_GAP} (content | {opened} {_GAP} content ({_GAP} {closed} {_GAP})?)"

    def _matcher(self, start: str) -> Any:
        if start == "content":
            return self._content
        opened, closed = map(json.dumps, self.tokens.style.thought)
        rules = [
            f"start: {start}",
            f'opening[lazy]: " "? {opened}',
            f"thought[lazy]: /(?s:.*)/ {closed}",
            f"content: %lark {{\n{self._grammar}\n}}",
        ]
        return _compiled(self.tokens, "\n".join(rules))


class ConstraintLogitsProcessor(BuiltIn):
    """Leaves the tokens that can continue each row's new text, and the end tokens once that is complete."""

    def __init__(self, name: str, answer: _Answer, ends: list[int], skips_first: bool) -> None:
        self._name, self._answer, self._ends = name, answer, ends
        self.keeps_space = answer.keeps_space  # whether white space after a thought belongs to the content
        self.covers_thought = answer.covers_thought  # whether the constraint is about the thought too
        self._skipped = int(skips_first)  # a forced first token is no part of the text
        self._routes: Sequence[_Route] = ()
        self._cursors: dict[int, list[_Cursor]] = {}

    def prepare(self, prompt: Prompt) -> None:
        """Compiles what this prompt needs, so that the engine's step does not have to."""
        self._answer.routes(prompt)

    def _for_request(self) -> "ConstraintLogitsProcessor":
        own = copy.copy(self)
        own._routes, own._cursors = (), {}
        return own

    def _edit(self, hypothesis: Hypothesis, vocabulary: int) -> LogitEdit | None:
        if hypothesis.step < self._skipped:
            return None
        if hypothesis.row not in self._cursors:
            self._routes = self._routes or self._answer.routes(hypothesis.prompt)
            self._cursors[hypothesis.row] = [_Cursor(route.matcher.deep_copy()) for route in self._routes]
        tokens, allowed = hypothesis.ids[len(hypothesis.prompt.ids) + self._skipped :], 0
        # llguidance knows only the tokenizer's end token, and the call may have others.
        ends = bitmask(token for token in self._ends if token < vocabulary)
        banned = ends | 1 << self._answer.tokens.own_end
        for route, cursor in zip(self._routes, self._cursors[hypothesis.row], strict=True):
            if (not tokens or route.first >> tokens[0] & 1) and cursor.move_to(tokens):
                complete = cursor.matcher.is_accepting()
                own = int.from_bytes(cursor.matcher.compute_bitmask(), "little") & ~banned
                allowed |= (own if tokens else own & route.first) | (ends if complete else 0)
            if cursor.matcher.is_error():
                raise GenerationError(f"{self._name} cannot be followed: {brief(cursor.matcher.get_error())}")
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


def _grammar(name: str, value: Any) -> str:
    if name == "regex":
        return f"start: /{llguidance().regex_to_lark(value, '')}/" if value else 'start: ""'
    if name == "choices":
        quoted = (json.dumps(choice, ensure_ascii=False) for choice in checks.as_list(value))
        return f"start: CHOICE\nCHOICE: {' | '.join(quoted)}"
    schema = enforceable(json.loads(value) if isinstance(value, str) else value)
    if not isinstance(schema, dict):
        raise ValueError("it is no JSON object.")
    return "start: %json " + json.dumps(schema | {"x-guidance": _JSON_STYLE | schema.get("x-guidance", {})})


@functools.lru_cache(maxsize=32)
def _compiled(tokens: GrammarTokens, grammar: str) -> Any:
    library = llguidance()
    limits = library.LLParserLimits(verbose_errors=False)
    matcher = library.LLMatcher(tokens.index, grammar, log_level=0, limits=limits)
    # A warning tells of a part that would not be enforced.
    if problem := matcher.get_error() or " ".join(matcher.get_grammar_warnings()):
        raise ValueError(problem)
    return matcher
