import pytest


@pytest.fixture(scope="session")
def triton_backend(load):
    """`triton_backend(dtype, quantize)`. It depends on `load`, which sets the device."""
    from paddlegen.backends.choice import make_backend
    from paddlegen.backends.precision import Precision

    return lambda dtype="float32", quantize=None, **others: make_backend("triton", dtype, Precision(quantize, **others))


@pytest.fixture(autouse=True)
def quicker():
    from tools.gpu_check.interpreter import quicker_interpreter

    with quicker_interpreter():
        yield
