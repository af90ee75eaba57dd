"""The recordings fit the tiny models as they are now."""

from tests.loading.saved_folders import fingerprint
from tests.support.references import Reference
from tests.support.tiny import TINY, tiny_weights


def test_every_tiny_model_is_recorded_with_its_present_weights():
    for name in TINY:
        recorded = Reference(f"transformers/tiny/{name}").record["saved"]["model.safetensors"]["tensors"]
        assert recorded == {key: fingerprint(array) for key, array in tiny_weights(name).items()}, name
