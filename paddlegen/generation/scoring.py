"""Scores given continuations of a prompt in the engine's batch."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.results import Result
from paddlegen.decoding.search.scoring import ScoringSearch
from paddlegen.decoding.sequence import Prompt


@dataclass(frozen=True)
class Score:
    """How likely the model finds one continuation."""

    logprob: float  # the sum over its tokens
    is_greedy: bool  # each token is the model's likeliest
    token_ids: list[int] = field(repr=False)
    token_logprobs: list[float] = field(repr=False)


def score_of(result: Result) -> Score:
    tokens = result.tokens
    is_greedy = all(token.id == next(iter(token.top)) for token in tokens)
    return Score(result.score, is_greedy, [token.id for token in tokens], [token.logprob for token in tokens])


class ScoringPlan(SearchPlan):
    """For a prompt with `width` targets. None of the checkpoint's options applies, so the logits are the model's own.

    `span` is the most tokens that a request reads in one step, which bounds the memory for their logits.
    """

    def __init__(self, width: int, top_count: int, span: int) -> None:
        super().__init__(GenerationConfig())
        self.width, self.top_count, self.span = width, top_count, span

    def search(self, prompt: Prompt) -> Any:
        return ScoringSearch(self, prompt, self.span)


def split_at_continuation(tokenizer: Any, prompt: str, prompt_ids: list[int], text: str) -> tuple[int, list[int]]:
    """How many of the prompt's tokens stay when `text` follows it, and the tokens after those.

    The two are tokenized together, as the model would have met them. A token that spans both, such as " Paris" after a
    prompt that ends in a space, belongs to the continuation.
    """
    whole = tokenizer.encode(prompt + text)
    kept = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(prompt_ids, whole, strict=False)))
    if 0 < kept < len(whole):
        return kept, whole[kept:]
    # A model cannot score the first token of all, and a tokenizer may drop a continuation of spaces.
    return len(prompt_ids), tokenizer.encode(text, add_special_tokens=False)
