"""Runs an export, with the checks and the results of `generate`."""

import functools
import math
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from paddlegen.decoding.config import checks
from paddlegen.decoding.config.generation_config import OPTIONS, GenerationConfig
from paddlegen.decoding.output import GenerateOutput
from paddlegen.decoding.results import Done, Result, Token
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import GenerationError, ModelNotFoundError, OptionError
from paddlegen.export import files
from paddlegen.export.manifest import Manifest
from paddlegen.export.predictor import Predictor
from paddlegen.export.ranks import join_ranks
from paddlegen.export.settings import refuse_callbacks, refuse_changes
from paddlegen.export.tokenizer import read_tokenizer
from paddlegen.generation import intake
from paddlegen.generation.outputs import assemble
from paddlegen.parallel.mesh import SINGLE, Mesh
from paddlegen.text.tokenizer import Tokenizer


def is_export(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is the prefix of an export."""
    prefix = Path(os.path.expanduser(path))
    return any(os.path.isfile(files.file_of(each, files.MANIFEST)) for each in (prefix, files.rank_prefix(prefix, 0)))


class ExportedModel:
    """The program that `model.to_static(path)` wrote, on Paddle Inference."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        prefix, mesh = files.read_prefix(path), SINGLE
        if not files.file_of(prefix, files.MANIFEST).is_file():
            prefix, mesh = join_ranks(prefix)
        with mesh.together():
            self._open(prefix, mesh)

    def _open(self, prefix: Path, mesh: Mesh) -> None:
        self._prefix, self._mesh, self._manifest = prefix, mesh, Manifest.read(prefix)
        ranks, group = self._manifest.tensor_ranks, self._manifest.tensor_group
        if ranks != mesh.tensor.size:
            raise ModelNotFoundError(
                f"{prefix} is the program of one rank of {ranks}. Give the path that to_static got."
            )
        if ranks > 1 and group != mesh.tensor._group.id:
            raise OptionError(f"{prefix} was exported by a job that made its process groups in another order.")
        self._manifest.check_files(prefix)
        self._config = GenerationConfig(**self._manifest.options)
        self._predictor = Predictor(prefix)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The model's tokenizer, if it had one."""
        return read_tokenizer(self._prefix) if self._manifest.tokenizer else None

    def generate(
        self, input_ids: Any = None, generation_config: Any = None, *, attention_mask: Any = None, **keywords: Any
    ) -> Any:
        """As the model's `generate`. An option that was fixed at export is refused, unless it has that value."""
        with self._mesh.together():
            call = self._read_call(input_ids, attention_mask, generation_config, keywords)
            output = assemble(call, self._run(call))
        if isinstance(output, GenerateOutput):
            output.token_logprobs = output.beam_indices = None
        return output

    def _read_call(
        self, input_ids: Any, mask: Any, generation_config: Any, keywords: dict[str, Any]
    ) -> intake.GenerateCall:
        refuse_callbacks(keywords)
        keywords = {name: value for name, value in keywords.items() if value is not None or name in OPTIONS}
        for name in keywords.keys() & {*intake.INPUT_KEYWORDS, *intake.ENCODER_KEYWORDS}:
            raise OptionError(f"An exported program takes only input_ids and attention_mask, not {name}.")
        manifest = self._manifest
        config = SimpleNamespace(vocab_size=manifest.vocab_size, is_encoder_decoder=manifest.encoder_decoder)
        model = SimpleNamespace(config=config, generation_config=self._config, context_length=manifest.context_length)
        plan = intake.read_plan(model, generation_config, keywords, (), functools.partial(refuse_changes, self._config))
        return intake.read_call(model, plan, input_ids, {"attention_mask": mask})

    def _run(self, call: intake.GenerateCall) -> list[Done]:
        with self._mesh.together():
            intake.draw_seeds(call.plan, call.prompts)
            intake.agree_on_call(self._mesh, call)
            ids, scores = self._predictor(_program_inputs(call))
        config, rows = call.plan.config, zip(ids.tolist(), scores.ravel().tolist(), strict=True)
        return [
            Done([_result(prompt, *next(rows), config) for _ in range(config.num_return_sequences)], {})
            for prompt in call.prompts
        ]


def _program_inputs(call: intake.GenerateCall) -> dict[str, np.ndarray]:
    batch, sampling = call.batch, call.plan.sampling
    assert batch is not None
    return {
        "input_ids": batch.ids,
        "attention_mask": batch.real.astype(np.int64),
        "max_new_tokens": np.array([prompt.limit for prompt in call.prompts], np.int64),
        "seed": np.array([prompt.seed for prompt in call.prompts], np.int64),
        "top_k": np.array([sampling.top_k], np.int64),
        "top_p": np.array([sampling.top_p], np.float32),
        "temperature": np.array([sampling.temperature], np.float32),
    }


def _result(prompt: Prompt, tokens: list[int], score: float, config: GenerationConfig) -> Result:
    """One row's result. The program returns no lengths, so the row is cut at its first end token or at its limit."""
    if math.isnan(score):
        raise GenerationError(
            f"Prompt {prompt.index} has no token to go on with: every token is banned, or the logits hold NaN or "
            "infinity (exporting with remove_invalid_values=True mends those)."
        )
    tokens, reason = ([], "stop") if score == -math.inf else (tokens[: prompt.limit], "length")
    ends = checks.as_lists(config.eos_token_id)
    for length in range(1, len(tokens) + 1):
        if any(tokens[max(length - len(end), 0) : length] == end for end in ends):
            tokens, reason = tokens[:length], "eos"
            break
    return Result([Token(token, math.nan, {}) for token in tokens], reason, score)
