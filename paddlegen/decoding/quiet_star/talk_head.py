"""Quiet-STaR's additions to a decoder (Zelikman et al. 2024): two markers, and the head that weighs a thought."""

from typing import Any

import numpy as np
import paddle
from paddle import Tensor

from paddlegen.backends.arrays import cast
from paddlegen.errors import CheckpointError
from paddlegen.layers.embedding import Head
from paddlegen.layers.weights import Part, Weights

# By their names in the checkpoint's config.
FLAGS = {
    "merged_lm_and_talk_heads": False,
    "use_concat_talk_head": True,
    "use_complex_talk_head": True,
    "use_weighted_talk_head": True,
    "use_shallow_talk": False,
}
_MARKER_SCALE = 100


class TalkHead:
    def __init__(self, config: Any, weights: Weights) -> None:
        flags = [getattr(config, name, default) for name, default in FLAGS.items()]
        for name, flag in zip(FLAGS, flags, strict=True):
            if not isinstance(flag, bool):
                raise CheckpointError(f"{name} must be true or false, not {flag!r}.")
        self._merged, self._concatenates, deep, self._weighted, self._shallow = flags
        if self._weighted and self._shallow:
            raise CheckpointError("use_weighted_talk_head and use_shallow_talk cannot both be true.")
        width = config.hidden_size
        # The second row of each is a spread that only training uses.
        markers = [weights.array(name, (2, width), "table")[0] for name in ("start_embedding", "end_embedding")]
        self.markers = _MARKER_SCALE * np.stack(markers)

        self._layers = []
        if self._merged or not weights.mesh.is_last_stage:
            return
        inputs = 2 * width if self._concatenates else width
        for name in ("0", "2") if deep else ():
            parts = [Part(f"talk_head.0.{name}", width, [range(width)])]
            self._layers.append(weights.column_parallel(parts, inputs, bias=True, activation="relu"))
            inputs = width
        outputs = 1 if self._weighted else width if self._shallow else config.vocab_size
        share = range(outputs) if self._weighted or self._shallow else weights.mesh.tensor.share(outputs)
        self._layers.append(
            weights.column_parallel([Part(f"talk_head.0.{4 if deep else 0}", outputs, [share])], inputs, bias=False)
        )

    def __call__(self, before: Tensor, after: Tensor, head: Head) -> Tensor:
        """Logits from the last hidden states, after their norm, from before and after a thought."""
        if self._merged:
            return head(after, normalised=True)
        x = paddle.concat([before, after], 1) if self._concatenates else after
        for layer in self._layers:
            x = layer(x)
        if self._weighted:
            return head((1 - x) * before + x * after, normalised=True)
        return head(x, normalised=True) if self._shallow else cast(x, "float32")
