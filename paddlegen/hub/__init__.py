"""From a folder or a Hugging Face hub name to local files."""

from paddlegen.hub.exports import is_export, names_export
from paddlegen.hub.files import GGUF_SPLIT, ModelFiles
from paddlegen.hub.reading import LFS_POINTER, read_bytes, read_json, refuse_lfs_pointer

__all__ = [
    "GGUF_SPLIT",
    "LFS_POINTER",
    "ModelFiles",
    "is_export",
    "names_export",
    "read_bytes",
    "read_json",
    "refuse_lfs_pointer",
]
