"""The folders that tools/references/from_quantizers.py recorded, and edits to them. As a script, a rank of a job."""

import io
import json
import pickle
import sys
import warnings
import zipfile
from pathlib import Path

import numpy as np

from tests.support.references import FOLDER

NAMES = sorted(path.stem for path in (FOLDER / "quantized").glob("*.zip"))
WEIGHTS = "model.safetensors"
_ARRAYS = {"F32": "f4", "F16": "f2", "BF16": "u2", "I64": "i8", "I32": "i4", "I8": "i1"}


class Recorded:
    def __init__(self, name, parent):
        self.folder = Path(parent) / name
        with zipfile.ZipFile(FOLDER / "quantized" / f"{name}.zip") as archive:
            archive.extractall(self.folder, ["config.json", WEIGHTS])
            self.prompt = json.loads(archive.read("record.json"))["prompt"]
            self.logits = np.load(io.BytesIO(archive.read("logits.npy")))
        self.config = json.loads((self.folder / "config.json").read_text())
        data = (self.folder / WEIGHTS).read_bytes()
        start = 8 + int.from_bytes(data[:8], "little")
        self.tensors = {}  # the dtype's code and the array, by name
        for key, fields in json.loads(data[8:start]).items():
            if key != "__metadata__":
                array = np.frombuffer(data[start:][slice(*fields["data_offsets"])], _ARRAYS.get(fields["dtype"], "u1"))
                self.tensors[key] = fields["dtype"], array.reshape(fields["shape"])

    def logits_of(self, model):
        return model([self.prompt]).logits.numpy()[0]

    def check(self, model):
        np.testing.assert_allclose(self.logits_of(model), self.logits, rtol=0, atol=1e-3)

    def divergence(self, logits):
        """The largest KL divergence from the recording at any position."""
        wanted, found = (x - np.logaddexp.reduce(x, axis=-1, keepdims=True) for x in (self.logits, logits))
        return (np.exp(wanted) * (wanted - found)).sum(-1).max()

    def write_settings(self, settings):
        (self.folder / "config.json").write_text(json.dumps(self.config | {"quantization_config": settings}))

    def edit_settings(self, changes):
        """Sets fields of the quantization_config by their paths. "weights" is short for those of the first group."""
        settings = json.loads(json.dumps(self.config["quantization_config"]))
        for path, value in changes.items():
            *parents, last = path.replace("weights/", "config_groups/group_0/weights/").split("/")
            within = settings
            for parent in parents:
                within = within[parent]
            within[last] = value
        self.write_settings(settings)

    def write_tensors(self, changes, file=WEIGHTS):
        """Writes the recorded tensors, with these in their place. None leaves one out."""
        header, body = {}, b""
        for name, tensor in (self.tensors | changes).items():
            if tensor is not None:
                offsets = [len(body), len(body) + tensor[1].nbytes]
                header[name] = {"dtype": tensor[0], "shape": tensor[1].shape, "data_offsets": offsets}
                body += tensor[1].tobytes()
        text = json.dumps(header).encode()
        (self.folder / file).write_bytes(len(text).to_bytes(8, "little") + text + body)


def answers(recorded, load):
    """The logits and weights on each backend."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*FP8 weights")
        models = {backend: load(recorded.folder, backend=backend, dtype="float32") for backend in ("paddle", "native")}
    return {
        backend: (recorded.logits_of(model), {name: x.numpy() for name, x in model.state_dict().items()})
        for backend, model in models.items()
    }


def main(scratch, *names):
    import functools

    import paddlegen

    mesh = paddlegen.init_parallel(tensor=2)
    load = functools.partial(paddlegen.AutoModelForCausalLM.from_pretrained, parallel=mesh)
    found = {name: answers(Recorded(name, Path(scratch, str(mesh.rank))), load) for name in names}
    Path(scratch, f"{mesh.rank}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
