"""Paddle Inference, set up for a generation loop."""

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import paddle

from paddlegen.backends.choice import cpu_threads
from paddlegen.backends.static_graph import cause
from paddlegen.errors import CheckpointError, GenerationError
from paddlegen.export.files import PROGRAM, WEIGHTS, file_of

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


class Predictor:
    """Runs on Paddle's current device, one call at a time."""

    def __init__(self, prefix: Path) -> None:
        config = paddle.inference.Config(str(file_of(prefix, PROGRAM)), str(file_of(prefix, WEIGHTS)))
        config.disable_glog_info()
        # With oneDNN the loop runs at under half the speed.
        config.disable_onednn()
        config.set_cpu_math_library_num_threads(cpu_threads())
        device, _, number = paddle.get_device().partition(":")
        if device == "gpu":
            config.enable_use_gpu(256, int(number))
        try:
            self._predictor = paddle.inference.create_predictor(config)
        except Exception as error:
            raise CheckpointError(f"Paddle {paddle.__version__} cannot load the program: {cause(error)}.") from error
        self._lock = threading.Lock()

    def __call__(self, inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        """Runs the program. Entries of `inputs` that it does not take are ignored."""
        with self._lock, _freeing_in_batches():
            for name in self._predictor.get_input_names():
                self._predictor.get_input_handle(name).copy_from_cpu(np.ascontiguousarray(inputs[name]))
            try:
                self._predictor.run()
            except Exception as error:
                raise GenerationError(f"The exported program failed: {cause(error)}.") from error
            return [
                self._predictor.get_output_handle(name).copy_to_cpu() for name in self._predictor.get_output_names()
            ]
