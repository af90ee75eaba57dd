"""Makes engine requests of text-level calls, with the defaults that text calls for."""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from paddlegen.decoding.config.checks import as_list, flag
from paddlegen.decoding.config.generation_config import MAX_LENGTHS, GenerationConfig
from paddlegen.decoding.config.precedence import model_defaults
from paddlegen.decoding.logits.grammar_tokens import GrammarTokens
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.sequence import Prompt
from paddlegen.engine.core import Engine
from paddlegen.engine.kv_cache import KVCache
from paddlegen.engine.request import EngineRequest
from paddlegen.errors import InputError, OptionError, UnknownOptionError
from paddlegen.generation import intake
from paddlegen.generation.inputs import check_fits, read_batch
from paddlegen.generation.scoring import ScoringCall, ScoringPlan
from paddlegen.images.picture import Picture
from paddlegen.text._chat_template import check_messages
from paddlegen.text.messages import has_calls
from paddlegen.text.prompts import PromptKind
from paddlegen.text.tools import ToolUse

LONGEST_BY_DEFAULT = 512
# The options that shape the tensors of `generate`. A text-level call fixes them.
_OUTPUT = {"trunc_input": True, "return_dict_in_generate": True} | dict.fromkeys(
    ("output_scores", "output_attentions", "output_hidden_states"), False
)
_TOOL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls")


class _PlanRecipe(NamedTuple):
    """What a plan is made from, in a form that can travel to other ranks."""

    keywords: dict[str, Any]
    kind: PromptKind
    grammar: str | None


# A call (if it generates, its number and recipe), whether it is streamed, and its prompts by their requests' ids.
_Described = tuple[tuple[int, _PlanRecipe] | ScoringCall, bool, dict[int, Prompt]]


@dataclass(eq=False)
class TextOptions:
    """The options of one call, which all its prompts share."""

    keywords: dict[str, Any]  # as `model.generate` takes them
    plan: SearchPlan
    kind: PromptKind = PromptKind.TEXT
    skip_special_tokens: bool = True
    tools: ToolUse | None = None
    grammar: str | None = None  # of the tool calls
    number: int = field(default_factory=itertools.count().__next__)  # names the call on all ranks

    @property
    def offers_tools(self) -> bool:
        return self.tools is not None and self.tools.active

    @property
    def is_chat(self) -> bool:
        return self.kind is not PromptKind.TEXT


class TextIntake:
    """A long-lived engine for a model and its tokenizer, and the way from text-level arguments to its requests."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        cache_bytes: int | None,
        batch_size: int,
        assistant: Any = None,
        tool_format: str | None = None,
    ) -> None:
        self._tool_format = tool_format
        self._model, self._tokenizer, self._assistant = model, tokenizer, assistant
        self._cache = KVCache(model._network)
        self._cache.limit(cache_bytes)
        self._draft_caches: weakref.WeakKeyDictionary[Any, KVCache] = weakref.WeakKeyDictionary()
        self._rebuilt: weakref.WeakValueDictionary[int, TextOptions] = weakref.WeakValueDictionary()
        self.engine = Engine(model._engine_mesh(), self._cache, batch_size)

    def options(self, given: Mapping[str, Any], chat: bool = False, variables: Mapping[str, Any] = {}) -> TextOptions:
        """Checks a call's keywords. With `chat` the prompts are conversations, whose template gets `variables`."""
        given, kind = dict(given), PromptKind.of(chat, bool(variables.get("continue_final_message")))
        tools = self._take_tools(given, kind, variables)
        skip = given.pop("skip_special_tokens", None)
        skip = skip is None or flag("skip_special_tokens", skip)
        for name in given.keys() & _OUTPUT:
            raise OptionError(f"{name} is about tensors, which only `llm.model.generate` returns.")
        if "tokenizer" in given:
            raise UnknownOptionError("There is no generation option 'tokenizer'. An LLM uses its own.")
        defaults = model_defaults(self._model)
        longest = intake.context_length(self._model) if chat else None
        added = default_length(given, defaults, longest) | default_strategy(given)
        added |= default_tokens(defaults, self._tokenizer)
        # None leaves a length or the strategy open, and switches any other option off.
        kept = {
            name: value for name, value in given.items() if value is not None or name not in ("do_sample", *MAX_LENGTHS)
        }
        grammar = tools.grammar(GrammarTokens.of(self._tokenizer).special_id) if tools and tools.active else None
        return self._planned(_PlanRecipe(_OUTPUT | added | kept, kind, grammar), skip, tools)

    def with_tools(
        self, tools: ToolUse | None, messages: Any, variables: Mapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """The messages and the template's variables that show the model its tools, and the calls that it has made."""
        if tools is None and "tools" not in variables and has_calls(messages):
            tools = self._tool_use(variables)
        if tools is None:
            return messages, dict(variables)
        messages, schemas = tools.prompt(check_messages(messages))
        return messages, {**variables, **({"tools": schemas} if schemas else {})}

    def requests(
        self,
        options: TextOptions,
        rows: Sequence[Any],
        streamed: bool = False,
        names: Sequence[str] | None = None,
        pictures: Sequence[Sequence[Picture]] = (),
    ) -> list[EngineRequest]:
        """A request for each prompt's ids in `rows`, with its `pictures`. A refusal names it by `names`."""
        prompts = []
        for index, ids in enumerate(rows):
            with naming(index, len(rows), names):
                prompts.append(self._prompt(options.plan, index, ids, pictures[index] if pictures else ()))
            if options.plan.constraint is not None:
                options.plan.constraint.prepare(prompts[index])
        intake.draw_seeds(options.plan, prompts)
        requests = self._requests(options, prompts, streamed)
        for index, request in enumerate(requests):
            with naming(index, len(rows), names):
                self.engine.scheduler.check(request)
        return requests

    def show(self, prompt: Prompt, pictures: Sequence[Picture]) -> None:
        """Puts the pictures in the places of the prompt's image tokens."""
        if pictures:
            self._model._show(prompt, pictures)

    def scoring_requests(
        self, rows: Sequence[tuple[list[int], list[list[int]]]], top_count: int, pictures: Sequence[Picture] = ()
    ) -> list[EngineRequest]:
        """A request for each row: a prompt's ids, and at most a batch of continuations. All show the `pictures`."""
        # With a length of its own, since the checkpoint's limit on generated texts could refuse the prompt.
        plan, prompts = self.options({"max_new_tokens": 1}).plan, []
        for index, (ids, targets) in enumerate(rows):
            prompt = self._prompt(plan, index, ids, pictures)
            read_batch(targets, None, vocabulary=intake.vocabulary_size(self._model), name="The continuations")
            prompt.targets, prompt.limit = targets, max(map(len, targets))
            # The last token is scored but never read, so it needs no position.
            check_fits(len(prompt.ids) + prompt.limit - 1, intake.context_length(self._model))
            prompts.append(prompt)
        requests = self._scoring_requests(ScoringCall(top_count), prompts)
        for request in requests:
            self.engine.scheduler.check(request)
        return requests

    def rebuild(self, described: _Described) -> list[EngineRequest]:
        """On another rank, the requests that `describe` was given."""
        call, streamed, prompts = described
        if isinstance(call, ScoringCall):
            requests = self._scoring_requests(call, list(prompts.values()))
        else:
            # A call may come in several parts, which must share one queue here as they do on rank 0.
            number, recipe = call
            self._rebuilt[number] = options = self._rebuilt.get(number) or self._planned(recipe)
            options.number = number
            requests = self._requests(options, list(prompts.values()), streamed)
        for request, request_id in zip(requests, prompts, strict=True):
            request.id = request_id
        return requests

    def _prompt(self, plan: SearchPlan, index: int, ids: Any, pictures: Sequence[Picture]) -> Prompt:
        # With a mask, since a prompt may hold the padding id.
        (prompt,) = self._model._read_call(plan, [ids], {"attention_mask": [[1] * len(ids)]}).prompts
        self.show(prompt, pictures)
        prompt.index = index
        return prompt

    def _take_tools(self, given: dict[str, Any], kind: PromptKind, variables: Mapping[str, Any]) -> ToolUse | None:
        """Takes the options about tools out of `given`."""
        options = {name: value for name in _TOOL_OPTIONS if (value := given.pop(name, None)) is not None}
        if not options:
            return None
        if kind is PromptKind.TEXT:
            raise OptionError(f"{next(iter(options))} goes only with messages.")
        if "tools" in variables:
            raise OptionError("Pass the tools either as tools= or in chat_template_kwargs, not as both.")
        tools = self._tool_use(variables, **options, json_schema=given.get("json_schema"))
        clashes = [name for name in ("regex", "choices") if given.get(name) is not None]
        clashes += ["continue_final_message"] * (kind is PromptKind.CONTINUED_CHAT)
        if tools.active and clashes:
            raise OptionError(f"{clashes[0]} does not go with tools, unless tool_choice is 'none'.")
        return tools

    def _tool_use(self, variables: Mapping[str, Any], tools: Any = None, **options: Any) -> ToolUse:
        template = variables.get("chat_template")
        return ToolUse(self._tokenizer, tools, **options, tool_format=self._tool_format, chat_template=template)

    def _planned(
        self, recipe: _PlanRecipe, skip_special_tokens: bool = True, tools: ToolUse | None = None
    ) -> TextOptions:
        keywords, kind, grammar = recipe
        arguments = keywords | {"tokenizer": self._tokenizer, intake.TEXT_LEVEL: {"kind": kind, "grammar": grammar}}
        plan = self._model._read_plan(None, dict(arguments), [])
        # The LLM's own draft model helps wherever it can, and steps aside where the call has no use for it.
        own_choice = "assistant_model" in keywords or plan.config.prompt_lookup_num_tokens
        if self._assistant is not None and plan.can_speculate and not own_choice:
            plan = self._model._read_plan(None, arguments | {"assistant_model": self._assistant}, [])
        return TextOptions(keywords, plan, kind, skip_special_tokens, tools, grammar)

    def _requests(self, options: TextOptions, prompts: list[Prompt], streamed: bool) -> list[EngineRequest]:
        plan, requests = options.plan, []
        # A user's Layer gets its prompts in fixed batches, each with a runner of its own.
        size = max(self.engine.scheduler.batch_size // plan.width, 1)
        for batch in (prompts[start : start + size] for start in range(0, len(prompts), size)):
            runner, proposer = self._model._runner(intake.GenerateCall(plan, batch), self._cache_of)
            requests += [EngineRequest(prompt, plan, runner, proposer, streamed, options) for prompt in batch]
        return requests

    def _scoring_requests(self, call: ScoringCall, prompts: list[Prompt]) -> list[EngineRequest]:
        requests = []
        for prompt in prompts:
            plan = ScoringPlan(len(prompt.targets or ()), call.top_count)
            runner, _ = self._model._runner(intake.GenerateCall(plan, [prompt]), self._cache_of)
            if runner.cache is not None:
                plan.span = self.engine.scheduler.longest_span
            requests.append(EngineRequest(prompt, plan, runner, None, False, call))
        return requests

    def _cache_of(self, draft: Any) -> KVCache:
        if draft is not None and draft not in self._draft_caches:
            cache = KVCache(draft._network)
            cache.keep_prefixes_beside(self._cache)
            self._draft_caches[draft] = cache
        return self._cache if draft is None else self._draft_caches[draft]


def describe(requests: Sequence[Any]) -> _Described:
    """One call's requests, in a form that can travel to other ranks."""
    call = requests[0].call
    call = call if isinstance(call, ScoringCall) else (call.number, _PlanRecipe(call.keywords, call.kind, call.grammar))
    return call, requests[0].streamed, {request.id: request.prompt for request in requests}


def default_length(
    given: Mapping[str, Any], checkpoint: GenerationConfig, longest: int | None = None
) -> dict[str, Any]:
    """`max_new_tokens`, unless the caller or the checkpoint has set a length."""
    limited = any(given.get(name) is not None or name in vars(checkpoint) for name in MAX_LENGTHS)
    return {} if limited else {"max_new_tokens": longest or LONGEST_BY_DEFAULT}


def default_strategy(given: Mapping[str, Any]) -> dict[str, Any]:
    """Switches sampling on for a caller who gave a temperature and no strategy."""
    names = ("temperature", "do_sample", "decode_strategy", "num_beams")
    asked = vars(GenerationConfig(**{name: given[name] for name in names if name in given}))
    samples = asked.get("temperature", 0) > 0 and "decode_strategy" not in asked and asked.get("num_beams", 1) == 1
    return {"do_sample": True} if samples else {}


def default_tokens(checkpoint: GenerationConfig, tokenizer: Any) -> dict[str, Any]:
    """Bans the ids that the tokenizer lacks, and adds its end token."""
    # Chat models are often published with the end of a turn known only to the tokenizer.
    ends, own = as_list(checkpoint.eos_token_id), tokenizer.eos_token_id
    return {"vocab_limit": len(tokenizer)} | ({} if own is None or own in ends else {"eos_token_id": [*ends, own]})


@contextlib.contextmanager
def naming(index: int, count: int, names: Sequence[str] | None = None) -> Iterator[None]:
    """Says which of several prompts a refusal is about."""
    try:
        yield
    except InputError as error:
        name = names[index] if names else f"Prompt {index}" * (count > 1)
        if not name:
            raise
        raise type(error)(f"{name}: {error}") from None
