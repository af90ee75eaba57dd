"""What goes into the engine, and what comes out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from paddlegen.generation.config import GenerationConfig
from paddlegen.generation.decoder import Prompt
from paddlegen.generation.request import Rules

RULE_OPTIONS = ("stopping_criteria", "logits_processors", "logits_processor", "prefix_allowed_tokens_fn")


@dataclass(eq=False)
class Options:
    """Those of one call, which all its prompts share."""

    keywords: dict[str, Any]  # as `model.generate` takes them
    config: GenerationConfig  # what they come to
    direct: bool  # only `model.generate` can honour them

    def rules(self, tokenizer: Any) -> Rules:
        extras = {name: self.keywords[name] for name in RULE_OPTIONS if name in self.keywords}
        return Rules(self.config, tokenizer=tokenizer, **extras)

    @property
    def width(self) -> int:
        """The most rows that a prompt has."""
        config = self.config
        return config.num_beams if config.decode_strategy == "beam_search" else config.num_return_sequences


@dataclass(eq=False)
class Order:
    """One checked prompt, with its limit and seed, in a form that can travel to other ranks."""

    prompt: Prompt
    options: Options
    continues: bool  # the new text goes on from the prompt's, and is not an answer to it
    streamed: bool = False

    @property
    def ids(self) -> list[int]:
        """The caller's, which in an encoder-decoder go to the encoder."""
        return (self.prompt.source or self.prompt).ids


class Token(NamedTuple):
    id: int
    logprob: float
    top: dict[int, float]  # the likeliest ids at its place, under `top_logprobs`


class Progress(NamedTuple):
    """A streamed order's newest token. None are promised: `Done` holds them all."""

    sample: int
    token: Token


class Sample(NamedTuple):
    tokens: list[Token]
    reason: str
    score: float


class Done(NamedTuple):
    samples: list[Sample]
    cached_tokens: int = 0


Event = Progress | Done | Exception


def _ignore(event: Event) -> None:
    """Only rank 0 has anyone to tell."""


@dataclass(eq=False)
class Task:
    """An order on its way. `deliver` runs between steps, and gets `Done` or an exception last."""

    order: Order
    deliver: Callable[[Event], None] = _ignore
    ticket: int = 0  # names it to the other ranks
    cancelled: bool = False
