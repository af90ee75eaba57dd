"""Who is timed, and with which settings."""

from dataclasses import dataclass, field, replace
from typing import Any

from .machine import BF16, cpu_flags, cpu_info
from .workloads import SMOLLM


@dataclass(frozen=True)
class Setting:
    """One way to run a system. Each gets a process, and the fastest on a workload stands for the system."""

    label: str = ""
    # Keywords of the engine's constructor.
    options: dict[str, Any] = field(default_factory=dict)
    variables: dict[str, str] = field(default_factory=dict)
    # A module of converters/ and its arguments. Empty: the checkpoint as it is.
    conversion: tuple[str, ...] = ()


@dataclass(frozen=True)
class System:
    name: str
    # The module with its Engine; a leading dot means one of engines/.
    engine: str
    # A key of environments.REQUIREMENTS. None: the Python that runs the benchmark.
    environment: str | None
    settings: tuple[Setting, ...] = (Setting(),)
    thread_variables: tuple[str, ...] = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
    # Bytes that a bf16 checkpoint's weight takes once loaded. Given, the report adds shares of the limits.
    weight_bytes: int | None = None
    # For each of its processes. None: as many as the run has.
    threads: int | None = None
    # The most settings that go on from the heat.
    finalists: int | None = None
    # False for one that answers with text.
    shows_ids: bool = True
    # Where its files are converted, if not in its own environment.
    converts_in: str | None = None


_OUR_THREADS = ("PADDLEGEN_NUM_THREADS",)
_ALL_THREADS = (*_OUR_THREADS, *System.thread_variables)
# Paddle's MKL takes a slow path on AMD unless told otherwise. On Intel the same switch would rule out AVX-512.
_PADDLE_MKL = {"MKL_DEBUG_CPU_TYPE": "5"} if cpu_info().get("vendor_id") == "AuthenticAMD" else {}
_PADDLEX_OFFLINE = {"PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": "True"}
# On a CPU with bf16 instructions, that type doubles torch's speed on prompts.
_TORCH_TYPES = tuple(Setting(dtype, {"dtype": dtype}) for dtype in ("float32", "bfloat16"))


def _native(name: str, engine: str = ".paddlegen", **options: Any) -> System:
    return System(name, engine, None, (Setting(options={"backend": "native", **options}),), _OUR_THREADS)


def _four_bits(name: str, *conversion: str, **options: Any) -> System:
    """Attention is in bf16 where that is faster."""
    options |= {"backend": "native", "compute_dtype": "bfloat16" if BF16 in cpu_flags() else None}
    return System(name, ".paddlegen", None, (Setting("", options, {}, conversion),), _OUR_THREADS)


def _server(name: str, **options: Any) -> System:
    return replace(_native(name, ".server", **options), shows_ids=False)


def _one_thread(system: System) -> System:
    return replace(system, threads=1, thread_variables=_ALL_THREADS)


def _ctranslate2(name: str, compute_type: str, schedules: dict[str, dict[str, Any]] | None = None) -> System:
    libraries = {"oneDNN": {"CT2_USE_MKL": "0"}, "MKL, packed": {"CT2_USE_MKL": "1", "CT2_PACKED_GEMM": "1"}}
    if "avx512f" in cpu_flags():
        # CTranslate2's own kernels stop at AVX2 unless asked.
        libraries["oneDNN, AVX-512"] = {"CT2_USE_MKL": "0", "CT2_FORCE_CPU_ISA": "AVX512"}
    settings = tuple(
        Setting(library + schedule, {"compute_type": compute_type, **options}, variables, ("ctranslate2",))
        for library, variables in libraries.items()
        for schedule, options in (schedules or {"": {}}).items()
    )
    return System(name, ".ctranslate2", "peers", settings, finalists=2 if schedules else None)


def _llama_cpp(name: str, *file_types: str) -> System:
    settings = tuple(
        Setting(f"{kind}, flash attention {'on' if flash else 'off'}", {"flash": flash}, conversion=("gguf", kind))
        for kind in file_types
        for flash in (True, False)
    )
    return System(name, ".llama_cpp", "peers", settings)


def _openvino(name: str, weights: str) -> System:
    arithmetic: dict[str, dict[str, Any]] = {"": {}}
    if BF16 in cpu_flags():
        # It multiplies in bf16 where it can, unless told otherwise.
        arithmetic[", float32"] = {"INFERENCE_PRECISION_HINT": "f32"}
    if weights != "fp16" and {"avx512_vnni", "avx_vnni"} & set(cpu_flags()):
        # Only with VNNI does it quantize activations, by default in groups of 32. 64 still divides SmolLM2's widths.
        arithmetic[", groups of 64"] = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 64}
    settings = tuple(
        Setting(
            f"{'paged' if paged else 'stateful'}, {cache} cache{label}",
            {"paged": paged, "KV_CACHE_PRECISION": cache, **properties},
            conversion=("openvino", weights),
        )
        for label, properties in arithmetic.items()
        for paged in (True, False)
        for cache in ("u8", "bf16" if BF16 in cpu_flags() and not properties else "f16")
    )
    return System(name, ".openvino", "openvino", settings)


_SCHEDULES = {
    ", batches of 16": {"batch_size": 16},
    ", batches of 16, one a thread": {"batch_size": 16, "side_by_side": True},
    ", batches of 8, one a thread": {"batch_size": 8, "side_by_side": True},
}

SYSTEMS = {
    system.name: system
    for system in (
        replace(_native("paddlegen"), weight_bytes=2),
        replace(_native("paddlegen-int8", quantize="int8"), weight_bytes=1),
        replace(_native("paddlegen-bf16", compute_dtype="bfloat16"), weight_bytes=2),
        replace(_native("paddlegen-int8-bf16", quantize="int8", compute_dtype="bfloat16"), weight_bytes=1),
        _four_bits("paddlegen-int4", quantize="int4"),
        _four_bits("paddlegen-int4-stored", "paddlegen", "int4"),
        replace(_four_bits("paddlegen-q4_k_m", "gguf", "Q4_K_M"), converts_in="peers"),
        _native("paddlegen-random", ".random_weights"),
        replace(_four_bits("paddlegen-int4-random", quantize="int4"), engine=".random_weights"),
        _native("paddlegen-float16-cache", cache_dtype="float16"),
        _native("paddlegen-int8-cache", cache_dtype="int8"),
        replace(_native("release", ".release"), environment="release"),
        replace(_native("release-int8", ".release", quantize="int8"), environment="release"),
        System("paddlegen-paddle", ".paddlegen", None, (Setting("", {"backend": "paddle"}, _PADDLE_MKL),)),
        System("paddlegen-export", ".exported", None, (Setting("", {}, _PADDLE_MKL),), _ALL_THREADS),
        _native("paddlegen-export-native", ".exported", kernels="native"),
        _native("paddlegen-export-stream", ".exported", kernels="native", streamed=True),
        _native("paddlegen-export-int8", ".exported", kernels="native", quantize="int8"),
        replace(_four_bits("paddlegen-export-int4", kernels="native", quantize="int4"), engine=".exported"),
        _one_thread(_native("paddlegen-pipeline2", ".ranks", degrees={"pipeline": 2})),
        _one_thread(_native("paddlegen-tensor2", ".ranks", degrees={"tensor": 2})),
        _one_thread(_native("paddlegen-experts2", ".ranks", degrees={"tensor": 2}, expert_parallel=True)),
        _one_thread(_native("paddlegen-llm-batch-pipeline2", ".ranks", degrees={"pipeline": 2}, through_llm=True)),
        _one_thread(_server("paddlegen-server-pipeline2", flags=["--pipeline-parallel", "2"])),
        _native("paddlegen-lookup", keywords={"prompt_lookup_num_tokens": 10}),
        _native("paddlegen-draft", assistant=SMOLLM.hub_name),
        _native("paddlegen-batches", batch_size=16),
        _native("paddlegen-llm", ".llm"),
        _native("paddlegen-llm-int8", ".llm", quantize="int8"),
        _native("paddlegen-llm-batch", ".llm", one_call=True),
        _native("paddlegen-llm-int8-bf16", ".llm", quantize="int8", compute_dtype="bfloat16"),
        _server("paddlegen-server"),
        _server("paddlegen-server-stream", stream=True),
        System("paddlenlp", ".paddlenlp", "paddlenlp", (Setting("", {}, _PADDLE_MKL, ("paddlenlp",)),)),
        System("paddlex", ".paddlex", "paddlex", (Setting("", {}, _PADDLE_MKL | _PADDLEX_OFFLINE),)),
        System("transformers", ".transformers", "peers", _TORCH_TYPES),
        System("transformers-float32", ".transformers", "peers", _TORCH_TYPES[:1]),
        _ctranslate2("ctranslate2", "float32"),
        _ctranslate2("ctranslate2-int8", "int8"),
        _ctranslate2("ctranslate2-batches", "float32", _SCHEDULES),
        _llama_cpp("llama.cpp", "F16", "BF16"),
        _llama_cpp("llama.cpp-q8", "Q8_0"),
        _llama_cpp("llama.cpp-q4_0", "Q4_0"),
        _llama_cpp("llama.cpp-q4_k_m", "Q4_K_M"),
        _openvino("openvino", "fp16"),
        _openvino("openvino-int8", "int8"),
        _openvino("openvino-int4", "int4"),
    )
}

_PLAIN = ("paddlegen", "paddlegen-batches", "paddlegen-bf16", "paddlegen-int8")
# The others' tokens are held to those of the first of these systems and settings that ran a model.
REFERENCES = (("transformers", "float32"), ("transformers-float32", "float32"), *((name, "") for name in _PLAIN))
