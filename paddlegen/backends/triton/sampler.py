"""Packs the sampler's rows for kernels/sampling.py: at most one upload, two launches, and one read."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from paddlegen.backends.sampling import EditKind, Sampled, SamplerRow, check_rows, read_sampled
from paddlegen.backends.triton.device import Device
from paddlegen.backends.triton.kernels import sampling
from paddlegen.errors import InputError


class TritonSampler:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._last: tuple[bytes, Any] = b"", None  # the last records, on the host and on the device

    def sample(self, logits: Any, rows: Sequence[SamplerRow], first_id: int) -> list[Sampled]:
        device, (logits, records) = self._device, self._upload(logits, rows)
        if edited := any(row.edits for row in rows):
            logits = self._edit(logits, records, len(rows), first_id)
        pitch = 3 + 2 * max(row.top_count for row in rows)
        out = device.empty([len(rows) * pitch], "float64")
        pointers = device.pointer(logits), device.pointer(records), device.pointer(out)
        device.run([sampling.sample(*pointers, len(rows), logits.shape[1], first_id, pitch, edited)])
        return read_sampled(device.download(out).tolist(), rows, pitch)

    def edit(self, logits: Any, rows: Sequence[SamplerRow], first_id: int) -> Any:
        return self._edit(*self._upload(logits, rows), len(rows), first_id)

    def _edit(self, logits: Any, records: Any, rows: int, first_id: int) -> Any:
        device, width = self._device, logits.shape[1]
        edited = device.empty([rows, width], "float32")
        pointers = device.pointer(logits), device.pointer(records), device.pointer(edited)
        device.run([sampling.edit(*pointers, rows, width, first_id)])
        return edited

    def _upload(self, logits: Any, rows: Sequence[SamplerRow]) -> tuple[Any, Any]:
        logits = self._device.dense(logits)
        if len(logits.shape) != 2 or 0 in logits.shape or self._device.pointer(logits).dtype != "float32":
            raise InputError(f"The sampler needs float32 logits [rows, vocabulary], not {logits.dtype} {logits.shape}.")
        check_rows(rows, *logits.shape)
        records, last = _pack(logits, rows), self._last
        # Greedy rows are the same from step to step.
        if records.tobytes() != last[0]:
            last = self._last = records.tobytes(), self._device.upload(records)
        return logits, last[1]


def _pack(logits: Any, rows: Sequence[SamplerRow]) -> np.ndarray:
    edits_start = len(rows) * len(sampling.ROW_FIELDS)
    end = edits_start + sum(len(row.edits) for row in rows) * len(sampling.EDIT_FIELDS)
    records: list[float] = []
    edits: list[float] = []
    lists = []
    for source, own_edits, (temperature, top_k, top_p, min_p), key, top_count in rows:
        records += [source, edits_start + len(edits), len(own_edits)]
        records += [temperature, min(top_k, logits.shape[1]), top_p, min_p, key, top_count]
        for kind, own_ids, own_values in own_edits:
            ids, values = np.fromiter(own_ids, np.int64, len(own_ids)), np.array(own_values, np.float64)
            if kind == EditKind.ADD and len(ids) > 1:
                # Threads that add to one id would race.
                ids, places = np.unique(ids, return_inverse=True)
                values = np.bincount(places, np.broadcast_to(values, places.shape)).astype(np.float64)
            edits += [kind, end, len(ids), end + len(ids), len(values)]
            lists += [ids.view(np.float64), values]
            end += len(ids) + len(values)
    return np.concatenate([np.array(records + edits, np.float64), *lists])
