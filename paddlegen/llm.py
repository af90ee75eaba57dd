"""Text in, text out, for any number of callers at once."""

import contextlib
import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from paddlegen.checkpoint.opening import FILE_OPTIONS
from paddlegen.decoding.config import checks
from paddlegen.decoding.results import Done
from paddlegen.engine import loops, replicas
from paddlegen.engine.request import EngineRequest
from paddlegen.errors import InputError, OptionError
from paddlegen.export.runner import ExportedModel, for_engine
from paddlegen.generation import intake
from paddlegen.generation.scoring import Score, ScoringPlan, score_of, scoring_rows
from paddlegen.generation.text_requests import TextIntake, TextOptions, describe, naming
from paddlegen.generation.transcript import Completion, Delta, Transcript
from paddlegen.hub import names_export
from paddlegen.images.auto import image_processor_of
from paddlegen.images.picture import Picture
from paddlegen.images.processing import ImageProcessor
from paddlegen.loading.auto import load_model
from paddlegen.modeling.base import Model
from paddlegen.text.auto import AutoTokenizer
from paddlegen.text.image_parts import read_images
from paddlegen.text.processor import Processor
from paddlegen.text.prompts import encode_chat, encode_text
from paddlegen.text.tools import ToolCall, format_named

__all__ = ["LLM", "Completion", "Score", "ToolCall"]


class _Default(int):
    """Tells the default of `cache_bytes`, which a GPU replaces, from the same number given by the caller."""


_CACHE_BYTES = _Default(2 << 30)


class LLM:
    """A model and its tokenizer behind a continuous-batching engine. Threads may share one.

    model: a folder, a hub name, a loaded model, or an export or its path.
    tokenizer: by default the model's own. For a model that reads pictures, it may be an `AutoProcessor`'s result.
    cache_bytes: the most memory for the cache, on each rank. None is 2 GiB, or a share of a GPU's free memory.
    batch_size: the most sequences in one step. Each beam and each sample is one.
    assistant_model: a smaller model, or its name, that drafts tokens for this one.
    parse_special_tokens: whether `<|im_end|>` and its like, in a user's or a tool's message, become control tokens.
    tool_format: the name of the format in which the model writes tool calls. By default its chat template tells.
    load_options: those of `from_pretrained`.
    """

    def __init__(
        self,
        model: Any,
        *,
        tokenizer: Any = None,
        cache_bytes: int | None = _CACHE_BYTES,
        batch_size: int = 64,
        assistant_model: Any = None,
        parse_special_tokens: bool = False,
        tool_format: str | None = None,
        **load_options: Any,
    ) -> None:
        if tool_format is not None:
            format_named(tool_format)
        default = cache_bytes is None or cache_bytes is _CACHE_BYTES
        cache_bytes = None if default else checks.positive_count("cache_bytes", cache_bytes)
        batch_size = checks.positive_count("batch_size", batch_size)
        self._parse_special_tokens = checks.flag("parse_special_tokens", parse_special_tokens)
        where = load_options.get("revision"), load_options.get("cache_dir")
        is_named_export = isinstance(model, str | os.PathLike) and names_export(os.fspath(model), *where)
        if is_named_export or isinstance(model, ExportedModel):
            unfit = load_options | {"cache_bytes": cache_bytes, "assistant_model": assistant_model}
            model, tokenizer = for_engine(model, tokenizer, unfit)
        elif isinstance(model, str | os.PathLike):
            hub_options = {name: load_options[name] for name in FILE_OPTIONS if name in load_options}
            tokenizer = AutoTokenizer.from_pretrained(model, **hub_options) if tokenizer is None else tokenizer
            model = load_model(model, **load_options)
        elif not isinstance(model, Model):
            raise OptionError(f"LLM takes a folder, a hub name or a paddlegen model, not a {type(model).__name__}.")
        elif tokenizer is None:
            raise OptionError("A loaded model needs its tokenizer: pass tokenizer= too.")
        elif load_options:
            raise OptionError(f"The model is loaded already, so {', '.join(load_options)} cannot take effect.")
        if isinstance(assistant_model, str | os.PathLike):
            assistant_model = load_model(assistant_model, **_for_assistant(load_options))
        self._image_processor = _image_processor(model, tokenizer)
        tokenizer = tokenizer.tokenizer if isinstance(tokenizer, Processor) else tokenizer
        self.model, self.tokenizer = model, tokenizer
        self._intake = TextIntake(model, tokenizer, cache_bytes, batch_size, assistant_model, tool_format)
        self._engine, self._mesh = self._intake.engine, model._mesh
        self._start_loop(lockstep=self._mesh.world.size > 1)

    def generate(self, prompts: Any, **options: Any) -> Any:
        """Continues a prompt, which is a text or a list of ids, or each prompt of a list.

        A prompt gives a `Completion`. A list of prompts, or `num_return_sequences` above 1, gives a list of them.
        `options` are those of `model.generate`, and `skip_special_tokens`.
        """
        prompts = _listed(prompts)
        alone = _is_one(prompts)
        return self._complete([prompts] if alone else prompts, False, options, alone)

    def chat(self, messages: Any, **options: Any) -> Any:
        """Answers a list of messages, or each of several lists. `chat_template_kwargs` go to the chat template.

        `tools` are JSON schemas or Python functions, with `tool_choice` and `parallel_tool_calls` as in OpenAI's API.
        A message's parts may be images, and `mm_processor_kwargs` are options of the model's image processor.
        """
        messages = _listed(messages)
        alone = not (isinstance(messages, list) and messages and isinstance(messages[0], list | tuple))
        return self._complete([messages] if alone else messages, True, options, alone)

    def stream(self, prompt: Any, **options: Any) -> Generator[str, None, None]:
        """Yields the text for one prompt or list of messages as it is made. Closing the generator stops it."""
        prompt = _listed(prompt)
        requests = self._requests([prompt], _is_chat(prompt), options, streamed=True)
        if requests[0].plan.config.num_return_sequences > 1:
            raise OptionError("stream yields one text, so it does not go with num_return_sequences above 1.")
        return (delta.text for _, deltas, _ in self._run(requests) for delta in deltas if delta.text)

    def score(self, prompt: Any, continuations: Any, *, chat_template_kwargs: Mapping[str, Any] | None = None) -> Any:
        """How likely each continuation is after the prompt, which is computed once.

        The prompt is a text, a list of ids, or a list of messages that the continuations answer. A continuation is a
        text or a list of ids. One gives a `Score`, and a list of them gives a list.
        """
        prompt, continuations = _listed(prompt), _listed(continuations)
        alone = _is_one(continuations)
        groups: list[list[int]] = []  # each request's continuations

        def make() -> tuple[intake.GenerateCall, list[EngineRequest]]:
            variables = _variables(chat_template_kwargs, _is_chat(prompt))
            ids, pictures = self._encode_chat(prompt, variables) if _is_chat(prompt) else (self._ids_of(prompt), [])
            text = prompt if isinstance(prompt, str) and not self.model.config.is_encoder_decoder else None
            given = [continuations] if alone else list(map(_listed, continuations))
            batch_size, long_after = self._engine.scheduler.batch_size, self.model._network.long_after
            rows, groups[:] = scoring_rows(self.tokenizer, ids, text, given, batch_size, long_after)
            requests = self._intake.scoring_requests(rows, top_count=1, pictures=pictures)
            return intake.GenerateCall(ScoringPlan(1, 1), [request.prompt for request in requests]), requests

        scores: dict[int, Score] = {}
        with contextlib.closing(self._loop.run(self._agreed(make))) as events:
            for index, done in events:
                assert isinstance(done, Done)
                scores |= dict(zip(groups[index], map(score_of, done.results), strict=True))
        return scores[0] if alone else [scores[index] for index in range(len(scores))]

    def close(self) -> None:
        """Ends the engine's thread, and with it all requests. That also happens when the LLM is collected."""
        self._finalizer()

    def _start_loop(self, lockstep: bool) -> None:
        engine, mesh = self._engine, self._mesh
        background = replicas.RoutingLoop if mesh.data.size > 1 else loops.BackgroundLoop
        self._loop = loops.LockstepLoop(engine, mesh) if lockstep else background(engine, mesh, describe)
        # At exit too: a thread that is inside Paddle while the interpreter shuts down aborts the process.
        self._finalizer = weakref.finalize(self, self._loop.close)

    def _lead(self) -> None:
        """From now on only this rank, the first, makes calls. The others must be in `_follow`."""
        if self._mesh.world.size > 1:
            self._start_loop(lockstep=False)

    def _follow(self) -> None:
        """Returns when the first rank closes its LLM."""
        if self._mesh.rank in self._mesh.replica_leaders:
            replicas.serve_replica(self._engine, self._mesh, describe, self._intake.rebuild)
        else:
            loops.follow(self._engine, self._engine.leave_replicas(), self._intake.rebuild)

    def _requests(
        self, prompts: Sequence[Any], chat: bool, given: dict[str, Any], streamed: bool = False
    ) -> list[EngineRequest]:
        def make() -> tuple[intake.GenerateCall, list[EngineRequest]]:
            variables = _variables(given.pop("chat_template_kwargs", None), chat)
            processor = self._images_with(given.pop("mm_processor_kwargs", None), chat)
            options, rows = self._intake.options(given, chat, variables), []
            for index, prompt in enumerate(map(_listed, prompts)):
                with naming(index, len(prompts)):
                    rows.append(
                        self._encode_chat(prompt, variables, options, processor) if chat else (self._ids_of(prompt), [])
                    )
            ids, pictures = [row[0] for row in rows], [row[1] for row in rows]
            requests = self._intake.requests(options, ids, streamed, pictures=pictures)
            return intake.GenerateCall(options.plan, [request.prompt for request in requests]), requests

        return self._agreed(make)

    def _agreed(self, make: Callable[[], tuple[intake.GenerateCall, list[EngineRequest]]]) -> list[EngineRequest]:
        """The requests that `make` gives, if they are the same on all ranks."""
        return self._loop.prepare(make, lambda made: intake.agree_on_call(self._mesh, made[0]))[1]

    def _images_with(self, options: Any, chat: bool) -> ImageProcessor | None:
        """The image processor under a call's `mm_processor_kwargs`."""
        if options and not (chat and self._image_processor):
            raise OptionError("mm_processor_kwargs goes only with messages, to a model that reads pictures.")
        return self._image_processor and self._image_processor.with_options(options)

    def _encode_chat(
        self,
        messages: Any,
        variables: Mapping[str, Any],
        options: TextOptions | None = None,
        processor: ImageProcessor | None = None,
    ) -> tuple[list[int], list[Picture]]:
        images = None
        if self.model._network.tower is not None:
            messages, images = read_images(messages, processor or self._image_processor, self.model.context_length)
        messages, variables = self._intake.with_tools(options.tools if options else None, messages, variables)
        parses = self._parse_special_tokens
        ids = encode_chat(self.tokenizer, messages, variables, parse_special_tokens=parses, images=images)
        return ids, images.pictures if images else []

    def _ids_of(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return encode_text(self.tokenizer, prompt)
        if not isinstance(prompt, list) or not all(isinstance(token, Integral) for token in prompt):
            raise InputError(f"A prompt is a text or a list of ids, not {prompt!r:.60}. Messages go to `chat`.")
        return prompt

    def _run(
        self, requests: Sequence[EngineRequest]
    ) -> Generator[tuple[int, list[Delta], list[Completion]], None, None]:
        """At each event: its request's index, the new text, and the completions if the request has ended."""
        transcripts: dict[int, Transcript] = {}
        with contextlib.closing(self._loop.run(requests)) as events:
            for index, event in events:
                transcript = transcripts.pop(index, None) or Transcript(requests[index], self.tokenizer)
                deltas = transcript.read(event)
                if not transcript.completions:
                    transcripts[index] = transcript
                yield index, deltas, transcript.completions

    def _complete(self, prompts: Sequence[Any], chat: bool, options: dict[str, Any], alone: bool) -> Any:
        events = self._run(self._requests(prompts, chat, options))
        finished = {index: completions for index, _, completions in events}
        results = [completion for index in range(len(prompts)) for completion in finished[index]]
        return results[0] if alone and len(results) == 1 else results


def _image_processor(model: Model, tokenizer: Any) -> ImageProcessor | None:
    """The image processor of the given `Processor`, or else of the files that the model was loaded from."""
    if model._network.tower is None:
        return None
    if isinstance(tokenizer, Processor):
        return tokenizer.image_processor
    return None if model._files is None else image_processor_of(model._files)


def _for_assistant(load_options: Mapping[str, Any]) -> dict[str, Any]:
    """An assistant is loaded like its model, but from a place of its own, and whole on each rank."""
    return {
        name: value
        for name, value in load_options.items()
        if name not in ("revision", "subfolder", "gguf_file", "adapter", "parallel", "config")
    }


def _variables(given: Any, chat: bool) -> Mapping[str, Any]:
    if given is not None and not (chat and isinstance(given, Mapping)):
        raise OptionError("chat_template_kwargs must be a dict, and goes only with messages.")
    return given or {}


def _is_one(value: Any) -> bool:
    """Whether this is one text or one list of ids, as opposed to a list of those."""
    return not isinstance(value, list) or (bool(value) and isinstance(value[0], Integral))


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list) and bool(prompt) and (isinstance(prompt[0], Mapping) or hasattr(prompt[0], "role"))


def _listed(value: Any) -> Any:
    """Arrays, tensors, tuples and generators as lists."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else value
