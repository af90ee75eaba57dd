"""Prints a line about each kernel that the layers of real models launch, compiled for the given capability."""

import functools
import io
import json
import re
import sys
from contextlib import redirect_stdout
from types import SimpleNamespace

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from paddlegen.backends.attention import AttentionSpec, CacheShape, CacheSpec, ForwardBatch, Rope
from paddlegen.backends.dtypes import DTYPES
from paddlegen.backends.operations import Attention, Gate, Routing, SelectColumns, SoftCap
from paddlegen.backends.sampling import EditKind, LogitEdit, SamplerRow
from paddlegen.backends.triton.backend import TritonBackend
from paddlegen.backends.triton.device import Device
from paddlegen.backends.triton.launch import Pointer
from paddlegen.cache import BlockPool, BlockTable
from tools.gpu_check.llama import SIZES, Llama
from tools.gpu_check.weights import LAYOUTS, random_weight


class Recorder(Device):
    """Has no memory, and keeps the launches."""

    def __init__(self):
        self.launches = []

    def empty(self, shape, dtype):
        return SimpleNamespace(shape=list(shape), dtype=dtype)

    def upload(self, values):
        return self.empty(values.shape, "bfloat16" if values.dtype == np.uint16 else values.dtype.name)

    def write(self, array, values):
        pass

    def download(self, array):
        return np.zeros(array.shape)

    def dense(self, array):
        return array

    def pointer(self, array):
        return Pointer(0, array.dtype)

    def stream(self):
        return 0

    def capture(self, launches):
        return lambda: None

    def run(self, launches):
        self.launches += launches


def launches():
    device = Recorder()
    for cache_dtype in (None, "int8", "float16"):
        backend = TritonBackend(device, "bfloat16", cache_dtype=cache_dtype)
        model = Llama(backend, SIZES["8B"]._replace(layers=1), lambda *shape: np.zeros(shape, DTYPES["bfloat16"]))
        first = model.sequence()
        model.forward([first], [[1] * 1000])
        model.forward([first], [[1] * 60])
        logits = model.forward([first, first.fork()], [[1], [1]])
        backend.sample(logits, [SamplerRow(0, [LogitEdit(EditKind.LIMIT, [5])])])
        backend.sample(logits, [SamplerRow(0)])
    for name in ("Q4_0", "Q4_K", "Q6_K", "int8"):
        launch_quantized(backend, LAYOUTS[name], [2, 60, 1000])
    launch_quantized(backend, LAYOUTS["GPTQ"], [2])
    backend = TritonBackend(device, "bfloat16")
    launch_experts(backend, None, [2, 8192])
    launch_experts(backend, LAYOUTS["Q6_K"], [8192])
    launch_experts(backend, LAYOUTS["GPTQ"], [2])
    launch_other_layers(backend)
    return device.launches


def launch_experts(backend, layout, counts):
    """Qwen3.5's largest mixture. The down projection is left out: it is the gated one's kernel with less to do."""
    count, top_k, width, inner = 512, 10, 4096, 1024

    def weight(*shape):
        return random_weight(np.random.default_rng(0), layout, *shape) if layout else np.zeros(shape, np.uint16)

    up, down = backend.matrix([weight(inner, width)] * 2, gated=True), backend.matrix([weight(width, inner)])
    experts, empty = backend.experts([up] * count, [down] * count, "silu", top_k), backend.device.empty
    experts.down_layouts.clear()
    for rows in counts:
        x = empty([rows, width], backend.dtype)
        experts(x, backend.route(Routing(count, top_k), None)(empty([rows, count], "float32")), x)


def launch_other_layers(backend):
    """PaddleOCR-VL's, Gemma 2's and Phi-3's attention, DeepSeek-V3's router, and the operations without weights."""
    empty, ones = backend.device.empty, functools.partial(np.ones, dtype=np.float32)
    for spec in (
        AttentionSpec(16, 2, 128, 0.1, rope=Rope(ones(64), sections=(16, 24, 24))),
        AttentionSpec(16, 8, 256, 0.0625, window=4096, rope=Rope(ones(128)), softcap=50.0),
        AttentionSpec(32, 32, 96, 0.1, rope=Rope(ones(48), long_frequencies=ones(48))),
    ):
        cache = CacheSpec("decoder", spec.kv_heads, spec.head_dim)
        pool = BlockPool(backend.cache_storage(CacheShape(1, spec.kv_heads, spec.head_dim), 16))
        for rows in (40, 1):
            batch = ForwardBatch(rows, {cache: pool.extend([BlockTable(pool)], [rows], np.arange(rows))})
            x = empty([rows, (spec.heads + 2 * spec.kv_heads) * spec.head_dim], backend.dtype)
            Attention(backend, cache, 0, spec)(x, batch=batch)
    backend.route(Routing(256, 8, True, 8, 4), ones(256))(empty([2, 256], "float32"))
    Gate(backend, "sigmoid")(x, x)
    SoftCap(backend, 30.0)(x)
    SelectColumns(backend, [range(4096), range(10240, 14336)])(x, x)


def launch_quantized(backend, layout, counts):
    """The layer that needs the most registers, which is the one with a norm and a gate, and the lookup."""
    size = SIZES["8B"]
    part = random_weight(np.random.default_rng(0), layout, size.inner, size.width)
    norm = backend.norm(np.ones(size.width, np.float32), None, False, 1e-5)
    linear = backend.matrix([part, part], gated=True).linear(norm=norm, activation="silu")
    for rows in counts:
        linear(backend.device.empty([rows, size.width], backend.dtype))
    backend.matrix([part]).embedding()(np.array([1]))


def compiled(launch, target):
    """The kernel, and the assembler's log on that very binary, or no log if an earlier launch had the same kernel."""
    with triton.knobs.nvidia.scope(), triton.knobs.compilation.scope(), redirect_stdout(io.StringIO()) as log:
        triton.knobs.nvidia.dump_ptxas_log = triton.knobs.compilation.always_compile = True
        return launch.compiled(target), log.getvalue()


def main(capability):
    for launch in launches():
        kernel, log = compiled(launch, GPUTarget("cuda", capability, 32))
        if log:
            ptx = kernel.asm["ptx"]
            report = {
                "kernel": kernel.name,
                "shared": kernel.metadata.shared,
                "spilled": max(map(int, re.findall(r"(\d+) bytes spill stores", log))),
                "registers": int(re.search(r"Used (\d+) registers", log)[1]),
                "wide loads": bool(re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64|v8\.b32)|cp\.async\.cg", ptx)),
                "tensor cores": bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", ptx)),
                # How many neighbours along the depth a thread gives the tensor cores, and the loads not fetched ahead.
                "depths": sorted({int(each) for each in re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])}),
                "waiting loads": kernel.asm["ttgir"]
                .rpartition("scf.for")[2]
                .partition("scf.yield")[0]
                .count("tt.load"),
                "constants": launch.constants,
                "given": [name for name, value in launch.arguments.items() if value is not None],
            }
            print(json.dumps(report), flush=True)
    assert not {"paddle", "torch"} & set(sys.modules)


if __name__ == "__main__":
    main(int(sys.argv[1]))
