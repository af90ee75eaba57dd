"""Runs a family's `build`: first as a dry run that checks the weights, and then on a backend."""

import math
from typing import Any, NamedTuple

from paddlegen.backends.attention import CacheShape, CacheSpec
from paddlegen.backends.base import Backend
from paddlegen.backends.choice import make_backend
from paddlegen.backends.recurrent import StateShape, StateSpec
from paddlegen.checkpoint.source import Entry, Source, StoredSource
from paddlegen.checkpoint.stacked import Stacked
from paddlegen.layers import Network, Weights
from paddlegen.layers.inventory import Inventory
from paddlegen.layers.loaded import LoadedNetwork
from paddlegen.layers.quantizing import Quantizer
from paddlegen.layers.tower import Tower
from paddlegen.modeling.load_options import LoadOptions


class Outline(NamedTuple):
    """What a dry run has found out about the whole model, of which a rank may build only a part."""

    dtype: str  # of the largest weight
    head_share: float  # the size of the LM head divided by that of all blocks
    caches: list[CacheSpec]
    states: list[StateSpec]
    transposed: set[str]
    stacked: list[Stacked]

    @classmethod
    def of(cls, inventory: Inventory, config: Any) -> "Outline":
        """Keeps none of the inventory's entries, which may hold a checkpoint's arrays."""
        entries = inventory.held.values()
        blocks = sum(math.prod(entry.shape) for entry in entries if config.vocab_size not in entry.shape)
        return cls(
            max(entries, key=lambda entry: math.prod(entry.shape)).dtype,
            config.vocab_size * config.hidden_size / max(blocks, 1),
            list(inventory.caches),
            list(inventory.states),
            inventory.transposed,
            inventory.stacked,
        )


class NetworkBuilding:
    """The part of `Model` that turns a source of weights into this rank's network."""

    config: Any
    _load_options: LoadOptions
    _load_extras: Any

    @staticmethod
    def build(config: Any, weights: Weights) -> Network:
        """A family's layers."""
        raise TypeError("A model family must define build(config, weights).")

    @staticmethod
    def _build_tower(config: Any, weights: Weights) -> Tower | None:
        """The vision tower, for a family that reads pictures."""
        return None

    def _load(self, source: Source, allow_unused: bool = False) -> None:
        """Builds the network from `source`. If that fails, the model stays as it was."""
        given_dtype, precision, backend_name, mesh = self._load_options
        survey = self._dry_run(source, Weights(source))
        if not allow_unused:
            source.check_all_used()
        outline, to_int4 = Outline.of(survey, self.config), precision.quantize == "int4"
        dtype = given_dtype or outline.dtype
        backend, cuts_matrices = make_backend(backend_name, dtype, precision), mesh.tensor.size > 1
        quantized = to_int4 or any(entry.quantized for entry in survey.whole.values())
        weights = Weights(
            source,
            backend,
            given_dtype,
            mesh,
            quantizer=Quantizer(to_int4, backend if cuts_matrices else None),
            gathers=cuts_matrices and backend.rounds_activations(quantized),
            head_share=outline.head_share,
        )
        self._network = self._network_of(source, weights, outline)
        self._outline, self._dtype, self._held = outline, dtype, weights.inventory.held
        # A rank that holds only a part remembers where to read the whole.
        self._unsharded = survey.whole if mesh.stage.size * mesh.pipeline.size > 1 else self._held

    def _rebuilt(self, backend: Backend) -> LoadedNetwork:
        """The same network on another backend."""
        source, options = StoredSource("The model", self._unsharded), self._load_options
        weights = Weights(source, backend, options.dtype, options.mesh, head_share=self._outline.head_share)
        return self._network_of(source, weights, self._outline)

    def _whole(self) -> dict[str, Entry]:
        """The weights as one process would hold them, quantized if this model is."""
        if self._unsharded is self._held:
            return self._held
        source, options = StoredSource("The model", self._unsharded), self._load_options
        quantizer = Quantizer(options.precision.quantize == "int4", self._network.backend)
        return self._dry_run(source, Weights(source, None, options.dtype, quantizer=quantizer)).held

    def _dry_run(self, source: Source, weights: Weights) -> Inventory:
        self._build_layers(source, weights)
        return weights.inventory

    def _build_layers(self, source: Source, weights: Weights) -> tuple[Tower | None, Network, Any]:
        tower = self._build_tower(self.config, weights)
        return tower, Network(*self.build(self.config, weights)), self._load_extras(source, weights)

    def _network_of(self, source: Source, weights: Weights, outline: Outline) -> LoadedNetwork:
        tower, network, extras = self._build_layers(source, weights)
        own = weights.inventory
        return LoadedNetwork(
            decoder=network.decoder,
            encoder=network.encoder,
            backend=weights.backend,
            mesh=weights.mesh,
            # A pipeline stage counts the blocks even of a cache in which it has no layer, so that all schedule alike.
            caches={spec: own.caches.get(spec, CacheShape(0, 1, 1, spec.latent)) for spec in outline.caches},
            states={spec: own.states.get(spec, StateShape(0, spec)) for spec in outline.states},
            cross_attentions=own.cross_attentions,
            vocab_size=self.config.vocab_size,
            width=self.config.hidden_size,
            extras=extras,
            dynamic_after=self.config._dynamic_after(),
            long_after=self.config._long_after(),
            tower=tower,
        )
