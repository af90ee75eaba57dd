"""Records the folders that PaddleFormers saves: `python -m tools.references.from_paddleformers [PATTERN ...]`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import paddleformers
from paddleformers.transformers import AutoModelForCausalLM

from tests.support.tensor_files import write_safetensors
from tests.support.tiny import tiny_weights, write_tiny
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


def record_experts(how: dict[str, Any], scratch: Path) -> Recording:
    """ERNIE's experts have no CPU kernels, so only the folder is recorded. It has a multi-token prediction layer."""
    name = "ernie4_5_moe"
    folder = write_tiny(scratch / "tiny", name, fuse_rms_norm=False, moe_group="dummy", num_nextn_predict_layers=1)
    weights = tiny_weights(name)
    width = len(weights["model.norm.weight"])
    shapes = {key.replace("layers", "mtp_block"): x.shape for key, x in weights.items() if ".layers.0." in key}
    shapes |= {f"model.mtp_{part}_norm.0.weight": (width,) for part in ("emb", "hidden")}
    shapes["model.mtp_linear_proj.0.weight"] = (width, 2 * width)
    zeros = {key: np.zeros(shape, np.float32) for key, shape in shapes.items()}
    write_safetensors(folder / "model.safetensors", weights | zeros)
    model = AutoModelForCausalLM.from_pretrained(str(folder), dtype="float32")
    recording = Recording(PaddlePeer(model), tiny=name, overrides={})
    model.save_pretrained(str(scratch / "saved"), **how)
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
        "phi3-own-layout": ("phi3", "float32", own),
    }
    layouts = {"": {}, "-own-layout": own, "-mixed-layout": older}
    return {
        **{f"saved/{name}": partial(record_saved, *job) for name, job in saved.items()},
        **{f"forms/ernie4_5_moe{name}": partial(record_experts, how) for name, how in layouts.items()},
    }


if __name__ == "__main__":
    run(paddleformers, jobs())
