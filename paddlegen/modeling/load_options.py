"""The keywords of `from_pretrained`."""

import contextlib
import copy
import os
from typing import Any, NamedTuple

from paddlegen.backends.precision import Precision
from paddlegen.checkpoint import folder
from paddlegen.checkpoint.opening import FILE_OPTIONS, open_checkpoint, read_config
from paddlegen.decoding.config import checks
from paddlegen.errors import OptionError
from paddlegen.hub import ModelFiles
from paddlegen.modeling.config import ModelConfig, note_remote_code, refuse_unknown
from paddlegen.modeling.devices import check_device_map
from paddlegen.parallel.mesh import SINGLE, Mesh

_OWN = ("dtype", *Precision._fields, "backend", "parallel", "config")
# transformers' keywords that change nothing here, and the checks of their values.
_IDLE: dict[str, checks.Check] = {
    "trust_remote_code": checks.flag,
    "attn_implementation": checks.text,
    "low_cpu_mem_usage": checks.flag,
    "use_safetensors": checks.flag,
    "device_map": lambda _, value: check_device_map(value),
}


class LoadOptions(NamedTuple):
    dtype: str | None
    precision: Precision
    backend: str
    mesh: Mesh


def together(load_options: dict[str, Any]) -> contextlib.AbstractContextManager[None]:
    """Wraps a part of loading, so that it fails on all ranks or on none."""
    mesh = load_options.get("parallel")
    return (mesh if isinstance(mesh, Mesh) else SINGLE).together()


def take_idle(load_options: dict[str, Any]) -> dict[str, Any]:
    """Takes transformers' keywords out of `load_options`, and returns them checked. `torch_dtype` becomes `dtype`."""
    if (dtype := load_options.pop("torch_dtype", None)) is not None and load_options.get("dtype") is None:
        load_options["dtype"] = dtype
    given = {name: load_options.pop(name, None) for name in _IDLE}
    return {name: _IDLE[name](name, value) for name, value in given.items() if value is not None}


def open_files(name_or_folder: str | os.PathLike[str], load_options: dict[str, Any]) -> ModelFiles:
    """Opens a model's files. It leaves in `load_options` only `config` and the keywords of a model's constructor."""
    with together(load_options):
        idle, known = take_idle(load_options), (*_OWN, *_IDLE, *FILE_OPTIONS)
        hint = " To change a field of the model's config, pass the edited config as config=."
        refuse_unknown(load_options, known, hint)
        if (config := load_options.pop("config", None)) is not None:
            if not isinstance(config, ModelConfig):
                raise OptionError(f"config must be what AutoConfig.from_pretrained returns, not {config!r:.60}.")
            load_options["config"] = copy.deepcopy(config)
        hub_options = {name: load_options.pop(name) for name in FILE_OPTIONS if name in load_options}
        files = open_checkpoint(name_or_folder, **hub_options)
        fields = read_config(files) if config is None else config.to_dict()
        if idle.get("trust_remote_code"):
            note_remote_code(files, fields)
        if idle.get("use_safetensors") is False and folder.has_safetensors(files):
            raise OptionError(f"use_safetensors=False rules out the weights that paddlegen reads in {files.name}.")
        return files
