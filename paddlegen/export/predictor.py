"""Paddle Inference, set up for a generation loop."""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.choice import cpu_threads
from paddlegen.backends.sampling import GREEDY, SamplingParams
from paddlegen.backends.static_graph import cause
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import CheckpointError, GenerationError, OptionError
from paddlegen.export.files import WEIGHTS, file_of
from paddlegen.export.native import library
from paddlegen.export.state import ALL_STEPS, GIVEN, RESUME, STEPS, TAKEN

_GARBAGE = "FLAGS_eager_delete_tensor_gb"


@contextlib.contextmanager
def _freeing_in_batches() -> Iterator[None]:
    """Makes Paddle free tensors in batches. By default it wakes a thread for each, a third of a small model's step."""
    if paddle.get_flags(_GARBAGE)[_GARBAGE]:
        yield
        return
    # The threshold is small: each block of the program has its own batch, where a tiny tensor still holds a whole page.
    paddle.set_flags({_GARBAGE: 0.0001})
    try:
        yield
    finally:
        paddle.set_flags({_GARBAGE: 0.0})


def program_inputs(prompts: Sequence[Prompt], sampling: SamplingParams = GREEDY) -> dict[str, Tensor]:
    rows = [(prompt.source or prompt).ids for prompt in prompts]
    ids, mask = np.zeros((2, len(rows), max(map(len, rows))), np.int64)
    for index, row in enumerate(rows):
        ids[index, : len(row)], mask[index, : len(row)] = row, 1
    inputs: dict[str, np.ndarray] = {
        "input_ids": ids,
        "attention_mask": mask,
        "max_new_tokens": np.array([prompt.limit for prompt in prompts], np.int64),
        "seed": np.array([prompt.seed for prompt in prompts], np.int64),
        "top_k": np.array([sampling.top_k], np.int64),
        "top_p": np.array([sampling.top_p], np.float32),
        "temperature": np.array([sampling.temperature], np.float32),
    }
    return {name: to_tensor(values) for name, values in inputs.items()}


class Predictor:
    """Runs one of an export's programs on Paddle's current device, one call at a time."""

    def __init__(self, prefix: Path, program: str, native: bool) -> None:
        config = paddle.inference.Config(str(file_of(prefix, program)), str(file_of(prefix, WEIGHTS)))
        config.disable_glog_info()
        # With oneDNN the loop runs at under half the speed.
        config.disable_onednn()
        # Paddle's idle threads would spin on the cores that the kernels need.
        config.set_cpu_math_library_num_threads(1 if native else cpu_threads())
        device, _, number = paddle.get_device().partition(":")
        if native and device != "cpu":
            raise OptionError(f"A native export runs on a CPU, but Paddle's current device is {paddle.get_device()}.")
        if native:
            library.load()
        if device == "gpu":
            config.enable_use_gpu(256, int(number))
        try:
            self._predictor = paddle.inference.create_predictor(config)
        except Exception as error:
            raise CheckpointError(f"Paddle {paddle.__version__} cannot load the program: {cause(error)}.") from error
        self._lock = threading.Lock()
        self._input_names, self._output_names = self._predictor.get_input_names(), self._predictor.get_output_names()
        self.takes_state = RESUME in self._input_names
        self._unused = to_tensor(np.zeros(1, np.int64))

    def __call__(self, inputs: Mapping[str, Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """The ids and scores of a whole run. Entries of `inputs` that the program does not take are ignored."""
        ids, scores, *_ = self._run(inputs, resume=False, steps=ALL_STEPS)
        return ids.numpy(), scores.numpy()

    def advance(self, inputs: Mapping[str, Tensor], state: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
        """The state after one step: the first, or the one after `state`, whose cache it overwrites."""
        outputs = self._run({**inputs, **{TAKEN + name: x for name, x in (state or {}).items()}}, bool(state), steps=1)
        named = zip(self._output_names, outputs, strict=True)
        return {name.removeprefix(GIVEN): x for name, x in named if name.startswith(GIVEN)}

    def _run(self, inputs: Mapping[str, Tensor], resume: bool, steps: int) -> list[Tensor]:
        inputs = {**inputs, RESUME: to_tensor(np.array([resume], np.int64)), STEPS: to_tensor(np.array([steps]))}
        with self._lock, _freeing_in_batches():
            try:
                # Tensors go in and out without a copy.
                return self._predictor.run([inputs.get(name, self._unused) for name in self._input_names])
            except Exception as error:
                raise GenerationError(f"The exported program failed: {cause(error)}.") from error
