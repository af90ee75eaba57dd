"""paddlegen's models under transformers' conventions: import from here what a script imports from transformers.

The models are those of `paddlegen`. Their `generate` takes transformers' arguments, and returns what it returns.
"""

import functools
import os
from typing import Any

from paddlegen.loading import auto  # isort: skip  (first, since it imports Paddle without its noise)
from paddlegen.checkpoint.opening import FILE_OPTIONS
from paddlegen.decoding.logits.processors import LogitsProcessor, LogitsProcessorList
from paddlegen.decoding.stopping.criteria import StoppingCriteria, StoppingCriteriaList
from paddlegen.errors import OptionError
from paddlegen.generation.seeding import set_seed
from paddlegen.generation.streamers import TextIteratorStreamer, TextStreamer
from paddlegen.generation.transformers.config import GenerationConfig
from paddlegen.generation.transformers.mixin import TransformersGeneration
from paddlegen.generation.transformers.pipeline import TextGenerationPipeline
from paddlegen.loading.auto import AutoConfig
from paddlegen.modeling.base import Model
from paddlegen.modeling.causal import CausalLM
from paddlegen.modeling.devices import check_device_map
from paddlegen.text.auto import AutoTokenizer
from paddlegen.text.processor import AutoProcessor

# One class reads every family's tokenizer.
_TOKENIZERS = ["PreTrainedTokenizerFast", "Qwen3_5Tokenizer", "TokenizersBackend"] + [
    f"{family}Tokenizer{speed}"
    for family in ("Bart", "Cohere", "Gemma", "GPT2", "Llama", "Qwen2", "T5")
    for speed in ("", "Fast")
]
_LOADING = ("dtype", "torch_dtype", "device_map", "trust_remote_code")
_FAMILIES: dict[str, Any] = {family.__name__: family for family in auto.families()}
_CONFIGS = {family.config_class.__name__: family.config_class for family in _FAMILIES.values()}

__all__ = [
    "AutoConfig",
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForSeq2SeqLM",
    "AutoProcessor",
    "AutoTokenizer",
    "GenerationConfig",
    "LogitsProcessor",
    "LogitsProcessorList",
    "StoppingCriteria",
    "StoppingCriteriaList",
    "TextIteratorStreamer",
    "TextStreamer",
    "pipeline",
    "set_seed",
]


@functools.cache
def _adapted(family: type[Model]) -> Any:
    """The family's subclass with transformers' `generate`."""
    if issubclass(family, TransformersGeneration):
        return family
    return type(family.__name__, (TransformersGeneration, family), {"__module__": __name__, "__doc__": family.__doc__})


class AutoModelForCausalLM(auto.AutoModelForCausalLM):
    """Loads a decoder-only model, whose `generate` is as in transformers."""

    _class_of = staticmethod(_adapted)


class AutoModelForImageTextToText(auto.AutoModelForImageTextToText):
    """Loads a decoder that also reads pictures, whose `generate` is as in transformers."""

    _class_of = staticmethod(_adapted)


class AutoModelForSeq2SeqLM(auto.AutoModelForSeq2SeqLM):
    """Loads an encoder-decoder, whose `generate` is as in transformers."""

    _class_of = staticmethod(_adapted)


def pipeline(
    task: str,
    model: Any,
    *,
    tokenizer: Any = None,
    device: Any = None,
    model_kwargs: dict[str, Any] | None = None,
    **options: Any,
) -> TextGenerationPipeline:
    """A function from texts or chats to their continuations. `model` is a folder, a hub name or a model from here.

    `options` are the usual ones of `from_pretrained`, and those of a call. `model_kwargs` go to `from_pretrained` too.
    """
    if task != "text-generation":
        raise OptionError(f"The only pipeline is 'text-generation'. For {task!r}, call the model's generate.")
    loading = {name: options.pop(name) for name in (*_LOADING, *FILE_OPTIONS) if name in options} | (model_kwargs or {})
    hub_options = {name: loading[name] for name in FILE_OPTIONS if name in loading}
    if isinstance(model, str | os.PathLike):
        tokenizer = model if tokenizer is None else tokenizer
        model = AutoModelForCausalLM.from_pretrained(model, **loading)
    elif not isinstance(model, TransformersGeneration) or not isinstance(model, CausalLM) or tokenizer is None:
        raise OptionError("pipeline takes a name, or a decoder-only model from paddlegen.hf together with tokenizer=.")
    else:
        check_device_map(loading.get("device_map"))
        model.to(dtype=loading.get("dtype", loading.get("torch_dtype")))
        for name in loading.keys() - {*_LOADING, *FILE_OPTIONS}:
            raise OptionError(f"The model is loaded already, so {name} cannot take effect.")
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer, **hub_options)
    return TextGenerationPipeline(model.to("cpu" if device == -1 else device), tokenizer, **options)


# Model cards also import a family's own classes, such as T5Tokenizer and T5ForConditionalGeneration.
_BY_FAMILY = dict.fromkeys(_TOKENIZERS, AutoTokenizer) | _CONFIGS | {n: _adapted(f) for n, f in _FAMILIES.items()}
globals().update(_BY_FAMILY)
__all__ += sorted(_BY_FAMILY)
