"""Who is timed, and with which settings."""

from dataclasses import dataclass, field
from typing import Any

from .machine import cpu_info
from .workloads import WORKLOADS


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
    workloads: tuple[str, ...]
    settings: tuple[Setting, ...] = (Setting(),)
    thread_variables: tuple[str, ...] = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
    # Bytes that a bf16 checkpoint's weight takes once loaded. Given, the report adds memory and shares of the limits.
    weight_bytes: int | None = None
    default: bool = True


_GREEDY = ("decode", "prefill", "batch16")
_SMOLLM = (*_GREEDY, "beam4")
_SMALL = (*_SMOLLM, "gpt2", "t5-beam4")

# Paddle's MKL takes a slow path on AMD unless told otherwise. On Intel the same switch would rule out AVX-512.
_PADDLE_MKL = {"MKL_DEBUG_CPU_TYPE": "5"} if cpu_info().get("vendor_id") == "AuthenticAMD" else {}
# On a CPU with bf16 instructions, that type doubles torch's speed on prompts.
_TORCH_TYPES = tuple(Setting(dtype, {"dtype": dtype}) for dtype in ("float32", "bfloat16"))


def _native(name: str, quantize: str | None, weight_bytes: int) -> System:
    setting = Setting(options={"backend": "native", "quantize": quantize})
    threads = ("PADDLEGEN_NUM_THREADS",)
    return System(name, ".paddlegen", None, tuple(WORKLOADS), (setting,), threads, weight_bytes, default=not quantize)


def _ctranslate2(name: str, compute_type: str, default: bool = True) -> System:
    libraries = {"oneDNN": {"CT2_USE_MKL": "0"}, "MKL, packed": {"CT2_USE_MKL": "1", "CT2_PACKED_GEMM": "1"}}
    if "avx512f" in cpu_info().get("flags", "").split():
        # CTranslate2's own kernels stop at AVX2 unless asked.
        libraries["oneDNN, AVX-512"] = {"CT2_USE_MKL": "0", "CT2_FORCE_CPU_ISA": "AVX512"}
    settings = tuple(
        Setting(label, {"compute_type": compute_type}, variables, ("ctranslate2",))
        for label, variables in libraries.items()
    )
    return System(name, ".ctranslate2", "peers", _SMALL, settings, default=default)


def _llama_cpp(name: str, *file_types: str, default: bool = True) -> System:
    settings = tuple(
        Setting(f"{kind}, flash attention {'on' if flash else 'off'}", {"flash": flash}, conversion=("gguf", kind))
        for kind in file_types
        for flash in (True, False)
    )
    workloads = (*_GREEDY, "long-decode", "large-decode", "large-prefill")
    return System(name, ".llama_cpp", "peers", workloads, settings, default=default)


SYSTEMS = {
    system.name: system
    for system in (
        _native("paddlegen", None, weight_bytes=2),
        System("paddlegen-paddle", ".paddlegen", None, _SMOLLM, (Setting("", {"backend": "paddle"}, _PADDLE_MKL),)),
        System("paddlenlp", ".paddlenlp", "paddlenlp", _SMOLLM, (Setting("", {}, _PADDLE_MKL, ("paddlenlp",)),)),
        System("transformers", ".transformers", "peers", _SMALL, _TORCH_TYPES),
        _ctranslate2("ctranslate2", "float32"),
        _llama_cpp("llama.cpp", "F16", "BF16"),
        _native("paddlegen-int8", "int8", weight_bytes=1),
        _ctranslate2("ctranslate2-int8", "int8", default=False),
        _llama_cpp("llama.cpp-q8", "Q8_0", default=False),
    )
}

# The system and setting whose tokens the others are held to.
REFERENCE = ("transformers", "float32")
