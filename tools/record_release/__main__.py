"""Record what a release promises to keep, for tests/releases/test_promises.py.

Run it from the root of a checkout of the release. It writes tests/releases/VERSION/:

    python -m tools.record_release
"""

import argparse
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import paddlegen
from tests.releases import probes
from tools.record_release import api, calls, formats, models, server

ROOT = Path(__file__).parents[2]


def record_examples(folder: Path) -> dict[str, Any]:
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/custom-models.md").read_text(), re.DOTALL)
    mixin, family = (next(each for each in blocks if name in each) for name in ("GenerationMixin", "register_model"))
    # As .txt, the copies are safe from formatters.
    (folder / "mixin_example.txt").write_text(mixin)
    (folder / "family_example.txt").write_text(family)
    names: dict[str, Any] = {"__name__": __name__}
    exec(family, names)
    fields = models.config_of("smollm3", models.NARROW | {"no_rope_layers": [1, 0, 1]})
    models.store_model(folder / "stored/example", names["SmolLM3ForCausalLM"], fields)
    return calls.record_call(folder / "stored", {"model": "example", "options": calls.SAMPLING})


def as_json(value: Any, indent: str = "") -> str:
    """JSON that keeps each short entry and each signature on one line."""
    flat = json.dumps(value)
    nested = isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value))
    if len(flat) <= 200 or not nested:
        return flat
    inner = indent + " "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + as_json(item, inner) for item in value) + f"\n{indent}]"
    lines = (f"{inner}{json.dumps(name)}: {as_json(item, inner)}" for name, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def record(folder: Path) -> None:
    stored = folder / "stored"
    models.store_all(stored)
    parts = {
        "api": api.describe_api(),
        "returned": {name: api.describe_returned(value) for name, value in probes.returned(stored).items()},
        "checkpoints": {name: models.describe_checkpoint(stored / name) for name in models.MODELS},
        "quantized": {name: f"{name}-dequantized" for name in models.QUANTIZED},
        "generation_configs": {
            name: formats.record_generation_config(stored, name, options)
            for name, options in formats.GENERATION_CONFIGS.items()
        },
        "calls": calls.record_calls(stored),
        "commands": api.describe_commands(),
        "server": server.describe_server(stored),
        "resumed": {ending: formats.record_resumed(stored, ending) for ending in ("jsonl", "csv")},
        "exports": {name: formats.record_export(stored, name, recipe) for name, recipe in formats.EXPORTS.items()},
        # Last, since the example's family replaces paddlegen's own.
        "family_example": record_examples(folder),
    }
    for name, part in parts.items():
        (folder / f"{name}.json").write_text(as_json(part) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replace", action="store_true", help="record a version again that is not yet released")
    replace, folder = parser.parse_args().replace, ROOT / "tests/releases" / paddlegen.__version__
    if folder.exists() and not replace:
        parser.error(f"{folder.name} has a record. Raise the version, or pass --replace if it is not yet released.")
    with tempfile.TemporaryDirectory() as scratch:
        record(Path(scratch, folder.name))
        shutil.rmtree(folder, ignore_errors=True)
        shutil.move(Path(scratch, folder.name), folder)


if __name__ == "__main__":
    main()
