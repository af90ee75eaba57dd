"""What every model has: its weights, loading and saving, and the way into generation."""

import copy
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from paddlegen._warnings import warn
from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.attention import CacheShape
from paddlegen.backends.base import Backend
from paddlegen.backends.choice import make_backend
from paddlegen.backends.dtypes import convert
from paddlegen.backends.precision import Precision
from paddlegen.backends.recurrent import StateShape
from paddlegen.checkpoint import folder, safetensors_file, stacked
from paddlegen.checkpoint.adapters.files import refuse_saving_beside
from paddlegen.checkpoint.opening import CONFIG, read_source
from paddlegen.checkpoint.quantized import own as own_format
from paddlegen.checkpoint.source import Entry, RandomSource, Source, StoredSource
from paddlegen.decoding.config import checks, precedence
from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.decoding.ids import as_array, check_ids
from paddlegen.decoding.quiet_star.mixin import QuietStarMixin
from paddlegen.errors import CheckpointError, InputError, OptionError
from paddlegen.hub import ModelFiles
from paddlegen.layers import Network, Weights
from paddlegen.layers.loaded import LoadedNetwork
from paddlegen.modeling.config import ModelConfig
from paddlegen.modeling.devices import current_device, dtype_name, is_device, is_dtype, optional_name
from paddlegen.modeling.generating import NetworkGeneration
from paddlegen.modeling.load_options import LoadOptions, open_files, together
from paddlegen.parallel.mesh import SINGLE, Mesh

Self = TypeVar("Self", bound="Model")


def _assign(parameter: Tensor, array: np.ndarray) -> None:
    parameter.set_value(to_tensor(np.array(array)).reshape(parameter.shape).astype(parameter.dtype))


class Model(paddle.nn.Layer, QuietStarMixin, NetworkGeneration):
    """For inference only. Weights are held in the form that the backend computes with, so `state_dict` gives copies."""

    config_class: ClassVar[type[ModelConfig]]
    base_model_prefix: ClassVar[str] = "model"  # which a checkpoint's names may lack
    _options_class: ClassVar[type[GenerationConfig]] = GenerationConfig
    config: Any

    @staticmethod
    def build(config: Any, weights: Weights) -> Network:
        """A family's layers."""
        raise TypeError("A model family must define build(config, weights).")

    def __init__(
        self,
        config: ModelConfig,
        *,
        dtype: Any = None,
        quantize: str | None = None,
        compute_dtype: Any = None,
        cache_dtype: Any = None,
        backend: str = "auto",
        parallel: Mesh | None = None,
    ) -> None:
        """Built from a config, a model has random weights, seeded from Paddle's generator."""
        super().__init__()
        if not isinstance(config, self.config_class):
            raise OptionError(
                f"{type(self).__name__} needs a {self.config_class.__name__}, not a {type(config).__name__}."
            )
        if parallel is not None and not isinstance(parallel, Mesh):
            raise OptionError(f"parallel must be what init_parallel() returned, not {parallel!r}.")
        # `from_pretrained` leaves the checkpoint on the instance, so a subclass may pass on any config it likes.
        source = self.__dict__.pop("_checkpoint", None)
        config.validate()
        self.config = config
        self.generation_config = self._options_class() if source else self._options_class.from_model_config(config)
        self._checkpoint_options = self.generation_config.to_dict()
        precision = Precision(quantize, optional_name(compute_dtype), optional_name(cache_dtype))
        self._load_options = LoadOptions(dtype_name(dtype), precision, backend, parallel or SINGLE)
        self._files: ModelFiles | None = None
        self._device = current_device()
        self._mesh = mesh = self._load_options.mesh
        if config.is_encoder_decoder and (mesh.pipeline.size > 1 or mesh.sequence_mode):
            raise OptionError("Encoder-decoders take tensor and data parallelism, but not pipeline or sequence.")
        with mesh.together():
            mesh.agree(
                lambda: {"the config": config.to_dict(), "dtype": self._load_options.dtype, **precision._asdict()}
            )
            if source is None:
                seed = mesh.world.broadcast_object(paddle.randint(0, 2**31 - 1).item())
                source = RandomSource(seed, config.initializer_range)
            # A subclass with an `__init__` has yet to make its own parameters, which may claim further tensors.
            self._load(source, allow_unused=type(self).__init__ is not Model.__init__)
        self.eval()

    def _load(self, source: Source, allow_unused: bool = False) -> None:
        dtype, precision, backend, mesh = self._load_options
        survey = Weights(source)
        self.build(self.config, survey)
        self._load_extras(source, survey)
        if not allow_unused:
            source.check_all_used()
        sizes = {entry: np.prod(entry.shape) for entry in survey.held.values()}
        self._dtype = dtype or max(sizes, key=sizes.__getitem__).dtype
        blocks = sum(size for entry, size in sizes.items() if self.config.vocab_size not in entry.shape)
        self._head_share = self.config.vocab_size * self.config.hidden_size / max(blocks, 1)
        self._caches, self._states, self._transposed = list(survey.caches), list(survey.states), survey._transposed
        self._stacks = survey._saved_stacks
        weights = Weights(source, make_backend(backend, self._dtype, precision), dtype, mesh)
        weights._int4 = precision.quantize == "int4"
        if mesh.tensor.size > 1:
            quantized = weights._int4 or any(entry.quantized for entry in survey.whole.values())
            weights._rounder, weights.gathers = weights.backend, weights.maker.rounds_activations(quantized)
        self._network, self._held = self._build(source, weights), weights.held
        # A shard has only slices, so it remembers where to read the whole.
        self._unsharded = survey.whole if mesh.stage.size * mesh.pipeline.size > 1 else self._held

    def _rebuilt(self, backend: Backend) -> LoadedNetwork:
        """The same network on another backend."""
        source = StoredSource("The model", self._unsharded)
        return self._build(source, Weights(source, backend, self._load_options.dtype, self._mesh))

    def _build(self, source: Source, weights: Weights) -> LoadedNetwork:
        weights.head_share = self._head_share
        decoder, encoder, tower = Network(*self.build(self.config, weights))
        # A stage keeps the books even of a cache in which it has no layer, so that all stages schedule alike.
        caches = {spec: weights.caches.get(spec, CacheShape(0, 1, 1, spec.latent)) for spec in self._caches}
        states = {spec: weights.states.get(spec, StateShape(0, spec)) for spec in self._states}
        sizes, extras = (self.config.vocab_size, self.config.hidden_size), self._load_extras(source, weights)
        assert weights.backend is not None
        return LoadedNetwork(
            decoder,
            encoder,
            weights.backend,
            self._mesh,
            caches,
            states,
            weights.cross_attentions,
            *sizes,
            extras,
            self.config._dynamic_after(),
            self.config._long_after(),
            tower,
        )

    @classmethod
    def from_pretrained(cls: type[Self], name_or_folder: str | os.PathLike[str], **load_options: Any) -> Self:
        """Takes the options of `AutoModelForCausalLM.from_pretrained`."""
        return cls._from_files(open_files(name_or_folder, load_options), load_options)

    @classmethod
    def _from_files(cls: type[Self], files: ModelFiles, load_options: dict[str, Any]) -> Self:
        with together(load_options):
            return cls._read(files, load_options)

    @classmethod
    def _read(cls: type[Self], files: ModelFiles, load_options: dict[str, Any]) -> Self:
        given = load_options.pop("config", None)
        config = given or cls.config_class._from_files(files)
        # It describes the files. The model's own config holds for its weights in any form.
        vars(config).pop("quantization_config", None)
        generation_config = cls._options_class._of_checkpoint(files, config, replaced=given is not None)
        source = read_source(files, config, f"{cls.base_model_prefix}.", quantizing=bool(load_options.get("quantize")))
        model = cls.__new__(cls)
        model.__dict__["_checkpoint"] = source
        try:
            model.__init__(config, **load_options)  # type: ignore[misc]
            model._load_own_state(source)
        except CheckpointError as error:
            if files.name in str(error) or source.name in str(error):
                raise
            raise CheckpointError(f"{'config' if given else files.path(CONFIG)}: {error}") from None
        model.generation_config, model._files = generation_config, files
        model._checkpoint_options = generation_config.to_dict()
        if model._network.extras is not None:
            model._read_extra_files(files)
        return model

    def _state(self) -> dict[str, Entry]:
        """This rank's weights, as transformers names and stacks them."""
        return stacked.joined(self._held, self._stacks)

    def _own_state(self) -> dict[str, Tensor]:
        """The parameters and buffers that a subclass has added as a `paddle.nn.Layer`."""
        return paddle.nn.Layer.state_dict(self)

    def _load_own_state(self, source: StoredSource) -> None:
        own = self._own_state()
        for key in filter(source.has, own):
            _assign(own[key], source.any_entry(key, tuple(own[key].shape)).read())
        source.check_all_used()
        if missing := [key for key in own if not source.has(key)]:
            warn(f"{source.name} lacks {', '.join(missing)}, which {type(self).__name__} leaves at the initial values.")

    def save_pretrained(self, save_directory: str | os.PathLike[str], *, keep_quantized: bool = False) -> None:
        """Writes the weights and both configs in Hugging Face's layout.

        Quantized weights are dequantized. With `keep_quantized` they are stored as they are, for paddlegen alone. All
        ranks of a sharded model must call this. The first writes the whole, from the files that it was loaded from.
        """
        with self._mesh.together():
            self._mesh.agree(lambda: {"the method": "save_pretrained"})
            if self._mesh.rank == 0:
                self._save(save_directory, checks.flag("keep_quantized", keep_quantized))

    def _whole(self) -> dict[str, Entry]:
        """The weights that one process would hold."""
        if self._unsharded is self._held:
            return self._held
        source = StoredSource("The model", self._unsharded)
        weights = Weights(source, None, self._load_options.dtype)
        weights._int4, weights._rounder = self._load_options.precision.quantize == "int4", self._network.backend
        self.build(self.config, weights)
        self._load_extras(source, weights)
        return weights.held

    def _save(self, save_directory: str | os.PathLike[str], keep_quantized: bool) -> None:
        refuse_saving_beside(save_directory)
        config, weights = copy.deepcopy(self.config), self._whole()
        config.architectures, config.dtype, config.torch_dtype = [self._family().__name__], self._dtype, self._dtype
        if config.tie_word_embeddings is None:
            config.tie_word_embeddings = "lm_head.weight" not in weights
        if not keep_quantized:
            weights = stacked.joined(weights, self._stacks)
        elif any(entry.quantized for entry in weights.values()):
            weights, config.quantization_config = own_format.stored_form(weights, self._transposed), own_format.SETTINGS
        else:
            raise OptionError(
                "keep_quantized needs a model that is quantized, and held so by the native or the Triton backend."
            )
        with folder.staged(save_directory) as stage:
            config.save_pretrained(stage)
            precedence.as_config(self.generation_config).save_pretrained(stage)
            own = {name: Entry.of("the model", name, x.numpy()) for name, x in self._own_state().items()}
            safetensors_file.write(stage / folder.WEIGHTS, weights | own)
        folder.remove_shards(save_directory)

    @classmethod
    def _family(cls) -> type:
        return next(base for base in cls.__mro__ if "config_class" in vars(base))

    @property
    def backend(self) -> str:
        """One of "native", "triton" and "paddle"."""
        return self._network.backend.name

    @property
    def context_length(self) -> int | None:
        return self.config.context_length

    # Not properties, so that a subclass may assign attributes of these names.
    @functools.cached_property
    def device(self) -> Any:
        """Where the model is, in the form of a tensor's `device`."""
        return self._device

    @functools.cached_property
    def dtype(self) -> Any:
        """The Paddle dtype that the weights were loaded in."""
        return getattr(paddle, self._dtype)

    def state_dict(self, *arguments: Any, **keywords: Any) -> dict[str, Tensor]:
        """Copies of the weights, under Hugging Face's names. A tied head appears only as the embedding."""
        own = {name: to_tensor(entry.read()) for name, entry in self._state().items()}
        return own | super().state_dict(*arguments, **keywords)

    def named_parameters(self, prefix: str = "", *arguments: Any, **keywords: Any) -> Iterator[tuple[str, Tensor]]:
        for name, entry in self._state().items():
            yield f"{prefix}.{name}" if prefix else name, to_tensor(entry.read())
        yield from super().named_parameters(prefix, *arguments, **keywords)

    def set_state_dict(
        self, state_dict: Mapping[str, Any], use_structured_name: bool = True
    ) -> tuple[list[str], list[str]]:
        """Replaces the given weights, all or none. Returns the names that were not given, and an empty list."""
        own = self._own_state()
        given = {
            name: value.numpy() if isinstance(value, Tensor) else np.asarray(value)
            for name, value in state_dict.items()
        }
        entries = {name: Entry.of("the state dict", name, array) for name, array in given.items() if name not in own}
        for stack in (each for each in self._stacks if each.name in entries):
            source = StoredSource("The state dict", {stack.name: entries.pop(stack.name)})
            entries |= stack.split(source.entry(stack.name, stack.shape, "linear"))
        others = {name: given[name] for name in own if name in given}
        for name, array in others.items():
            if list(array.shape) != own[name].shape:
                raise CheckpointError(f"The state dict's {name} has shape {list(array.shape)}, not {own[name].shape}.")
        # A quantized weight comes back from `state_dict` dequantized, and would suffer from being rounded again.
        changed = {name: entry for name, entry in entries.items() if not self._holds(name, entry)}
        self._load(StoredSource("The state dict", self._unsharded | changed))
        for name, array in others.items():
            _assign(own[name], array)
        return [name for name in (*stacked.joined(self._unsharded, self._stacks), *own) if name not in given], []

    set_dict = load_dict = set_state_dict

    def _holds(self, name: str, entry: Entry) -> bool:
        """Whether this is the value that `state_dict` gives for a quantized model's weight."""
        held = self._unsharded.get(name)
        if held is None or not (
            held.quantized or (self._load_options.precision.quantize and self._unsharded is self._held)
        ):
            return False
        return held.dtype == entry.dtype and np.array_equal(convert(held.read(), held.dtype), entry.read())

    def to(self: Self, device: Any = None, dtype: Any = None, blocking: Any = None) -> Self:
        """Only accepts where and what the model already is."""
        if dtype is None and is_dtype(device):
            device, dtype = None, device
        if not (device is None or is_device(device, self._device)) or dtype_name(dtype) not in (None, self._dtype):
            self._apply()
        return self

    def cpu(self: Self) -> Self:
        return self.to("cpu")

    def cuda(self: Self, device: Any = None) -> Self:
        return self.to("cuda" if device is None else device)

    # Where the device lacks one of these types, Paddle's own methods would only warn.
    def float16(self: Self, excluded_layers: Any = None) -> Self:
        return self.to(dtype="float16")

    def bfloat16(self: Self, excluded_layers: Any = None) -> Self:
        return self.to(dtype="bfloat16")

    def _apply(self, *arguments: Any, **keywords: Any) -> None:
        raise OptionError(
            f"A loaded model cannot be moved or cast: it is {self._dtype} on {self._device}. "
            "Call paddle.set_device, and from_pretrained with dtype=."
        )

    def get_input_embeddings(self) -> "InputEmbeddings":
        """A function from ids to `inputs_embeds`."""
        return InputEmbeddings(self._network)


class InputEmbeddings:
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
