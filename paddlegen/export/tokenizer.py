"""The tokenizer beside a program. Its files carry the prefix, since exports may share a folder."""

import os
import tempfile
from pathlib import Path

from paddlegen._warnings import warn
from paddlegen.errors import CheckpointError, PaddlegenError
from paddlegen.export.files import TOKENIZER, file_of
from paddlegen.hub import ModelFiles, read_bytes
from paddlegen.text.auto import AutoTokenizer
from paddlegen.text.tokenizer import Tokenizer

_STARTS = ("tokenizer", "vocab", "merges", "spiece", "sentencepiece", "special_tokens", "added_tokens", "chat_template")


def write_tokenizer(source: ModelFiles | None, draft: Path) -> bool:
    """Saves the model's tokenizer with the export. Returns whether it had one."""
    names = [name for name in source.names() if name.startswith(_STARTS)] if source else []
    if source is None or not names:
        return False
    try:
        # Asking for a file fetches it, if it is on the hub.
        (folder,) = {source.path(name).parent for name in names}
        AutoTokenizer.from_pretrained(folder).save_pretrained(draft.parent)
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
