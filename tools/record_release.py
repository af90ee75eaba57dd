"""Record what a release promises to keep, for tests/releases/test_promises.py.

Run it once, from the root of a checkout of the release. It writes tests/releases/COMMIT/:

    python -m tools.record_release
"""

import inspect
import json
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import paddlegen
from paddlegen import errors
from tests.releases import probes

ROOT = Path(__file__).parents[1]
# What docs/custom-models.md names or uses.
LAYERS = {
    **{name: ["__init__", "__call__"] for name in ("MLP", "SelfAttention", "CrossAttention")},
    **{name: ["__init__"] for name in ("Embedding", "Head", "Network", "Stack")},
    "Weights": ["__truediv__", "norm", "tie"],
}
PROTOCOLS = (
    "__init__",
    "__call__",
    "__len__",
    "__iter__",
    "__next__",
    "__enter__",
    "__exit__",
    "__getitem__",
    "__contains__",
)

SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
COMMON = {"vocab_size": 31, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ROTARY = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "max_position_embeddings": 64,
}
BART_SIZES = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    # Constrained output needs a token for each byte.
    "llama": ("LlamaForCausalLM", ROTARY | {"vocab_size": 259, "hidden_size": 16, "head_dim": 8}),
    "draft": ("LlamaForCausalLM", ROTARY | {"vocab_size": 259, "tie_word_embeddings": True}),
    "thinker": ("MistralForCausalLM", ROTARY | {"sliding_window": 6}),
    "cohere": ("CohereForCausalLM", ROTARY | {"logit_scale": 0.5}),
    "ernie": ("Ernie4_5ForCausalLM", ROTARY),
    "qwen2": ("Qwen2ForCausalLM", ROTARY),
    "qwen3": ("Qwen3ForCausalLM", ROTARY),
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_inner": 8, "n_positions": 32}),
    "t5": (
        "T5ForConditionalGeneration",
        {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
    ),
    "bart": (
        "BartForConditionalGeneration",
        {"d_model": 8, "max_position_embeddings": 32}
        | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in BART_SIZES.items()},
    ),
}

SAMPLING = {"do_sample": True, "seed": 7}
FILTERS = {"temperature": 0.8, "top_k": 12, "top_p": 0.9, "min_p": 0.05}
PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.3, "no_repeat_ngram_size": 2}
BEAMS = {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.7}
GROUPS = {"num_beams": 4, "num_beam_groups": 2, "diversity_penalty": 0.8, "num_return_sequences": 3}
# from_pretrained takes these through **keywords, so no signature shows them.
LOADING = {
    "dtype": "float32",
    "parallel": None,
    "revision": None,
    "cache_dir": None,
    "local_files_only": True,
    "token": None,
}
CALLS: dict[str, dict[str, Any]] = {
    "greedy": {"load": LOADING},
    "sampling": {"options": SAMPLING},
    "filters": {"options": SAMPLING | FILTERS},
    "penalties": {"options": SAMPLING | FILTERS | PENALTIES},
    "samples": {"options": SAMPLING | {"num_return_sequences": 3, "seed": [7, 8]}},
    "beams": {"options": BEAMS},
    "power beams": {"options": BEAMS | {"length_normalization": "power"}},
    "beam groups": {"options": GROUPS},
    "prompt lookup": {"options": {"prompt_lookup_num_tokens": 3}},
    "draft model": {"options": SAMPLING | {"assistant_model": "draft"}},
    "thoughts": {"model": "thinker", "options": {"thoughts": {"n_ahead": 5}, "seed": 7}},
    # The Paddle backend quantizes only the weights, so its scores differ.
    "int8": {"load": {"quantize": "int8", "backend": "native"}},
    "llm generate": {"llm": "generate", "options": {"temperature": 0.9, "seed": 7, "num_return_sequences": 2}},
    "llm chat": {"llm": "chat"},
    **{name: {"model": name, "options": SAMPLING} for name in MODELS if name != "llama"},
}
EXPORTS = {"sampling": SAMPLING | FILTERS | {"repetition_penalty": 1.3}, "beams": BEAMS}
GENERATION_CONFIGS = {
    "sampling": SAMPLING
    | FILTERS
    | PENALTIES
    | {
        "max_length": 9,
        "min_total_length": 5,
        "eos_token_id": [2, 9],
        "stop_strings": ["é\n"],
        "bad_words_ids": [[4, 5]],
        "sequence_bias": [[[6, 7], -1.5]],
        "suppress_tokens": [8],
    },
    "beams": GROUPS | {"max_new_tokens": 7, "max_length": 9, "max_total_length": 30, "early_stopping": "never"},
}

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
    IDLE_FIELDS,
]
MESSAGES = [
    {"role": "developer", "content": "a"},
    {"role": "user", "name": "b", "content": [{"type": "text", "text": "c"}]},
]
OWN_FIELDS: dict[str, dict[str, Any]] = {
    "POST /v1/chat/completions": {
        "messages": MESSAGES,
        "logprobs": True,
        "top_logprobs": 1,
        "chat_template_kwargs": {"mark": ">"},
    },
    "POST /v1/completions": {"prompt": "a", "logprobs": 1},
}


def public_names() -> Iterator[str]:
    for module in (paddlegen, paddlegen.generation):
        yield from (f"{module.__name__}:{name}" for name in module.__all__)
    for name, value in vars(errors).items():
        if not name.startswith("_") and callable(value) and value.__module__.startswith("paddlegen"):
            yield f"paddlegen.errors:{name}"
    yield from (f"paddlegen.layers:{name}" for name in LAYERS)


def own_members(cls: type) -> list[str]:
    """What paddlegen's classes define, without what comes from Paddle or Python."""
    names = {name for base in cls.__mro__ if base.__module__.startswith("paddlegen") for name in vars(base)}
    return sorted(name for name in names if not name.startswith("_") or name in PROTOCOLS)


def describe_members(cls: type, members: Iterable[str]) -> dict[str, Any]:
    methods = [
        name for name in members if inspect.isfunction(getattr(cls, name)) or inspect.ismethod(getattr(cls, name))
    ]
    return {
        "methods": {name: probes.method(cls, name) for name in methods if name != "__init__"},
        "attributes": [name for name in members if name not in (*methods, "__init__")],
    }


def describe_api() -> dict[str, Any]:
    found = {name: probes.find(name) for name in public_names()}
    classes = {name: value for name, value in found.items() if inspect.isclass(value)}
    api: dict[str, Any] = {}
    for name, value in found.items():
        api[name] = entry = {}
        if inspect.isfunction(value):
            entry["parameters"] = probes.parameters(value)
        elif name in classes:
            members = LAYERS[value.__name__] if name.startswith("paddlegen.layers") else own_members(value)
            if "__init__" in members:
                entry["parameters"] = probes.parameters(value)
            entry["bases"] = [other for other, base in classes.items() if other != name and issubclass(value, base)]
            entry["bases"] += [
                f"{base.__module__}:{base.__name__}" for base in value.__mro__[:-1] if base.__module__ == "builtins"
            ]
            entry["bases"] += ["paddle.nn:Layer"] * issubclass(value, probes.find("paddle.nn:Layer"))
            entry |= describe_members(value, members)
            if issubclass(value, paddlegen.ModelConfig | paddlegen.GenerationConfig):
                # A config's fields need only be on its instances.
                entry["defaults"] = fields_of(value())
                entry["attributes"] = [each for each in entry["attributes"] if each not in entry["defaults"]]
    return api


def fields_of(config: Any) -> dict[str, Any]:
    if isinstance(config, paddlegen.GenerationConfig):
        names = describe_members(type(config), own_members(type(config)))["attributes"]
    else:
        names = ["model_type", "is_encoder_decoder", *config.declared(), *config.aliases, *vars(config)]
    return {name: getattr(config, name) for name in names if hasattr(config, name)}


def describe_returned(value: Any) -> dict[str, Any]:
    entry = describe_members(type(value), own_members(type(value)))
    entry["attributes"] = sorted({*entry["attributes"], *(name for name in vars(value) if not name.startswith("_"))})
    return entry | ({"keys": value.keys()} if hasattr(value, "keys") else {})


def describe_commands() -> dict[str, Any]:
    commands = re.findall(r"^  (\w+)", probes.help_of().partition("\nCommands:")[2], re.MULTILINE)
    return {command: probes.command_line(command) for command in ["", *commands]}


def describe_server(folder: Path) -> list[dict[str, Any]]:
    posts = [(route, own | {"max_tokens": 2} | fields) for route, own in OWN_FIELDS.items() for fields in SHARED_FIELDS]
    # The metrics come last, since some appear only after a request.
    gets = [(f"GET {path}", None) for path in ("/health", "/v1/models", "/v1/models/tiny", "/metrics")]
    requests = [(route, body, 200) for route, body in posts + gets]
    requests += [("GET /v1/models/other", None, 404), ("POST /v1/completions", {"prompt": "a" * 99}, 400)]
    exchanges = []
    with probes.serving(folder) as port:
        for route, body, expected in requests:
            status, names = probes.ask(port, route, body)
            if status != expected:
                raise SystemExit(f"{route} answers {status} to {body}.")
            exchanges.append({"route": route, "body": body, "status": status, "names": names})
    return exchanges


def store_model(folder: Path, family: Any, fields: dict[str, Any]) -> None:
    model = family(family.config_class(**COMMON | fields))
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    random = np.random.default_rng(list(folder.name.encode()))

    def draw(shapes: dict[str, Any]) -> dict[str, np.ndarray]:
        scales = [name for name, shape in shapes.items() if len(shape) == 1 and name.endswith("weight")]
        return {name: random.normal(name in scales, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}

    model.set_state_dict(draw(shapes))
    if folder.name == "thinker":
        width = fields["hidden_size"]
        head = {"start_embedding": (2, width), "end_embedding": (2, width), "talk_head.0.0.weight": (1, 2 * width)}
        model.attach_talk_head(draw(head), use_complex_talk_head=False)
    model.generation_config.max_new_tokens = 8
    model.save_pretrained(folder)


def store_tokenizer(folder: Path) -> None:
    # GPT-2's letters for the 256 bytes.
    letters = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
    vocab = {token: index for index, token in enumerate([*SPECIAL_TOKENS.values(), *letters])}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    spec = {"model": {"type": "BPE", "vocab": vocab, "merges": []}, "pre_tokenizer": byte_level, "decoder": byte_level}
    template = "{% for message in messages %}<s>{{ message.content }}{% endfor %}{{ mark | default(':') }}"
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "tokenizer.json").write_text(json.dumps(spec))
        Path(scratch, "tokenizer_config.json").write_text(json.dumps(SPECIAL_TOKENS | {"chat_template": template}))
        paddlegen.AutoTokenizer.from_pretrained(scratch).save_pretrained(folder)


def nudged(folder: Path, options: dict[str, Any], size: float, seed: int) -> Any:
    """The model with noise on its norms and biases, which moves all activations as other rounding would."""
    model, random = probes.load(folder), np.random.default_rng(seed)
    vectors = {name: tensor.numpy() for name, tensor in model.state_dict().items() if tensor.ndim == 1}
    model.set_state_dict(
        {name: (x * random.normal(1, size, x.shape)).astype(np.float32) for name, x in vectors.items()}
    )
    # Noise comes before int8, since set_state_dict would round a quantized model's weights a second time.
    with tempfile.TemporaryDirectory() as scratch:
        model.save_pretrained(scratch)
        return probes.load(scratch, **options)


def record_call(stored: Path, recipe: dict[str, Any]) -> dict[str, Any]:
    """Tries prompts until the call has no near-tie, which another processor might settle the other way."""
    call = {"model": "llama", "load": {}, "options": {}} | recipe
    folder = stored / call["model"]
    model = probes.load(folder, **call["load"])
    shaken = [nudged(folder, call["load"], 1e-3, seed) for seed in range(8)]
    # In int8, the last bit of an activation can decide its rounding, and that moves a score by more than the bound.
    touched = [nudged(folder, call["load"], 1e-6, seed) for seed in range(8)]
    for attempt in range(200):
        random = np.random.default_rng(attempt)
        # Each prompt repeats itself, so that prompt lookup has something to find.
        rows = [2 * random.integers(3, COMMON["vocab_size"], length).tolist() for length in (3, 2)]
        texts = ["".join(chr(62 + token) for token in row) for row in rows]
        chats = [[{"role": "user", "content": text}] for text in texts]
        call["prompts"] = {None: rows, "generate": texts, "chat": chats}[call.get("llm")]
        tokens, scores = probes.generate(model, call, stored)
        varied = all(len(set(row)) > 3 for row in tokens.get("sequences") or tokens["token_ids"])
        if (
            varied
            and all(probes.generate(other, call, stored)[0] == tokens for other in shaken)
            and all(
                np.allclose(probes.generate(other, call, stored)[1], scores, rtol=0, atol=probes.SCORE_BOUND / 4)
                for other in touched
            )
        ):
            return call | {"tokens": tokens, "scores": [round(score, 6) for score in scores]}
    raise SystemExit(f"No prompt makes a sound test of {recipe}.")


def record_export(stored: Path, name: str, options: dict[str, Any]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        probes.load(stored / "llama").to_static(f"{scratch}/model", options)
        shutil.make_archive(str(stored / f"export-{name}"), "zip", scratch)
    # The test passes no options, so the export has to remember them.
    return record_call(stored, {"options": options}) | {"options": {}}


def record_generation_config(stored: Path, name: str, options: dict[str, Any]) -> dict[str, Any]:
    config = paddlegen.GenerationConfig(**options)
    folder = stored / f"options-{name}"
    config.save_pretrained(folder)
    return {"set": sorted(paddlegen.GenerationConfig.from_pretrained(folder).to_dict()), "values": fields_of(config)}


def describe_checkpoint(folder: Path) -> dict[str, Any]:
    model = probes.load(folder)
    return {
        "class": type(model).__name__,
        "config": fields_of(model.config),
        "options": {name: getattr(model.generation_config, name) for name in model.generation_config.to_dict()},
        "weights": probes.weights(model),
    }


def record_examples(folder: Path) -> dict[str, Any]:
    mixin, family = re.findall(r"```python\n(.*?)```", (ROOT / "docs/custom-models.md").read_text(), re.DOTALL)
    # As .txt, the copies are safe from formatters.
    (folder / "mixin_example.txt").write_text(mixin)
    (folder / "family_example.txt").write_text(family)
    names: dict[str, Any] = {"__name__": __name__}
    exec(family, names)
    fields = ROTARY | {"num_hidden_layers": 2, "no_rope_layers": [1, 0]}
    store_model(folder / "stored/smollm3", names["SmolLM3ForCausalLM"], fields)
    return record_call(folder / "stored", {"model": "smollm3", "options": SAMPLING})


def as_json(value: Any, indent: str = "") -> str:
    """JSON that keeps each short entry and each signature on one line."""
    flat = json.dumps(value)
    nested = isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))
    if len(flat) <= 200 or not nested:
        return flat
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + as_json(item, inner) for item in value) + f"\n{indent}]"
    lines = (f"{inner}{json.dumps(name)}: {as_json(item, inner)}" for name, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def main() -> None:
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=ROOT, text=True).strip()
    folder = ROOT / "tests/releases" / commit
    folder.mkdir()  # fails if it exists, since a record never changes
    stored = folder / "stored"
    for name, (family, fields) in MODELS.items():
        store_model(stored / name, getattr(paddlegen, family), fields)
    store_tokenizer(stored / "llama")
    parts = {
        "api": describe_api(),
        "returned": {name: describe_returned(value) for name, value in probes.returned(stored).items()},
        "commands": describe_commands(),
        "server": describe_server(stored / "llama"),
        "calls": {name: record_call(stored, recipe) for name, recipe in CALLS.items()},
        "checkpoints": {name: describe_checkpoint(stored / name) for name in MODELS},
        "generation_configs": {
            name: record_generation_config(stored, name, each) for name, each in GENERATION_CONFIGS.items()
        },
        "exports": {name: record_export(stored, name, options) for name, options in EXPORTS.items()},
        "family_example": record_examples(folder),
    }
    for name, part in parts.items():
        (folder / f"{name}.json").write_text(as_json(part) + "\n")


if __name__ == "__main__":
    main()
