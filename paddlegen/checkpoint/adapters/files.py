"""An adapter's files and its base model's, seen as those of one model."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paddlegen.checkpoint import folder
from paddlegen.checkpoint.adapters import paddlenlp, peft
from paddlegen.checkpoint.adapters.reading import read_vocab_size
from paddlegen.checkpoint.quantized.older import SETTINGS_FILES
from paddlegen.errors import CheckpointError, ModelNotFoundError, OptionError
from paddlegen.hub import ModelFiles

CONFIGS = (peft.CONFIG, paddlenlp.CONFIG)
# Those of the hub's options that hold for every repository, unlike a revision or a subfolder.
_ACCESS = ("cache_dir", "local_files_only", "token")
_BASE_WEIGHTS = ("model.safetensors", "model_state.pdparams", "pytorch_model.bin", *SETTINGS_FILES)
_VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer.ggml",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
)
_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKEN_SETTINGS = (_TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json")
_TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja")


class AdaptedFiles(ModelFiles):
    """The base's files, except for the tokenizer, chat template and generation config that the adapter brings.

    The base is opened on first use, since an adapter's own tokenizer loads without it.
    """

    def __init__(self, name: str, adapter: ModelFiles, open_base: Callable[[], ModelFiles]) -> None:
        self.name, self.adapter, self._open_base = name, adapter, open_base
        self._has_tokenizer = any(map(adapter.has, _VOCABULARIES))

    @functools.cached_property
    def base(self) -> ModelFiles:
        return self._open_base()

    @functools.cached_property
    def vocab_size(self) -> int | None:
        return read_vocab_size(self.adapter)

    def _home(self, filename: str) -> ModelFiles:
        # A tokenizer's files go together: one of the base's could override the adapter's.
        if self._has_tokenizer and filename in (*_VOCABULARIES, "merges.txt", *_TOKEN_SETTINGS, *_TEMPLATES):
            return self.adapter
        if filename in _TEMPLATES and _has_template(self.adapter):
            return self.adapter
        is_own = filename in (*_TOKEN_SETTINGS, "generation_config.json") and self.adapter.has(filename)
        return self.adapter if is_own else self.base

    def names(self) -> list[str]:
        return sorted(filter(self.has, {*self.base.names(), *self.adapter.names()}))

    def has(self, filename: str) -> bool:
        return self._home(filename).has(filename)

    def path(self, filename: str) -> Path:
        return self._home(filename).path(filename)

    def read_json(self, filename: str) -> dict[str, Any]:
        fields = self._home(filename).read_json(filename)
        if filename in _TOKEN_SETTINGS and not self._has_tokenizer and self.base.has(filename):
            return self.base.read_json(filename) | {name: value for name, value in fields.items() if value is not None}
        return fields

    def missing(self, what: str) -> CheckpointError:
        return self.base.missing(what)


def _has_template(files: ModelFiles) -> bool:
    in_config = files.has(_TOKENIZER_CONFIG) and files.read_json(_TOKENIZER_CONFIG).get("chat_template")
    return bool(in_config) or any(map(files.has, _TEMPLATES))


def config_name(files: ModelFiles) -> str | None:
    """The name of the adapter's config, if these files hold an adapter."""
    return next(filter(files.has, CONFIGS), None)


def with_adapter(files: ModelFiles, adapter: str | os.PathLike[str] | None, options: dict[str, Any]) -> ModelFiles:
    """`files` with `adapter` applied, or else with the adapter that they hold, if any. `options` opened `files`."""
    access = {name: options[name] for name in _ACCESS if name in options}
    # PaddleNLP saves a config.json with an adapter, so only weights show that the base is here too.
    is_adapter_alone = config_name(files) and not _has_base(files)
    if adapter is None:
        open_base = functools.partial(_named_base, files, access) if is_adapter_alone else lambda: files
        return AdaptedFiles(files.name, files, open_base) if config_name(files) else files
    if not isinstance(adapter, str | os.PathLike) or not os.fspath(adapter):
        raise OptionError(f"adapter must be one folder or hub name, not {adapter!r:.60}.")
    if is_adapter_alone:
        raise OptionError(f"{files.name} is itself an adapter. With adapter=, name the base model.")
    if os.path.isfile(os.path.expanduser(adapter)):
        raise ModelNotFoundError(f"{adapter} is a file. Name the folder that holds the adapter's config and weights.")
    given = ModelFiles(adapter, **access)
    if not config_name(given):
        raise given.missing(f"adapter: neither {' nor '.join(CONFIGS)}")
    return AdaptedFiles(files.name, given, lambda: files)


def _has_base(files: ModelFiles) -> bool:
    return files.has("config.json") and any(name.startswith(_BASE_WEIGHTS) for name in files.names())


def _named_base(adapter: ModelFiles, access: dict[str, Any]) -> ModelFiles:
    config = config_name(adapter) or ""
    fields, file = adapter.read_json(config), adapter.path(config)
    name, revision = fields.get("base_model_name_or_path"), fields.get("revision") or None
    advice = f"Name the base model yourself, and pass adapter={adapter.name!r}."
    if not name or not isinstance(name, str) or not name.isprintable():
        raise CheckpointError(f"{file} names no base model in base_model_name_or_path. {advice}")
    if not isinstance(revision, str | None):
        raise CheckpointError(f"{file}: {revision!r:.60} is no valid value for revision.")
    is_local = os.path.exists(os.path.expanduser(name))
    try:
        base = folder.open_folder(name, revision=None if is_local else revision, **access)
    except ModelNotFoundError as error:
        raise ModelNotFoundError(f"{file} names a base model that cannot be opened: {error} {advice}") from error
    if config_name(base):
        raise CheckpointError(f"{file} names the base model {name}, which holds an adapter too. {advice}")
    return base
