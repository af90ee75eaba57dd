"""lm-evaluation-harness scores a small multiple-choice task through the server as it does through transformers.

It lives in an environment of its own, whose Python is HARNESS_PYTHON: run `make test-harness`.
"""

import json
import os
import subprocess

import pytest
from numpy.testing import assert_allclose

from tests.conftest import SMOLLM
from tests.server.conftest import KEY, serving

QUESTIONS = [
    ("The capital of France is", ["Paris", "London", "a kind of cheese"]),
    ("Two plus two equals", ["four", "five", "22"]),
    ("Water freezes at", ["0 °C", "100 °C", "noon"]),
    ("北京 is a city in", ["China", "Peru", "the south of Norway"]),
    ("A week has", ["seven days", "nine days", "no days at all."]),
]
TASK = """
task: local
dataset_path: json
dataset_kwargs: {data_files: {test: FILE}}
test_split: test
output_type: multiple_choice
doc_to_text: question
doc_to_choice: choices
doc_to_target: 0
metric_list: [{metric: acc}]
"""


def evaluate(folder, model, arguments):
    """Each choice's log-likelihood, and whether it is greedy."""
    folder.mkdir()
    rows = (json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS)
    (folder / "rows.jsonl").write_text("\n".join(rows))
    (folder / "local.yaml").write_text(TASK.replace("FILE", str(folder / "rows.jsonl")))
    command = [os.environ["HARNESS_PYTHON"], "-m", "lm_eval", "--model", model, "--model_args", arguments]
    command += ["--tasks", "local", "--include_path", folder, "--output_path", folder, "--log_samples"]
    quiet = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder)}
    subprocess.run(
        [*command, "--device", "cpu", "--batch_size", "4"], env=os.environ | quiet | {"OPENAI_API_KEY": KEY}, check=True
    )
    (samples,) = folder.rglob("samples_*.jsonl")
    pairs = [pair for line in samples.read_text().splitlines() for pair in json.loads(line)["filtered_resps"]]
    return [float(likelihood) for likelihood, _ in pairs], [str(greedy) for _, greedy in pairs]


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    return evaluate(tmp_path_factory.mktemp("harness") / "hf", "hf", f"pretrained={SMOLLM},dtype=float32")


@pytest.mark.parametrize("tokenizer", ["huggingface", "remote"])
def test_local_completions(tmp_path, wanted, tokenizer):
    with serving(SMOLLM) as server:
        arguments = (
            f"model={SMOLLM},base_url={server.url}/v1/completions,tokenizer_backend={tokenizer},auth_token={KEY}"
        )
        likelihoods, greedy = evaluate(tmp_path / "served", "local-completions", arguments)
    assert len(likelihoods) == 15
    print("The largest difference is", max(abs(a - b) for a, b in zip(likelihoods, wanted[0], strict=True)))
    assert_allclose(likelihoods, wanted[0], rtol=0, atol=1e-3)
    assert greedy == wanted[1]
    assert set(greedy) == {"True", "False"}
