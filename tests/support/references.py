"""Outputs of other libraries, as tools/references/ recorded them, and the checks that hold a model to them."""

import functools
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "references"
TINY_TOLERANCE = 1e-4
REAL_TOLERANCE = 1e-3
LAYOUTS = ["alone", "left", "right"]


def allowed_tokens(prompt_index, token_ids):
    """The recordings' `prefix_allowed_tokens_fn`. It depends on the prompt's index, the length and the last token."""
    first = (prompt_index + len(token_ids) + int(token_ids[-1])) % 4
    return list(range(first, 101, 4))


def callable_options(options, prompt_indices):
    """Recorded options as `generate` takes them, for a batch of these prompts. JSON holds `true` for a function."""
    if "prefix_allowed_tokens_fn" not in options:
        return dict(options)
    return {**options, "prefix_allowed_tokens_fn": lambda row, ids: allowed_tokens(prompt_indices[row], ids)}


def padded(rows, side="right", fill=7):
    """`input_ids` and `attention_mask`. The filler is an ordinary token, so that only the mask can hide it."""
    import paddle

    ids = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    mask = np.zeros_like(ids)
    for index, row in enumerate(rows):
        place = slice(-len(row), None) if side == "left" else slice(len(row))
        ids[index, place], mask[index, place] = row, 1
    return {"input_ids": paddle.to_tensor(ids), "attention_mask": paddle.to_tensor(mask)}


def unpadded(values, mask):
    """Each row of a [batch, length, ...] tensor, as an array of its real positions."""
    return [row[real == 1] for row, real in zip(values.numpy(), mask.numpy(), strict=True)]


def through_end(tokens, end):
    """The tokens up to and with the first end token. `end` is an id, a list of them, or None."""
    ends = end if isinstance(end, list) else [end]
    return next((tokens[: place + 1] for place, token in enumerate(tokens) if token in ends), tokens)


def new_tokens(output):
    """The rows of a `generate` output, without their padding."""
    return [row[: int(length)] for row, length in zip(output.sequences.tolist(), output.lengths, strict=True)]


def _batches(prompts, layout):
    indices = list(range(len(prompts)))
    for batch in [[index] for index in indices] if layout == "alone" else [indices]:
        yield batch, padded([prompts[index] for index in batch], layout)


class Reference:
    """One model's recording, named by its path under tests/references/, such as "transformers/tiny/llama"."""

    def __init__(self, name):
        self.name = name
        self.record = json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))
        self.hub_name = self.record.get("hub_name")
        self.seq2seq = self.record["seq2seq"]
        self.tolerance = REAL_TOLERANCE if self.hub_name else TINY_TOLERANCE

    def __str__(self):
        return self.name.rpartition("/")[2]

    @classmethod
    def all_in(cls, folder):
        found = [cls(f"{folder}/{path.stem}") for path in sorted((FOLDER / folder).glob("*.json"))]
        assert found, f"tests/references/{folder} holds no recordings"
        return found

    @functools.cached_property
    def arrays(self):
        with np.load(FOLDER / f"{self.name}.npz") as arrays:
            return dict(arrays)

    @property
    def prompts(self):
        return self.record["prompts"]

    @property
    def cases(self):
        return {name: Case(self, name, **fields) for name, fields in self.record["cases"].items()}

    def assert_close(self, actual, expected):
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=self.tolerance, equal_nan=False)

    def assert_logits(self, logits, index):
        """Compares the [length, vocabulary] logits of one prompt. Real models have only some columns on record."""
        if self.hub_name:
            total = np.logaddexp.reduce(logits.astype(np.float64), axis=-1)
            self.assert_close(total, self.arrays[f"logsumexp_{index}"])
            logits = np.take_along_axis(logits, self.arrays[f"columns_{index}"], axis=-1)
        self.assert_close(logits, self.arrays[f"logits_{index}"])

    def check_forward(self, model, layout):
        for indices, batch in _batches(self.prompts, layout):
            scored = batch
            if self.seq2seq:
                scored = padded([self.record["decoder_ids"][index] for index in indices])
                batch["decoder_input_ids"] = scored["input_ids"]
            for index, logits in zip(indices, unpadded(model(**batch).logits, scored["attention_mask"]), strict=True):
                self.assert_logits(logits, index)


@dataclass
class Case:
    """A call of `generate`, which the other library answered for each prompt alone."""

    reference: Reference
    name: str
    options: dict
    prompts: list
    sequences: list
    scores: list | None

    def __str__(self):
        return f"{self.reference}-{self.name}"

    def check(self, model, layout, **options):
        sequences, scores = [], []
        for indices, batch in _batches(self.prompts, layout):
            keywords = {**callable_options(self.options, indices), **options}
            if "decoder_input_ids" in keywords:
                keywords["decoder_input_ids"] = padded([keywords["decoder_input_ids"]] * len(indices))["input_ids"]
            out = model.generate(**batch, **keywords, return_dict_in_generate=True)
            sequences += new_tokens(out)
            scores += out.sequence_scores.numpy()[:, 0].tolist()
        assert sequences == self.sequences
        if self.scores is not None:
            # A beam's score may be a plain sum, in which the errors of its tokens add up.
            np.testing.assert_allclose(
                scores, self.scores, rtol=self.reference.tolerance, atol=self.reference.tolerance
            )
