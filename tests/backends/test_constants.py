import paddle

from paddlegen.backends.arrays import Constant


def test_a_constant_is_made_once_on_each_device(monkeypatch):
    constant = Constant([1, 2], "int64")
    first = constant()
    assert constant() is first
    # Most machines have one device, so only its name changes.
    monkeypatch.setattr(paddle, "get_device", lambda: "gpu:7")
    assert constant() is not first
    assert constant().tolist() == [1, 2]
