"""The benchmark's bookkeeping, on made-up rates and an engine with no model. Nothing here asserts a speed."""

import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from tools.benchmark import costs, machine, report, targets
from tools.benchmark.__main__ import main
from tools.benchmark.commands import Failure
from tools.benchmark.environments import REQUIREMENTS, Environments
from tools.benchmark.results import Footprint, Probe, Results, Series
from tools.benchmark.run import ModelRun, drop_outrun
from tools.benchmark.systems import REFERENCE, SYSTEMS, Setting, System
from tools.benchmark.worker import Worker
from tools.benchmark.workloads import SMOLLM, WORKLOADS, Model, Workload

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the benchmark runs only on Linux")

END = 2
SMOLLM_CONFIG = {
    "model_type": "llama",
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "num_hidden_layers": 30,
    "vocab_size": 49152,
    "eos_token_id": END,
}
THIS_MODULE = "tests.tools.test_benchmark"


class Engine:
    """What the workers of these tests load. It notes its calls in the model's folder, and misbehaves on request."""

    def __init__(self, folder, config, threads, name="sound"):
        if name == "unloadable":
            raise OSError("no such weights")
        self._name, self._calls = name, folder / "calls.jsonl"

    def versions(self):
        return {"pid": str(os.getpid()), "threads": os.environ.get("OMP_NUM_THREADS", "")}

    def prepare(self, job):
        print("chatter on stdout")
        with self._calls.open("a") as calls:
            print(json.dumps([self._name, job.prompts, job.new]), file=calls)
        if self._name == "crashing":
            os._exit(3)
        row = {"short": [7] * (job.new - 1), "padded": [7] + [END] * (job.new - 1)}.get(self._name, [7] * job.new)
        return lambda: [row] * len(job.prompts)


@pytest.fixture
def measure(tmp_path):
    """`measure(*names)`: the results of three rounds of these engines, and the calls that they saw."""
    model = Model("toy")
    source = tmp_path / "models" / model.name / "source"
    source.mkdir(parents=True)
    (source / "config.json").write_text(json.dumps(SMOLLM_CONFIG))
    (source / "model.safetensors").write_bytes(bytes(100))

    def measure(*names, **fields):
        systems = [System(n, THIS_MODULE, None, ("toy",), (Setting(options={"name": n}),), **fields) for n in names]
        results = Results(threads=3, rounds=3, machine={})
        run = ModelRun(model, tmp_path, Environments(tmp_path, {"peers": Path(sys.executable)}), results)
        run.measure(systems, [Workload("toy", model, batch=2, prompt=8, new=6)], None)
        return results, [json.loads(line) for line in (source / "calls.jsonl").read_text().splitlines()]

    return measure


@pytest.fixture
def worker(tmp_path):
    worker = Worker(Path(sys.executable), {}, tmp_path / "log")
    loaded = worker.ask("load", module=THIS_MODULE, folder=str(tmp_path), config={}, threads=1, options={})
    yield worker, int(loaded["versions"]["pid"])
    worker.close()


def results_with(workload, rates):
    series = [Series(system, "", workload, [rate]) for system, rate in rates.items()]
    return Results(threads=2, rounds=1, machine={}, series=series)


def test_systems_take_turns_on_the_same_new_prompts(measure):
    results, calls = measure("one", "two")
    timed = [(name, prompts) for name, prompts, new in calls if new == 6]
    rounds = list(zip(timed[::2], timed[1::2], strict=True))
    assert [{first[0], second[0]} for first, second in rounds] == [{"one", "two"}] * 3
    assert all(first[1] == second[1] for first, second in rounds)
    assert len({str(first[1]) for first, _ in rounds}) == 3
    assert [len(series.rates) for series in results.series] == [3, 3]
    assert results.versions["one"]["threads"] == "3"
    assert not any(os.path.exists(f"/proc/{versions['pid']}") for versions in results.versions.values())


def test_a_failing_system_is_reported_and_the_rest_go_on(measure):
    results, _ = measure("unloadable", "crashing", "short", "padded", "sound")
    errors = {series.system: series.error for series in results.series}
    assert errors["unloadable"] == "OSError: no such weights"
    assert "status 3" in errors["crashing"]
    assert "made [3, 3] tokens, not 4" in errors["short"]
    assert "made [1, 1] tokens, not 4" in errors["padded"]
    assert len(results.best("sound", "toy").rates) == 3


def test_memory_is_measured_for_the_systems_that_ask(measure):
    assert not measure("one")[0].footprints
    (footprint,) = measure("one", weight_bytes=2)[0].footprints
    assert footprint.file_bytes == 100
    assert 1e6 < footprint.paddle_bytes < 2 * footprint.peak_bytes


def test_an_idle_worker_is_stopped(worker):
    _, pid = worker
    assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])


def test_an_engine_that_ignores_the_clock_gets_no_rate(worker):
    with pytest.raises(Failure, match="saw 0 steps of 64"):
        worker[0].generate(WORKLOADS["long-decode"], [[5]], END)


def test_each_workload_counts_its_own_tokens():
    names = ("decode", "prefill", "batch16", "beam4", "long-decode")
    assert [WORKLOADS[name].tokens for name in names] == [64, 512, 1024, 64, 63]


def test_the_tables_name_only_what_exists():
    for system in SYSTEMS.values():
        assert set(system.workloads) <= set(WORKLOADS)
        assert system.environment in (None, *REQUIREMENTS)
        assert importlib.util.find_spec(system.engine, "tools.benchmark.engines")
        for converter in {setting.conversion[0] for setting in system.settings if setting.conversion}:
            assert importlib.util.find_spec(f"tools.benchmark.converters.{converter}")
    for ratio in targets.RATIOS:
        assert set(ratio.workloads) <= set(SYSTEMS[ratio.system].workloads)
        for peer in ratio.peers:
            assert {ratio.peer_workload or name for name in ratio.workloads} <= set(SYSTEMS[peer].workloads)
    assert REFERENCE[1] in [setting.label for setting in SYSTEMS[REFERENCE[0]].settings]


def test_only_a_clearly_slower_setting_is_dropped():
    rates = ([100, 110], [90, 80], [50, 60], [10])
    rivals = [Series("peer", str(index), "decode", each) for index, each in enumerate(rates)]
    drop_outrun(rivals)
    assert [series.dropped for series in rivals] == [False, False, True, False]


def test_the_best_median_of_a_sound_setting_stands_for_a_system():
    results = results_with("decode", {})
    results.series = [
        Series("peer", "erratic", "decode", [1, 2, 90]),
        Series("peer", "steady", "decode", [5, 6, 7]),
        Series("peer", "broken", "decode", [99], error="made too few tokens"),
    ]
    assert results.best("peer", "decode").setting == "steady"


@pytest.mark.parametrize(
    ("peers", "outcomes"),
    [
        ({"llama.cpp": 50, "ctranslate2": 100, "transformers": 10}, ["met", "missed"]),
        ({"llama.cpp": 50, "ctranslate2": 80, "transformers": 10}, ["met", "met"]),
        ({"ctranslate2": 100, "transformers": 10}, ["open: no figure for llama.cpp", "missed"]),
    ],
)
def test_a_target_is_met_only_against_all_of_its_peers(peers, outcomes):
    verdicts = list(targets.judge(results_with("decode", {"paddlegen": 110, **peers})))
    assert [verdict.goal for verdict in verdicts] == [1.0, 1.25]
    assert [verdict.outcome for verdict in verdicts] == outcomes


@pytest.mark.parametrize(("rate", "outcome"), [(92, "met"), (90, "missed")])
def test_sampling_is_held_to_our_own_greedy_decoding(rate, outcome):
    results = results_with("sample", {"paddlegen": rate})
    results.series.append(Series("paddlegen", "", "decode", [100]))
    assert [verdict.outcome for verdict in targets.judge(results) if verdict.workload == "sample"] == [outcome]


def test_load_time_and_the_worst_peak_are_judged():
    results = results_with("decode", {})
    # The bound is 300 + 1.3 * 100 + 20 + 150 = 600 MB.
    results.footprints = [
        Footprint("paddlegen", workload, 1.5, 300e6, 400e6, peak, 100e6, 20e6)
        for workload, peak in (("decode", 590e6), ("batch16", 606e6))
    ]
    load, memory = targets.judge(results)
    assert (load.value, load.outcome) == (1.5, "met")
    assert (memory.workload, memory.value, memory.outcome) == ("batch16", pytest.approx(1.01), "missed")


def test_costs_follow_from_the_config():
    matrices = 134_515_008 - 61 * 576  # SmolLM2-135M's parameters, without those of its norms.
    head = 49152 * 576
    assert costs.weights_read_and_flops(SMOLLM_CONFIG, WORKLOADS["long-decode"]) == (63 * matrices, 126 * matrices)
    prefill_flops = 2 * (512 * (matrices - head) + head)
    assert costs.weights_read_and_flops(SMOLLM_CONFIG, WORKLOADS["prefill"]) == (matrices, prefill_flops)
    assert costs.cache_bytes(SMOLLM_CONFIG, WORKLOADS["beam4"]) == (32 + 4 * 64) * 30 * 2 * 192 * 4


def test_the_report_shows_rates_shares_agreement_and_failures():
    results = results_with("decode", {"paddlegen": 100, "transformers": 12.34})
    results.series.append(Series("llama.cpp", "F16", "decode", error="bad | file\nat byte 3"))
    results.configs[SMOLLM.name] = SMOLLM_CONFIG
    results.limits[SMOLLM.name] = [machine.Limits(53.8e9, 400e9)]
    results.probes = [Probe(*REFERENCE, SMOLLM.name, [4, 5, 6]), Probe("paddlegen", "", SMOLLM.name, [4, 9, 6])]
    lines = report.render(results).splitlines()
    assert {"| paddlegen | 100 |", "| transformers | 12.3 |", "| llama.cpp | failed |"} <= set(lines)
    assert "| paddlegen | decode | share of the read bandwidth | 0.500 | at least 0.7 | missed |" in lines
    assert "| paddlegen | 1 of 3 |" in lines
    assert "| llama.cpp (F16) | decode | bad \\| file at byte 3 |" in lines


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_limits_program_compiles(tmp_path):
    assert machine.build_limits(tmp_path).is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--systems", "paddlegen,vllm"], "'vllm' is not one of paddlegen,"),
        (["--systems", "llama.cpp", "--workloads", "beam4"], "None of these systems runs"),
        (["--peers-python", "no/such/python"], "does not exist"),
    ],
)
def test_a_wrong_option_is_refused_before_any_work(arguments, message):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    assert message in result.output
