"""Generation for any `paddle.nn.Layer`: the mixin, its options, logits processors, stopping criteria and streamers."""

from paddlegen._lazy import exports

__all__, __getattr__, __dir__ = exports(
    __name__,
    {
        "generation.paddlenlp.beam_scorer": ["BeamHypotheses", "BeamSearchScorer"],
        "decoding.config.generation_config": ["GenerationConfig"],
        "decoding.stopping.criteria": [
            "MaxLengthCriteria",
            "MaxTimeCriteria",
            "StoppingCriteria",
            "StoppingCriteriaList",
            "validate_stopping_criteria",
        ],
        "generation.paddlenlp.functions": ["TopKProcess", "TopPProcess", "get_unfinished_flag"],
        "generation.mixin": ["GenerationMixin"],
        "decoding.output": ["GenerateOutput"],
        "decoding.logits.processors": [
            "ForcedBOSTokenLogitsProcessor",
            "ForcedEOSTokenLogitsProcessor",
            "FrequencyPenaltyLogitsProcessor",
            "HammingDiversityLogitsProcessor",
            "InfNanRemoveLogitsProcessor",
            "LogitsProcessor",
            "LogitsProcessorList",
            "MinLengthLogitsProcessor",
            "NoBadWordsLogitsProcessor",
            "NoRepeatNGramLogitsProcessor",
            "PrefixConstrainedLogitsProcessor",
            "PresencePenaltyLogitsProcessor",
            "RepetitionPenaltyLogitsProcessor",
            "SequenceBiasLogitsProcessor",
            "SuppressTokensAtBeginLogitsProcessor",
            "SuppressTokensLogitsProcessor",
            "VocabLimitLogitsProcessor",
        ],
        "generation.streamers": ["BaseStreamer", "TextIteratorStreamer", "TextStreamer"],
    },
)
