"""What a family's `build` has asked for: its weights and its caches."""

from dataclasses import dataclass, field
from typing import Any

from paddlegen.backends.attention import AttentionSpec, CacheShape, CacheSpec
from paddlegen.backends.recurrent import StateShape, StateSpec
from paddlegen.checkpoint.source import Entry
from paddlegen.checkpoint.stacked import Stacked


@dataclass
class Inventory:
    """All `Weights` of one build fill in one of these. Weights are keyed by their Hugging Face names."""

    held: dict[str, Entry] = field(default_factory=dict)  # reads this rank's shards back from the backend
    whole: dict[str, Entry] = field(default_factory=dict)  # reads the source's tensors, unsharded
    transposed: set[str] = field(default_factory=set)  # the matrices that the family stores as [inputs, outputs]
    stacked: list[Stacked] = field(default_factory=list)  # the tensors that are saved in place of their members
    caches: dict[CacheSpec, CacheShape] = field(default_factory=dict)
    states: dict[StateSpec, StateShape] = field(default_factory=dict)
    cross_attentions: list[Any] = field(default_factory=list)  # the layers that write the cross-attention cache

    def add_cache_layer(self, cache: CacheSpec, spec: AttentionSpec) -> int:
        """Returns the new layer's index in `cache`. `spec` has this rank's heads."""
        # An encoder never reads a layer's keys again, so all its layers reuse one layer of cache.
        layer = self.caches[cache].layers if cache in self.caches and cache.role != "encoder" else 0
        self.caches[cache] = CacheShape(layer + 1, spec.kv_heads, spec.head_dim, cache.latent)
        return layer

    def add_state_layer(self, state: StateSpec, spec: StateSpec) -> int:
        """Returns the new layer's index in the recurrent `state`. `spec` has this rank's heads."""
        layer = self.states[state].layers if state in self.states else 0
        self.states[state] = StateShape(layer + 1, spec)
        return layer
