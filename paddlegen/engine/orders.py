"""Checks a text-level call, and gives it the defaults that text calls for."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paddlegen.engine.core import Engine
from paddlegen.engine.task import RULE_OPTIONS, Options, Order
from paddlegen.errors import InputError, OptionError, UnknownOptionError, suggestion
from paddlegen.generation import hooks
from paddlegen.generation.checks import as_list
from paddlegen.generation.config import ALIASES, OPTIONS, GenerationConfig
from paddlegen.generation.options import for_model, model_defaults
from paddlegen.generation.request import read_causal, read_seq2seq

LONGEST_BY_DEFAULT = 512
_LENGTHS = {"max_new_tokens", "max_length", "max_total_length"}
_DIRECT = ("assistant_model", "thoughts")
_OUTPUT = {"trunc_input": True, "return_dict_in_generate": True} | dict.fromkeys(
    ("output_scores", "output_attentions", "output_hidden_states"), False
)


def read_options(engine: Engine, given: Mapping[str, Any]) -> Options:
    model, known = engine.model, [*OPTIONS, *ALIASES, *RULE_OPTIONS, *_DIRECT]
    for name in given:
        if name in _OUTPUT:
            raise OptionError(f"{name} is about tensors, which only `llm.model.generate` returns.")
        if name not in known:
            raise UnknownOptionError(f"There is no generation option {name!r}.{suggestion(name, known)}")
    defaults = model_defaults(model)
    chosen = {name: value for name, value in given.items() if name in OPTIONS or name in ALIASES}
    added = default_length(chosen, defaults) | default_strategy(chosen) | default_tokens(defaults, engine.tokenizer)
    # None leaves a length or the strategy open, and switches any other option off.
    chosen = (
        _OUTPUT
        | added
        | {name: value for name, value in chosen.items() if value is not None or name not in ("do_sample", *_LENGTHS)}
    )
    config = for_model(model, None, chosen)
    keywords = {name: value for name, value in given.items() if name in RULE_OPTIONS or name in _DIRECT} | chosen
    direct = (
        keywords.get("assistant_model", engine.assistant) is not None
        or keywords.get("thoughts", model.thoughts) is not None
        or bool(config.prompt_lookup_num_tokens)
        or not config.use_cache
        or engine.mesh.data.size > 1
        or model._has_own_hooks()
        or hooks.overrides(model, "adjust_logits_during_generation")
    )
    return Options(keywords, config, direct)


def default_length(given: Mapping[str, Any], checkpoint: GenerationConfig) -> dict[str, Any]:
    asked = {name for name, value in given.items() if value is not None}
    return {} if _LENGTHS & {*asked, *vars(checkpoint)} else {"max_new_tokens": LONGEST_BY_DEFAULT}


def default_strategy(given: Mapping[str, Any]) -> dict[str, Any]:
    asked = vars(GenerationConfig(**given))
    samples = asked.get("temperature", 0) > 0 and "decode_strategy" not in asked and asked.get("num_beams", 1) == 1
    return {"do_sample": True} if samples else {}


def default_tokens(checkpoint: GenerationConfig, tokenizer: Any) -> dict[str, Any]:
    # Chat models are often published with the end of a turn known only to the tokenizer.
    ends, own = as_list(checkpoint.eos_token_id), tokenizer.eos_token_id
    return {"vocab_limit": len(tokenizer)} | ({} if own is None or own in ends else {"eos_token_id": [*ends, own]})


def make_orders(
    engine: Engine,
    options: Options,
    prompts: Sequence[Any],
    chats: Sequence[bool],
    streamed: bool = False,
    names: Sequence[str] | None = None,
) -> list[Order]:
    """`prompts` are ids, and `names` say in a refusal which one is meant."""
    model, rules = engine.model, options.rules(engine.tokenizer)
    seq2seq, seeds, orders = model.config.is_encoder_decoder, options.config.seed, []
    if isinstance(seeds, list) and len(seeds) != len(prompts):
        raise OptionError(f"seed has {len(seeds)} entries, but there are {len(prompts)} prompts.")
    # Prompts are admitted one by one, so that a refusal can name its own.
    rules.config = copy.copy(options.config)
    for index, (ids, chat) in enumerate(zip(prompts, chats, strict=True)):
        with naming(index, len(prompts), names):
            inputs = {"attention_mask": [[1] * len(ids)]}
            request = (read_seq2seq if seq2seq else read_causal)(rules, [ids], inputs, model.config.vocab_size)
            rules.config.seed = seeds[index] if isinstance(seeds, list) else seeds
            rules.admit(request.prompts, model.context_length)
            request.prompts[0].index = index
            orders.append(Order(request.prompts[0], options, not (chat or seq2seq), streamed and not rules.beams))
            engine.check(orders[-1])
    return orders


@contextlib.contextmanager
def naming(index: int, count: int, names: Sequence[str] | None = None) -> Iterator[None]:
    """Says which of several prompts a refusal is about."""
    try:
        yield
    except InputError as error:
        name = names[index] if names else f"Prompt {index}" * (count > 1)
        if not name:
            raise
        raise type(error)(f"{name}: {error}") from None
