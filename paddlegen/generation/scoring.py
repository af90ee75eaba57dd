"""Scores given continuations of a prompt in the engine's batch."""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.results import Result
from paddlegen.decoding.search.scoring import ScoringSearch
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import InputError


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


@dataclass(eq=False)
class ScoringCall:
    """What the scoring requests of one call share. Its identity names their queue in the scheduler."""

    top_count: int


class ScoringPlan(SearchPlan):
    """Scores a prompt's `width` targets. No option of the checkpoint applies, so the logits are the model's own."""

    span = 1  # the most tokens that a request reads in one step; a user's Layer gives the logits of only one

    def __init__(self, width: int, top_count: int) -> None:
        super().__init__(GenerationConfig())
        self.width, self.top_count = width, top_count

    def search(self, prompt: Prompt) -> Any:
        return ScoringSearch(self, prompt, self.span)


def scoring_rows(
    tokenizer: Any, ids: list[int], text: str | None, continuations: list[Any], batch_size: int, long_after: int | None
) -> tuple[list[tuple[list[int], list[list[int]]]], list[list[int]]]:
    """Each request's prompt and targets, and which continuations those are.

    `text` is the prompt's, unless the continuations are texts of their own, as answers are. Under longrope, texts on
    the two sides of `long_after` cannot share their prompt's cache.
    """
    targets, by_prompt = [], defaultdict(list)
    for index, given in enumerate(continuations):
        kept, own = len(ids), given
        if isinstance(given, str):
            kept, own = _tokenized(tokenizer, text, ids, given)
        elif not isinstance(given, list) or not all(isinstance(token, Integral) for token in given):
            raise InputError(f"A continuation is a text or a list of ids, not {given!r:.60}.")
        if not own:
            raise InputError(f"Continuation {index} is empty.")
        targets.append(own)
        by_prompt[kept, long_after is not None and kept + len(own) > long_after].append(index)
    groups = [
        (kept, own[at : at + batch_size])
        for (kept, _), own in by_prompt.items()
        for at in range(0, len(own), batch_size)
    ]
    return [(ids[:kept], [targets[index] for index in own]) for kept, own in groups], [own for _, own in groups]


def _tokenized(tokenizer: Any, prompt: str | None, prompt_ids: list[int], text: str) -> tuple[int, list[int]]:
    """How many of the prompt's tokens stay when `text` follows it, and the tokens after those.

    The two are tokenized together, as the model would have met them. A token that spans both, such as " Paris" after a
    prompt that ends in a space, belongs to the continuation.
    """
    whole = tokenizer.encode(prompt + text) if prompt and text else []
    kept = sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(prompt_ids, whole, strict=False)))
    if 0 < kept < len(whole):
        return kept, whole[kept:]
    # An answer is a text of its own. So is one that merges with the prompt's first token, which cannot be scored.
    return len(prompt_ids), tokenizer.encode(text, add_special_tokens=False)
