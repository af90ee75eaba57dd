"""`model.to_static`."""

import contextlib
import os
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import paddle

from paddlegen._warnings import warn
from paddlegen.backends import modes
from paddlegen.backends.native.backend import NativeBackend
from paddlegen.backends.paddle.backend import GraphBackend
from paddlegen.backends.static_graph import rewritten
from paddlegen.decoding.config import checks
from paddlegen.decoding.plan import SearchPlan
from paddlegen.errors import OptionError, PaddlegenWarning
from paddlegen.export import files, ranks
from paddlegen.export.check import check, probes
from paddlegen.export.hooked import HookedDecoder
from paddlegen.export.interrupts import deferring_interrupts
from paddlegen.export.loop import GraphDecoder
from paddlegen.export.manifest import KERNELS, Manifest, checksums
from paddlegen.export.native import library
from paddlegen.export.native.operators import NativeDecoder
from paddlegen.export.native.packing import LAYOUT
from paddlegen.export.network import NetworkDecoder
from paddlegen.export.program import save_programs
from paddlegen.export.runner import ExportedModel
from paddlegen.export.settings import ExportSettings, read_settings
from paddlegen.export.tokenizer import write_tokenizer
from paddlegen.generation import intake
from paddlegen.generation.custom_layer import hooks
from paddlegen.layers.loaded import LoadedNetwork

_USE_NATIVE = "On a CPU, export with kernels='native'."


def export(model: Any, path: str | os.PathLike[str], config: Any, kernels: str) -> None:
    mesh, native = model._mesh, checks.one_of(*KERNELS)("kernels", kernels) == "native"
    ranks.refuse_other_layouts(mesh)
    with modes.tracing(), contextlib.ExitStack() as stack:
        with mesh.together(), deferring_interrupts():
            prefix, settings = files.read_prefix(path), read_settings(model, config)
            mesh.agree(lambda: {"the method": "to_static", "kernels": kernels, **vars(settings.config)})
            dtype = _dtype(model, settings.dtype)
            draft = stack.enter_context(files.draft_of(ranks.own_prefix(prefix, mesh)))
            stack.enter_context(_evaluating(model))
            _write(model, draft, settings, dtype, native)
            exported = ExportedModel._on_mesh(draft, mesh)
        with warnings.catch_warnings():
            # Any warning here would be about the check's own calls, not the user's.
            warnings.simplefilter("ignore", PaddlegenWarning)
            check(model, exported, settings, dtype)
        with mesh.together():
            files.publish(draft, ranks.own_prefix(prefix, mesh), ranks.outdated(prefix, mesh))


def _write(model: Any, draft: Path, settings: ExportSettings, dtype: str, native: bool) -> None:
    tensor, seq2seq = model._mesh.tensor, hooks.is_encoder_decoder(model)
    vocabulary, context = intake.vocabulary_size(model), intake.context_length(model)
    plan, inputs = SearchPlan(settings.config, logits_processors=settings.processors), probes(vocabulary, None)
    probe = intake.read_prompts(model, plan, inputs.pop("input_ids"), inputs)
    for prompt in probe.prompts:
        prompt.limit = 1
    start = probe.prompts[0].ids[0] if seq2seq else None
    with contextlib.closing(_decoder(model, probe, context, dtype, native)) as decoder:
        save_programs(draft, decoder, plan, context, start, processed=bool(settings.processors))
    if native:
        shutil.copy(library.path(), files.file_of(draft, files.LIBRARY))
    manifest = Manifest(
        options=settings.config.to_dict(),
        encoder_decoder=seq2seq,
        vocab_size=vocabulary,
        context_length=context,
        tensor_ranks=tensor.size,
        tensor_group=tensor._group.id if tensor.size > 1 else None,
        tokenizer=_is_ours(model) and write_tokenizer(model._files, draft),
        crc32=checksums(draft),
        kernels="native" if native else "paddle",
        layout=LAYOUT if native else None,
        own_processors=bool(settings.processors),
    )
    manifest.write(draft)


def _is_ours(model: Any) -> bool:
    return hasattr(model, "_rebuilt")


def _decoder(model: Any, probe: intake.GenerateCall, context: int | None, dtype: str, native: bool) -> GraphDecoder:
    if not _is_ours(model):
        if native:
            raise OptionError(
                f"kernels='native' needs one of paddlegen's own models. {type(model).__name__} exports with "
                "kernels='paddle'."
            )
        return HookedDecoder(model, probe, context)
    for name in (name for name in model._plugin_keywords if getattr(model, name) is not None):
        raise OptionError(f"A model with {name} cannot be exported. To export it without, set model.{name} = None.")
    if model._has_own_hooks():
        raise OptionError(
            f"{type(model).__name__} cannot be exported, since it overrides forward or prepare_inputs_for_generation "
            "of a paddlegen model."
        )
    adjusts = hooks.overrides(model, "adjust_logits_during_generation")
    adjust = rewritten(model.adjust_logits_during_generation) if adjusts else None
    if native:
        return NativeDecoder(_native_network(model), context, adjust)
    for choice in model._load_options.precision.roundings():
        raise OptionError(f"A model with {choice} cannot be exported in Paddle's operators. {_USE_NATIVE}")
    if any(entry.quantized for entry in model._held.values()):
        raise OptionError(
            f"Quantized weights cannot be exported in Paddle's operators. {_USE_NATIVE} Or load them with "
            "backend='paddle', which dequantizes."
        )
    return NetworkDecoder(model._rebuilt(GraphBackend(dtype)), context, probe.plan.config.use_cache, adjust)


def _native_network(model: Any) -> LoadedNetwork:
    if paddle.get_device() != "cpu":
        raise OptionError(f"kernels='native' is for a CPU. On {paddle.get_device()}, export with kernels='paddle'.")
    library.load()
    if model._mesh.tensor.size > 1 and model._mesh.tensor.channel is None:
        raise OptionError("kernels='native' needs all ranks on one host. Across hosts, export with kernels='paddle'.")
    if isinstance(model._network.backend, NativeBackend):
        return model._network
    # Other backends round in their own way, and a rank rebuilds its part from the checkpoint's own numbers.
    if model._load_options.precision.roundings() or any(entry.quantized for entry in model._unsharded.values()):
        raise OptionError("With quantized weights or reduced precision, kernels='native' needs backend='native'.")
    return model._rebuilt(NativeBackend())


def _dtype(model: Any, asked: str | None) -> str:
    """The export's dtype, which is always the one that the model computes in. Warns if another was asked for."""
    if _is_ours(model):
        dtype = model._network.backend.dtype
    else:
        dtype = next((x.dtype.name.lower() for x in model.parameters() if x.is_floating_point()), "float32")
    if asked not in (None, dtype):
        warn(f"The export is in {dtype}, not {asked}, since the model computes in that on {paddle.get_device()}.")
    return dtype


@contextlib.contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Puts the model in eval mode, so that no dropout is traced, and restores each layer's mode afterwards."""
    before = [(layer, layer.training) for layer in model.sublayers(include_self=True)]
    try:
        for layer, _ in before:
            layer.training = False
        yield
    finally:
        for layer, training in before:
            layer.training = training
