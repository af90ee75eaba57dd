"""What a caller asks to see of each step."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from paddle import Tensor

from paddlegen.generation.config import GenerationConfig
from paddlegen.generation.decoder import Row
from paddlegen.generation.inputs import as_array
from paddlegen.generation.vocabulary import Vocabulary

Place = tuple[int, int]  # a prompt, and one of its rows


class Note(NamedTuple):
    """One row at one step. What was not asked for is empty."""

    scores: list[np.ndarray]
    top: list[np.ndarray]  # log-probabilities and ids
    hidden_states: list[np.ndarray]
    attentions: list[np.ndarray]


class Recorder:
    def __init__(self, config: GenerationConfig, vocabulary: Vocabulary) -> None:
        self._config, self._vocabulary = config, vocabulary
        self.notes: dict[Place, list[Note]] = defaultdict(list)

    @classmethod
    def for_options(cls, config: GenerationConfig, vocabulary: Vocabulary) -> "Recorder | None":
        wanted = config.output_scores or config.top_logprobs or config.output_attentions or config.output_hidden_states
        return cls(config, vocabulary) if wanted and config.return_dict_in_generate else None

    def note(self, places: Sequence[Place], rows: Sequence[Row], scores: Tensor) -> None:
        config, vocabulary = self._config, self._vocabulary
        whole = [vocabulary.whole(scores).numpy()] if config.output_scores else []
        top = []
        if config.top_logprobs:
            values, ids = vocabulary.top_k(scores, min(config.top_logprobs, vocabulary.size(scores)))
            # Beam search's scores are log-probabilities already, and its penalties stay in them.
            values = values if config.decode_strategy == "beam_search" else values - vocabulary.logsumexp(scores)
            top = [values.numpy(), ids.numpy()]
        for index, (place, row) in enumerate(zip(places, rows, strict=True)):
            traces = ([as_array(x, "a trace") for x in trace] for trace in (row.hidden_states, row.attentions))
            self.notes[place].append(Note([x[index] for x in whole], [x[index] for x in top], *traces))
