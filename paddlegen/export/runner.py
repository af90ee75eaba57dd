"""Runs an export, with the checks and the results of `generate`."""

import functools
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from paddlegen.errors import GenerationError, ModelNotFoundError, OptionError, UnknownOptionError, suggestion
from paddlegen.export import files
from paddlegen.export.manifest import Manifest
from paddlegen.export.predictor import Predictor
from paddlegen.export.ranks import join_ranks
from paddlegen.export.settings import refuse_callbacks, refuse_changes
from paddlegen.export.tokenizer import read_tokenizer
from paddlegen.generation import checks, options
from paddlegen.generation.config import ALIASES, OPTIONS, GenerationConfig
from paddlegen.generation.decoder import Prompt
from paddlegen.generation.outputs import GenerateOutput, assemble
from paddlegen.generation.request import ENCODER_KEYWORDS, INPUT_KEYWORDS, Request, Rules, read_causal, read_seq2seq
from paddlegen.generation.search import Result
from paddlegen.generation.stops import Reason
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
            request = self._read_request(input_ids, attention_mask, generation_config, keywords)
            self._mesh.agree(request.facts)
            inputs = _program_inputs(request)
            # Unseeded, each rank has drawn seeds of its own.
            inputs["seed"] = self._mesh.world.broadcast_object(inputs["seed"])
            ids, scores = self._predictor(inputs)
        config = request.rules.config
        results = [
            _result(request.prompts[row // config.num_return_sequences], row, tokens, score, config)
            for row, (tokens, (score,)) in enumerate(zip(ids.tolist(), scores.tolist(), strict=True))
        ]
        output = assemble(request, results, {})
        if isinstance(output, GenerateOutput):
            output.token_logprobs = output.beam_indices = None
        return output

    def _read_request(self, input_ids: Any, mask: Any, generation_config: Any, keywords: dict[str, Any]) -> Request:
        chosen = {name: keywords.pop(name) for name in list(keywords) if name in OPTIONS or name in ALIASES}
        keywords.pop("tokenizer", None)  # it serves only options that are refused below
        refuse_callbacks(keywords)
        for name in (name for name, value in keywords.items() if value is not None):
            if name in (*INPUT_KEYWORDS, *ENCODER_KEYWORDS):
                raise OptionError(f"An exported program takes only input_ids and attention_mask, not {name}.")
            raise UnknownOptionError(f"generate has no option {name!r}.{suggestion(name, [*OPTIONS, *INPUT_KEYWORDS])}")
        config = options.resolve(self._config, generation_config, chosen)
        refuse_changes(self._config, config)
        read = read_seq2seq if self._manifest.encoder_decoder else read_causal
        request = read(Rules(config), input_ids, {"attention_mask": mask}, self._manifest.vocab_size)
        request.rules.admit(request.prompts, self._manifest.context_length)
        return request


def _program_inputs(request: Request) -> dict[str, np.ndarray]:
    batch, draw = request.source or request.batch, request.rules.draw
    return {
        "input_ids": batch.ids,
        "attention_mask": batch.real.astype(np.int64),
        "max_new_tokens": np.array([prompt.limit for prompt in request.prompts], np.int64),
        "seed": np.array([prompt.seed for prompt in request.prompts], np.int64),
        "top_k": np.array([draw.top_k], np.int64),
        "top_p": np.array([draw.top_p], np.float32),
        "temperature": np.array([draw.temperature], np.float32),
    }


def _result(prompt: Prompt, row: int, tokens: list[int], score: float, config: GenerationConfig) -> Result:
    """The program gives no lengths, but a row ends at its first end token or at its limit."""
    if math.isnan(score):
        raise GenerationError(
            f"Prompt {prompt.index} has no token to go on with: every token is banned, or the logits hold NaN or "
            "infinity (exporting with remove_invalid_values=True mends those)."
        )
    tokens, reason = ([], Reason.STOP) if score == -math.inf else (tokens[: prompt.limit], Reason.LENGTH)
    ends = [checks.as_list(ids) for ids in checks.as_list(config.eos_token_id)]
    for length in range(1, len(tokens) + 1):
        if any(tokens[max(length - len(end), 0) : length] == end for end in ends):
            tokens, reason = tokens[:length], Reason.EOS
            break
    return Result(prompt.index, row % config.num_return_sequences, tokens, [], score, reason, [])
