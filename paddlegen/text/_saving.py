"""Write a tokenizer's files, in the form that transformers loads too."""

import json
import os
from pathlib import Path
from typing import Any

from paddlegen.checkpoint.saving import staged
from paddlegen.text._template_files import TEMPLATE_FILES

_KEPT_SETTINGS = ("model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces")


def tokenizer_files(tokenizer: Any, **further_settings: Any) -> dict[str, str]:
    """The text of tokenizer.json and of tokenizer_config.json, by file name."""
    templates = tokenizer.chat_template
    if isinstance(templates, dict):
        templates = [{"name": name, "template": template} for name, template in templates.items()]
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "added_tokens_decoder": {},
        "additional_special_tokens": tokenizer.additional_special_tokens,
        "chat_template": templates,
        **tokenizer.special_tokens_map,
        **{name: getattr(tokenizer, name) for name in _KEPT_SETTINGS},
        **further_settings,
    }
    return {"tokenizer.json": tokenizer._spec_json, "tokenizer_config.json": json.dumps(config, indent=2)}


def save_files(texts: dict[str, str], folder: str | os.PathLike[str]) -> None:
    with staged(folder) as stage:
        for name, text in texts.items():
            (stage / name).write_text(text, encoding="utf-8")
    # A template file of an earlier save would override the new config's template.
    for name in TEMPLATE_FILES:
        if name not in texts:
            Path(folder, name).expanduser().unlink(missing_ok=True)
