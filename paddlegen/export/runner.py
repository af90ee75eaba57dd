"""Runs an export, with the checks and the results of `generate`."""

import functools
import math
import os
from pathlib import Path
from typing import Any

from paddlegen.decoding.config import checks
from paddlegen.decoding.config.generation_config import OPTIONS, GenerationConfig
from paddlegen.decoding.output import GenerateOutput
from paddlegen.decoding.results import Done, Result, Token
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import GenerationError, ModelNotFoundError, OptionError
from paddlegen.export import files, settings
from paddlegen.export.manifest import Manifest
from paddlegen.export.predictor import Predictor, program_inputs
from paddlegen.export.ranks import join_ranks
from paddlegen.export.stepping import SteppedExport
from paddlegen.export.tokenizer import read_tokenizer
from paddlegen.generation import intake
from paddlegen.generation.outputs import assemble
from paddlegen.parallel.mesh import Mesh
from paddlegen.text.tokenizer import Tokenizer


class ExportedModel:
    """The program that `model.to_static(path)` wrote, on Paddle Inference."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        prefix, mesh = join_ranks(files.read_prefix(path))
        with mesh.together():
            self._open(prefix, mesh)

    @classmethod
    def _on_mesh(cls, prefix: Path, mesh: Mesh) -> "ExportedModel":
        """Opens one rank's own files, for a job that has its mesh already."""
        exported = cls.__new__(cls)
        exported._open(prefix, mesh)
        return exported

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
        # The program that can be resumed also runs whole, so the weights are in memory once.
        program = files.STEPS_PROGRAM if files.STEPS_PROGRAM in self._manifest.crc32 else files.PROGRAM
        self._predictor = Predictor(prefix, program, self._manifest.kernels == "native")
        self._stepped = SteppedExport(self._predictor, self._manifest, mesh)

    @property
    def _only_runs_whole(self) -> bool:
        return self._stepped._obstacle is not None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer | None:
        """The model's tokenizer, if it had one."""
        return read_tokenizer(self._prefix) if self._manifest.tokenizer else None

    def generate(
        self, input_ids: Any = None, generation_config: Any = None, *, attention_mask: Any = None, **keywords: Any
    ) -> Any:
        """As the model's `generate`. An option that was fixed at export is refused, unless it has that value.

        With a streamer, stop strings or anything else that needs Python, the program is run one step at a time.
        """
        streamer = keywords.get("streamer")

        def read() -> intake.GenerateCall:
            return self._read_call(input_ids, attention_mask, generation_config, keywords)

        if streamer is None:
            with self._mesh.together():
                call = read()
                if not settings.needs_steps(call.plan.config, keywords):
                    return _without_steps(assemble(call, self._run(call)))
                return self._stepped._generate(lambda: call, assemble, None, None)
        return self._stepped._generate(read, assemble, streamer, None)

    def _read_call(
        self, input_ids: Any, mask: Any, generation_config: Any, keywords: dict[str, Any]
    ) -> intake.GenerateCall:
        settings.refuse_processors(keywords)
        given = {name: value for name, value in keywords.items() if value is not None or name in OPTIONS}
        given.pop("streamer", None)

        def check(asked: GenerationConfig) -> None:
            settings.refuse_changes(self._config, asked)
            for name in settings.needs_steps(asked, keywords):
                self._stepped._require_steps(name)

        if "tokenizer" not in given and self._manifest.tokenizer and settings.reads_text(given, generation_config):
            given["tokenizer"] = self.tokenizer
        plan = self._stepped._read_plan(generation_config, given, [], check)
        return self._stepped._read_call(plan, input_ids, {"attention_mask": mask})

    def _run(self, call: intake.GenerateCall) -> list[Done]:
        """Runs the whole loop in the program."""
        with self._mesh.together():
            intake.draw_seeds(call.plan, call.prompts)
            intake.agree_on_call(self._mesh, call)
            ids, scores = self._predictor(program_inputs(call.prompts, call.plan.sampling))
        config, rows = call.plan.config, zip(ids.tolist(), scores.ravel().tolist(), strict=True)
        return [
            Done([_result(prompt, *next(rows), config) for _ in range(config.num_return_sequences)], {})
            for prompt in call.prompts
        ]


def for_engine(export: Any, tokenizer: Any, unfit: dict[str, Any]) -> tuple[SteppedExport, Any]:
    """The model and the tokenizer for an `LLM`, from an `ExportedModel` or its path.

    `unfit` has the options of `LLM` that an export cannot take. One that is not None is refused.
    """
    for name in (name for name, value in unfit.items() if value is not None):
        raise OptionError(f"{name} does not apply to an export.")
    exported = export if isinstance(export, ExportedModel) else ExportedModel(export)
    exported._stepped._require_steps("LLM")
    if tokenizer is None and exported.tokenizer is None:
        raise OptionError("This export has no tokenizer: pass tokenizer= too.")
    return exported._stepped, exported.tokenizer if tokenizer is None else tokenizer


def _without_steps(output: Any) -> Any:
    """Clears the fields that describe single steps, which a whole run does not report."""
    if isinstance(output, GenerateOutput):
        output.token_logprobs = output.beam_indices = None
    return output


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
