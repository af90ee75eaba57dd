"""Generation for any `paddle.nn.Layer`: the mixin, its options, logits processors, stopping criteria and streamers."""

from paddlegen._lazy import exports

__all__, __getattr__, __dir__ = exports(
    __name__,
    {
        "beam_scorer": ["BeamHypotheses", "BeamSearchScorer"],
        "config": ["GenerationConfig"],
        "criteria": [
            "MaxLengthCriteria",
            "MaxTimeCriteria",
            "StoppingCriteria",
            "StoppingCriteriaList",
            "validate_stopping_criteria",
        ],
        "filters": ["TopKProcess", "TopPProcess", "get_unfinished_flag"],
        "mixin": ["GenerationMixin"],
        "outputs": ["GenerateOutput"],
        "processors": [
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
        "streamers": ["BaseStreamer", "TextIteratorStreamer", "TextStreamer"],
    },
)
