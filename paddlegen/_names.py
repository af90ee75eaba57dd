"""Which known name a wrong one stands for: another library's word for it, or a slip of the keyboard."""

import difflib
from collections.abc import Iterable

# Names for one thing in paddlegen, transformers, PaddleNLP, vLLM, llama.cpp, Ollama and the hosted APIs.
_SYNONYMS = [
    group.split()
    for group in (
        "max_new_tokens max_tokens max_completion_tokens max_output_tokens max_dec_len max_gen_len n_predict "
        "num_predict",
        "min_new_tokens min_tokens min_dec_len",
        "stop_strings stop stops stop_sequence stop_sequences stop_words",
        "eos_token_id stop_token_ids eos_token_ids end_id",
        "num_return_sequences n num_samples candidate_count",
        "num_beams beam_size beam_width use_beam_search",
        "do_sample sample",
        "temperature temp",
        "seed random_seed sampling_seed",
        "repetition_penalty repeat_penalty penalty_score",
        "sequence_bias logit_bias",
        "bad_words_ids bad_words",
        "top_logprobs logprobs n_probs",
        "json_schema guided_json response_format schema",
        "regex guided_regex",
        "choices guided_choice choice",
        "dtype torch_dtype",
        "quantize quantization",
        "token use_auth_token",
        "cache_dir download_dir",
    )
]
# Above 0.8, since one other letter in five makes another option, such as top_a beside top_k.
_ALIKE = 0.81


def meant(name: str, known: Iterable[str]) -> str | None:
    """The known name with this meaning or nearly this spelling, if there is one."""
    names, plain = list(known), name.lower().replace("-", "_")
    for group in _SYNONYMS:
        if plain in group:
            return next((each for each in group if each in names), None)
    # A further word makes another option, as in encoder_repetition_penalty, and a slip adds only a letter or two.
    near = {each.lower(): each for each in names if abs(len(each) - len(plain)) <= 2 and not _opposed(each, plain)}
    swapped = [each for each in near if sorted(each) == sorted(plain)]
    return next((near[each] for each in swapped or difflib.get_close_matches(plain, near, 1, _ALIKE)), None)


def _opposed(one: str, other: str) -> bool:
    return {one[:3], other[:3]} in ({"min", "max"}, {"bos", "eos"})
