"""One of our models in a graph, as the custom operators of csrc/export/operators.cc."""

from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddlegen.backends.static_graph import size
from paddlegen.export.loop import GraphDecoder
from paddlegen.export.native import library
from paddlegen.export.native.packing import pack
from paddlegen.export.sampling import GraphSampler
from paddlegen.layers.loaded import LoadedNetwork


def _call(name: str, *arguments: Any) -> list[Tensor]:
    return paddle._C_ops._run_custom_op(f"paddlegen_{name}", *arguments)


class NativeSampler(GraphSampler):
    def draw(
        self, logits: Tensor, keys: Tensor, step: Tensor, parameters: list[Tensor], min_p: float
    ) -> tuple[Tensor, Tensor]:
        tokens, values = _call("draw", logits, keys, step, *parameters, float(min_p))
        return tokens, values[:, 1:] - values[:, :1]

    def logsumexp(self, logits: Tensor) -> Tensor:
        return _call("best", logits, 0)[1][:, :1]

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        ids, values = _call("best", logits, k)
        return values[:, 2:], ids[:, 1:]


class NativeDecoder(GraphDecoder):
    sampler = NativeSampler()

    def __init__(self, network: LoadedNetwork, context: int | None, adjust: Callable[[Tensor], Tensor] | None) -> None:
        self._packed, self._adjust = pack(network, context), adjust
        self._vocabulary, self._axis = network.vocab_size, network.mesh.tensor

    def open(self, ids: Tensor, mask: Tensor, limits: Tensor) -> Tensor:
        self._weights = paddle.jit.dy2static.Ld(self._packed.tensor)
        ids, self._tickets = _call("open", self._weights, ids, mask, limits, str(self._packed.checksum))
        if self._axis.size > 1:
            (self._tickets,) = _call("meet", self._weights, self._axis.gather(self._tickets))
        return ids

    def start(self, tokens: Tensor, source: Tensor | None, limits: Tensor, width: int) -> tuple[Tensor, list[Tensor]]:
        return self._forward("start", [tokens, tokens if source is None else source, limits], width)

    def step(
        self, tokens: Tensor, cache: list[Tensor], parents: Tensor | None, reasons: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        parents = paddle.arange(size(tokens, 0), dtype="int64") if parents is None else parents
        return self._forward("step", [tokens, parents, reasons, *cache])

    def guarded(self, ids: Tensor, weights: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
        for tensor, value in (pair for pair in weights if pair[0] is not self._packed.tensor):
            tensor = tensor.contiguous()
            checksum = library.checksum(tensor.data_ptr(), int(tensor.size) * tensor.element_size())
            (ids,) = _call("verify", ids, value, str(checksum))
        return ids

    def close(self) -> None:
        self._packed.tensor._clear_data()

    def _forward(self, name: str, inputs: list[Tensor], *attributes: int) -> tuple[Tensor, list[Tensor]]:
        logits, *cache = _call(name, self._weights, self._tickets, *inputs, self._vocabulary, *attributes)
        return logits if self._adjust is None else self._adjust(logits).astype("float32"), cache
