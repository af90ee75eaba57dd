"""What is timed: the models, and the shape of each call."""

import random
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Model:
    name: str
    # None: it has random weights, and its config is in configs/.
    hub_name: str | None = None
    # Every system continues this prompt once, to show that they all run the same model.
    probe: tuple[int, ...] = ()
    # For random weights that several systems must read: the converter that writes them, in the peers' environment.
    written_by: str | None = None


# "The capital of France is", in each model's ids.
SMOLLM = Model("smollm2-135m", "HuggingFaceTB/SmolLM2-135M-Instruct", (504, 3575, 282, 4649, 314))
GPT2 = Model("gpt2", "openai-community/gpt2", (464, 3139, 286, 4881, 318))
# "translate English to German: The old house has a red roof."
T5 = Model("t5-small", "google-t5/t5-small", (13959, 1566, 12, 2968, 10, 37, 625, 629, 65, 3, 9, 1131, 2955, 5, 1))
SMOLLM_360M = Model("smollm2-360m", "HuggingFaceTB/SmolLM2-360M-Instruct")
LARGE = Model("smollm2-1.7b", "HuggingFaceTB/SmolLM2-1.7B-Instruct", SMOLLM.probe)
GRANITE = Model("granite-1b-a400m", "ibm-granite/granite-3.1-1b-a400m-instruct", (1318, 18926, 432, 45600, 438))
# The shapes of ERNIE-4.5-21B-A3B, and a Qwen3.5 that has only linear attention.
ERNIE, LINEAR = Model("ernie-21b"), Model("tiny-linear")
SMOLVLM = Model("smolvlm-256m", "HuggingFaceTB/SmolVLM-256M-Instruct")
PADDLEOCR_VL = Model("paddleocr-vl", written_by="paddleocr_vl")

_SMALL_PROMPT, _SMALL_NEW = 64, 8
_SMALL_PICTURE = (448, 56)  # flat, since SmolVLM stretches any picture to the same longer side
_HEAT_DIVISOR, _HEAT_PROMPT = 8, 256
# In a mixed workload, the longest prompt and answer are so many times the shortest.
_PROMPT_SPREAD, _NEW_SPREAD = 32, 16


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
    # Keywords that differ between requests, one dict for each. Only `LLM` takes them.
    own_options: tuple[dict[str, Any], ...] = ()
    # Each request has lengths of its own, up to `prompt` and `new`.
    mixed: bool = False
    # So many leading tokens are the same in every call.
    prefix: int = 0
    # A chat message in texts/, in place of random ids. Its answer may end before `new` tokens: one that is forced
    # to go on repeats itself, which would flatter speculation.
    task: str | None = None
    # The width and height of a picture, which with a short question takes the place of the prompt.
    picture: tuple[int, int] | None = None
    # One call takes so long that a small one must do to warm up.
    long: bool = False

    @property
    def is_uniform(self) -> bool:
        """Whether `batch`, `prompt` and `new` tell all the work of a call."""
        return not (self.mixed or self.prefix or self.task or self.picture)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Each request's prompt and new tokens, the same in every run."""
        if not self.mixed:
            return [(self.prompt, self.new)] * self.batch
        draw = random.Random(0).randint
        shortest, fewest = max(2, self.prompt // _PROMPT_SPREAD), max(1, self.new // _NEW_SPREAD)
        return [(draw(shortest, self.prompt), draw(fewest, self.new)) for _ in range(self.batch)]

    @property
    def tokens(self) -> int:
        """How many tokens one call is credited with, if no answer ends early."""
        return sum({"new": new, "prompt": prompt, "later": new - 1}[self.counts] for prompt, new in self.shapes)

    def shrunk(self) -> "Workload":
        """The same kind of call, with few tokens."""
        prompt = min(self.prompt, _SMALL_PROMPT // 2 if self.mixed else _SMALL_PROMPT)
        new = min(self.new, _SMALL_NEW * 2 if self.mixed else _SMALL_NEW)
        picture = self.picture and _SMALL_PICTURE
        return replace(self, prompt=prompt, new=new, prefix=self.prefix * prompt // self.prompt, picture=picture)

    def for_heat(self) -> "Workload":
        """A short call that ranks settings as the whole one would: its prompt and its answer shrink alike."""
        if not self.is_uniform:
            return self.shrunk()
        new = max(self.new // _HEAT_DIVISOR, min(self.new, 2))
        # A very short prompt is bound by reading the weights, and would favour settings that lose on a long one.
        least = min(self.prompt, _HEAT_PROMPT) if self.counts == "prompt" else 1
        return replace(self, prompt=max(self.prompt // _HEAT_DIVISOR, least), new=new)


# The stop string is searched for at every step, and is too odd to be found.
_OWN_OPTIONS = tuple(
    {
        "temperature": 0.6 + index / 64,
        "seed": index,
        "top_k": 0,
        "top_p": 0.8 + index / 256,
        "repetition_penalty": 1.05 + index / 128,
        "stop_strings": f"<stop {index}>",
        "top_logprobs": 5,
    }
    for index in range(32)
)

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("decode"),
        Workload("sample", options={"do_sample": True, "top_p": 0.9, "top_k": 0, "repetition_penalty": 1.2}),
        Workload("decode2k", new=2000, long=True),
        Workload("prefill", prompt=512, new=1, counts="prompt"),
        Workload("batch16", batch=16),
        Workload("prefill4k", prompt=4096, new=1, counts="prompt", long=True),
        Workload("beam4", beams=4),
        Workload("gpt2", GPT2),
        Workload("t5-beam4", T5, beams=4),
        Workload("long-decode", prompt=4096, counts="later", long=True),
        Workload("large-decode", LARGE),
        Workload("large-prefill", LARGE, prompt=512, new=1, counts="prompt", long=True),
        Workload("large-steps", LARGE, new=33, counts="later"),
        Workload("experts-decode", GRANITE),
        Workload("experts-prefill", GRANITE, prompt=512, new=1, counts="prompt", long=True),
        Workload("experts-steps", GRANITE, counts="later"),
        Workload("ernie-steps", ERNIE, new=33, counts="later"),
        Workload("ernie-prefill", ERNIE, prompt=512, new=1, counts="prompt", long=True),
        Workload("linear-1k", LINEAR, prompt=1000, new=256, counts="later"),
        Workload("linear-10k", LINEAR, prompt=10000, new=256, counts="later", long=True),
        Workload("edit-code", new=256, task="edit-code"),
        Workload("fix-passage", new=256, task="fix-passage"),
        Workload("free-text", new=128, task="free-text"),
        Workload("360m-edit-code", SMOLLM_360M, new=128, task="edit-code"),
        Workload("360m-free-text", SMOLLM_360M, new=128, task="free-text"),
        Workload("mixed64", batch=64, prompt=512, new=256, mixed=True, long=True),
        Workload("smolvlm-photo", SMOLVLM, new=128, picture=(1024, 768), long=True),
        Workload("ocr-paragraph", PADDLEOCR_VL, new=128, picture=(896, 280), long=True),
        Workload("ocr-page", PADDLEOCR_VL, new=128, picture=(1240, 1754), long=True),
        Workload("greedy32", batch=32),
        Workload("options32", batch=32, options={"do_sample": True}, own_options=_OWN_OPTIONS),
        Workload("new-prefix", prompt=1016, new=1, counts="prompt"),
        Workload("same-prefix", prompt=1016, new=1, counts="prompt", prefix=1000),
    )
}
