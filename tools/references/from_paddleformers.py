"""Records the folders that PaddleFormers saves: `python -m tools.references.from_paddleformers [PATTERN ...]`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import paddleformers
from paddleformers.transformers import AutoModelForCausalLM

from tests.support.tiny import write_tiny
from tools.references.paddle_peer import PaddlePeer
from tools.references.recording import Recording, run


def record_saved(name: str, dtype: str, how: dict[str, Any], scratch: Path) -> Recording:
    # The fused norm has no CPU kernel.
    folder = write_tiny(scratch / "tiny", name, dtype=dtype, fuse_rms_norm=False)
    load = partial(AutoModelForCausalLM.from_pretrained, str(folder))
    recording = Recording(PaddlePeer(load(dtype="float32")), tiny=name, overrides={"dtype": dtype})
    recording.add_tiny_logits((9, 30))
    load(dtype=dtype).save_pretrained(str(scratch / "saved"), **how)
    recording.add_saved(scratch / "saved")
    return recording


def jobs() -> dict[str, Callable[[Path], Recording]]:
    # `save_to_hf` has no effect under the default checkpoint format.
    older = {"save_checkpoint_format": "", "safe_serialization": True}
    own = {**older, "save_to_hf": False}
    saved = {
        "llama": ("llama", "float32", {}),
        "llama-own-layout": ("llama", "float32", own),
        "llama-tied-bfloat16-own-layout": ("llama-tied", "bfloat16", own),
        "llama-pdparams": ("llama", "float32", {**own, "safe_serialization": False}),
        "ernie4_5": ("ernie4_5", "float32", {}),
        "ernie4_5-own-layout": ("ernie4_5", "float32", own),
        # Here the fused weights stay [in, out] while all others are [out, in].
        "ernie4_5-mixed-layout": ("ernie4_5", "float32", older),
    }
    return {f"saved/{name}": partial(record_saved, *job) for name, job in saved.items()}


if __name__ == "__main__":
    run(paddleformers, jobs())
