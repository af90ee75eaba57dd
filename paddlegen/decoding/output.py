"""What `generate` returns under `return_dict_in_generate`."""

import dataclasses
from typing import Any

from paddle import Tensor


class Fields:
    """Lets a dataclass be read by name, and by position among the fields that are not None."""

    def keys(self) -> list[str]:
        return [field.name for field in dataclasses.fields(self) if getattr(self, field.name) is not None]  # type: ignore[arg-type]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self.keys())

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __getitem__(self, key: str | int | slice) -> Any:
        return vars(self)[key] if isinstance(key, str) else self.to_tuple()[key]


@dataclasses.dataclass
class GenerateOutput(Fields):
    """N is the prompts times `num_return_sequences`, and R the prompts times the search's rows for each."""

    sequences: Tensor  # [N, tokens]
    sequence_scores: Tensor  # [N, 1]
    finish_reasons: list[str]  # "eos", "stop", "length" or "time"
    lengths: list[int]  # new tokens, the end token included
    token_logprobs: Tensor  # [N, new tokens], 0 after a row's end
    top_token_ids: Tensor | None = None  # [N, new tokens, top_logprobs]
    top_logprobs: Tensor | None = None
    beam_indices: Tensor | None = None  # [N, new tokens]: which of the R rows a sequence was at each step, then -1
    # One entry for each step. A row that has ended holds zeros, and shorter rows are padded on the left.
    scores: tuple[Tensor, ...] | None = None  # [R, vocabulary], after the processors
    hidden_states: tuple[tuple[Tensor, ...], ...] | None = None  # each layer's [R, step's tokens, hidden]
    attentions: tuple[tuple[Tensor, ...], ...] | None = None  # each layer's [R, heads, step's tokens, all tokens]
