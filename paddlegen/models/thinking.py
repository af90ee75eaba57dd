"""A decoder that thinks before each token, and then takes the thought back out of its cache."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.generation.decoder import Row
from paddlegen.generation.edits import token_ids
from paddlegen.generation.thoughts import ThoughtConfig
from paddlegen.hub import ModelFiles
from paddlegen.layers import Stack
from paddlegen.models.runner import Built, Runner
from paddlegen.ops import Draw, noise
from paddlegen.ops.arrays import integers, to_tensor

# In a row's tokens. The markers need no place in the vocabulary.
_START, _END = -2, -3
_MARKER_NAMES = ("<|startthought|>", "<|endthought|>")
_THOUGHT_STREAMS = 1 << 30  # apart from those of the spoken tokens


def marker_ids(config: Any, files: ModelFiles) -> list[int | None]:
    """What the checkpoint's config or tokenizer calls the two markers."""
    added: dict[str, Any] = {}
    if files.has("tokenizer.json"):
        added = {token["content"]: token["id"] for token in files.read_json("tokenizer.json").get("added_tokens", [])}
    if files.has("tokenizer_config.json"):
        listed = files.read_json("tokenizer_config.json").get("added_tokens_decoder", {})
        added |= {token["content"]: int(number) for number, token in listed.items()}
    if files.has("added_tokens.json"):
        added |= files.read_json("added_tokens.json")
    named = (getattr(config, name, None) for name in ("start_token_id", "end_token_id"))
    return [added.get(name) if own is None else own for name, own in zip(_MARKER_NAMES, named, strict=True)]


def thought_key(prompt: int, stream: int, spoken: Sequence[int]) -> tuple[int, ...]:
    return prompt, stream, len(spoken), hash(tuple(spoken))


class ThinkingRunner(Runner):
    def __init__(self, built: Built, config: ThoughtConfig, beams: bool, use_cache: bool) -> None:
        super().__init__(built, use_cache=use_cache)
        assert built.talk is not None
        # Beams think alike as long as they speak alike. Samples each have thoughts of their own, from the first on.
        self.shares_prompts = self._beams = beams
        self._config, self._talk = config, built.talk
        self._markers = to_tensor(built.talk.markers).astype(built.backend.dtype)
        self._banned = integers(
            [-1, *(token for token in (config.start_token_id, config.end_token_id) if token is not None)]
        )
        self.thoughts: dict[tuple[int, ...], list[int]] = {}

    def step(self, rows: Sequence[Row]) -> Tensor | None:
        n_ahead, lengths = self._config.n_ahead, [len(row.tokens) for row in rows]
        if n_ahead == 1:
            logits = super().step(rows)
            return None if logits is None else self._unmarked(logits)
        streams = [0 if self._beams else row.stream for row in rows]
        seeds = integers([[row.prompt.seed] for row in rows])
        keys = noise.row_keys(seeds, integers([[_THOUGHT_STREAMS + stream] for stream in streams]))
        spoken = lengths[0] - len(rows[0].prompt.ids)

        first = [_START, _END] if n_ahead == 3 else [_START]
        for row in rows:
            row.tokens += first
        states = self.hidden(rows, [1 + len(first)] * len(rows)).reshape([len(rows), 1 + len(first), -1])
        before, after = states[:, 0].contiguous(), states[:, -1].contiguous()
        for number in range(n_ahead - 3):
            tokens = None
            if self.mesh.is_last_stage:
                logits, how = self._unmarked(self.built.network.decoder.head(after)), Draw(self._config.temperature)
                tokens = self.vocabulary.draw(logits, how, keys, spoken * n_ahead + number)[0].numpy().ravel().tolist()
            for row, token in zip(rows, self.mesh.from_last_stage(tokens, "thought"), strict=True):
                row.tokens += [token, _END] if number == n_ahead - 4 else [token]
            after = self.hidden(rows, [1] * len(rows))
        for row, stream, length in zip(rows, streams, lengths, strict=True):
            key = thought_key(row.prompt.index, stream, row.tokens[length - spoken : length])
            self.thoughts[key] = row.tokens[length + 1 : -1]
            self.truncate(row, length)

        if not self.mesh.is_last_stage:
            return None
        head = self.built.network.decoder.head
        return self._unmarked(self._adjusted(self._talk(head.normalise(before), head.normalise(after), head)))

    def _unmarked(self, logits: Tensor) -> Tensor:
        marked = (token_ids(logits, self.vocabulary.offset).unsqueeze(1) == self._banned).any(1).unsqueeze(0)
        return logits.masked_fill(marked, -math.inf)

    def _lookup(self, stack: Stack, ids: np.ndarray) -> Tensor:
        x, marked = super()._lookup(stack, ids), np.flatnonzero(ids <= _START)
        if not marked.size:
            return x
        return paddle.scatter(x, integers(marked), paddle.gather(self._markers, integers(_START - ids[marked])))
