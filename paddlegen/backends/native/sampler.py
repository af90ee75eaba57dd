"""The sampler as one call of the kernel in csrc/sampling.h."""

import functools
from array import array
from collections.abc import Sequence

from paddle import Tensor

from paddlegen.backends.native.kernels import FrameSlot, checked, empty, encode, packer, run
from paddlegen.backends.sampling import Sampled, SamplerRow, check_rows, read_sampled

_FRAME = ("logits", "width", "first_id", "rows", "edited", "pitch", "parameters", "edits", "ids", "values", "out")


@functools.cache
def _code() -> array:
    return encode("sample", **{name: FrameSlot(index) for index, name in enumerate(_FRAME)})


def sample(logits: Tensor, rows: Sequence[SamplerRow], first_id: int = 0) -> list[Sampled]:
    pitch = 3 + 2 * max([row.top_count for row in rows])
    return read_sampled(_run(logits, rows, first_id, 0, pitch).tolist(), rows, pitch)


def edit(logits: Tensor, rows: Sequence[SamplerRow], first_id: int = 0) -> Tensor:
    edited = empty(len(rows), checked(logits).shape[1])
    _run(logits, rows, first_id, edited.data_ptr(), 0)
    return edited


def _run(logits: Tensor, rows: Sequence[SamplerRow], first_id: int, edited: int, pitch: int) -> array:
    logits, pack_row, pack_edit = checked(logits), packer("SamplerRow"), packer("LogitEdit")
    height, width = logits.shape
    check_rows(rows, height, width)
    parameters, edits, ids, values, edit_count = array("q"), array("q"), array("q"), array("f"), 0
    for source, own_edits, (temperature, top_k, top_p, min_p), key, top_count in rows:
        parameters.frombytes(
            pack_row(
                source=source,
                first_edit=edit_count,
                edit_count=len(own_edits),
                temperature=temperature,
                top_k=top_k,
                top_p=top_p,
                min_p=min_p,
                key=key,
                top_count=top_count,
            )
        )
        edit_count += len(own_edits)
        for kind, own_ids, own_values in own_edits:
            id_count, value_count = len(own_ids), len(own_values)
            starts = {"first_id": len(ids), "first_value": len(values)}
            edits.frombytes(pack_edit(kind=kind, id_count=id_count, value_count=value_count, **starts))
            ids.extend(own_ids)
            values.extend(own_values)
    out = array("d", [0]) * (len(rows) * pitch)
    addresses = [each.buffer_info()[0] for each in (parameters, edits, ids, values, out)]
    run(_code(), array("q", [logits.data_ptr(), width, first_id, len(rows), edited, pitch, *addresses]))
    return out
