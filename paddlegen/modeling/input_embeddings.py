"""What `get_input_embeddings` returns."""

from typing import Any

import numpy as np
from paddle import Tensor

from paddlegen.backends.arrays import to_tensor
from paddlegen.decoding.ids import as_array, check_ids
from paddlegen.errors import InputError
from paddlegen.layers.loaded import LoadedNetwork


class InputEmbeddings:
    """Looks ids up in the model's embedding, on any mesh. `weight` is a copy of the whole table."""

    def __init__(self, network: LoadedNetwork) -> None:
        self._network = network

    def __call__(self, input_ids: Any) -> Tensor:
        ids = as_array(input_ids, "input_ids")
        if ids.dtype.kind not in "iu" or not ids.size:
            raise InputError(f"input_ids must be integers, not {ids.dtype} of shape {list(ids.shape)}.")
        check_ids(ids, self._network.vocab_size, "input_ids")
        stack, stages = self._network.encoder or self._network.decoder, self._network.mesh.pipeline
        found = None if stages.rank else stack.embedding.lookup(ids.astype(np.int64).ravel()).numpy()
        return to_tensor(stages.broadcast_object(found)).reshape([*ids.shape, -1])

    @property
    def weight(self) -> Tensor:
        return self(np.arange(self._network.vocab_size))
