"""The fields of published models' configs, with small sizes, and folders of seeded weights for them.

Only sizes, windows and token ids differ from the published values. In published_configs.json, `seen_in` says where a
copy of the config was read, and `implied` has what its weights depend on and it leaves to a default.
"""

import json
from pathlib import Path

from tests.support.tensor_files import write_safetensors
from tests.support.tiny import seeded_weights

PUBLISHED = json.loads(Path(__file__).with_suffix(".json").read_text())


def _published_name(name, model_type):
    if model_type == "gemma3":
        return f"language_model.{name}"
    return name.replace("model.", "model.language_model.", 1) if model_type.startswith("qwen3_5") else name


def write_published(folder, name, for_transformers=False):
    """`for_transformers` spells out the number of ERNIE's shared experts, for which Baidu has another default."""
    fields, implied = dict(PUBLISHED[name]["fields"]), PUBLISHED[name]["implied"]
    if for_transformers and "moe_num_shared_experts" in implied:
        fields["moe_num_shared_experts"] = implied["moe_num_shared_experts"]
    weights = seeded_weights(fields.get("text_config", fields) | implied)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(fields))
    renamed = {_published_name(key, fields["model_type"]): array for key, array in weights.items()}
    write_safetensors(folder / "model.safetensors", renamed)
    return folder
