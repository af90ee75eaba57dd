"""Calls of transformers' `generate` on padded batches, whose whole results `paddlegen.hf` must return."""

from typing import Any

_LEFT = {"input_ids": [[5, 9, 44, 17, 80], [0, 0, 0, 61, 23]], "attention_mask": [[1] * 5, [0, 0, 0, 1, 1]]}
_RIGHT = {"input_ids": [[5, 9, 44, 17, 80], [61, 23, 0, 0, 0]], "attention_mask": [[1] * 5, [1, 1, 0, 0, 0]]}
_ONE = {"inputs": [[5, 9, 44, 17, 80]]}
# With so many end tokens, rows of random weights end early, and at different steps.
_ENDS = {"eos_token_id": list(range(10, 101, 7))}
_DICT = {"return_dict_in_generate": True, "output_scores": True}
_BEAMS = {"num_beams": 3, "num_return_sequences": 2, "max_new_tokens": 6}
_DRAW = {**_LEFT, **_DICT, "do_sample": True, "max_new_tokens": 1}

# The tiny model, and the keywords. Those that are not options become tensors.
CALLS: dict[str, tuple[str, dict[str, Any]]] = {
    "default-length": ("llama", _ONE),
    "no-input": ("llama", {"max_new_tokens": 3}),
    "no-mask": ("llama", {"inputs": _LEFT["input_ids"], "max_new_tokens": 3}),
    "rows-that-end": ("llama", {**_LEFT, **_ENDS, "max_new_tokens": 12}),
    "no-padding-id": ("gpt2", {**_LEFT, **_ENDS, "max_new_tokens": 12}),
    "max-length": ("llama", {**_LEFT, "max_length": 9}),
    "min-length": ("llama", {**_LEFT, "eos_token_id": list(range(3, 95)), "min_length": 8, "max_length": 12}),
    "both-lengths": ("llama", {**_LEFT, "max_length": 7, "max_new_tokens": 4}),
    "idle-options": ("llama", {**_ONE, "max_new_tokens": 3, "typical_p": 1.0, "cache_implementation": "dynamic"}),
    "scores": ("llama", {**_ONE, **_DICT, "output_logits": True, "repetition_penalty": 1.5, "max_new_tokens": 4}),
    "only-logits": ("llama", {**_LEFT, "return_dict_in_generate": True, "output_logits": True, "max_length": 7}),
    "default-top-k": ("llama", _DRAW),
    "top-k-and-top-p": ("llama", {**_DRAW, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "num_return_sequences": 2}),
    "min-p": ("llama", {**_DRAW, "temperature": 1.4, "top_k": 0, "min_p": 0.1}),
    "beams": ("llama", {**_LEFT, **_BEAMS, **_DICT, "output_logits": True, "max_new_tokens": 3}),
    "beams-that-end": ("llama", {**_ONE, **_ENDS, **_BEAMS, **_DICT, "length_penalty": 0.5}),
    "beams-without-scores": ("llama", {**_LEFT, **_ENDS, **_BEAMS, "return_dict_in_generate": True}),
    "beams-with-padding-id": ("llama", {**_LEFT, **_ENDS, **_BEAMS, "pad_token_id": 4}),
    "seq2seq-default-length": ("t5", _RIGHT),
    "seq2seq-max-length": ("t5", {**_RIGHT, **_ENDS, "max_length": 9, "min_length": 3}),
    "seq2seq-beams": ("t5", {**_RIGHT, **_BEAMS, **_DICT, "max_new_tokens": 3}),
    "seq2seq-decoder-ids": ("bart", {**_RIGHT, "decoder_input_ids": [[7, 8], [9, 3]], "max_length": 7}),
}
TENSORS = ("inputs", "input_ids", "attention_mask", "decoder_input_ids")
