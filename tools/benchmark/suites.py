"""The figures that paddlegen aims for, in groups. A suite runs just what its own figures need."""

from collections.abc import Iterator
from dataclasses import dataclass

from .workloads import GPT2, SMOLLM, Model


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


@dataclass(frozen=True)
class Bound:
    """A figure that is no rate is at most `goal`, or at most `goal` times that of `peer`."""

    system: str
    model: Model
    # A method of the system's engine.
    figure: str
    goal: float
    peer: str | None = None


@dataclass(frozen=True)
class Suite:
    ratios: tuple[Ratio, ...] = ()
    bounds: tuple[Bound, ...] = ()
    # Systems and workloads whose load time and peak memory are taken, each in a new process.
    footprints: tuple[tuple[str, str], ...] = ()
    # For each system, the least share of the read bandwidth on `decode`.
    bandwidth: tuple[tuple[str, float], ...] = ()

    def pairs(self) -> Iterator[tuple[str, str]]:
        """Each system and workload to time."""
        for ratio in self.ratios:
            for workload in ratio.workloads:
                yield ratio.system, workload
                yield from ((peer, ratio.peer_workload or workload) for peer in ratio.peers)

    def figures(self) -> Iterator[tuple[str, Model, str]]:
        for bound in self.bounds:
            yield from ((system, bound.model, bound.figure) for system in (bound.system, bound.peer) if system)


LOSSLESS_PEERS = ("llama.cpp", "ctranslate2", "transformers")
INT8_PEERS = ("llama.cpp-q8", "ctranslate2-int8")
_GREEDY = ("decode", "prefill", "batch16")
HEADLINE = (*_GREEDY, "beam4")
_AT_SCALE = ("large-decode", "large-prefill", "long-decode")
_OURS, _ONE_THREAD = ("paddlegen",), ("paddlegen-1-thread",)

SUITES = {
    "core": Suite(
        (
            Ratio("paddlegen", LOSSLESS_PEERS, _GREEDY, 1.25),
            Ratio("paddlegen", ("ctranslate2", "transformers"), ("beam4",), 2.5),
            Ratio("paddlegen-int8", INT8_PEERS, _GREEDY, 1.25),
            Ratio("paddlegen-int8", ("ctranslate2-int8",), ("beam4",), 2.5),
        ),
        footprints=(*(("paddlegen", workload) for workload in HEADLINE), ("paddlegen-int8", "decode")),
        bandwidth=(("paddlegen", 0.7), ("paddlegen-int8", 0.7)),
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
    "scale": Suite((Ratio("paddlegen", ("llama.cpp",), _AT_SCALE, 1.1),), footprints=(("paddlegen", "large-decode"),)),
    "scale-int8": Suite((Ratio("paddlegen-int8", ("llama.cpp-q8",), _AT_SCALE, 1.1),)),
    "parallel": Suite(
        (
            Ratio("paddlegen-pipeline2", _ONE_THREAD, ("batch16",), 1.5),
            Ratio("paddlegen-pipeline2", _ONE_THREAD, ("decode",)),
            Ratio("paddlegen-tensor2", _ONE_THREAD, ("prefill", "wide-prefill"), 1.4),
            Ratio("paddlegen-tensor2", _ONE_THREAD, ("decode", "wide-decode")),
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
