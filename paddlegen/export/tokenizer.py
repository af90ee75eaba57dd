"""The tokenizer beside a program. Its files carry the prefix, since exports may share a folder."""

import os
import tempfile
from pathlib import Path

from paddlegen._warnings import warn
from paddlegen.errors import CheckpointError, PaddlegenError
from paddlegen.export.files import TOKENIZER, file_of
from paddlegen.hub import ModelFiles, read_bytes
from paddlegen.text.auto import AutoTokenizer, tokenizer_of
from paddlegen.text.tokenizer import Tokenizer

_STARTS = ("tokenizer", "vocab", "merges", "spiece", "sentencepiece", "special_tokens", "added_tokens", "chat_template")


def write_tokenizer(source: ModelFiles | None, draft: Path) -> bool:
    """Saves the model's tokenizer with the export. Returns whether it had one."""
    if source is None or not any(name.startswith(_STARTS) for name in source.names()):
        return False
    try:
        tokenizer_of(source, {}).save_pretrained(draft.parent)
    except PaddlegenError as error:
        warn(f"The export has no tokenizer: {error}")
        return False
    for name in TOKENIZER:
        draft.with_name(name).rename(file_of(draft, name))
    return True


def read_tokenizer(prefix: Path) -> Tokenizer:
    with tempfile.TemporaryDirectory() as folder:
        for name in TOKENIZER:
            Path(folder, name).write_bytes(read_bytes(file_of(prefix, name)))
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder)
        except CheckpointError as error:
            raise CheckpointError(str(error).replace(folder + os.sep, f"{prefix}.")) from None
    tokenizer.name_or_path = str(prefix)
    return tokenizer
