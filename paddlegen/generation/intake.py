"""Turns a call's arguments into a search plan and checked prompts, for `generate`, `LLM` and exports alike.

`model` here is anything with a `config` and a `generation_config`, both optional.
"""

import hashlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from paddlegen._advice import advice
from paddlegen.decoding.config import checks, precedence
from paddlegen.decoding.config.generation_config import OPTION_NAMES, OPTIONS, GenerationConfig
from paddlegen.decoding.ids import as_ids
from paddlegen.decoding.plan import SearchPlan
from paddlegen.decoding.sequence import Prompt
from paddlegen.errors import InputError, OptionError, UnknownOptionError
from paddlegen.generation.custom_layer.hooks import is_encoder_decoder
from paddlegen.generation.inputs import Batch, as_floats, check_fits, read_batch
from paddlegen.parallel.mesh import Mesh

# The keywords of `generate` that are not options: a user's own code, and inputs.
_CALLBACKS = ("stopping_criteria", "logits_processors", "logits_processor", "prefix_allowed_tokens_fn")
INPUT_KEYWORDS = ("attention_mask", "inputs_embeds", "position_ids")
ENCODER_KEYWORDS = ("decoder_input_ids", "decoder_attention_mask", "encoder_output", "encoder_outputs")
TEXT_LEVEL = "_text_level"  # the keyword under which `LLM` passes the plan's `kind` and `grammar`
_UNLIMITED = 1 << 40


@dataclass(eq=False)
class GenerateCall:
    """One call's plan and checked prompts."""

    plan: SearchPlan
    prompts: list[Prompt]
    batch: Batch | None = None  # the model's input, or its encoder's, as the caller padded it
    inputs: dict[str, Any] = field(default_factory=dict)  # the keywords that are for the model
    synced: bool = False  # `synced_gpus`


def read_plan(
    model: Any,
    generation_config: Any,
    keywords: dict[str, Any],
    others: Collection[str],
    check: Callable[[GenerationConfig], None] | None = None,
) -> SearchPlan:
    """Takes the options and callbacks out of `keywords`. What is left must be named in `others`.

    `check` gets the merged options, and may refuse or edit them.
    """
    options = {name: keywords.pop(name) for name in list(keywords) if name in OPTION_NAMES}
    callbacks = {name: keywords.pop(name) for name in (*_CALLBACKS, "tokenizer") if name in keywords}
    callbacks |= keywords.pop(TEXT_LEVEL, {})
    for name in keywords.keys() - others:
        hint = advice(name, [*OPTION_NAMES, *_CALLBACKS, *others])
        raise UnknownOptionError(f"generate has no option {name!r}, and the model takes no such input.{hint}")
    config = precedence.for_model(model, generation_config, options)
    if check is not None:
        check(config)
    return SearchPlan(config, **callbacks)


def vocabulary_size(model: Any) -> int | None:
    return getattr(getattr(model, "config", None), "vocab_size", None)


def context_length(model: Any) -> int | None:
    return getattr(model, "context_length", getattr(getattr(model, "config", None), "max_position_embeddings", None))


def read_call(model: Any, plan: SearchPlan, input_ids: Any, inputs: dict[str, Any]) -> GenerateCall:
    """Checks the prompts, and gives each its limit of new tokens. `draw_seeds` must follow."""
    call = read_prompts(model, plan, input_ids, inputs)
    for prompt in call.prompts:
        prompt.limit = _limit(plan, prompt, context_length(model))
    return call


def read_prompts(model: Any, plan: SearchPlan, input_ids: Any, inputs: dict[str, Any]) -> GenerateCall:
    """`read_call` without the limits."""
    read = _read_seq2seq if is_encoder_decoder(model) else _read_causal
    batch, prompts = read(plan, input_ids, inputs, vocabulary_size(model))
    read_here = ("decoder_input_ids", "decoder_attention_mask")
    return GenerateCall(plan, prompts, batch, {name: x for name, x in inputs.items() if name not in read_here})


def draw_seeds(plan: SearchPlan, prompts: Sequence[Prompt]) -> None:
    """Gives each prompt its seed: the caller's, or one from Paddle's generator, so that `paddle.seed` repeats it."""
    seed = plan.config.seed
    seeds = seed if isinstance(seed, list) else [seed or 0] * len(prompts)
    if len(seeds) != len(prompts):
        raise OptionError(f"seed has {len(seeds)} entries, but there are {len(prompts)} prompts.")
    if seed is None and prompts and (plan.sampling.temperature or plan.plugin):
        seeds = [high << 31 | low for high, low in paddle.randint(0, 2**31 - 1, [len(prompts), 2]).tolist()]
    for prompt, own in zip(prompts, seeds, strict=True):
        prompt.seed = own


def agree_on_call(mesh: Mesh, call: GenerateCall) -> None:
    """Refuses a call that differs between ranks, and gives all ranks the seeds that rank 0 has drawn."""
    plan = call.plan
    mesh.agree(
        lambda: {
            "the method": "generate",
            "the prompts": digest(call.prompts, call.inputs.get("position_ids")),
            "assistant_model": plan.assistant is None,
            "the logits processors": [type(each).__name__ for each in plan.processors.processors],
            "the stopping criteria": [type(each).__name__ for each in plan.stops.criteria],
            **({plan.plugin.name: repr(plan.plugin)} if plan.plugin else {}),
            **{name: getattr(plan.config, name) for name in OPTIONS},
        }
    )
    for prompt, seed in zip(call.prompts, mesh.world.broadcast_object([p.seed for p in call.prompts]), strict=True):
        prompt.seed = seed


def digest(prompts: Sequence[Prompt], *others: Any) -> bytes:
    """A hash of the ids and pictures. Embeddings count only by length, as their last bits may differ between ranks."""
    inputs = [each for prompt in prompts for each in (prompt, prompt.source) if each is not None]
    return hashlib.sha256(
        repr([[(each.tokens(), each.targets) for each in inputs], checks.plain(others)]).encode()
    ).digest()


def _limit(plan: SearchPlan, prompt: Prompt, context: int | None) -> int:
    """The most new tokens of a prompt, under the options and the model's context."""
    c, length = plan.config, len(prompt.ids)
    check_fits(length, context)
    check_fits(len(prompt.source.ids) if prompt.source else 0, context)
    limits = [1 if c.fast_ptq_sampling else _UNLIMITED]
    if context is not None:
        # A plug-in's tentative tokens before the last new one need positions too.
        limits.append(max(context - length - max(plan.plugin.lookahead - 1 if plan.plugin else 0, 0), 0))
    if c.max_total_length is not None:
        if length >= c.max_total_length:
            raise InputError(
                f"A prompt of {length} tokens leaves no room under the generation config's total length of "
                f"{c.max_total_length}. Pass max_new_tokens."
            )
        limits.append(c.max_total_length - length)
    if c.max_total_length is None or "max_new_tokens" in vars(c):
        limits.append(c.max_new_tokens)
    return min(limits)


def prompts_of(batch: Batch, position_ids: Any = None) -> list[Prompt]:
    """Each row without its padding."""
    prompts = [Prompt(row, batch.row_ids(row)) for row in range(len(batch.ids))]
    for prompt in prompts if batch.embeds is not None else ():
        prompt.embeds = batch.row_of(batch.embeds, prompt.index)
    place_prompts(prompts, batch, position_ids)
    return prompts


def place_prompts(prompts: Sequence[Prompt], batch: Batch, position_ids: Any) -> None:
    """Gives the prompts the caller's positions, if there are any."""
    if position_ids is None:
        return
    positions = as_ids(position_ids, "position_ids")
    if positions.shape not in (batch.ids.shape, (1, batch.ids.shape[1])):
        raise InputError(
            f"position_ids has the shape {list(positions.shape)}, but the input has {list(batch.ids.shape)}."
        )
    for prompt, own, real in zip(prompts, np.broadcast_to(positions, batch.ids.shape), batch.real, strict=True):
        prompt.positions = own[real]


def read_source(
    input_ids: Any, inputs: dict[str, Any], vocabulary: int | None, padding_id: int | None
) -> tuple[Batch, list[Prompt]]:
    """The encoder's inputs, or its ready output."""
    ready, embeds = inputs.get("encoder_output"), inputs.get("inputs_embeds")
    if ready is not None:
        states = getattr(ready, "last_hidden_state", ready)
        embeds = as_floats(states[0] if isinstance(states, tuple | list) else states, "encoder_output")
    batch = read_batch(input_ids, inputs.get("attention_mask"), embeds, vocabulary=vocabulary, padding_id=padding_id)
    sources = prompts_of(batch)
    for source in sources if ready is not None else ():
        source.encoded, source.embeds = source.embeds, None
    return batch, sources


def _read_causal(
    plan: SearchPlan, input_ids: Any, inputs: dict[str, Any], vocabulary: int | None
) -> tuple[Batch, list[Prompt]]:
    embeds, padding_id = inputs.get("inputs_embeds"), plan.padding_id
    if input_ids is None and embeds is None:
        if plan.config.bos_token_id is None:
            raise InputError("With no input, generation starts from bos_token_id, but the model has none.")
        input_ids, padding_id = [[plan.config.bos_token_id]], None
    batch = read_batch(input_ids, inputs.get("attention_mask"), embeds, vocabulary=vocabulary, padding_id=padding_id)
    return batch, prompts_of(batch)


def _read_seq2seq(
    plan: SearchPlan, input_ids: Any, inputs: dict[str, Any], vocabulary: int | None
) -> tuple[Batch, list[Prompt]]:
    source, sources = read_source(input_ids, inputs, vocabulary, plan.padding_id)
    config, ids, mask = plan.config, inputs.get("decoder_input_ids"), inputs.get("decoder_attention_mask")
    start = config.bos_token_id if config.decoder_start_token_id is None else config.decoder_start_token_id
    if ids is None and start is None:
        raise InputError("The decoder has nothing to start from: pass decoder_start_token_id or decoder_input_ids.")
    batch = read_batch(
        [[start]] * len(sources) if ids is None else ids, mask, vocabulary=vocabulary, name="decoder_input_ids"
    )
    if len(batch.ids) != len(sources):
        raise InputError(f"decoder_input_ids has {len(batch.ids)} rows, but the encoder's input has {len(sources)}.")
    prompts = prompts_of(batch)
    for prompt, own in zip(prompts, sources, strict=True):
        prompt.source = own
        if start is not None and prompt.ids[0] != start:
            prompt.ids.insert(0, start)
    return source, prompts
