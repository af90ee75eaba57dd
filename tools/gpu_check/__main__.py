"""`python -m tools.gpu_check`. With TRITON_INTERPRET=1 it rehearses all its steps on a CPU, at tiny sizes."""

import argparse
import sys
import time

import torch

from paddlegen.backends.triton.backend import TritonBackend
from paddlegen.backends.triton.launch import INTERPRETED

from . import checks, timing
from .interpreter import ordered_dots
from .llama import SIZES
from .torch_device import TorchDevice

_SECONDS_FOR_PEERS = 330  # a peer that starts by then should end within 8 minutes


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description="Checks the Triton kernels against float64, and times them.")
    parser.add_argument("--only", choices=["checks", "timing"])
    only, start, device, failures = parser.parse_args().only, time.monotonic(), TorchDevice(), 0
    torch.manual_seed(0)
    half = "float16" if INTERPRETED else "bfloat16"
    print("Under the interpreter: no rate means anything." if INTERPRETED else torch.cuda.get_device_name())

    for dtype, quantize in [] if only == "timing" else [(half, None), (half, "int8"), ("float32", None)]:
        backend, size = TritonBackend(device, dtype, quantize), SIZES["tiny" if INTERPRETED else "small"]
        # `quantize` adds nothing for attention or the experts, nor does the dtype for the sampler.
        parts = [checks.linears, checks.model] + [checks.attentions, checks.experts, checks.mixture] * (not quantize)
        parts += [checks.sampler] if dtype != half else [] if quantize else [checks.quantized]
        for name, error, bound in (outcome for part in parts for outcome in part(backend, size)):
            failures += not error <= bound
            print(
                f"{'ok' if error <= bound else 'FAILED':6} {quantize or dtype:8} {name}: {error:.2g} (bound {bound:g})",
                flush=True,
            )

    if only != "checks":
        bandwidth = timing.read_bandwidth(1 << (20 if INTERPRETED else 32))
        print(f"Reading memory: {bandwidth / 1e9:.0f} GB/s")
        shapes, steps = ([(1, 4), (2, 8)], 1) if INTERPRETED else ([(1, 128), (64, 2048)], 30)
        for name in ["tiny", "tiny MoE"] if INTERPRETED else ["8B", "7B-A1B MoE", "1B"]:
            backend = TritonBackend(device, half)
            for line in timing.rates(backend, SIZES[name], shapes, steps, bandwidth, start + _SECONDS_FOR_PEERS):
                print(f"{name}, {line}", flush=True)
    print(f"{failures} checks failed, in {time.monotonic() - start:.0f} s.")
    return int(failures > 0)


if __name__ == "__main__":
    with ordered_dots():
        sys.exit(main())
