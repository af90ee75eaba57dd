"""What each of two ranks does: `on_ranks.py write|read FOLDER NAME...`."""

import sys
from pathlib import Path

import pytest

import paddlegen
from paddlegen.errors import OptionError
from tests.export.comparing import PROMPTS, assert_same, calls, eager

CONFIGS = {"llama": {"repetition_penalty": 1.2}, "t5": {"num_beams": 2}, "qwen3_5_moe": {}}
task, folder, *names = sys.argv[1:]


def load(name, **options):
    auto = paddlegen.AutoModelForSeq2SeqLM if name == "t5" else paddlegen.AutoModelForCausalLM
    return auto.from_pretrained(Path(folder, name), **options)


for name in names:
    prefix, config = Path(folder, "out", name), CONFIGS[name]
    if task == "write":
        load(name, parallel=paddlegen.init_parallel(tensor=2)).to_static(prefix, config)
    exported, whole = paddlegen.ExportedModel(prefix), load(name)
    for call in calls("num_beams" in config):
        assert_same(eager(exported, {}, call), eager(whole, config, call))

if task == "write":
    mesh, exported = paddlegen.init_parallel(), paddlegen.ExportedModel(Path(folder, "out", "llama"))
    first, second = mesh.world.gather_objects(exported.generate(PROMPTS, do_sample=True)[0].tolist())
    assert first == second
    with pytest.raises(ValueError, match="same call"):
        exported.generate(PROMPTS[mesh.rank])
    with pytest.raises(OptionError, match="Only tensor parallelism"):
        load("llama", parallel=paddlegen.init_parallel(sequence_mode="ring")).to_static(Path(folder, "out", "ring"))
