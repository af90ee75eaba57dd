"""An export as the engine's runner, for what needs Python between steps: streams, stop strings, `LLM`, the server.

The program makes one step in each run, and gives its logits. The engine's search chooses from those, as for any model,
and the program's state is then overwritten with that choice.
"""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends.arrays import integers
from paddlegen.backends.base import Backend
from paddlegen.backends.choice import sampling_backend
from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.decoding.logits.chain import ProcessorChain
from paddlegen.decoding.logits.processors import VocabLimitLogitsProcessor
from paddlegen.decoding.logits.vocabulary import Vocabulary
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.sequence import Prompt, Runner, Sequence, TokenSpan
from paddlegen.engine.network import EngineNetwork
from paddlegen.errors import OptionError
from paddlegen.export import settings
from paddlegen.export.manifest import Manifest
from paddlegen.export.predictor import Predictor, program_inputs
from paddlegen.generation import intake
from paddlegen.generation.mixin import GenerationMixin
from paddlegen.parallel.mesh import Mesh


class _ExportConfig(NamedTuple):
    """The fields of a model's config that its export's manifest keeps."""

    vocab_size: int | None
    is_encoder_decoder: bool


@dataclass(frozen=True)
class _ExportNetwork:
    """An `EngineNetwork` without pools, since the program keeps its own cache. The backend only samples."""

    backend: Backend
    mesh: Mesh
    caches: dict[Any, Any] = field(default_factory=dict)
    states: dict[Any, Any] = field(default_factory=dict)
    long_after: None = None
    tower: None = None


class SteppedExport(GenerationMixin):
    """What `generate` and `LLM` need of a model. The export's options are its defaults."""

    def __init__(self, predictor: Predictor, manifest: Manifest, mesh: Mesh) -> None:
        self._predictor, self._manifest, self._mesh = predictor, manifest, mesh
        self.config = _ExportConfig(manifest.vocab_size, manifest.encoder_decoder)
        self.generation_config, self.context_length = GenerationConfig(**manifest.options), manifest.context_length
        self._exported_plan = SearchPlan(GenerationConfig(**manifest.options))
        self._network: EngineNetwork = _ExportNetwork(sampling_backend(), mesh)

    def to_static(self, path: str | os.PathLike[str], config: Any = None, kernels: str = "paddle") -> None:
        raise OptionError("An export cannot be exported again. Export the model that it came from.")

    @property
    def _obstacle(self) -> str | None:
        """Why the engine cannot run this export, if it cannot."""
        if self._manifest.format_version < 2:
            return "is of the first format: export the model again"
        if not self._predictor.takes_state:
            return "is of a Layer that does not take both attention_mask and position_ids"
        if self._manifest.own_processors and self._exported_plan.beams:
            return "has beams and logits_processors"
        return None

    def _require_steps(self, wanted: str) -> None:
        if self._obstacle:
            raise OptionError(f"{wanted} needs an export that runs step by step, but this one {self._obstacle}.")

    def _input_keywords(self) -> list[str]:
        return ["attention_mask"]

    def _read_plan(
        self, generation_config: Any, keywords: dict[str, Any], inputs: list[str], check: Any = None
    ) -> SearchPlan:
        settings.refuse_inputs(keywords)
        own_code = [name for name in settings.PROCESSOR_KEYWORDS if keywords.get(name) is not None]
        plan = intake.read_plan(self, generation_config, keywords, inputs, check)
        settings.refuse_unavailable(plan.config)
        if plan.beams and not self._exported_plan.beams:
            raise OptionError("num_beams needs an export that was written with num_beams, which can reorder its cache.")
        if self._manifest.own_processors:
            # The program has applied its processors. Only a grammar and the vocabulary limit come after those.
            settings.refuse_other_processors(self._exported_plan.config, plan.config, own_code)
            last = [
                x for x in plan.processors.processors if x is plan.constraint or type(x) is VocabLimitLogitsProcessor
            ]
            plan.processors = ProcessorChain(last, 0)
        return plan

    def _engine_mesh(self) -> Mesh:
        return self._mesh

    def _read_call(self, plan: SearchPlan, input_ids: Any, inputs: dict[str, Any]) -> intake.GenerateCall:
        return intake.read_call(self, plan, input_ids, inputs)

    def _runner(self, call: intake.GenerateCall, cache_of: Callable[[Any], Any]) -> tuple[Runner, None]:
        if self._manifest.own_processors and any(prompt.targets for prompt in call.prompts):
            raise OptionError("An export with logits_processors cannot score, since it gives only their logits.")
        # The program has rows for the export's own beams or samples. For more, it gets a prompt several times.
        copies = -(-call.plan.width // self._exported_plan.width)
        vocabulary = Vocabulary(self._network.backend, self._mesh)
        return _ExportRunner(self._predictor, vocabulary, copies, copies * self._exported_plan.width), None


class _ProgramBatch:
    """Prompts that began in one step, and the program's state for them. Each prompt has `rows` rows."""

    def __init__(self, predictor: Predictor, prompts: list[Prompt], copies: int, rows: int) -> None:
        self._predictor, self._rows = predictor, rows
        inputs = program_inputs([prompt for prompt in prompts for _ in range(copies)])
        self._state = predictor.advance(inputs)
        self._tokens = self._state["tokens"].numpy()[:, :-1]  # without the program's own choice
        self._inputs = program_inputs([Prompt(0, [0])])  # a resumed run reads no prompt

    @property
    def logits(self) -> Tensor:
        return self._state["logits"]

    def step(self, sequences: list[Sequence]) -> None:
        """Each sequence has one new token. Afterwards a prompt's sequence number i is in that prompt's row i."""
        rows = len(self._tokens)
        parents, new, ended = np.arange(rows), np.zeros((rows, 1), np.int64), np.ones((rows, 1), np.int64)
        for sequence in sequences:
            before = sequence.cache[1]
            row = before - before % self._rows + sequence.row
            parents[row], new[row], ended[row], sequence.cache = before, sequence.tokens[-1], 0, (self, row)
        self._tokens = np.hstack([self._tokens[parents], new])
        chosen = {"tokens": self._tokens, "search.history.tokens": self._tokens, "parents": parents, "reasons": ended}
        state = self._state | {name: integers(values) for name, values in chosen.items() if name in self._state}
        self._state = self._predictor.advance(self._inputs, state)


class _ExportRunner(Runner):
    """A sequence's `cache` is its batch and its row there."""

    cache = None

    def __init__(self, predictor: Predictor, vocabulary: Vocabulary, copies: int, rows: int) -> None:
        self._predictor, self.vocabulary, self._copies, self._rows = predictor, vocabulary, copies, rows

    def open(self, prompt: Prompt) -> Sequence:
        return Sequence(prompt, list(prompt.ids))

    def release(self, sequence: Sequence, reusable: bool = True) -> None:
        sequence.cache = None  # the last one frees its batch's state

    def forward(self, spans: list[TokenSpan]) -> tuple[None, Tensor]:
        members: dict[_ProgramBatch | None, list[Sequence]] = defaultdict(list)
        for sequence, _, _ in spans:
            members[sequence.cache and sequence.cache[0]].append(sequence)
        logits: list[Tensor] = []
        first_rows: dict[_ProgramBatch, int] = {}
        for batch, sequences in members.items():
            if batch is None:
                batch = _ProgramBatch(self._predictor, [each.prompt for each in sequences], self._copies, self._rows)
                for index, sequence in enumerate(sequences):
                    sequence.cache = batch, index * self._rows
            else:
                batch.step(sequences)
            first_rows[batch] = sum(map(len, logits))
            logits.append(batch.logits)
        rows = [first_rows[span.sequence.cache[0]] + span.sequence.cache[1] for span in spans]
        joined = logits[0] if len(logits) == 1 else paddle.concat(logits)
        return None, joined if rows == list(range(len(joined))) else paddle.gather(joined, integers(rows))
