"""The figures that paddlegen aims for, in groups. A suite runs just what its own figures need."""

from collections.abc import Iterator
from dataclasses import dataclass

from .workloads import ERNIE, GPT2, LARGE, SMOLLM, Model


@dataclass(frozen=True)
class Ratio:
    """`system` is at least `goal` times as fast as the fastest of `peers`, on each of `workloads`."""

    system: str
    peers: tuple[str, ...]
    workloads: tuple[str, ...]
    # None: the ratio is only reported.
    goal: float | None = None
    # What the peers run, where it is not the same workload.
    peer_workload: str | None = None
    # It must also give its peer's very tokens.
    exact: bool = False
    # Why this processor cannot be held to it. Nothing then runs for it, and the report gives the reason.
    unmeasured: str | None = None


@dataclass(frozen=True)
class Bound:
    """A figure that is no rate is at most `goal`, or at most `goal` times that of `peer`."""

    system: str
    model: Model
    # A method of the system's engine.
    figure: str
    # None: the figure is only reported.
    goal: float | None
    peer: str | None = None


@dataclass(frozen=True)
class Suite:
    ratios: tuple[Ratio, ...] = ()
    bounds: tuple[Bound, ...] = ()
    # Systems and workloads whose load time and peak memory are taken, each in a new process.
    footprints: tuple[tuple[str, str], ...] = ()
    # A system, a workload, and the least share of the read bandwidth.
    bandwidth: tuple[tuple[str, str, float], ...] = ()
    # Systems and workloads whose rates are only reported.
    rates: tuple[tuple[str, str], ...] = ()

    def pairs(self) -> Iterator[tuple[str, str]]:
        """Each system and workload to time."""
        for ratio in self.ratios:
            for workload in () if ratio.unmeasured else ratio.workloads:
                yield ratio.system, workload
                yield from ((peer, ratio.peer_workload or workload) for peer in ratio.peers)
        yield from ((system, workload) for system, workload, _ in self.bandwidth)
        yield from self.rates

    def figures(self) -> Iterator[tuple[str, Model, str]]:
        for bound in self.bounds:
            yield from ((system, bound.model, bound.figure) for system in (bound.system, bound.peer) if system)


# CTranslate2 has no 16-bit weights on a CPU, so it runs in float32.
PEERS_16_BIT = ("ctranslate2", "openvino", "llama.cpp")
INT8_PEERS = ("ctranslate2-int8", "openvino-int8", "llama.cpp-q8")
_INT4_PEERS = ("llama.cpp-q4_0", "openvino-int4")
HEADLINE = ("decode", "prefill", "batch16", "beam4")
_OURS = ("paddlegen",)
_ON_EXPERTS = ("experts-decode", "experts-prefill")
_NATIVE_EXPORTS = {
    "paddlegen-export-native": "paddlegen",
    "paddlegen-export-int8": "paddlegen-int8",
    "paddlegen-export-int4": "paddlegen-int4",
}
_CACHES = ("paddlegen-float16-cache", "paddlegen-int8-cache")


def _at_16_bits(goals: dict[str, float], has_bf16: bool) -> Iterator[Ratio]:
    """`goals` are for bf16 arithmetic. Where the peers cannot use it either, float32 has a goal instead."""
    unmeasured = None if has_bf16 else "the processor has no bf16 products"
    for workload, goal in goals.items():
        yield Ratio("paddlegen-bf16", PEERS_16_BIT, (workload,), goal, unmeasured=unmeasured)
    if not has_bf16:
        yield Ratio("paddlegen", PEERS_16_BIT, tuple(goals), 1.25)


def _in_int8(system: str, goals: dict[str, float]) -> tuple[Ratio, ...]:
    return tuple(Ratio(system, INT8_PEERS, (workload,), goal) for workload, goal in goals.items())


def _precision(model: Model) -> Suite:
    rises = {"paddlegen-bf16": 1.003, "paddlegen-float16-cache": 1.003, "paddlegen-int8-cache": 1.01}
    goals = {"perplexity": rises, "cache_bytes_per_token": dict(zip(_CACHES, (0.5, 0.3), strict=True))}
    return Suite(
        bounds=tuple(
            Bound(system, model, figure, goal, peer="paddlegen")
            for figure, by_system in goals.items()
            for system, goal in by_system.items()
        )
    )


def _experts(ours: str, int8: str) -> Suite:
    peers = {ours: "llama.cpp", int8: "llama.cpp-q8", "paddlegen-int4-stored": "llama.cpp-q4_0"}
    goals = {"experts-decode": 1.3, "experts-prefill": 1.25}
    return Suite(
        (
            *(Ratio(system, (peer,), (name,), goal) for system, peer in peers.items() for name, goal in goals.items()),
            Ratio(ours, ("transformers-float32",), ("experts-decode",), 6.0),
        ),
        bandwidth=((ours, "experts-steps", 0.7), (int8, "experts-steps", 0.7)),
    )


def _pictures(workload: str, has_bf16: bool, *others: str, exact: bool = False) -> Suite:
    bf16 = None if has_bf16 else "the processor has no bf16 products"
    return Suite(
        (
            Ratio("paddlegen-llm", ("transformers-float32",), (workload,), 1.3, exact=exact),
            Ratio("paddlegen-llm-int8", ("transformers-float32",), (workload,), 2.5),
            Ratio("paddlegen-llm-int8-bf16", ("transformers-float32",), (workload,), unmeasured=bf16),
            *(Ratio("paddlegen-llm", (other,), (workload,)) for other in others),
        )
    )


def suites_for(has_bf16: bool) -> dict[str, Suite]:
    """The suites on a processor with bf16 products, or on one without."""
    ours, int8 = ("paddlegen-bf16", "paddlegen-int8-bf16") if has_bf16 else ("paddlegen", "paddlegen-int8")
    return {
        "core": Suite(
            (
                *_at_16_bits({"decode": 1.4, "prefill": 1.1, "batch16": 1.4, "prefill4k": 1.1}, has_bf16),
                *_in_int8(int8, {"decode": 2.0, "prefill": 1.5, "batch16": 2.2, "prefill4k": 1.2}),
                Ratio(ours, ("ctranslate2", "openvino"), ("beam4",), 2.5),
                Ratio(int8, ("ctranslate2-int8", "openvino-int8"), ("beam4",), 2.5),
            ),
            footprints=(*((ours, workload) for workload in HEADLINE), (int8, "decode")),
            bandwidth=((ours, "decode", 0.7), (int8, "decode", 0.7)),
        ),
        # Two suites, because the 1.7B's workers would not all fit in memory.
        "scale": Suite(
            tuple(_at_16_bits({"large-decode": 1.2, "large-prefill": 1.0}, has_bf16)),
            footprints=((ours, "large-steps"),),
            bandwidth=((ours, "large-steps", 0.85),),
        ),
        "scale-int8": Suite(
            _in_int8(int8, {"large-decode": 1.3, "large-prefill": 1.4}), bandwidth=((int8, "large-steps", 0.85),)
        ),
        "experts": _experts(ours, int8),
        "smolvlm": _pictures("smolvlm-photo", has_bf16, exact=True),
        "ocr": _pictures("ocr-paragraph", has_bf16, "paddlex"),
        "ocr-page": _pictures("ocr-page", has_bf16),
        **_ON_ANY_PROCESSOR,
    }


_ON_ANY_PROCESSOR = {
    "precision": _precision(SMOLLM),
    "scale-precision": _precision(LARGE),
    "scale-int4": Suite(
        (
            Ratio("paddlegen-int4-stored", _INT4_PEERS, ("large-decode",), 1.5),
            Ratio("paddlegen-int4-stored", _INT4_PEERS, ("large-prefill",), 1.25),
            Ratio("paddlegen-q4_k_m", ("llama.cpp-q4_k_m",), ("large-decode",), 1.5),
            Ratio("paddlegen-q4_k_m", ("llama.cpp-q4_k_m",), ("large-prefill",), 2.0),
        ),
        (
            Bound("paddlegen-int4", LARGE, "seconds_to_load", 60),
            Bound("paddlegen-int4-stored", LARGE, "seconds_to_load", 2),
            Bound("paddlegen-int4-stored", LARGE, "peak_memory_over_file", 1.2),
        ),
    ),
    "int4": Suite(
        bounds=(
            Bound("paddlegen-int4", LARGE, "bits_a_weight", 5.0),
            *(
                Bound("paddlegen-int4", LARGE, f"divergence_on_{text}", 1.0, peer="paddlegen-q4_k_m")
                for text in ("prose", "code")
            ),
        )
    ),
    "ernie": Suite(
        bounds=(
            Bound("paddlegen-int4-random", ERNIE, "seconds_to_load", None),
            Bound("paddlegen-int4-random", ERNIE, "peak_gigabytes", 16),
        ),
        rates=(("paddlegen-int4-random", "ernie-steps"), ("paddlegen-int4-random", "ernie-prefill")),
    ),
    # A token costs the same after ten times the text.
    "linear": Suite((Ratio("paddlegen-random", ("paddlegen-random",), ("linear-10k",), 0.95, "linear-1k"),)),
    "caches": Suite(tuple(Ratio(system, _OURS, ("decode", "long-decode", "prefill4k")) for system in _CACHES)),
    "long": Suite(
        (
            Ratio("paddlegen", ("llama.cpp",), ("long-decode",), 1.1),
            Ratio("paddlegen-int8", ("llama.cpp-q8",), ("long-decode",), 1.1),
        )
    ),
    "transformers": Suite(
        (
            Ratio("paddlegen", ("transformers",), ("decode", "prefill", "batch16"), 1.25),
            Ratio("paddlegen", ("transformers",), ("beam4",), 2.5),
        )
    ),
    # Sampling takes under 10% more time than greedy decoding. A machine can drift by more in a round of `core`.
    "sampling": Suite((Ratio("paddlegen", _OURS, ("sample",), 1 / 1.1, peer_workload="decode"),)),
    # Users' requests each have options of their own, which must cost little in a shared batch.
    "options": Suite((Ratio("paddlegen-llm-int8", ("paddlegen-llm-int8",), ("options32",), 0.88, "greedy32"),)),
    "release": Suite(
        (Ratio("paddlegen", ("release",), HEADLINE, 0.97), Ratio("paddlegen-int8", ("release-int8",), HEADLINE, 0.97))
    ),
    "families": Suite((Ratio("paddlegen", ("ctranslate2",), ("gpt2", "t5-beam4"), 1.0),)),
    "int8": Suite(
        bounds=tuple(
            bound
            for model in (SMOLLM, GPT2)
            for bound in (
                Bound("paddlegen-int8", model, "perplexity", 1.01, peer="paddlegen"),
                Bound("paddlegen-int8", model, "weights_over_bf16", 0.6),
            )
        )
    ),
    # Two ranks of one thread, against one process of two.
    "parallel": Suite(
        (
            Ratio("paddlegen-tensor2", _OURS, ("large-decode", "large-prefill", *_ON_EXPERTS), 0.9),
            Ratio("paddlegen-experts2", _OURS, _ON_EXPERTS),
            Ratio("paddlegen-tensor2", _OURS, ("decode",), 0.65),
            *(
                Ratio(f"{system}-pipeline2", (system,), ("batch16",), 0.8)
                for system in ("paddlegen", "paddlegen-llm-batch", "paddlegen-server")
            ),
        )
    ),
    "export": Suite(
        (
            Ratio("paddlegen-paddle", ("paddlenlp",), ("decode",), 1.3),
            Ratio("paddlegen-export", ("paddlenlp",), ("decode",), 1.5),
            Ratio("paddlegen-export", ("paddlegen-paddle",), ("decode",), 1.0),
            Ratio("paddlegen-export", _OURS, ("decode",)),
        ),
        (
            Bound("paddlegen-export", SMOLLM, "seconds_to_export", 60),
            # Each weight once, with room for tables such as the rotary one. A second head would add a fifth.
            Bound("paddlegen-export", SMOLLM, "weights_over_float32", 1.02),
        ),
    ),
    "native-export": Suite(
        (
            *(Ratio(ours, (eager,), HEADLINE[:3], 0.9, exact=True) for ours, eager in _NATIVE_EXPORTS.items()),
            # Attention grows alike on both sides, so anything else that grows with the length would lower this.
            Ratio("paddlegen-export-native", _OURS, ("decode2k",), 0.9, exact=True),
            Ratio("paddlegen-export-stream", _OURS, ("decode",), exact=True),
        ),
        (
            *(Bound(ours, SMOLLM, "files_over_eager_weights", 1.1) for ours in _NATIVE_EXPORTS),
            Bound("paddlegen-export-native", SMOLLM, "seconds_to_export", 60),
            Bound("paddlegen-export-native", SMOLLM, "megabytes_gained_in_500_calls", 20),
        ),
    ),
    "speculation": Suite(
        (
            Ratio("paddlegen-lookup", _OURS, ("edit-code", "fix-passage"), 1.8, exact=True),
            Ratio("paddlegen-lookup", _OURS, ("free-text",), 0.95, exact=True),
            Ratio("paddlegen-draft", _OURS, ("360m-edit-code", "360m-free-text"), exact=True),
        )
    ),
    "engine": Suite(
        (
            Ratio("paddlegen-llm", ("paddlegen-batches",), ("mixed64",), 1.3, exact=True),
            Ratio("paddlegen-llm", ("ctranslate2-batches",), ("mixed64",), 1.3),
        )
    ),
    "server": Suite(
        (
            Ratio("paddlegen-server", _OURS, ("decode",), 0.9),
            Ratio("paddlegen-server-stream", _OURS, ("decode",), 0.9),
            Ratio("paddlegen-llm", ("paddlegen-llm",), ("same-prefix",), 10, peer_workload="new-prefix"),
        )
    ),
    "paddlenlp": Suite(tuple(Ratio(ours, ("paddlenlp",), HEADLINE) for ours in ("paddlegen", "paddlegen-paddle"))),
}

SUITE_NAMES = tuple(suites_for(has_bf16=False))
