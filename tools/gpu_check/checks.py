"""The kernels against float64: each operation by itself, a whole model, and a row against itself in other batches."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

from paddlegen.backends.attention import AttentionSpec, CacheShape, CacheSpec, DistanceBias, ForwardBatch, Rope
from paddlegen.backends.dtypes import convert
from paddlegen.backends.operations import Attention, Routing
from paddlegen.backends.sampling import EditKind, LogitEdit, SamplerRow, SamplingParams
from paddlegen.backends.triton.backend import TritonBackend
from paddlegen.cache import BlockPool, BlockTable

from .llama import EPSILON, ROPE_THETA, SIZES, Llama, Size
from .torch_device import PLACE, to_numpy
from .weights import LAYOUTS, random_weight, with_own_inputs

# Of the error's norm over the result's. One operation rounds a few times, and a model in every layer.
BOUNDS = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2}
_MODEL_FACTOR = 4
# Each check gives its name, its error, and the bound on that.
Outcome = tuple[str, float, float]


def _error(found: Any, wanted: torch.Tensor) -> float:
    return float((found.double() - wanted).norm() / wanted.norm())


def _random(backend: TritonBackend, *shape: int, scale: float = 1.0) -> tuple[Any, torch.Tensor]:
    """Numbers in the backend's dtype, and the same in float64."""
    x = (torch.randn(shape, device=PLACE) * scale).to(getattr(torch, backend.dtype))
    return x, x.double()


def _normalized(x: torch.Tensor, centered: bool) -> torch.Tensor:
    x = x - centered * x.mean(-1, keepdim=True)
    return x * torch.rsqrt((x * x).mean(-1, keepdim=True) + EPSILON)


def linears(backend: TritonBackend, size: Size) -> Iterator[Outcome]:
    inputs, outputs = size.width + 8, size.inner // 8 + 3
    for gated, activation in [(True, "silu"), (False, "gelu")]:
        parts = [to_numpy(_random(backend, outputs, inputs, scale=inputs**-0.5)[0]) for _ in range(1 + gated)]
        yield from _linear(backend, f"linear, {activation}", parts, activation, centered=not gated)


def quantized(backend: TritonBackend, size: Size) -> Iterator[Outcome]:
    rng, inputs, outputs = np.random.default_rng(0), size.width + 8, size.inner // 8 + 3
    for name, layout in LAYOUTS.items():
        parts = [random_weight(rng, layout, outputs, inputs) for _ in range(2)]
        yield from _linear(backend, f"linear, {name}", parts, "silu", centered=False)
        found = backend.matrix(parts[:1]).embedding()(np.arange(outputs))
        wanted = torch.from_numpy(parts[0].dequantized()).to(PLACE)
        yield f"embedding, {name}", _error(found, wanted), BOUNDS[backend.dtype]


def _linear(backend: TritonBackend, name: str, parts: list[Any], activation: str, centered: bool) -> Iterator[Outcome]:
    """Two parts are a gate and its values."""
    (outputs, inputs), gated = parts[0].shape, len(parts) == 2
    matrix, gain, bias = backend.matrix(parts, gated), *(torch.randn(n) for n in (inputs, outputs * len(parts)))
    weight = np.concatenate([convert(matrix.part(index), "float32") for index in range(len(parts))])
    layer = matrix.linear(bias.numpy(), backend.norm(gain.numpy(), None, centered, EPSILON), activation)
    (x, exact), (residual, exact_residual) = _random(backend, 131, inputs), _random(backend, 131, outputs)
    y = _normalized(exact, centered) * gain.to(PLACE) @ torch.from_numpy(weight).to(exact).T + bias.to(PLACE)
    wanted = (
        getattr(torch.nn.functional, activation)(y[:, :outputs]) * (y[:, outputs:] if gated else 1) + exact_residual
    )
    found = [layer(x[:rows], residual[:rows]) for rows in (3, 20, 131)]
    yield name, max(_error(y, wanted[: len(y)]) for y in found), BOUNDS[backend.dtype]
    yield f"{name}: forms differ by", max(_error(y[:3], found[0].double()) for y in found), 0


def experts(backend: TritonBackend, size: Size) -> Iterator[Outcome]:
    """The experts take turns at floats and at each quantized layout. The three batches take the three tilings."""
    rng, layouts, count, top_k = np.random.default_rng(0), [None, *LAYOUTS.values()], 2 * len(LAYOUTS) + 2, 4
    width, inner, batches = size.width + 8, size.inner // 8 + 3, (3, 100, 500) if PLACE == "cuda" else (3, 9)

    def part(expert: int, outputs: int, inputs: int) -> Any:
        if layout := layouts[expert % len(layouts)]:
            return with_own_inputs(random_weight(rng, layout, outputs, inputs), expert)
        return to_numpy(_random(backend, outputs, inputs, scale=inputs**-0.5)[0])

    def held(matrices: list[Any], index: int) -> torch.Tensor:
        return torch.from_numpy(np.stack([convert(each.part(index), "float32") for each in matrices])).to(exact)

    up = [backend.matrix([part(each, inner, width) for _ in range(2)], gated=True) for each in range(count)]
    down = [backend.matrix([part(each, width, inner)]) for each in range(count)]
    (x, exact), logits = _random(backend, batches[-1], width), torch.randn(batches[-1], count, device=PLACE)
    top, ids = logits.double().topk(top_k)
    shares = torch.zeros_like(logits).double().scatter(1, ids, top.softmax(1))
    hidden = torch.nn.functional.silu(exact @ held(up, 0).mT) * (exact @ held(up, 1).mT)
    wanted = torch.einsum("re,erw->rw", shares, hidden @ held(down, 0).mT) + exact
    route, layer = backend.route(Routing(count, top_k), None), backend.experts(up, down, "silu", top_k)
    found = [layer(x[:rows], route(logits[:rows]), x[:rows]) for rows in batches]
    yield "experts", max(_error(y, wanted[: len(y)]) for y in found), BOUNDS[backend.dtype]
    yield "experts: forms differ by", max(_error(y[:3], found[0].double()) for y in found), 0


def attentions(backend: TritonBackend, size: Size) -> Iterator[Outcome]:
    heads, usual, length, cache = 4, size.width // size.heads, 300, CacheSpec("decoder", 2, 1)
    frequencies, table = np.geomspace(1, 1e-4, usual // 2, dtype=np.float32), torch.randn(heads, 21)
    places = torch.arange(length, device=PLACE)
    distance = places - places[:, None]
    for name, head_dim, options in [
        ("rope", usual, {"rope": Rope(frequencies)}),
        ("window, bias", usual, {"window": 70, "bias": DistanceBias(table.numpy())}),
        ("wide heads, partial rope, soft cap", 256, {"rope": Rope(frequencies), "softcap": 2.0}),
    ]:
        spec = AttentionSpec(heads, 2, head_dim, head_dim**-0.5, **options)
        x, exact = _random(backend, length, (heads + 4) * head_dim)
        q, k, v = exact.view(length, -1, head_dim).split([heads, 2, 2], 1)
        mask = torch.zeros(length, length).to(exact).masked_fill(distance > 0, -torch.inf)
        if spec.rope:
            turns = torch.exp(1j * (places.float()[:, None, None] * torch.from_numpy(frequencies).to(PLACE)).double())
            turned = [torch.complex(*each[..., :usual].chunk(2, -1)) * turns for each in (q, k)]
            q, k = (torch.cat([z.real, z.imag, each[..., usual:]], -1) for z, each in zip(turned, (q, k), strict=True))
        else:
            mask = (mask + table.to(exact)[:, distance.clip(-10, 10) + 10]).masked_fill(distance <= -70, -torch.inf)
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) * spec.scale
        scores = (spec.softcap * (scores / spec.softcap).tanh() if spec.softcap else scores) + mask
        wanted = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.repeat_interleave(2, 1)).flatten(1)
        found = []
        for counts in ([length], [length - 2, 1, 1]):
            pool = BlockPool(backend.cache_storage(CacheShape(1, 2, head_dim), 16))
            sequence, pieces = BlockTable(pool), []
            for piece in x.split(counts):
                tables = pool.extend([sequence], [len(piece)], sequence.length + np.arange(len(piece)))
                pieces.append(
                    Attention(backend, cache, 0, spec)(piece, batch=ForwardBatch(len(piece), {cache: tables}))
                )
            found.append(torch.cat(pieces))
        yield f"attention, {name}", _error(found[0], wanted), BOUNDS[backend.dtype]
        yield f"attention, {name}: decoding differs by", _error(found[1], found[0].double()), 0


def _noise(key: int, count: int) -> np.ndarray:
    def mix(x: np.ndarray) -> np.ndarray:
        x = (x ^ x >> 16) * 0x21F0AAAD % 2**32
        x = (x ^ x >> 15) * 0x735A2D97 % 2**32
        return x ^ x >> 15

    return -np.log(-np.log((mix(mix(np.arange(count)) ^ key) + 0.5) / 2**32))


def sampler(backend: TritonBackend, size: Size) -> Iterator[Outcome]:
    logits, banned = 3 * torch.randn(1, size.vocabulary, device=PLACE), range(0, size.vocabulary, 3)
    x = to_numpy(logits)[0].astype(float)
    x[banned] = -np.inf
    order, ban, rows, wanted = np.argsort(-x), LogitEdit(EditKind.ADD, banned, [-np.inf]), [], []
    for key, (top_k, top_p) in enumerate([(0, 1.0), (50, 1.0), (0, 0.8), (50, 0.9)] * 3):
        kept = order[: top_k or None]
        weights = np.exp((x[kept] - x.max()) / 0.9)
        kept = kept[weights.cumsum() - weights < top_p * weights.sum()]
        rows.append(SamplerRow(0, [ban], SamplingParams(0.9, top_k, top_p), key, 3))
        wanted.append((kept[np.argmax(x[kept] / 0.9 + _noise(key, len(x))[kept])], order[:3].tolist()))
    drawn = backend.sample(logits, rows)
    yield (
        "sampler: wrong rows",
        sum((each.token, each.top_ids) != own for each, own in zip(drawn, wanted, strict=True)),
        0,
    )
    yield "sampler: log-sum-exp", abs(drawn[0].normalizer - np.logaddexp.reduce(x)), 1e-5


def peer_model(size: Size, dtype: torch.dtype) -> Any:
    """transformers' Llama or Mixtral with random weights."""
    layers, width, inner, heads, kv_heads, vocabulary, experts, top_k = size
    config = (transformers.MixtralConfig if experts else transformers.LlamaConfig)(
        **{"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": inner, "vocab_size": vocabulary},
        **{"num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": 8192},
        **{"rms_norm_eps": EPSILON, "rope_theta": ROPE_THETA, "initializer_range": width**-0.5},
        **({"num_local_experts": experts, "num_experts_per_tok": top_k} if experts else {}),
    )
    with torch.device(PLACE):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def twin(backend: TritonBackend, size: Size, peer: Any) -> Llama:
    def parts() -> Iterator[torch.Tensor]:
        for name, weight in peer.named_parameters():
            stacked = weight.view(2 * size.experts, size.inner, -1) if name.endswith("gate_up_proj") else weight
            yield from stacked if stacked.ndim == 3 else [weight]

    weights = map(to_numpy, parts())
    return Llama(backend, size, lambda *shape: next(weights).reshape(shape))


def model(backend: TritonBackend, size: Size) -> Iterator[Outcome]:
    peer = peer_model(size, getattr(torch, backend.dtype))
    ours, long = twin(backend, size, peer), 300 if PLACE == "cuda" else 12
    ids = np.random.default_rng(0).integers(size.vocabulary, size=long + 3)

    def logits(others: int) -> torch.Tensor:
        """After the prompt and each of three more tokens, with so many other sequences in the batch."""
        sequences = [ours.sequence() for _ in range(1 + others)]
        steps = [ours.forward(sequences, [ids[:long], *(ids[: 1 + index % 7] for index in range(others))])]
        # The forks share a block that is not full, which must be copied.
        sequences += [sequences[0].fork()] * bool(others)
        steps += [ours.forward(sequences, [[token]] + [[1]] * (len(sequences) - 1)) for token in ids[long:]]
        return torch.stack([step[0] for step in steps])

    name, alone = "model with experts" if size.experts else "model", logits(0)
    # Rounding may tip a router's choice, after which a token's error has no bound.
    if not size.experts or backend.dtype == "float32":
        peer.set_experts_implementation("eager")  # the others have no float64
        wanted = peer.double()(torch.from_numpy(ids)[None].to(PLACE)).logits[0, long - 1 :]
        yield name, _error(alone, wanted), 0.05 if backend.quantize else _MODEL_FACTOR * BOUNDS[backend.dtype]
    for others in (1, 20, 150) if PLACE == "cuda" else (1,):
        yield f"{name}: in a batch of {others + 1} it differs by", _error(logits(others), alone.double()), 0


def mixture(backend: TritonBackend, size: Size) -> Iterator[Outcome]:
    yield from model(backend, SIZES["small MoE" if PLACE == "cuda" else "tiny MoE"])
