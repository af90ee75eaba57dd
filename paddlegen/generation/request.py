"""One call of `generate`, read and checked."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from paddlegen.errors import InputError, OptionError
from paddlegen.generation import chain, checks, constraints
from paddlegen.generation.beam import BeamSearch
from paddlegen.generation.beam_rules import BeamRules
from paddlegen.generation.config import OPTIONS, GenerationConfig
from paddlegen.generation.criteria import MaxTimeCriteria
from paddlegen.generation.decoder import Prompt
from paddlegen.generation.inputs import Batch, as_floats, as_ids, check_fits, read_batch
from paddlegen.generation.processors import HammingDiversityLogitsProcessor, VocabLimitLogitsProcessor
from paddlegen.generation.sampling import Sampling
from paddlegen.generation.search import Search
from paddlegen.generation.stops import Stops
from paddlegen.generation.vocabulary import Vocabulary
from paddlegen.ops import Draw

# The keywords of `generate` that are neither options nor the model's own.
RULE_KEYWORDS = ("logits_processors", "logits_processor", "prefix_allowed_tokens_fn", "tokenizer")
INPUT_KEYWORDS = ("attention_mask", "inputs_embeds", "position_ids")
ENCODER_KEYWORDS = ("decoder_input_ids", "decoder_attention_mask", "encoder_output", "encoder_outputs")
_UNLIMITED = 1 << 40


def fresh_seeds(count: int) -> list[int]:
    """From Paddle's generator, so that `paddle.seed` makes them repeatable."""
    return [high << 31 | low for high, low in paddle.randint(0, 2**31 - 1, [count, 2]).tolist()]


class Rules:
    """How to search, whatever the prompts."""

    def __init__(
        self,
        config: GenerationConfig,
        stopping_criteria: Any = None,
        logits_processors: Any = None,
        logits_processor: Any = None,
        prefix_allowed_tokens_fn: Any = None,
        tokenizer: Any = None,
    ) -> None:
        self.config, self.tokenizer = config, tokenizer
        self.cancelled: Callable[[], bool] | None = None
        given = chain.callables(logits_processors, "logits_processors") + chain.callables(
            logits_processor, "logits_processor"
        )
        self.processors = chain.merged(chain.from_options(config, prefix_allowed_tokens_fn), given)
        if (constraint := constraints.make_processor(config, tokenizer)) is not None:
            self.processors.append(constraint)
        if config.vocab_limit is not None:
            self.processors.append(VocabLimitLogitsProcessor(config.vocab_limit))
        self.criteria = chain.callables(stopping_criteria, "stopping_criteria")
        if config.max_time is not None:
            self.criteria.append(MaxTimeCriteria(config.max_time))
        self.stop_strings = checks.as_list(config.stop_strings)
        if self.stop_strings and not hasattr(tokenizer, "decode"):
            raise OptionError("stop_strings needs the model's tokenizer: pass tokenizer= too.")

        self.beams = config.decode_strategy == "beam_search"
        self.width = config.num_beams if self.beams else config.num_return_sequences
        names = [kind.__name__ for processor in self.processors for kind in type(processor).__mro__]
        if (self.beams and config.num_beam_groups > 1) != (HammingDiversityLogitsProcessor.__name__ in names):
            raise OptionError(
                "num_beam_groups and the Hamming penalty need each other: without a diversity_rate above 0, "
                "every group finds the same sequences."
            )
        self.draw = Draw()
        if config.decode_strategy == "sampling":
            self.draw = Draw(config.temperature, config.top_k, config.top_p, config.min_p)

    @property
    def pad_token_id(self) -> int:
        ends = [checks.as_list(ids)[-1] for ids in checks.as_list(self.config.eos_token_id)]
        return next(token for token in [self.config.pad_token_id, *ends, 0] if token is not None)

    @property
    def padding_id(self) -> int | None:
        """What marks padding where there is no mask. An end token may be a part of a prompt."""
        ends = [token for ids in checks.as_list(self.config.eos_token_id) for token in checks.as_list(ids)]
        return None if self.config.pad_token_id in ends else self.config.pad_token_id

    def search(self, vocabulary: Vocabulary, streams: range | None = None) -> Search:
        c = self.config
        processors = chain.Chain(self.processors, vocabulary)
        stops = Stops(
            c.eos_token_id, self.criteria, self.stop_strings, self.tokenizer, self.cancelled, vocabulary.searchers
        )
        if not self.beams:
            return Sampling(self.draw, streams or range(self.width), processors, stops, vocabulary)
        rules = BeamRules(c.length_penalty, c.early_stopping, c.length_normalization)
        siblings = c.diversity_rate if c.num_beam_groups == 1 else 0.0
        return BeamSearch(
            c.num_beams, c.num_beam_groups, c.num_return_sequences, rules, siblings, processors, stops, vocabulary
        )

    def admit(self, prompts: Sequence[Prompt], context: int | None) -> None:
        """Refuses a prompt that is too long, and gives the others their limits and seeds."""
        c = self.config
        seeds = c.seed if isinstance(c.seed, list) else [c.seed or 0] * len(prompts)
        if len(seeds) != len(prompts):
            raise OptionError(f"seed has {len(seeds)} entries, but there are {len(prompts)} prompts.")
        if c.seed is None and self.draw.temperature > 0:
            seeds = fresh_seeds(len(prompts))
        for prompt, seed in zip(prompts, seeds, strict=True):
            length = len(prompt.ids)
            check_fits(length, context)
            check_fits(len(prompt.source.ids) if prompt.source else 0, context)
            limits = [_UNLIMITED if context is None else context - length, 1 if c.fast_ptq_sampling else _UNLIMITED]
            if c.max_total_length is not None:
                if length >= c.max_total_length:
                    raise InputError(
                        f"A prompt of {length} tokens leaves no room under the generation config's total length of "
                        f"{c.max_total_length}. Pass max_new_tokens."
                    )
                limits.append(c.max_total_length - length)
            if c.max_total_length is None or "max_new_tokens" in vars(c):
                limits.append(c.max_new_tokens)
            prompt.limit, prompt.seed = min(limits), seed


@dataclass
class Request:
    rules: Rules
    batch: Batch  # what the decoder starts with
    source: Batch | None  # what the encoder reads
    prompts: list[Prompt]
    model_keywords: dict[str, Any] = field(default_factory=dict)
    synced: bool = False

    def facts(self) -> dict[str, Any]:
        """What all ranks must agree on."""
        rules = self.rules
        return {
            "the method": "generate",
            "the prompts": digest(self.prompts, self.model_keywords.get("position_ids")),
            "thoughts": self.model_keywords.get("thoughts"),
            "assistant_model": self.model_keywords.get("assistant_model") is None,
            "the logits processors": [type(processor).__name__ for processor in rules.processors],
            "the stopping criteria": [type(criterion).__name__ for criterion in rules.criteria],
            **{name: getattr(rules.config, name) for name in OPTIONS},
        }


def digest(prompts: Sequence[Prompt], *others: Any) -> bytes:
    """Of the ids, and of the shapes of embeddings, whose last bits may differ between ranks."""
    inputs = [each for prompt in prompts for each in (prompt, prompt.source) if each is not None]
    return hashlib.sha256(repr([[each.ids for each in inputs], checks.plain(others)]).encode()).digest()


def hidden_of(encoder_output: Any) -> Any:
    """The states in whatever an encoder returned."""
    states = getattr(encoder_output, "last_hidden_state", encoder_output)
    return as_floats(states[0] if isinstance(states, tuple | list) else states, "encoder_output")


def prompts_of(batch: Batch, position_ids: Any = None) -> list[Prompt]:
    prompts = [Prompt(row, batch.row_ids(row)) for row in range(len(batch.ids))]
    positions = None if position_ids is None else as_ids(position_ids, "position_ids")
    if positions is not None and positions.shape not in (batch.ids.shape, (1, batch.ids.shape[1])):
        raise InputError(
            f"position_ids has the shape {list(positions.shape)}, but the input has {list(batch.ids.shape)}."
        )
    for row, prompt in enumerate(prompts):
        if batch.embeds is not None:
            prompt.embeds = batch.row_of(batch.embeds, row)
        if positions is not None:
            prompt.positions = np.broadcast_to(positions, batch.ids.shape)[row, batch.real[row]]
    return prompts


def read_causal(rules: Rules, input_ids: Any, inputs: dict[str, Any], vocabulary: int | None) -> Request:
    embeds, padding_id = inputs.get("inputs_embeds"), rules.padding_id
    if input_ids is None and embeds is None:
        if rules.config.bos_token_id is None:
            raise InputError("With no input, generation starts from bos_token_id, but the model has none.")
        input_ids, padding_id = [[rules.config.bos_token_id]], None
    batch = read_batch(input_ids, inputs.get("attention_mask"), embeds, vocabulary=vocabulary, padding_id=padding_id)
    return Request(rules, batch, None, prompts_of(batch))


def read_source(
    input_ids: Any, inputs: dict[str, Any], vocabulary: int | None, padding_id: int | None
) -> tuple[Batch, list[Prompt]]:
    """The encoder's inputs, or its ready output."""
    ready = inputs.get("encoder_output")
    embeds = inputs.get("inputs_embeds") if ready is None else hidden_of(ready)
    batch = read_batch(input_ids, inputs.get("attention_mask"), embeds, vocabulary=vocabulary, padding_id=padding_id)
    sources = prompts_of(batch)
    for source in sources if ready is not None else ():
        source.encoded, source.embeds = source.embeds, None
    return batch, sources


def read_seq2seq(rules: Rules, input_ids: Any, inputs: dict[str, Any], vocabulary: int | None) -> Request:
    source, sources = read_source(input_ids, inputs, vocabulary, rules.padding_id)
    config, ids, mask = rules.config, inputs.get("decoder_input_ids"), inputs.get("decoder_attention_mask")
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
    return Request(rules, batch, source, prompts)
