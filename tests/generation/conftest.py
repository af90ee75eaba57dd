import pytest

from tests.support import slow
from tests.support.calls import STRATEGIES
from tests.support.references import Reference

LLAMA = Reference("transformers/tiny/llama")


@pytest.fixture
def llama(recorded_model, backend):
    """The tiny Llama on each backend. It is shared, so leave it as it is."""
    return recorded_model(LLAMA, backend)


@pytest.fixture
def one_llama(recorded_model):
    """The same, for tests to which the backend makes no difference."""
    return recorded_model(LLAMA)


@pytest.fixture(scope="session")
def slow_llama():
    return slow.llama()


@pytest.fixture(params=STRATEGIES)
def strategy(request):
    """The options of each kind of search, for a short text."""
    return {**STRATEGIES[request.param], "max_new_tokens": 6, "eos_token_id": 2}
