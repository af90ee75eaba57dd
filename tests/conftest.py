"""Options and fixtures for all tests. Paddle and the models are imported on first use, so text tests start at once."""

import functools
import gc
import itertools
import os

import pytest
from hypothesis.internal.conjecture import providers

from tests.support.tiny import TINY, write_tiny

pytest.register_assert_rewrite(
    "tests.support.calls", "tests.support.references", "tests.loading.folders", "tests.engine.bench"
)

# Hypothesis also draws the literals of all imported modules, so a seeded test would depend on the tests before it.
providers._get_local_constants = lambda: providers._local_constants

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BACKENDS = {"cpu": ["native", "paddle"], "gpu": ["triton", "paddle"]}


def pytest_addoption(parser):
    parser.addoption("--device", choices=list(BACKENDS), default="cpu", help="where the models run")


def pytest_configure(config):
    if config.getoption("device") == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # which Triton reads when it is imported
    config.addinivalue_line("markers", "slow: is left out of `make test`, and run by `make test-slow`")
    config.addinivalue_line("markers", "large: takes minutes, or downloads over a gigabyte; runs only under -m large")


def pytest_collection_modifyitems(config, items):
    if "large" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("large")])
        items[:] = [item for item in items if not item.get_closest_marker("large")]


def pytest_collection_finish():
    gc.freeze()  # the modules and test items last to the end, so no collection needs to search them


def pytest_unconfigure():
    gc.unfreeze()  # Triton lists its uncollected objects as leaks


def pytest_generate_tests(metafunc):
    # A test may choose its own: @pytest.mark.parametrize("backend", ["native"]).
    chosen = [mark.args[0] for mark in metafunc.definition.iter_markers("parametrize")]
    if "backend" in metafunc.fixturenames and not any("backend" in names for names in chosen):
        metafunc.parametrize("backend", BACKENDS[metafunc.config.getoption("device")], indirect=True)


@pytest.fixture
def backend(request):
    """Each backend that the device has."""
    return request.param


@pytest.fixture(scope="session")
def on_a_cpu(pytestconfig):
    if pytestconfig.getoption("device") != "cpu":
        pytest.skip("a native export runs only on a CPU")


@pytest.fixture(scope="session")
def load(pytestconfig):
    """`load(name_or_folder, backend="auto", seq2seq=False, **options)`: a model with float32 arithmetic."""
    import paddle

    import paddlegen

    device = pytestconfig.getoption("device")
    paddle.set_device(device)
    # A GPU would compute in the checkpoint's dtype, and the references are float32.
    defaults = {"dtype": "float32"} if device == "gpu" else {}

    def load(source, backend="auto", *, seq2seq=False, **options):
        auto = paddlegen.AutoModelForSeq2SeqLM if seq2seq else paddlegen.AutoModelForCausalLM
        return auto.from_pretrained(str(source), backend=backend, **{**defaults, **options})

    return load


@pytest.fixture
def tiny(tmp_path):
    """`tiny(name="llama", **overrides)`: a new folder that holds this tiny checkpoint, free to be edited."""
    numbers = itertools.count()

    def tiny(name="llama", **overrides):
        return write_tiny(tmp_path / f"{name}-{next(numbers)}", name, **overrides)

    return tiny


@pytest.fixture(scope="session")
def load_tiny(load, tmp_path_factory):
    """`load_tiny(name="llama", backend="auto", **overrides)`: a new model. The overrides are `write_tiny`'s."""

    def load_tiny(name="llama", backend="auto", **overrides):
        folder = write_tiny(tmp_path_factory.mktemp(name), name, **overrides)
        return load(folder, backend, seq2seq=TINY[name].get("is_encoder_decoder", False))

    return load_tiny


@pytest.fixture(scope="session")
def smollm_on(load):
    """`smollm_on(backend)`: SmolLM2, loaded once and shared among tests, so leave it as it is."""
    return functools.cache(lambda backend: load(SMOLLM, backend))


@pytest.fixture
def smollm(smollm_on, backend):
    return smollm_on(backend)


@pytest.fixture(scope="session")
def smollm_tokenizer():
    from paddlegen import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOLLM)


@pytest.fixture(scope="session")
def recorded_model(pytestconfig, load, load_tiny, smollm_on):
    """`recorded_model(reference[, backend])`: the model of a recording. It may be shared, so leave it as it is."""
    fastest = BACKENDS[pytestconfig.getoption("device")][0]
    tiny_models = {}

    def recorded_model(reference, backend=fastest):
        if reference.hub_name == SMOLLM:
            return smollm_on(backend)
        if reference.hub_name:
            return load(reference.hub_name, backend, seq2seq=reference.seq2seq)
        if (reference.name, backend) not in tiny_models:
            record = reference.record
            tiny_models[reference.name, backend] = load_tiny(record["tiny"], backend, **record["overrides"])
        return tiny_models[reference.name, backend]

    return recorded_model
