"""The base class of all models, with their loading and saving."""

import copy
import os
from typing import Any, ClassVar, TypeVar

import paddle

from paddlegen.backends.precision import Precision
from paddlegen.checkpoint import folder, safetensors_file, saving, stacked
from paddlegen.checkpoint.opening import CONFIG, read_source
from paddlegen.checkpoint.quantized import own as own_format
from paddlegen.checkpoint.source import Entry, RandomSource
from paddlegen.decoding.config import checks, precedence
from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.decoding.quiet_star.mixin import QuietStarMixin
from paddlegen.errors import CheckpointError, OptionError
from paddlegen.hub import ModelFiles
from paddlegen.modeling.config import ModelConfig
from paddlegen.modeling.devices import current_device, dtype_name, optional_name
from paddlegen.modeling.fixed_device import FixedDeviceLayer
from paddlegen.modeling.generating import NetworkGeneration
from paddlegen.modeling.input_embeddings import InputEmbeddings
from paddlegen.modeling.load_options import LoadOptions, open_files, together
from paddlegen.modeling.state import StateDictLayer
from paddlegen.parallel.mesh import SINGLE, Mesh

Self = TypeVar("Self", bound="Model")


class Model(StateDictLayer, FixedDeviceLayer, QuietStarMixin, NetworkGeneration):
    """For inference only. Weights are held in the form that the backend computes with, so `state_dict` gives copies."""

    config_class: ClassVar[type[ModelConfig]]
    base_model_prefix: ClassVar[str] = "model"  # which a checkpoint's names may lack
    _options_class: ClassVar[type[GenerationConfig]] = GenerationConfig
    config: Any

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
        # quantization_config describes the files, and not the loaded model, which may be saved in another form.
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

    def save_pretrained(self, save_directory: str | os.PathLike[str], *, keep_quantized: bool = False) -> None:
        """Writes the weights and both configs in Hugging Face's layout.

        Quantized weights are dequantized. With `keep_quantized` they are stored as they are, for paddlegen alone. All
        ranks of a sharded model must call this. The first writes the whole, from the files that it was loaded from.
        """
        with self._mesh.together():
            self._mesh.agree(lambda: {"the method": "save_pretrained"})
            if self._mesh.rank == 0:
                self._save(save_directory, checks.flag("keep_quantized", keep_quantized))

    def _save(self, save_directory: str | os.PathLike[str], keep_quantized: bool) -> None:
        saving.refuse_adapter_folder(save_directory)
        config, weights = copy.deepcopy(self.config), self._whole()
        config.architectures, config.dtype, config.torch_dtype = [self._family().__name__], self._dtype, self._dtype
        if config.tie_word_embeddings is None:
            config.tie_word_embeddings = "lm_head.weight" not in weights
        if not keep_quantized:
            weights = stacked.joined(weights, self._outline.stacked)
        elif any(entry.quantized for entry in weights.values()):
            weights = own_format.stored_form(weights, self._outline.transposed)
            config.quantization_config = own_format.SETTINGS
        else:
            raise OptionError(
                "keep_quantized needs a model that is quantized, and held so by the native or the Triton backend."
            )
        with saving.staged(save_directory) as stage:
            config.save_pretrained(stage)
            precedence.as_config(self.generation_config).save_pretrained(stage)
            own = {name: Entry.of("the model", name, x.numpy()) for name, x in self._own_state().items()}
            safetensors_file.write(stage / folder.WEIGHTS, weights | own)
        saving.remove_shards(save_directory)

    @classmethod
    def _family(cls) -> type:
        """The family's own class, for which a saved config is meant, even if this is a subclass of it."""
        return next(base for base in cls.__mro__ if "config_class" in vars(base))

    @property
    def backend(self) -> str:
        """One of "native", "triton" and "paddle"."""
        return self._network.backend.name

    @property
    def context_length(self) -> int | None:
        return self.config.context_length

    def get_input_embeddings(self) -> InputEmbeddings:
        """A function from ids to `inputs_embeds`."""
        return InputEmbeddings(self._network)
