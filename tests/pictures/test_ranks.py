import json
from pathlib import Path

import pytest

from tests.parallel.launching import run


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [{"tensor": 2}, {"pipeline": 2}, pytest.param({"sequence": 2}, marks=pytest.mark.large)],
    ids=lambda layout: next(iter(layout)),
)
def test_ranks_give_transformers_logits_and_tokens(folder_of, layout):
    run(Path(__file__).with_name("on_ranks.py"), 2, json.dumps(layout), folder_of(), folder_of("idefics3"))
