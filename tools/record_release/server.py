"""The server's routes, the fields that it takes, and the names in its answers."""

import base64
from pathlib import Path
from typing import Any

from tests.releases import probes
from tools.record_release.calls import FILTERS, TIDE, TOOLS

CHAT, TEXT = "POST /v1/chat/completions", "POST /v1/completions"
# The server refuses a field that it does not know, so a request that succeeds shows that it has them all.
IDLE_FIELDS = {
    **dict.fromkeys(["user", "service_tier", "safety_identifier", "prompt_cache_key", "prompt_cache_retention"], "x"),
    **{
        name: {}
        for name in (
            "metadata",
            "prediction",
            "prompt_cache_options",
            "prompt_cache_breakpoint",
            "cache_control",
            "parsed",
        )
    },
    **dict.fromkeys(["store", "parallel_tool_calls", "include_obfuscation", "echo"], False),
    **{name: [] for name in ("tools", "functions", "tool_calls", "annotations")},
    **{"tool_choice": "none", "function_call": "none", "modalities": ["text"], "best_of": 1, "suffix": ""},
    # vLLM's and llama.cpp's
    **dict.fromkeys(["request_id", "guided_decoding_backend"], "x"),
    **dict.fromkeys(["spaces_between_special_tokens", "disable_fallback", "cache_prompt", "timings_per_token"], False),
    **dict.fromkeys(["use_beam_search", "include_stop_str_in_output", "continuous_usage_stats"], False),
    **dict.fromkeys(["return_token_ids", "return_tokens_as_token_ids", "add_special_tokens"], False),
    **dict.fromkeys(["disable_additional_properties", "disable_any_whitespace"], False),
    **dict.fromkeys(["id_slot", "priority", "mirostat", "dynatemp_range", "dry_multiplier", "xtc_probability"], 0),
    **dict.fromkeys(["length_penalty", "typical_p", "tfs_z", "repeat_penalty"], 1),
    **{"n_probs": 0, "verbosity": "medium", "include_reasoning": True, "bad_words": [], "grammar": ""},
}
SCHEMA = {"name": "a", "description": "b", "strict": True, "schema": {"type": "array"}}
SHARED_FIELDS: list[dict[str, Any]] = [
    FILTERS
    | {"model": "any", "n": 2, "seed": 1, "stop": ["zz"], "logit_bias": {"5": -100}, "max_completion_tokens": 2},
    {"presence_penalty": 0.1, "frequency_penalty": 0.1, "repetition_penalty": 1.1, "min_new_tokens": 1, "num_beams": 2},
    {"stream": True, "stream_options": {"include_usage": True}},
    {"response_format": {"type": "text"}},
    {"response_format": {"type": "json_object"}},
    {"response_format": {"type": "json_schema", "json_schema": SCHEMA}},
    {"regex": "[ab]+"},
    {"choices": ["a", "b"]},
    {"n_predict": 2, "min_tokens": 1, "stop_token_ids": [9], "ignore_eos": True, "skip_special_tokens": False},
    {"response_format": {"type": "json_object", "schema": {"type": "object"}}},
    {"json_schema": {"type": "array"}},
    {"guided_json": '{"type": "array"}'},
    {"guided_regex": "[ab]+"},
    {"guided_choice": ["a", "b"]},
    {"structured_outputs": {"json": {"type": "array"}}},
    {"structured_outputs": {"json_object": True}},
    {"structured_outputs": {"regex": "[ab]+"}},
    {"structured_outputs": {"choice": ["a", "b"]}},
    IDLE_FIELDS,
]
MESSAGES = [
    {"role": "developer", "content": "a"},
    {"role": "user", "name": "b", "content": [{"type": "text", "text": "c"}]},
]
OWN_FIELDS: dict[str, dict[str, Any]] = {
    CHAT: {
        "messages": MESSAGES,
        "logprobs": True,
        "top_logprobs": 1,
        "chat_template_kwargs": {"mark": ">"},
    },
    TEXT: {"prompt": "a", "logprobs": 1},
}
CALL = {"id": "a", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
HISTORY = [
    *MESSAGES,
    {"role": "assistant", "content": None, "reasoning_content": "d", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "e"},
    {"role": "assistant", "content": "f", "reasoning": "g"},
]
# The names in an answer must not depend on what the model writes, so a grammar or a bias decides that.
CALLING = {"messages": MESSAGES, "max_tokens": 400, **TOOLS}
THINKING = {"messages": MESSAGES, "max_tokens": 2, "tools": [TIDE], "logit_bias": {"67": 100}}
THINKING["chat_template_kwargs"] = {"mark": "<think>"}
OTHER_POSTS: list[tuple[str, dict[str, Any]]] = [
    *((CHAT, body | {"stream": stream}) for body in (CALLING, THINKING) for stream in (False, True)),
    (CHAT, CALLING | {"tool_choice": {"type": "function", "function": {"name": "tide"}}}),
    (CHAT, {"messages": HISTORY, "max_tokens": 2, "continue_final_message": True, "add_generation_prompt": False}),
    (CHAT, {"messages": MESSAGES, "max_tokens": 2, "reasoning_effort": "none", "enable_thinking": False}),
    (TEXT, {"prompt": [[5, 6], [7]], "max_tokens": 0, "echo": True, "logprobs": 1, "add_special_tokens": True}),
    ("POST /tokenize", {"model": "any", "prompt": "a", "add_special_tokens": False, "return_token_strs": True}),
    ("POST /tokenize", {"messages": MESSAGES, "tools": [TIDE], "add_generation_prompt": True}),
    ("POST /detokenize", {"model": "any", "tokens": [67]}),
]
Request = tuple[str, dict[str, Any] | None, int]  # the route, the body and the expected status


def text_requests() -> list[Request]:
    posts = [(route, own | {"max_tokens": 2} | fields) for route, own in OWN_FIELDS.items() for fields in SHARED_FIELDS]
    # The metrics come last, since some appear only after a request.
    gets = [
        (f"GET {path}", None) for path in ("/health", "/v1/models", "/v1/models/tiny", "/tokenizer_info", "/metrics")
    ]
    requests: list[Request] = [(route, body, 200) for route, body in posts + OTHER_POSTS + gets]
    return [*requests, ("GET /v1/models/other", None, 404), (TEXT, {"prompt": "a" * 600}, 400)]


def picture_requests(picture: Path) -> list[Request]:
    url = "data:image/png;base64," + base64.b64encode(picture.read_bytes()).decode()
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, {"type": "text", "text": "a"}]
    body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 2}
    return [(CHAT, body | {"mm_processor_kwargs": {"min_pixels": 64, "max_pixels": 400}}, 200)]


def describe_server(stored: Path) -> list[dict[str, Any]]:
    exchanges = []
    for model, requests in {"llama": text_requests(), "paddleocr_vl": picture_requests(stored / "picture.png")}.items():
        with probes.serving(stored / model) as port:
            for route, body, expected in requests:
                status, names = probes.ask(port, route, body)
                if status != expected:
                    raise SystemExit(f"{route} answers {status} to {body}.")
                exchanges.append({"model": model, "route": route, "body": body, "status": status, "names": names})
    return exchanges
