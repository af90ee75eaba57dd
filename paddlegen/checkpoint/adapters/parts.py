"""Brings an adapter and its base to the same matrices, where one of them stacks or fuses what the other has apart."""

from collections.abc import Collection, Iterator, Mapping

from paddlegen.checkpoint.source import Entry
from paddlegen.checkpoint.stacked import Stacked

# A layer as an adapter may name it, and the layers that a base may have in its place. w1 to w3 are Mixtral's.
_FUSED = (
    ("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    ("gate_up_proj", ("gate_proj", "up_proj")),
    ("gate_up_proj", ("w1", "w3")),
    ("down_proj", ("w2",)),
)
# The name of a base's stacked tensor within its block, and each expert's layers in it.
_STACKS = {
    "mlp.experts.gate_up_proj": ("gate_proj", "up_proj"),
    "mlp.experts.down_proj": ("down_proj",),
    "block_sparse_moe.experts.gate_up_proj": ("w1", "w3"),
    "block_sparse_moe.experts.down_proj": ("w2",),
    "block_sparse_moe.input_linear.weight": ("gate_proj", "up_proj"),
    "block_sparse_moe.output_linear.weight": ("down_proj",),
}


def unstacked(base: Mapping[str, Entry], adapted: Collection[str]) -> dict[str, Entry]:
    """The base's tensors, with a matrix for each expert if the adapter changes any expert."""
    if not any(".experts." in name for name in adapted):
        return dict(base)
    entries = {}
    for name, entry in base.items():
        ending = next(filter(name.endswith, _STACKS), None)
        if ending is None or len(entry.shape) != 3 or 0 in entry.shape or entry.shape[1] % len(_STACKS[ending]):
            entries[name] = entry
            continue
        parent, layers = name.removesuffix(ending) + ending.partition(".")[0], _STACKS[ending]
        names = (f"{parent}.experts.{index}.{layer}.weight" for index in range(entry.shape[0]) for layer in layers)
        entries |= Stacked(name, entry.shape, dict.fromkeys(names, entry.shape[1] // len(layers))).split(entry)
    return entries


def unfused(tensors: Mapping[str, Entry], outputs: Mapping[str, int]) -> Iterator[tuple[str, Entry]]:
    """An adapter's tensors, each cut by rows if the base has it in parts. `outputs` has the base's matrices' rows."""
    for name, entry in tensors.items():
        parts = {name: entry}
        for fused, layers in _FUSED:
            names = [name.replace(f".{fused}.", f".{layer}.") for layer in layers]
            rows = [outputs.get(each, 0) for each in names]
            if name not in outputs and len(entry.shape) < 3 and all(rows) and sum(rows) == entry.shape[0]:
                parts = Stacked(name, entry.shape, dict(zip(names, rows, strict=True))).split(entry)
        yield from parts.items()
