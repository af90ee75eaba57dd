"""The calls of `generate` that are recorded, in paddlegen's spelling."""

from collections import Counter

from tools.references.cases import Recipe
from tools.references.peer import Options, Tokens


def greedy(length: int) -> Options:
    return {"max_new_tokens": length}


def beams(length: int, normalization: str, width: int = 4) -> Options:
    return {
        "decode_strategy": "beam_search",
        "num_beams": width,
        "num_return_sequences": width,
        "length_normalization": normalization,
        "max_new_tokens": length,
    }


def _commonest(texts: list[Tokens], count: int) -> Tokens:
    return [token for token, _ in Counter(token for text in texts for token in text[2:]).most_common(count)]


def common_end(texts: list[Tokens]) -> Options:
    """A model's own end token comes too seldom. With a common one, rows and beams end at many lengths."""
    return {"eos_token_id": _commonest(texts, 1)[0]}


def _common_ends(texts: list[Tokens]) -> Options:
    return {"eos_token_id": _commonest(texts, 3)}


def _bad_words(texts: list[Tokens]) -> Options:
    longest = max(texts, key=len)
    return {"bad_words_ids": [longest[5:6], texts[0][1:3] or longest[1:3], texts[-1][:3]]}


def _sequence_bias(texts: list[Tokens]) -> Options:
    longest = max(texts, key=len)
    return {"sequence_bias": [[longest[4:5], -2.5], [longest[1:3], -6.0], [[texts[-1][0], 40], 7.0], [[41], 1.5]]}


def _suppressed(texts: list[Tokens]) -> Options:
    return {"suppress_tokens": _commonest(texts, 3)}


def family(normalization: str) -> dict[str, Recipe]:
    """What every tiny model is asked."""
    return {"greedy": [greedy(20)], "beams": [beams(12, normalization, width=3)]}


def _shared_processors(base: Options) -> dict[str, Recipe]:
    """Those that both transformers and PaddleNLP have."""
    return {
        "repetition-penalty": [base, {"repetition_penalty": 1.4}],
        "no-repeat-ngram": [base, {"no_repeat_ngram_size": 2}],
        "min-new-tokens": [base, common_end, {"min_new_tokens": base["max_new_tokens"] - 4}],
        "forced-eos": [base, {"forced_eos_token_id": 2}],
    }


def _processors(base: Options) -> dict[str, Recipe]:
    return {
        **_shared_processors(base),
        "end-tokens": [base, _common_ends],
        "bad-words": [base, _bad_words],
        "sequence-bias": [base, _sequence_bias],
        "suppress-tokens": [base, _suppressed],
        "prefix-allowed": [base, {"prefix_allowed_tokens_fn": True}],
        # Bias and penalty do not commute, so this one shows their order.
        "together": [base, _sequence_bias, _suppressed, {"repetition_penalty": 1.8, "no_repeat_ngram_size": 3}],
    }


def _endings(base: Options) -> dict[str, Recipe]:
    return {
        "plain": [base],
        "common-end": [base, common_end],
        "best-only": [base, common_end, {"num_return_sequences": 1}],
        **{f"length-penalty-{penalty}": [base, common_end, {"length_penalty": penalty}] for penalty in (0.0, 2.0)},
        "early-stopping": [base, common_end, {"length_penalty": 2.0}, {"early_stopping": True}],
    }


# With so few tokens most beams end early, and the outcome hangs on the step at which a search gives up.
FEW_TOKENS = 13


def for_few_tokens(normalization: str) -> dict[str, Recipe]:
    ending: Recipe = [beams(12, normalization, width=3), common_end]
    last: dict[str, Options] = {
        "length-penalty-0.5": {"length_penalty": 0.5},
        "length-penalty-3.0": {"length_penalty": 3.0},
        "early-stopping": {"early_stopping": True},
    }
    if normalization == "power":
        last["never-early"] = {"early_stopping": "never"}
    else:
        last["siblings"] = {"diversity_rate": 0.5}
    return {"beams": ending, **{name: [*ending, options] for name, options in last.items()}}


def _named(prefix: str, recipes: dict[str, Recipe]) -> dict[str, Recipe]:
    return {f"{prefix}-{name}": recipe for name, recipe in recipes.items()}


def for_transformers(length: int) -> dict[str, Recipe]:
    base = beams(length, "power")
    endings = {
        **_endings(base),
        "length-penalty-negative": [base, common_end, {"length_penalty": -0.5}],
        "never-early": [base, common_end, {"length_penalty": 2.0}, {"early_stopping": "never"}],
    }
    return {**_named("greedy", _processors(greedy(length))), **_named("beams", {**endings, **_processors(base)})}


def for_paddlenlp(length: int) -> dict[str, Recipe]:
    base = beams(length, "gnmt")
    # PaddleNLP's groups share one list of finished hypotheses, so they are comparable only where none ends.
    endless = {**base, "min_new_tokens": length}
    return {
        **_named("beams", {**_endings(base), **_shared_processors(base)}),
        "siblings": [base, {"diversity_rate": 0.7}],
        "siblings-common-end": [base, common_end, {"diversity_rate": 1.5}],
        "groups-of-two": [endless, {"num_beam_groups": 2, "diversity_rate": 0.8}],
        "groups-of-one": [endless, {"num_beam_groups": 4, "diversity_rate": 1.5}],
        "groups-best-two": [endless, {"num_return_sequences": 2}, {"num_beam_groups": 2, "diversity_rate": 0.3}],
        "groups-repetition-penalty": [
            endless,
            {"num_beam_groups": 2, "diversity_rate": 0.8},
            {"repetition_penalty": 1.4},
        ],
    }


# Sampling filters, alone and in mixes whose outcome depends on their order.
FILTERS: dict[str, Options] = {
    "temperature": {"temperature": 0.6, "top_k": 0},
    "top-k": {"top_k": 5},
    "top-p": {"top_k": 0, "top_p": 0.6},
    "min-p": {"top_k": 0, "min_p": 0.15},
    "temperature-top-p": {"temperature": 1.6, "top_k": 0, "top_p": 0.4},
    "temperature-min-p": {"temperature": 1.6, "top_k": 0, "min_p": 0.3},
    "top-k-top-p": {"top_k": 8, "top_p": 0.7},
    "all": {"temperature": 1.3, "top_k": 12, "top_p": 0.85, "min_p": 0.2, "repetition_penalty": 1.5},
}
