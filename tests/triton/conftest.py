import pytest


@pytest.fixture(scope="session")
def triton_backend(load):
    """`triton_backend(dtype, quantize)`. It depends on `load`, which sets the device."""
    from paddlegen.backends.choice import make_backend

    return lambda dtype="float32", quantize=None: make_backend("triton", dtype, quantize)


@pytest.fixture(autouse=True)
def quicker_interpreter(monkeypatch):
    """The interpreter patches Triton's language again at every inner call, which is most of its time. Once will do."""
    from triton.runtime import interpreter

    from paddlegen.backends.triton.launch import Launch

    patched, patch, run = {}, interpreter._patch_lang, Launch.run

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    monkeypatch.setattr(interpreter, "_patch_lang", patch_once)
    monkeypatch.setattr(Launch, "run", lambda launch, stream: patched.clear() or run(launch, stream))
