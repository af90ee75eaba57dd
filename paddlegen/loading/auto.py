"""The Auto classes, and the families that they know."""

import os
from typing import Any, ClassVar, TypeVar

from paddlegen.checkpoint.opening import CONFIG, read_config
from paddlegen.errors import CheckpointError, OptionError
from paddlegen.hub import ModelFiles
from paddlegen.modeling.base import Model
from paddlegen.modeling.causal import CausalLM
from paddlegen.modeling.config import ModelConfig, open_config
from paddlegen.modeling.image_text import ImageTextToText
from paddlegen.modeling.load_options import open_files, take_idle
from paddlegen.modeling.seq2seq import Seq2SeqLM
from paddlegen.models.bart import BartForConditionalGeneration
from paddlegen.models.cohere import Cohere2ForCausalLM, CohereForCausalLM
from paddlegen.models.deepseek import DeepseekV3ForCausalLM
from paddlegen.models.ernie import Ernie4_5ForCausalLM
from paddlegen.models.ernie_moe import Ernie4_5_MoeForCausalLM
from paddlegen.models.gemma import Gemma2ForCausalLM, Gemma3ForCausalLM
from paddlegen.models.gpt2 import GPT2LMHeadModel
from paddlegen.models.granite import GraniteForCausalLM, GraniteMoeForCausalLM
from paddlegen.models.idefics3 import Idefics3ForConditionalGeneration, SmolVLMForConditionalGeneration
from paddlegen.models.llama import LlamaForCausalLM
from paddlegen.models.mistral import MistralForCausalLM
from paddlegen.models.mixtral import MixtralForCausalLM
from paddlegen.models.paddleocr_vl import PaddleOCRVLForConditionalGeneration
from paddlegen.models.phi import Phi3ForCausalLM
from paddlegen.models.qwen import Qwen2ForCausalLM, Qwen3ForCausalLM
from paddlegen.models.qwen3_5 import Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM
from paddlegen.models.qwen_moe import Qwen3MoeForCausalLM
from paddlegen.models.smollm import SmolLM3ForCausalLM
from paddlegen.models.t5 import T5ForConditionalGeneration

Family = TypeVar("Family", bound=type[Model])
_FAMILIES: dict[str, type[Model]] = {
    model_type: family
    for family in (
        BartForConditionalGeneration,
        Cohere2ForCausalLM,
        CohereForCausalLM,
        DeepseekV3ForCausalLM,
        Ernie4_5_MoeForCausalLM,
        Ernie4_5ForCausalLM,
        Gemma2ForCausalLM,
        Gemma3ForCausalLM,
        GPT2LMHeadModel,
        GraniteForCausalLM,
        GraniteMoeForCausalLM,
        Idefics3ForConditionalGeneration,
        LlamaForCausalLM,
        MistralForCausalLM,
        MixtralForCausalLM,
        PaddleOCRVLForConditionalGeneration,
        Phi3ForCausalLM,
        Qwen2ForCausalLM,
        Qwen3_5ForCausalLM,
        Qwen3_5MoeForCausalLM,
        Qwen3ForCausalLM,
        Qwen3MoeForCausalLM,
        SmolLM3ForCausalLM,
        SmolVLMForConditionalGeneration,
        T5ForConditionalGeneration,
    )
    for model_type in (family.config_class.model_type, family.config_class._multimodal_type)
    if model_type
}


def register_model(family: Family) -> Family:
    """Makes the Auto classes load this class for its config's `model_type`. It also works as a decorator."""
    model_type = getattr(getattr(family, "config_class", None), "model_type", None)
    if not isinstance(family, type) or not issubclass(family, CausalLM | Seq2SeqLM) or not isinstance(model_type, str):
        raise OptionError(f"{family!r} must be a CausalLM or a Seq2SeqLM whose config_class has a model_type.")
    # A class that replaces a text model, such as gemma3_text, also loads the multimodal folders that hold one.
    outer = family.config_class._multimodal_type
    if outer in _FAMILIES and _FAMILIES[outer].config_class.model_type == model_type:
        _FAMILIES[outer] = family
    _FAMILIES[model_type] = family
    return family


def families() -> list[type[Model]]:
    return list(dict.fromkeys(_FAMILIES.values()))


def _family(fields: dict[str, Any], where: str) -> type[Model]:
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        what = "no model_type" if model_type is None else f"the model_type {model_type!r}, which is not supported"
        code = " paddlegen does not run a checkpoint's own code." if fields.get("auto_map") else ""
        raise CheckpointError(
            f"{where} has {what}.{code} The known types are {', '.join(sorted(_FAMILIES))}. "
            'To add a family, see "A family of your own" in docs/custom-models.md.'
        )
    return _FAMILIES[model_type]


def _family_of(config: Any) -> type[Model]:
    return _family({"model_type": getattr(config, "model_type", None)}, "The config")


def _family_in(files: ModelFiles, config: ModelConfig | None = None) -> type[Model]:
    """A `config` that the caller gave overrides the checkpoint's."""
    return _family(read_config(files), str(files.path(CONFIG))) if config is None else _family_of(config)


def load_model(name_or_folder: str | os.PathLike[str], **options: Any) -> Any:
    """Loads a model of any family, whichever Auto class it belongs to."""
    files = open_files(name_or_folder, options)
    return _family_in(files, options.get("config"))._from_files(files, options)


class AutoConfig:
    @staticmethod
    def from_pretrained(name_or_folder: str | os.PathLike[str], **hub_options: Any) -> ModelConfig:
        """The config of a model, of its family's class."""
        files = open_config(name_or_folder, hub_options)
        return _family_in(files).config_class._from_files(files)


class _AutoModel:
    _kind: ClassVar[type[Model]]
    _class_of: ClassVar[Any] = staticmethod(lambda family: family)  # `paddlegen.hf` puts a subclass in its place

    @classmethod
    def from_pretrained(cls, name_or_folder: str | os.PathLike[str], **options: Any) -> Any:
        """Loads a folder, a GGUF file or a model on the Hugging Face hub, in eval mode, on Paddle's current device.

        dtype: None keeps the weights as stored; "float32", "bfloat16" or "float16" converts them.
        quantize: None, "int8" or "int4". Weights that the checkpoint has in as few bits stay as they are.
        adapter: the folder or name of a LoRA adapter, which is merged before any quantizing.
        gguf_file: the GGUF file to take from the folder or repository.
        compute_dtype: what activations are rounded to before a product. On a CPU, "float32" (default) or "bfloat16".
        cache_dtype: "float16" or "int8" stores keys and values in less memory.
        backend: "auto", "native" (C++ kernels, CPU), "triton" (GPU) or "paddle" (Paddle's operators, any device).
        parallel: what `init_parallel` returned.
        config: a config to use in place of the checkpoint's.
        revision, cache_dir, local_files_only, token, subfolder: as in huggingface_hub.

        transformers' `torch_dtype`, `device_map`, `attn_implementation`, `low_cpu_mem_usage`, `use_safetensors` and
        `trust_remote_code` are accepted with the values that ask for nothing else.
        """
        files = open_files(name_or_folder, options)
        return cls._checked(_family_in(files, options.get("config")), files.name)._from_files(files, options)

    @classmethod
    def from_config(cls, config: ModelConfig, **options: Any) -> Any:
        """A model with random weights."""
        take_idle(options)
        return cls._checked(_family_of(config), "The config")(config, **options)

    @classmethod
    def _checked(cls, family: type[Model], where: str) -> type[Model]:
        if not issubclass(family, cls._kind):
            other = "AutoModelForCausalLM" if issubclass(family, CausalLM) else "AutoModelForSeq2SeqLM"
            raise CheckpointError(f"{where} is a {family.config_class.model_type} model: load it with {other}.")
        return cls._class_of(family)


class AutoModelForCausalLM(_AutoModel):
    """Loads a decoder-only model."""

    _kind = CausalLM


class AutoModelForImageTextToText(_AutoModel):
    """Loads a decoder that also reads pictures. `AutoProcessor` makes its inputs."""

    _kind = ImageTextToText


class AutoModelForSeq2SeqLM(_AutoModel):
    """Loads an encoder-decoder."""

    _kind = Seq2SeqLM
