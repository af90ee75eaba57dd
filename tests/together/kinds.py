"""The models and inputs in the second table of docs/features.md, and the paths that they are tried on."""

import contextlib
import functools
import warnings
from typing import NamedTuple

import paddle

import paddlegen
from paddlegen.loading.auto import load_model
from tests.engine.models import TIDE, user, write_chat_model
from tests.loading.adapters import seeded
from tests.loading.quantized_folders import Recorded
from tests.support.gguf_files import write_gguf
from tests.support.references import new_tokens
from tests.support.tensor_files import write_safetensors
from tests.support.tiny_vision import ask, noise, write_vision_model
from tests.text.cases import fill
from tests.together.ways import PROMPTS


class Kind(NamedTuple):
    files: str
    cause: str = ""  # what a refusal must say
    options: dict = {}  # noqa: RUF012  (of from_pretrained)


KINDS = {
    "float weights": Kind("llama"),
    '`quantize="int8"`': Kind("llama", "quantize='int8'", {"quantize": "int8"}),
    '`quantize="int4"`': Kind("llama", "quantize='int4'", {"quantize": "int4"}),
    "stored int8 folder": Kind("int8", "Quantized weights"),
    "stored int4 folder": Kind("int4", "Quantized weights"),
    "GGUF file": Kind("llama.gguf", "Quantized weights"),
    "GPTQ folder": Kind("gptq-4-desc-act", "Quantized weights"),
    "AWQ folder": Kind("awq", "Quantized weights"),
    "compressed-tensors folder": Kind("ct-4-group", "Quantized weights"),
    "FP8 folder": Kind("fp8-block"),
    "LoRA adapter": Kind("adapter"),
    "`compute_dtype`": Kind("llama", "compute_dtype='bfloat16'", {"compute_dtype": "bfloat16"}),
    "`cache_dtype`": Kind("llama", "cache_dtype='int8'", {"cache_dtype": "int8"}),
    "experts": Kind("ernie4_5_moe"),
    "experts in int4": Kind("ernie4_5_moe", "quantize='int4'", {"quantize": "int4"}),
    "latent attention": Kind("deepseek_v3"),
    "latent attention with `cache_dtype`": Kind("deepseek_v3", "cache_dtype='int8'", {"cache_dtype": "int8"}),
    "linear attention": Kind("qwen3_5"),
    "encoder-decoder": Kind("flan-t5", "Encoder-decoders"),
    "own Layer": Kind("llama", "Bigram|own models"),
    "pictures": Kind("paddleocr_vl", "reads pictures"),
    "tools": Kind("llama"),
    "scoring": Kind("llama"),
}
BACKENDS = {"Paddle": "paddle", "Triton": "triton"}
EXPORTS = {"stock export": "paddle", "native export": "native"}
# With these, even the shallowest model has the layers that its family stands for.
SHALLOW = {
    "ernie4_5_moe": {"moe_layer_start_index": 0},
    "deepseek_v3": {"first_k_dense_replace": 0},
    "qwen3_5": {"num_hidden_layers": 2},
}
NAMES_TOOLS = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{{ messages[0].content }}"


def depth(*paths):
    """The layers of the models on these paths. Triton's interpreter and tracing are slow, but a pipeline needs two."""
    return 1 if {"Triton", *EXPORTS} & {*paths} and "pipeline" not in paths else 2


def _from_a_quantizer(name, place, layers):
    """A folder that a quantizing tool wrote, with its one layer repeated and the others' vocabulary."""
    recorded = Recorded(name, place)
    tensors = {key.replace("layers.0", f"layers.{layers - 1}"): tensor for key, tensor in recorded.tensors.items()}
    for seed, key in enumerate(sorted(tensors.keys() & {"model.embed_tokens.weight", "lm_head.weight"})):
        tensors[key] = "F32", 3 * seeded(seed, (800, recorded.config["hidden_size"]))
    recorded.write_tensors(tensors)
    changes = {"num_hidden_layers": layers, "vocab_size": 800, "layer_types": None}
    fill(recorded.folder, {"config.json": recorded.config | changes})


def _adapter(folder, base, layers):
    shapes = {"self_attn.v_proj": (20, 60), "mlp.down_proj": (60, 77)}
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "target_modules": ["v_proj", "down_proj"]}
    fill(folder, {"adapter_config.json": config | {"base_model_name_or_path": base}})
    tensors = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{half}.weight": seeded(layer + shape[0], shape)
        for layer in range(layers)
        for module, (outputs, inputs) in shapes.items()
        for half, shape in (("A", (4, inputs)), ("B", (outputs, 4)))
    }
    write_safetensors(folder / "adapter_model.safetensors", tensors)


def files(place, name, layers=2):
    """The path of a checkpoint in `place`, which is written at its first use."""
    path = place / str(layers) / name
    if path.exists():
        return str(path)
    if name in ("int8", "int4"):
        load_model(files(place, "llama", layers), quantize=name).save_pretrained(path, keep_quantized=True)
    elif name == "llama.gguf":
        sizes = {"vocab_size": 800, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
        write_gguf(path, "llama", "Q4_0", {"tokenizer.ggml.eos_token_id": 2}, **sizes, num_hidden_layers=layers)
    elif name in ("gptq-4-desc-act", "awq", "ct-4-group", "fp8-block"):
        _from_a_quantizer(name, path.parent, layers)
    elif name == "adapter":
        _adapter(path, files(place, "llama", layers), layers)
    elif name == "paddleocr_vl":
        write_vision_model(path)
    elif name == "flan-t5":
        write_chat_model(path, name, num_layers=layers, num_decoder_layers=layers)
    else:
        write_chat_model(path, name, **{"num_hidden_layers": layers} | SHALLOW.get(name, {}))
    return str(path)


def _load(path, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(FP8 weights|attention has no Triton kernel|no bfloat16 products)")
        return load_model(path, dtype="float32", **options)


class Bigram(paddle.nn.Layer, paddlegen.GenerationMixin):
    def __init__(self):
        super().__init__()
        self.config = paddlegen.LlamaConfig(vocab_size=800)
        self.table = paddle.nn.Embedding(800, 800)
        self.table.weight.set_value(10 * seeded(0, (800, 800)))

    def forward(self, input_ids, attention_mask, position_ids):
        return self.table((input_ids + position_ids) % 800)


class Trials:
    """Runs a kind on a path. A result has the tokens and the score of each prompt."""

    def __init__(self, place, layers, mesh=None):
        self.place, self.layers, self.mesh = place, layers, mesh
        self.tokenizer = paddlegen.AutoTokenizer.from_pretrained(files(place, "llama"))
        self.tokenizer.chat_template = NAMES_TOOLS
        self.expected, self._exported = functools.cache(self._expected), {}

    def files(self, name):
        return files(self.place, KINDS[name].files, self.layers)

    def load(self, name, backend="native"):
        if name == "own Layer":
            return Bigram()
        options = KINDS[name].options
        if backend == "triton" and "compute_dtype" in options:
            options = {"compute_dtype": "float16"}  # the interpreter cannot compute in bfloat16
        return _load(self.files(name), backend=backend, parallel=self.mesh, **options)

    def found(self, name, path):
        """One result for each way of using the path."""
        if path in EXPORTS:
            exported = self._export(name, EXPORTS[path])
            return [self._run(name, exported), self._run(name, exported, through_llm=True)]
        model = self.load(name, BACKENDS.get(path, "native"))
        if path == "speculation":
            # Prompt lookup's drafts are mostly rejected, and a model's own are accepted.
            drafts = [{"prompt_lookup_num_tokens": 3}, {"assistant_model": self.load(name)}]
            return [self._run(name, model, **draft) for draft in drafts]
        return [self._run(name, model, through_llm=path == "`LLM`", short=path == "Triton")]

    def _expected(self, name, path):
        """The native backend's result for each prompt alone. `path` is given if it is another backend."""
        model = self.load(name, BACKENDS.get(path, "native"))
        if path:
            # These backends multiply by the dequantized weights.
            kind, copy = KINDS[name], self.place / "dequantized"
            model.save_pretrained(copy)
            model = _load(copy, **kind.options | {"quantize": None})
        return self._run(name, model, alone=True, short=path == "Triton")

    def _export(self, name, kernels):
        key = "float weights" if name in ("tools", "scoring") else name, kernels
        if key not in self._exported:
            prefix = self.place / "export"
            self.load(name).to_static(prefix, {"vocab_limit": len(self.tokenizer)}, kernels)
            self._exported[key] = paddlegen.ExportedModel(prefix)
        return self._exported[key]

    def _run(self, name, model, *, through_llm=False, alone=False, short=False, **options):
        """`short` keeps the work small enough for Triton's interpreter."""
        options |= {"do_sample": True, "seed": 7, "max_new_tokens": 2 if short else 8}
        prompts = PROMPTS[1:2] if short else PROMPTS
        batches = [[prompt] for prompt in prompts] if alone else [prompts]
        if through_llm or name in ("pictures", "tools", "scoring"):
            tokenizer = self.tokenizer
            if name == "pictures":
                tokenizer = paddlegen.AutoProcessor.from_pretrained(self.files(name))
            drafter = options.pop("assistant_model", None)
            llm = paddlegen.LLM(model, tokenizer=tokenizer, assistant_model=drafter, tool_format="hermes")
            with contextlib.closing(llm):
                return [row for batch in batches for row in _ask(llm, name, batch, options, short)]
        options |= {"vocab_limit": len(self.tokenizer), "return_dict_in_generate": True}
        outputs = [model.generate(batch, **options) for batch in batches]
        pairs = (zip(new_tokens(each), each.sequence_scores.flatten().tolist(), strict=True) for each in outputs)
        return [{"tokens": tokens, "score": score} for rows in pairs for tokens, score in rows]


def _ask(llm, name, prompts, options, short):
    if name == "scoring":
        return [{"tokens": each.token_ids, "score": each.logprob} for each in llm.score([1, 310, 402], prompts)]
    if name == "pictures":
        results = llm.chat([ask(noise(24, 16, prompt[1]), "a") for prompt in prompts], **options)
    elif name == "tools":
        options = options | {"suppress_tokens": [], "max_new_tokens": 2 if short else 200}
        results = llm.chat([[user(str(prompt[1]))] for prompt in prompts], tools=[TIDE], tool_choice="tide", **options)
        assert short or all([call.name for call in each.tool_calls] == ["tide"] for each in results)
    else:
        results = llm.generate(prompts, **options)
    return [{"tokens": each.token_ids, "score": each.score} for each in results]
