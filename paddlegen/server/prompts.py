"""Turns a request's body into engine requests, or only into tokens. That is slow, so it runs in worker threads."""

from typing import Any

from paddlegen.backends import modes
from paddlegen.decoding.config.checks import as_lists
from paddlegen.decoding.config.precedence import model_defaults
from paddlegen.engine.request import EngineRequest
from paddlegen.errors import ContextLengthError
from paddlegen.generation.text_requests import default_tokens
from paddlegen.llm import LLM
from paddlegen.server.echo import Echo
from paddlegen.server.errors import Refusal
from paddlegen.server.exchange import LongObject
from paddlegen.server.fields import Body, ChatBody, Detokenize, TextBody, TokenizeChat, TokenizeText
from paddlegen.server.template import Template
from paddlegen.server.validation import read_json
from paddlegen.text.incremental import IncrementalDecoder
from paddlegen.text.reasoning import Style

_SLICE = 32 << 10  # characters that are encoded at once, or tokens that are decoded
_MOST_ECHOED = 1 << 18  # tokens, whose log-probabilities stay in memory until the answer is sent
_CUT_TOKENS = 128  # far more than a cut between two slices can add


class Prompts:
    def __init__(self, llm: LLM) -> None:
        self._llm, self._tokenizer, self._context = llm, llm.tokenizer, llm.model.context_length
        self._template, self._thought_end = Template(llm.tokenizer), Style.of(llm.tokenizer).thought.close
        self._reads_images = llm.model._network.tower is not None
        defaults = model_defaults(llm.model)
        self._own_ends = as_lists(default_tokens(defaults, llm.tokenizer).get("eos_token_id", defaults.eos_token_id))

    def requests(self, body: Body) -> list[EngineRequest]:
        options = body.options() | self._end_tokens(body)
        if isinstance(body, ChatBody):
            options |= body.tool_options() | {"chat_template_kwargs": self._template.variables(body)}
            options["mm_processor_kwargs"] = body.mm_processor_kwargs
            return self._llm._requests([self._messages(body)], True, options, bool(body.stream))
        assert isinstance(body, TextBody)
        prompts = [self._text_prompt(prompt, body.add_special_tokens is not False) for prompt in body.prompt]
        return self._llm._requests(prompts, False, options, bool(body.stream))

    def echo(self, body: Body, requests: list[EngineRequest]) -> Echo | None:
        if not (isinstance(body, TextBody) and body.echo):
            return None
        if self._llm.model.config.is_encoder_decoder:
            raise Refusal("An encoder-decoder does not continue its prompt, so it cannot echo it.", "echo")
        prompts = [request.prompt.ids for request in requests]
        if sum(map(len, prompts)) * (body.n or 1) > _MOST_ECHOED:
            raise Refusal(f"With echo, the prompts' tokens times n may come to {_MOST_ECHOED} at most.", "echo")
        rows = [(ids[:1], [ids[1:]]) for ids in prompts if len(ids) > 1 and body.logprobs is not None]
        with modes.eager():
            scoring = self._llm._intake.scoring_requests(rows, body.logprobs or 0)
        return Echo(self._tokenizer, body.prompt, prompts, scoring)

    def tokenize(self, data: bytes) -> LongObject:
        value = read_json(data)
        body = (TokenizeChat if isinstance(value, dict) and "messages" in value else TokenizeText).checked(value)
        if isinstance(body, TokenizeChat):
            variables = self._template.variables(body)
            options = self._llm._intake.options(body.tool_options(), True, variables) if body.tools else None
            images = self._llm._images_with(body.mm_processor_kwargs, chat=True)
            ids, _ = self._llm._encode_chat(body.plain_messages(self._reads_images), variables, options, images)
        else:
            ids = self._tokenizer.encode(body.prompt, add_special_tokens=body.add_special_tokens)
        names = self._tokenizer.convert_ids_to_tokens(ids) if body.return_token_strs else None
        return LongObject(count=len(ids), max_model_len=self._context, tokens=ids, token_strs=names)

    def detokenize(self, data: bytes) -> dict[str, str]:
        ids = Detokenize.checked(read_json(data)).tokens
        self._check_ids(ids, "tokens")
        # In slices, since decoding holds the GIL.
        decoder = IncrementalDecoder(self._tokenizer, skip_special_tokens=False)
        texts = [decoder.push(ids[start : start + _SLICE]) for start in range(0, len(ids), _SLICE)]
        return {"prompt": "".join([*texts, decoder.flush()])}

    def tokenizer_info(self) -> dict[str, Any]:
        tokenizer = self._tokenizer
        return {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **dict.fromkeys(("bos_token", "eos_token", "pad_token")),
            **tokenizer.special_tokens_map,
            "chat_template": tokenizer.chat_template,
        }

    def _end_tokens(self, body: Body) -> dict[str, Any]:
        if not (body.ignore_eos or body.stop_token_ids):
            return {}
        self._check_ids(added := body.stop_token_ids or [], "stop_token_ids")
        ends = [] if body.ignore_eos else self._own_ends
        return {"eos_token_id": [*ends, *([token] for token in added)] or None}

    def _check_ids(self, ids: list[int], field: str) -> None:
        if (highest := max(ids, default=0)) >= (size := len(self._tokenizer)):
            raise Refusal(f"{field} holds the id {highest}, which is outside the vocabulary of {size} tokens.", field)

    def _messages(self, body: ChatBody) -> list[dict[str, Any]]:
        self._check_length(len(body.messages))
        messages = body.plain_messages(self._reads_images)
        self._check_text("\n".join(_without_thought(message, self._thought_end) for message in messages))
        return messages

    def _text_prompt(self, prompt: str | list[int], add_special_tokens: bool) -> str | list[int]:
        if isinstance(prompt, list):
            self._check_length(len(prompt))
            return prompt
        self._check_text(prompt)
        return prompt if add_special_tokens else self._tokenizer.encode(prompt, add_special_tokens=False)

    def _check_text(self, text: str) -> None:
        """Refuses a text that is clearly too long, having encoded little more of it than fills the context."""
        if self._context is None or len(text) <= max(self._context, _SLICE):
            return
        least = 0
        for start in range(0, len(text), _SLICE):
            least += len(self._tokenizer.encode(text[start : start + _SLICE], add_special_tokens=False)) - _CUT_TOKENS
            self._check_length(least)

    def _check_length(self, least: int) -> None:
        if self._context is not None and least > self._context:
            raise ContextLengthError(
                f"A prompt of at least {least} tokens does not fit the model's context of {self._context}."
            )


def _without_thought(message: dict[str, Any], mark: str) -> str:
    """A message's text without what a template may drop from it."""
    content = message["content"]
    parts = content if isinstance(content, list) else []
    text = content if isinstance(content, str) else "".join(part.get("text", "") for part in parts)
    return text.rpartition(mark)[2] if message["role"] == "assistant" else text
