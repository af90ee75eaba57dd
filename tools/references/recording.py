"""Gathers one model's outputs, and writes them where tests/support/references.py reads them."""

import argparse
import fnmatch
import json
import re
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tests.loading.saved_folders import describe, rebuild
from tests.support.references import FOLDER, REAL_TOLERANCE, TINY_TOLERANCE
from tools.references.cases import CaseRecorder, Recipe, random_prompts
from tools.references.peer import Peer, Tokens

_TOP_COLUMNS = 8
_SPREAD_COLUMNS = 24


class Recording:
    def __init__(self, peer: Peer, **source: Any) -> None:
        """`source` says which model this is, as `hub_name=`, or as `tiny=` with its `overrides=`."""
        self._peer = peer
        self._real = "hub_name" in source
        self._cases = CaseRecorder(peer, REAL_TOLERANCE if self._real else TINY_TOLERANCE)
        self.record: dict[str, Any] = {**source, "seq2seq": peer.seq2seq, "cases": {}}
        self.arrays: dict[str, np.ndarray] = {}

    def add_logits(self, prompts: list[Tokens], decoder_ids: list[Tokens] | None = None) -> None:
        self.record["prompts"] = prompts
        if decoder_ids:
            self.record["decoder_ids"] = decoder_ids
        for index, prompt in enumerate(prompts):
            logits = self._peer.logits(prompt, decoder_ids[index] if decoder_ids else None)
            if self._real:
                top = np.argsort(-logits)[:, :_TOP_COLUMNS]
                spread = np.linspace(0, logits.shape[1] - 1, _SPREAD_COLUMNS).astype(np.int64)
                columns = np.hstack([top, np.tile(spread, (len(top), 1))])
                self.arrays[f"columns_{index}"] = columns.astype(np.int32)
                self.arrays[f"logsumexp_{index}"] = np.logaddexp.reduce(logits.astype(np.float64), axis=-1)
                logits = np.take_along_axis(logits, columns, axis=-1)
            self.arrays[f"logits_{index}"] = logits

    def add_tiny_logits(self, lengths: tuple[int, ...] = (9, 1, 37)) -> None:
        decoder_ids = None
        if self._peer.seq2seq:
            decoder_ids = [[self._peer.decoder_start, *row] for row in next(random_prompts([4, 26, 0][: len(lengths)]))]
        self.add_logits(next(random_prompts(lengths)), decoder_ids)

    def add_cases(self, recipes: dict[str, Recipe], prompt_sets: Iterable[list[Tokens]] = ()) -> None:
        """Without `prompt_sets`, prompts are drawn at random."""
        prompt_sets = list(prompt_sets or random_prompts())
        for name, recipe in recipes.items():
            self.record["cases"][name] = self._cases.record(name, recipe, prompt_sets)

    def add_saved(self, folder: Path) -> None:
        """Notes a folder that the library saved, and makes sure that the tests can write it again."""
        self.record["saved"] = describe(folder)
        with tempfile.TemporaryDirectory() as copy:
            if describe(rebuild(copy, self.record)) != self.record["saved"]:
                raise ValueError(f"The copy of {folder} differs from it.")

    def write(self, name: str, recorded_with: str) -> None:
        path = FOLDER / f"{name}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"recorded_with": recorded_with, **self.record}, indent=1, allow_nan=False)
        # A list of numbers takes one line.
        text = re.sub(r"\[[-+\d\s.,e]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)
        path.write_text(text + "\n", encoding="utf-8")
        if self.arrays:
            np.savez_compressed(FOLDER / f"{name}.npz", **self.arrays)


def run(library: Any, jobs: dict[str, Callable[[Path], Recording]]) -> None:
    """The command line of a recorder. Each job gets an empty folder to work in."""
    parser = argparse.ArgumentParser(description=f"Record the outputs of {library.__name__} under tests/references/.")
    parser.add_argument("patterns", nargs="*", default=["*"], help=f"such as 'saved/*'; of: {', '.join(jobs)}")
    patterns = parser.parse_args().patterns
    chosen = [name for name in jobs if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
    if not chosen:
        parser.error("no recording has such a name")
    for name in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            jobs[name](Path(scratch)).write(f"{library.__name__}/{name}", f"{library.__name__} {library.__version__}")
        print(f"recorded {name}", flush=True)
