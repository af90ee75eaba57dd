"""A call's options, turned into the parts that its searches share."""

from typing import Any

from paddlegen.backends.sampling import GREEDY, SamplingParams
from paddlegen.decoding.config import checks
from paddlegen.decoding.config.generation_config import GenerationConfig
from paddlegen.decoding.logits import chain, constraints
from paddlegen.decoding.logits.processors import HammingDiversityLogitsProcessor, VocabLimitLogitsProcessor
from paddlegen.decoding.search.base import SearchPlugin
from paddlegen.decoding.search.beam import BeamSearch
from paddlegen.decoding.search.beam_scoring import BeamScoring
from paddlegen.decoding.search.sampling import SamplingSearch
from paddlegen.decoding.sequence import Prompt
from paddlegen.decoding.stopping.checker import StopChecker
from paddlegen.errors import OptionError
from paddlegen.text.prompts import PromptKind


class SearchPlan:
    """How to search, whatever the prompts. It is built once for a call, since large options make that slow."""

    def __init__(
        self,
        config: GenerationConfig,
        stopping_criteria: Any = None,
        logits_processors: Any = None,
        logits_processor: Any = None,
        prefix_allowed_tokens_fn: Any = None,
        tokenizer: Any = None,
        kind: PromptKind = PromptKind.TEXT,
        grammar: str | None = None,
    ) -> None:
        """`kind` says whether the prompts are chats. `grammar`, in Lark, takes the place of the config's constraint."""
        c = self.config = config
        self.beams = c.decode_strategy == "beam_search"
        self.width = c.num_beams if self.beams else c.num_return_sequences  # the most sequences of one prompt
        self.sampling = GREEDY
        if c.decode_strategy == "sampling":
            self.sampling = SamplingParams(c.temperature, c.top_k, c.top_p, c.min_p)
        self.beam_scoring = BeamScoring(c.length_penalty, c.early_stopping, c.length_normalization)
        self.sibling_rate = c.diversity_rate if c.num_beam_groups == 1 else 0.0
        self.top_count = c.top_logprobs if c.return_dict_in_generate else 0
        outputs = ("scores", "hidden_states", "attentions") if c.return_dict_in_generate else ()
        self.recorded = [name for name in outputs if getattr(c, f"output_{name}")]
        self.records_layers = bool(set(self.recorded) - {"scores"})
        self.assistant: Any = None  # the draft model
        self.plugin: SearchPlugin | None = None

        given = chain.callables(logits_processors, "logits_processors")
        given += chain.callables(logits_processor, "logits_processor")
        processors = chain.merged(chain.from_options(c, prefix_allowed_tokens_fn), given)
        self.constraint = constraints.make_processor(c, tokenizer, kind, grammar)
        if self.constraint is not None:
            processors.append(self.constraint)
        if c.vocab_limit is not None:
            processors.append(VocabLimitLogitsProcessor(c.vocab_limit))
        self.processors = chain.ProcessorChain(processors, c.num_beam_groups if self.beams else 0)
        self.stops = StopChecker(c, chain.callables(stopping_criteria, "stopping_criteria"), tokenizer, kind)

        names = [base.__name__ for processor in processors for base in type(processor).__mro__]
        if (self.beams and c.num_beam_groups > 1) != (HammingDiversityLogitsProcessor.__name__ in names):
            raise OptionError(
                "num_beam_groups and the Hamming penalty need each other: without a diversity_rate above 0, "
                "every group finds the same sequences."
            )

    @property
    def pad_token_id(self) -> int:
        """What fills finished rows of the output."""
        ends = [ids[-1] for ids in checks.as_lists(self.config.eos_token_id)]
        return next(token for token in [self.config.pad_token_id, *ends, 0] if token is not None)

    @property
    def padding_id(self) -> int | None:
        """What marks padding in an input without a mask. An end token cannot, since a prompt may hold one."""
        ends = [token for ids in checks.as_lists(self.config.eos_token_id) for token in ids]
        return None if self.config.pad_token_id in ends else self.config.pad_token_id

    @property
    def can_speculate(self) -> bool:
        return self.config.use_cache and not (self.beams or self.plugin or self.records_layers)

    def search(self, prompt: Prompt) -> Any:
        search = (BeamSearch if self.beams else SamplingSearch)(self, prompt)
        return search if self.plugin is None else self.plugin.wrap(search)
