import contextlib
import json
import os
import subprocess
import sys

import pytest

from paddlegen import LLM
from paddlegen.parallel.launch import rank_environments
from tests.engine.models import write_chat_model
from tests.engine.state_ranks import answers


def reports(pytestconfig, count, *arguments):
    command = [sys.executable, "-m", *arguments]
    with contextlib.ExitStack() as stack:
        ranks = []
        for variables in rank_environments(count):
            rank = subprocess.Popen(
                command, stdout=subprocess.PIPE, env=os.environ | variables, cwd=pytestconfig.rootpath
            )
            ranks.append(stack.enter_context(rank))
            stack.callback(rank.kill)
        return [json.loads(rank.communicate(timeout=200)[0].splitlines()[-1]) for rank in ranks]


@pytest.mark.slow
def test_stages_schedule_alike_where_one_has_all_states_and_the_other_all_blocks(tmp_path, pytestconfig):
    folder = write_chat_model(tmp_path, "qwen3_5", num_hidden_layers=2)
    first, second = reports(pytestconfig, 2, "tests.engine.state_ranks", folder, "90000")
    assert first == second
    assert first[0] == answers(LLM(folder))[0]
    assert first[1] > 0


@pytest.mark.parametrize(
    "axes",
    [
        pytest.param(["sequence"], marks=pytest.mark.slow),
        ["data"],
        ["pipeline"],
        pytest.param(["data", "pipeline"], marks=pytest.mark.slow),
    ],
    ids=" x ".join,
)
def test_every_rank_gets_the_results_of_one_process(tmp_path, pytestconfig, load, axes):
    first, *others = reports(pytestconfig, 2 ** len(axes), "tests.engine.ranks", write_chat_model(tmp_path), *axes)
    llm = LLM(tmp_path)
    beams = llm.generate(["one", "two " * 30, "three"], num_beams=2, max_new_tokens=9)
    assert others == [first] * len(others)
    plain = llm.generate(["one", "two", "three", "four"], min_new_tokens=20, max_new_tokens=20)
    assert first["drafted"] == [result.text for result in plain]
    assert first["steps overlap"] == ("pipeline" in axes)
    assert first["failure"] == "division by zero"
    assert first["beams"] == [result.text for result in beams]
    assert first["stream"] == llm.generate("one", regex="[a-z ]{30}", temperature=1.0, seed=3, max_new_tokens=20).text
    scores = [each.logprob for each in llm.score("one two", [" three", " four five" * 9])]
    assert first["scores"] == pytest.approx(scores, abs=1e-3)
    traces = llm.model([[5, 6, 7], [8, 9, 10]], output_hidden_states=True, output_attentions=True)
    for found, expected in zip(first["traces"], (*traces.hidden_states, *traces.attentions), strict=True):
        assert found == pytest.approx(expected.flatten().tolist(), abs=1e-4)
    assert "differ in the prompts" in first["refusal"]
