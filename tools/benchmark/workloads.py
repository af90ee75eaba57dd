"""What is timed: the models, and the shape of each call."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Model:
    name: str
    # None: converters/random_llama.py writes it.
    hub_name: str | None = None
    # Every system continues this prompt once, to show that they all run the same model.
    probe: tuple[int, ...] = ()


# "The capital of France is", in each model's ids.
SMOLLM = Model("smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct", (504, 3575, 282, 4649, 314))
GPT2 = Model("gpt2", "openai-community/gpt2", (464, 3139, 286, 4881, 318))
# "translate English to German: The old house has a red roof."
T5 = Model("t5-small", "google-t5/t5-small", (13959, 1566, 12, 2968, 10, 37, 625, 629, 65, 3, 9, 1131, 2955, 5, 1))
LARGE = Model("random-llama-1.5b")


@dataclass(frozen=True)
class Workload:
    name: str
    model: Model = SMOLLM
    batch: int = 1
    prompt: int = 32
    new: int = 64
    beams: int = 1
    # "later" starts the clock at the first new token, and counts those that follow it.
    counts: Literal["new", "prompt", "later"] = "new"
    # Further keywords of paddlegen's `generate`.
    options: dict[str, Any] = field(default_factory=dict)
    default: bool = True

    @property
    def tokens(self) -> int:
        """How many tokens one call is credited with."""
        return self.batch * {"new": self.new, "prompt": self.prompt, "later": self.new - 1}[self.counts]


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("decode"),
        Workload("sample", options={"do_sample": True, "top_p": 0.9, "top_k": 0, "repetition_penalty": 1.2}),
        Workload("prefill", prompt=512, new=1, counts="prompt"),
        Workload("batch16", batch=16),
        Workload("beam4", beams=4),
        Workload("gpt2", GPT2),
        Workload("t5-beam4", T5, beams=4),
        Workload("long-decode", prompt=4096, counts="later", default=False),
        Workload("large-decode", LARGE, default=False),
        Workload("large-prefill", LARGE, prompt=512, new=1, counts="prompt", default=False),
    )
}
