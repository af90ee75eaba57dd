"""Greedy decoding on a random-weight Llama or Mixtral, beside transformers and the memory's bandwidth."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers

from paddlegen.backends.sampling import SamplerRow
from paddlegen.backends.triton.backend import TritonBackend

from .checks import peer_model, twin
from .llama import Llama, Size
from .torch_device import PLACE
from .weights import LAYOUTS, Layout, random_weight

_WARM_UP = 3


def _seconds(step: Callable[[], Any], steps: int) -> float:
    """The median. A step ends with a read from the device, and so waits for it."""
    times = []
    for _ in range(_WARM_UP + steps):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[_WARM_UP:])


def read_bandwidth(size: int) -> float:
    """Bytes a second."""
    x = torch.ones(size // 4, device=PLACE)
    return size / _seconds(lambda: x.sum().item(), 10)


def _prompts(rows: int, context: int) -> np.ndarray:
    """Equal rows would all choose the same experts."""
    return np.random.default_rng(0).integers(100, size=(rows, context))


def _our_step(model: Llama, rows: int, context: int) -> Callable[[], None]:
    sequences, prompts = [model.sequence() for _ in range(rows)], _prompts(rows, context)
    for sequence, prompt in zip(sequences, prompts, strict=True):
        model.forward([sequence], [prompt])
    tokens = prompts[:, :1].tolist()

    def step() -> None:
        drawn = model.backend.sample(model.forward(sequences, tokens), [SamplerRow(row) for row in range(rows)])
        tokens[:] = [[each.token] for each in drawn]

    return step


def _peer_step(peer: Any, rows: int, context: int, room: int, compiled: bool) -> Callable[[], None]:
    config, ids = peer.config, torch.from_numpy(_prompts(rows, context)).to(PLACE)
    cache = (
        transformers.StaticCache(config, max_cache_len=context + room)
        if compiled
        else transformers.DynamicCache(config=config)
    )
    for piece in ids.split(max(8192 // rows, 1), 1):
        peer(piece, past_key_values=cache, logits_to_keep=1)
    tokens, positions = ids[:, :1].clone(), torch.full((1, 1), context, device=PLACE)
    backend = {"mode": "reduce-overhead"} if PLACE == "cuda" else {"backend": "eager"}
    forward = torch.compile(peer.forward, dynamic=False, **backend) if compiled else peer.forward

    def step() -> None:
        tokens.copy_(forward(tokens, position_ids=positions, past_key_values=cache).logits.argmax(-1))
        positions.add_(1)
        tokens.tolist()

    return step


def _quantized(backend: TritonBackend, size: Size, layout: Layout) -> Llama:
    @functools.cache  # each layer still gets its own copy on the GPU
    def weight(*shape: int) -> Any:
        return random_weight(np.random.default_rng(0), layout, *shape) if shape[1:] else np.ones(shape, np.float32)

    return Llama(backend, size, weight)


def rates(
    backend: TritonBackend, size: Size, shapes: list[tuple[int, int]], steps: int, bandwidth: float, deadline: float
) -> Iterator[str]:
    """Lines of a report. No peer is started after the deadline, since compiling one takes a minute or more."""

    def our_rates(ours: Llama, weights: str) -> Iterator[str]:
        for rows, context in shapes:
            seconds = _seconds(_our_step(ours, rows, context), steps)
            name, share = f"{rows} x {context}: paddlegen, {weights}", ours.step_bytes / seconds / bandwidth
            # How many experts a larger batch reads is known only on the GPU.
            reading = f", weights at {share:.0%} of the bandwidth" if rows == 1 or not size.experts else ""
            yield f"{name} {rows / seconds:.1f} tokens/s{reading}"

    for name in ("Q4_0", "Q4_K"):
        yield from our_rates(_quantized(backend, size, LAYOUTS[name]), name)
    peer = peer_model(size, getattr(torch, backend.dtype))
    yield from our_rates(twin(backend, size, peer), backend.dtype)
    for compiled in (False, True):
        for rows, context in shapes:
            name = f"{rows} x {context}: transformers, {'compiled' if compiled else 'eager'}"
            if time.monotonic() > deadline:
                yield f"{name}: not run, for lack of time"
            else:
                seconds = _seconds(_peer_step(peer, rows, context, _WARM_UP + steps, compiled), steps)
                yield f"{name} {rows / seconds:.1f} tokens/s"
