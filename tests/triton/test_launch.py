"""The host's side of a launch: Triton's real launcher over a stand-in for NVIDIA's driver, and the memory it takes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
from triton.backends.nvidia.driver import include_dirs

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.triton.backend import TritonBackend
from paddlegen.errors import OptionError
from tests.triton.compiling import Recorder
from tools.gpu_check.llama import SIZES, Llama


@pytest.mark.slow
@pytest.mark.parametrize("beside", ["nothing", "cpu torch"])
def test_the_driver_gets_the_arguments_on_each_gpu_and_captures_on_a_stream_of_its_own(beside, tmp_path, pytestconfig):
    source, library = Path(__file__).with_name("driver.c"), tmp_path / "libcuda.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-I", include_dirs[0], source, "-o", library], check=True)
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    variables |= dict.fromkeys(["LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH", "TRITON_CACHE_DIR"], str(tmp_path))
    command = [sys.executable, "-m", "tests.triton.launching", beside]
    result = subprocess.run(command, env=variables, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    launch = "3x2 on {}: 0x10000000000 0x20000000000 0x30000000000 9 0.5".format
    callers, own, graph, executable = "0xdef00000000", "0xabc00000005", "0xabc00000006", "0xabc00000007"
    assert result.stdout.splitlines() == [
        *[launch(callers)] * 2,
        *[f"capture {own}", launch(own), f"destroy {own}", f"destroy {graph}"],
        *[f"{executable} on {callers}", f"destroy {executable}"],
    ]


def test_graphs_for_longer_contexts_share_the_buffers_of_the_first():
    device, size = Recorder(), SIZES["tiny"]
    model = Llama(TritonBackend(device, "float32"), size, lambda *shape: np.zeros(shape, np.float32))
    sequence, shapes, empty = model.sequence(), [], device.empty
    device.empty = lambda shape, dtype: shapes.append(list(shape)) or empty(shape, dtype)
    made = []
    for added in (10, 1024, 2048):
        model.forward([sequence], [[1] * added])
        shapes.clear()
        model.forward([sequence], [[1]])
        made.append(shapes.count([1, size.vocabulary]))
    assert made == [2, 1, 1]  # each step's copy of the logits, and once the graphs' own


@pytest.mark.slow
def test_the_uploads_of_a_step_leak_nothing(triton_backend):
    def resident_bytes(uploads):
        for _ in range(uploads):
            device.write(device.upload(values), values)
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    device, values = triton_backend().device, np.arange(8)
    before = resident_bytes(100)
    assert resident_bytes(20_000) - before < 1 << 19
    assert device.upload(values[::2]).tolist() == [0, 2, 4, 6]


def test_a_model_refuses_to_run_after_the_current_device_has_changed(triton_backend, monkeypatch):
    ones = np.ones((2, 2), np.float32)
    linear, x = triton_backend().matrix([ones]).linear(), to_tensor(ones)
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:7")
    with pytest.raises(OptionError, match="current device is now gpu:7"):
        linear(x)
