"""paddlegen's models under transformers' conventions: import from here what a script imports from transformers.

The models are those of `paddlegen`. Their `generate` takes transformers' arguments, and returns what it returns.
"""

import functools
from typing import Any

from paddlegen.loading import auto  # isort: skip  (first, since it imports Paddle without its noise)
from paddlegen.decoding.logits.processors import LogitsProcessor, LogitsProcessorList
from paddlegen.decoding.stopping.criteria import StoppingCriteria, StoppingCriteriaList
from paddlegen.generation.seeding import set_seed
from paddlegen.generation.streamers import TextIteratorStreamer, TextStreamer
from paddlegen.generation.transformers.config import GenerationConfig
from paddlegen.generation.transformers.mixin import TransformersGeneration
from paddlegen.loading.auto import AutoConfig
from paddlegen.modeling.base import Model
from paddlegen.text.auto import AutoTokenizer

# One class reads every family's tokenizer.
_TOKENIZERS = ["PreTrainedTokenizerFast"] + [
    f"{family}Tokenizer{speed}"
    for family in ("Bart", "Cohere", "GPT2", "Llama", "Qwen2", "T5")
    for speed in ("", "Fast")
]
_FAMILIES = {family.__name__: family for family in auto.families()}
_CONFIGS = {family.config_class.__name__: family.config_class for family in _FAMILIES.values()}

__all__ = [
    "AutoConfig",
    "AutoModelForCausalLM",
    "AutoModelForSeq2SeqLM",
    "AutoTokenizer",
    "GenerationConfig",
    "LogitsProcessor",
    "LogitsProcessorList",
    "StoppingCriteria",
    "StoppingCriteriaList",
    "TextIteratorStreamer",
    "TextStreamer",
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


class AutoModelForSeq2SeqLM(auto.AutoModelForSeq2SeqLM):
    """Loads an encoder-decoder, whose `generate` is as in transformers."""

    _class_of = staticmethod(_adapted)


# Model cards also import a family's own classes, such as T5Tokenizer and T5ForConditionalGeneration.
_BY_FAMILY = dict.fromkeys(_TOKENIZERS, AutoTokenizer) | _CONFIGS | {n: _adapted(f) for n, f in _FAMILIES.items()}
globals().update(_BY_FAMILY)
__all__ += sorted(_BY_FAMILY)
