"""transformers' outputs for conversations with pictures, and the checks that hold a model to them."""

import hashlib
import json

import numpy as np
from numpy.testing import assert_allclose

from tests.support.references import FOLDER, new_tokens, unpadded


def inputs_of(processor, conversations, side="left"):
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pd", "padding": True, "padding_side": side}
    return processor.apply_chat_template(list(conversations), add_generation_prompt=True, **options)


class Recorded:
    def __init__(self, name, tolerance=1e-4):
        path, self.tolerance = FOLDER / "transformers/pictures" / name, tolerance
        self.of = json.loads(path.with_name(f"{name}.json").read_text())["conversations"]
        with np.load(path.with_name(f"{name}.npz")) as arrays:
            self.arrays = dict(arrays)

    def check_inputs(self, name, inputs):
        assert inputs["input_ids"].tolist() == [self.of[name]["ids"]]
        assert ("pixel_values" in inputs) == ("pixels" in self.of[name])
        if "pixel_values" in inputs:
            pixels = inputs["pixel_values"].numpy()
            found = {"shape": list(pixels.shape), "sha256": hashlib.sha256(pixels.tobytes()).hexdigest()}
            assert found == self.of[name]["pixels"]

    def check_logits(self, name, logits):
        wanted, close = self.arrays[f"{name}_logits"], {"rtol": 0, "atol": self.tolerance}
        assert_allclose(logits[:, :: -(-logits.shape[1] // 24)], wanted, **close, strict=True)
        assert_allclose(np.logaddexp.reduce(logits.astype(np.float64), -1), self.arrays[f"{name}_logsumexp"], **close)

    def check_forward(self, model, names, inputs):
        for name, logits in zip(names, unpadded(model(**inputs).logits, inputs["attention_mask"]), strict=True):
            self.check_logits(name, logits)

    def tokens(self, names, search="greedy"):
        return [self.of[name][search] for name in names]


def generated(model, inputs, **options):
    return new_tokens(model.generate(**inputs, **options, return_dict_in_generate=True))
