"""What users store beside models: exports, generation configs, and the results of an interrupted run."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

import paddlegen
from tests.releases import probes
from tools.record_release.api import fields_of
from tools.record_release.calls import BEAMS, FILTERS, GROUPS, PENALTIES, ROUNDED_SCORE_BOUND, SAMPLING, record_call

_SAMPLED = {"options": SAMPLING | FILTERS | {"repetition_penalty": 1.3}}
_ROUNDED = _SAMPLED | {"bound": ROUNDED_SCORE_BOUND}
EXPORTS: dict[str, dict[str, Any]] = {
    "sampling": _SAMPLED,
    "beams": {"options": BEAMS},
    "native-sampling": _SAMPLED,
    "native-beams": {"options": BEAMS},
    "native-int8": _ROUNDED | {"load": {"quantize": "int8"}},
    "native-int4": _ROUNDED | {"load": {"quantize": "int4", "cache_dtype": "int8"}},
    "native-bfloat16": _ROUNDED | {"load": {"dtype": "bfloat16", "cache_dtype": "float16"}},
    # A native export also stores its instructions, and these families have those that Llama lacks.
    **{f"native-{name}": _SAMPLED | {"model": name} for name in ("deepseek_v3", "qwen3_5_moe", "gemma2", "gpt2", "t5")},
}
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


def record_export(stored: Path, name: str, recipe: dict[str, Any]) -> dict[str, Any]:
    call = record_call(stored, recipe)
    with tempfile.TemporaryDirectory() as scratch:
        model = probes.load(stored / call["model"], **call["load"])
        model.to_static(f"{scratch}/model", call["options"], "native" if name.startswith("native") else "paddle")
        # ExportedModel never loads this copy. It runs the stored program and weights on the installed kernels.
        Path(scratch, "model.operators.so").unlink(missing_ok=True)
        shutil.make_archive(str(stored / f"export-{name}"), "zip", scratch)
    # The test passes no options, so the export has to remember them.
    if call["model"] == "llama":
        call["stepped"] = record_call(stored, recipe | {"llm": "generate"}) | {"options": {}}
    return call | {"options": {}}


def record_generation_config(stored: Path, name: str, options: dict[str, Any]) -> dict[str, Any]:
    config = paddlegen.GenerationConfig(**options)
    folder = stored / f"options-{name}"
    config.save_pretrained(folder)
    return {"set": sorted(paddlegen.GenerationConfig.from_pretrained(folder).to_dict()), "values": fields_of(config)}


def record_resumed(stored: Path, ending: str) -> dict[str, Any]:
    """A file of two prompts, its results as an interrupted run left them, and what --resume makes of those."""
    prompts = record_call(stored, {"llm": "generate", "options": SAMPLING})["prompts"]
    rows = [{"id": f"00{index}", "prompt": prompt, "seed": SAMPLING["seed"]} for index, prompt in enumerate(prompts)]
    table = [",".join(map(str, cells)) for cells in (rows[0], *(row.values() for row in rows))]
    lines = [line + "\n" for line in (table if ending == "csv" else map(json.dumps, rows))]
    run = {"ending": ending, "flags": ["--line-options", "--do-sample"], "prompts": "".join(lines), "results": ""}
    # The first result is shorter than these flags would make it, which shows that it is kept and not made again.
    first = run | {"prompts": "".join(lines[:-1]), "flags": [*run["flags"], "--max-new-tokens", "2"]}
    run["results"] = probes.resume(stored / "llama", first) + lines[-1][:5]
    return run | {"finished": probes.resume(stored / "llama", run)}
