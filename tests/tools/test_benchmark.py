"""The benchmark's bookkeeping, on made-up rates and an engine with no model. Nothing here asserts a speed."""

import importlib.util
import json
import os
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from tools.benchmark import chart, checkpoints, costs, machine, prompts, report, targets
from tools.benchmark.__main__ import main
from tools.benchmark.commands import Failure
from tools.benchmark.environments import REQUIREMENTS, Environments
from tools.benchmark.plan import Entry, make_plan
from tools.benchmark.results import Figure, Footprint, Probe, Results, Series
from tools.benchmark.run import ModelRun
from tools.benchmark.selection import drop_in_heat, drop_outrun
from tools.benchmark.suites import suites_for
from tools.benchmark.systems import REFERENCES, SYSTEMS, Setting, System
from tools.benchmark.worker import Worker
from tools.benchmark.workloads import LARGE, SMOLLM, WORKLOADS, Model, Workload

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
REFERENCE = REFERENCES[0]


class Engine:
    """What the workers of these tests load. It notes its calls in the model's folder, and misbehaves on request."""

    def __init__(self, folder, config, threads, name="sound"):
        if name == "unloadable":
            raise OSError("no such weights")
        self._name, self._calls = name, folder / "calls.jsonl"

    def versions(self):
        return {"pid": str(os.getpid()), "threads": os.environ.get("OMP_NUM_THREADS", "")}

    def size(self):
        return 0.5

    def prepare(self, job):
        print("chatter on stdout")
        with self._calls.open("a") as calls:
            print(json.dumps([self._name, job.prompts, job.new]), file=calls)
        if self._name == "slow":
            return lambda: time.sleep(0.2) or [[7] * job.new] * len(job.prompts)
        if self._name == "crashing":
            os._exit(3)
        row = {"short": [7] * (job.new - 1), "padded": [7] + [END] * (job.new - 1)}.get(self._name, [7] * job.new)
        return lambda: [row] * len(job.prompts)


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """`measure(*names)`: the results of three rounds of these engines, and the calls that they saw."""
    model = Model("toy", "nobody/toy")
    source = tmp_path / "source"
    source.mkdir()
    monkeypatch.setattr(checkpoints, "fetch", lambda _: source)
    (source / "config.json").write_text(json.dumps(SMOLLM_CONFIG))
    (source / "model.safetensors").write_bytes(bytes(100))

    def measure(*names, systems=None, footprints=False, figures=(), brief=False):
        """`systems` gives each system's engines, one for each setting."""
        systems = [
            System(name, THIS_MODULE, None, tuple(Setting(options={"name": engine}) for engine in engines))
            for name, engines in (systems or {name: [name] for name in names}).items()
        ]
        workloads = [Workload("toy", model, batch=2, prompt=8, new=6)]
        results = Results(threads=3, rounds=3, machine={}, brief=brief)
        environments = Environments(tmp_path, {"peers": Path(sys.executable)})
        run = ModelRun(model, tmp_path, environments, results, lambda: results.save(tmp_path / "results.json"))
        run.measure([Entry(system, workloads, workloads * footprints, list(figures)) for system in systems], None)
        return results, [json.loads(line) for line in (source / "calls.jsonl").read_text().splitlines()]

    return measure


@pytest.fixture
def worker(tmp_path):
    worker = Worker(Path(sys.executable), {}, tmp_path / "log")
    loaded = worker.ask("load", module=THIS_MODULE, folder=str(tmp_path), config={}, threads=1, options={})
    yield worker, int(loaded["versions"]["pid"])
    worker.close()


def results_with(workload, rates, suite="core"):
    series = [Series(system, "", workload, [rate]) for system, rate in rates.items()]
    return Results(threads=2, rounds=1, machine={}, suites=[suite], series=series)


def test_systems_take_turns_on_the_same_new_prompts(measure):
    results, calls = measure("one", "two")
    timed = [(name, ids) for name, ids, new in calls if new == 6]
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
    assert "made [3, 3] tokens, not [4, 4]" in errors["short"]
    assert "made [1, 1] tokens, not [4, 4]" in errors["padded"]
    assert len(results.best("sound", "toy").rates) == 3


def test_memory_is_measured_for_the_systems_that_ask(measure):
    assert not measure("one")[0].footprints
    (footprint,) = measure("one", footprints=True)[0].footprints
    assert footprint.file_bytes == 100
    assert 1e6 < footprint.paddle_bytes < 2 * footprint.peak_bytes


def test_a_figure_that_fails_is_reported_and_the_rest_go_on(measure):
    results, _ = measure("one", figures=["colour", "size"])
    assert results.figures == [Figure("one", "toy", "size", 0.5)]
    assert "one on toy: AttributeError" in results.errors[0]
    assert results.best("one", "toy")


def test_a_run_keeps_its_file_up_to_date(measure, tmp_path):
    results, _ = measure("one", footprints=True, figures=["size"])
    assert Results.load(tmp_path / "results.json") == results


@pytest.mark.slow
@pytest.mark.parametrize(("brief", "rounds"), [(False, [3, 3, 3]), (True, [3, 1, 3])])
def test_a_brief_run_drops_a_peer_that_is_far_behind_another_of_like_precision(measure, brief, rounds):
    engines = {"openvino": ["sound"], "llama.cpp": ["slow"], "llama.cpp-q8": ["slow"]}
    results, _ = measure(systems=engines, brief=brief)
    assert [len(series.rates) for series in results.series] == rounds
    assert (report.BRIEF in report.render(replace(results, series=[], configs={}))) == brief


@pytest.mark.slow
def test_a_setting_that_loses_the_heat_frees_its_memory_before_the_next_loads(measure, monkeypatch):
    workers, alive, start = [], [], Worker.__init__

    def counted(self, *arguments):
        alive.append(sum(os.path.exists(f"/proc/{worker._process.pid}") for worker in workers))
        start(self, *arguments)
        workers.append(self)

    monkeypatch.setattr(Worker, "__init__", counted)
    results, _ = measure(systems={"peer": ["slow", "sound", "slow"]})
    assert [len(series.rates) for series in results.series] == [0, 3, 0]
    assert alive == [0, 1, 1]


@pytest.mark.parametrize(("name", "shape"), [("decode", (4, 8)), ("prefill", (256, 1)), ("prefill4k", (512, 1))])
def test_a_heat_keeps_the_proportions_of_its_workload(name, shape):
    assert WORKLOADS[name].for_heat().shapes == [shape]


def test_an_idle_worker_is_stopped(worker):
    _, pid = worker
    assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])


def test_an_engine_that_ignores_the_clock_gets_no_rate(worker):
    with pytest.raises(Failure, match="saw 0 steps of 64"):
        worker[0].generate(WORKLOADS["long-decode"], [[5]], END)


def test_each_workload_counts_its_own_tokens():
    names = ("decode", "prefill", "batch16", "beam4", "long-decode")
    assert [WORKLOADS[name].tokens for name in names] == [64, 512, 1024, 64, 63]


def test_mixed_requests_have_the_same_lengths_and_new_ids_in_each_call(tmp_path):
    workload = WORKLOADS["mixed64"]
    assert all(16 <= prompt <= 512 and 16 <= new <= 256 for prompt, new in workload.shapes)
    assert len(set(workload.shapes)) == 64
    first, second = (prompts.for_workload(workload, tmp_path, 49152) for _ in range(2))
    assert list(map(len, first)) == list(map(len, second))
    assert first != second


def test_only_the_prefix_is_repeated(tmp_path):
    (first,), (second,) = (prompts.for_workload(WORKLOADS["same-prefix"], tmp_path, 49152) for _ in range(2))
    assert first[:1000] == second[:1000]
    assert first[1000:] != second[1000:]


def test_a_task_is_credited_only_with_the_tokens_before_its_end(tmp_path):
    worker = Worker(Path(sys.executable), {}, tmp_path / "log")
    try:
        worker.ask("load", module=THIS_MODULE, folder=str(tmp_path), config={}, threads=1, options={"name": "padded"})
        answer = worker.generate(WORKLOADS["free-text"], [[5]], END)
    finally:
        worker.close()
    assert answer["rate"] * answer["seconds"] == pytest.approx(1)


def test_a_plan_holds_just_what_its_ratios_need():
    (entries,) = make_plan([suites_for(False)["server"]], [], [], quick=False).values()
    assert {entry.system.name: [workload.name for workload in entry.workloads] for entry in entries} == {
        "paddlegen": ["decode"],
        "paddlegen-server": ["decode"],
        "paddlegen-server-stream": ["decode"],
        "paddlegen-llm": ["same-prefix", "new-prefix"],
    }


def test_the_tables_name_only_what_exists():
    suites = [*suites_for(False).values(), *suites_for(True).values()]
    entries = [entry for each in make_plan(suites, [], [], quick=False).values() for entry in each]
    assert {entry.system.name for entry in entries} == set(SYSTEMS)
    assert {workload.name for entry in entries for workload in entry.workloads} == set(WORKLOADS)
    assert all(set(suite.footprints) <= set(suite.pairs()) for suite in suites)
    assert all((prompts.TEXTS / f"{each.task}.txt").is_file() for each in WORKLOADS.values() if each.task)
    for system in SYSTEMS.values():
        assert system.environment in (None, *REQUIREMENTS)
        assert importlib.util.find_spec(system.engine, "tools.benchmark.engines")
        for converter in {setting.conversion[0] for setting in system.settings if setting.conversion}:
            assert importlib.util.find_spec(f"tools.benchmark.converters.{converter}")
    for system, label in REFERENCES:
        assert label in [setting.label for setting in SYSTEMS[system].settings]


@pytest.mark.parametrize("rates", [([100, 110], [90, 80], [80, 60]), ([100], [80], [70])])
def test_only_a_clearly_slower_setting_is_dropped(rates):
    rivals = [Series("peer", str(index), "decode", each) for index, each in enumerate(rates)]
    drop_outrun(rivals)
    assert [series.dropped for series in rivals] == [False, False, True]


@pytest.mark.parametrize(("finalists", "kept"), [(None, [50, 100, 90]), (2, [100, 90])])
def test_the_heat_drops_the_hopeless_and_keeps_the_finalists(finalists, kept):
    heat = [(Series("peer", str(rate), "decode"), rate) for rate in (50, 100, 30, 90)]
    drop_in_heat(heat, finalists)
    assert [rate for series, rate in heat if series.running] == kept


def test_the_best_median_of_a_sound_setting_stands_for_a_system():
    results = results_with("decode", {})
    results.series = [
        Series("peer", "erratic", "decode", [1, 2, 90]),
        Series("peer", "steady", "decode", [5, 6, 7]),
        Series("peer", "broken", "decode", [99], error="made too few tokens"),
    ]
    assert results.best("peer", "decode").setting == "steady"


@pytest.mark.parametrize(
    ("peers", "outcome"),
    [
        ({"llama.cpp": 50, "ctranslate2": 10, "openvino": 100}, "missed"),
        ({"llama.cpp": 50, "ctranslate2": 10, "openvino": 80}, "met"),
        ({"ctranslate2": 10, "openvino": 80}, "open: no figure for llama.cpp"),
        ({"ctranslate2": 10, "openvino": 100}, "missed"),
    ],
)
def test_a_target_is_met_only_against_all_of_its_peers(peers, outcome):
    bf16, float32 = targets.judge(results_with("decode", {"paddlegen": 110, **peers}))
    assert (bf16.system, bf16.outcome) == ("paddlegen-bf16", "not measured: the processor has no bf16 products")
    assert (float32.system, float32.goal, float32.outcome) == ("paddlegen", 1.25, outcome)


def test_bf16_arithmetic_is_judged_where_the_measuring_processor_had_it():
    results = results_with("prefill4k", {"paddlegen-bf16": 115, "llama.cpp": 50, "ctranslate2": 10, "openvino": 100})
    results.machine = {"Instruction sets": "avx2 avx512f avx512_bf16"}
    (verdict,) = targets.judge(results)
    assert (verdict.system, verdict.goal, verdict.value, verdict.outcome) == ("paddlegen-bf16", 1.1, 1.15, "met")


@pytest.mark.parametrize(
    ("has_bf16", "ours"), [(False, {"paddlegen", "paddlegen-int8"}), (True, {"paddlegen-bf16", "paddlegen-int8-bf16"})]
)
def test_bf16_arithmetic_is_timed_only_where_the_processor_has_it(has_bf16, ours):
    suites = [suites_for(has_bf16)[name] for name in ("core", "scale", "scale-int8")]
    for entries in make_plan(suites, [], [], quick=False).values():
        assert {entry.system.name for entry in entries if entry.system.environment is None} == ours


def test_the_large_model_is_held_to_the_bandwidth_without_its_prompt():
    results = results_with("large-steps", {"paddlegen-int8": 20}, "scale-int8")
    results.configs[LARGE.name] = SMOLLM_CONFIG
    # A step reads 134,479,872 weights of a byte each.
    results.limits[LARGE.name] = [machine.Limits(25 * 134_479_872, 400e9)]
    (verdict,) = targets.judge(results)
    assert (verdict.value, verdict.goal, verdict.outcome) == (pytest.approx(0.8), 0.85, "missed")


def test_the_caches_are_held_to_the_float32_cache():
    results = results_with("decode", {}, "precision")
    results.configs[SMOLLM.name] = SMOLLM_CONFIG
    found = {"paddlegen": (20.0, 1000), "paddlegen-float16-cache": (20.1, 500), "paddlegen-int8-cache": (20.1, 310)}
    for system, values in found.items():
        names = ("perplexity", "cache_bytes_per_token")
        results.figures += [Figure(system, SMOLLM.name, *figure) for figure in zip(names, values, strict=True)]
    outcomes = [verdict.outcome for verdict in targets.judge(results)]
    assert outcomes == ["open: no figure for paddlegen-bf16", "missed", "met", "met", "missed"]
    assert "| 1.0050 | at most 1.003 | missed |" in report.render(results)


def test_openvino_telemetry_is_off_before_any_of_its_programs_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    folder = tmp_path / "environments" / "openvino"
    (folder / "bin").mkdir(parents=True)
    (folder / "installed.txt").write_text("\n".join(REQUIREMENTS["openvino"]))
    program = folder / "bin" / "opt_in_out"
    program.write_text('#!/bin/sh\necho "$1" "$(cat ~/intel/openvino_telemetry)" >> ~/seen\n')
    program.chmod(0o700)
    Environments(tmp_path, {}).python("openvino")
    assert (tmp_path / "seen").read_text() == "--opt_out 0\n"


@pytest.mark.parametrize(("checksums", "outcome"), [([1, 2], "met"), ([1, 3], "missed")])
def test_speculation_is_held_to_the_plain_tokens(checksums, outcome):
    results = results_with("360m-free-text", {"paddlegen": 100, "paddlegen-draft": 50}, "speculation")
    results.series[0].checksums, results.series[1].checksums = [1, 2], checksums
    assert [verdict.outcome for verdict in targets.judge(results)] == ["reported", outcome]


def test_int8_is_held_to_the_lossless_perplexity():
    results = results_with("decode", {}, "int8")
    results.configs[SMOLLM.name] = SMOLLM_CONFIG
    found = {"paddlegen": 20.0, "paddlegen-int8": 20.4}
    results.figures = [Figure(system, SMOLLM.name, "perplexity", value) for system, value in found.items()]
    perplexity, size = targets.judge(results)
    assert (perplexity.value, perplexity.outcome) == (pytest.approx(1.02), "missed")
    assert size.outcome == "open: no figure for paddlegen-int8"


@pytest.mark.parametrize(("rate", "outcome"), [(92, "met"), (90, "missed")])
def test_sampling_is_held_to_our_own_greedy_decoding(rate, outcome):
    results = results_with("sample", {"paddlegen": rate}, suite="sampling")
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


def test_a_mixture_is_charged_for_its_active_weights():
    sizes = {"hidden_size": 1024, "intermediate_size": 512, "num_hidden_layers": 24, "vocab_size": 49155}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8}
    # Granite 3.1 1B's parameters, without those of its norms and of the 24 idle experts in each layer.
    active = 1_334_628_352 - 49 * 1024 - 24 * 24 * 3 * 512 * 1024
    assert costs.weights_read_and_flops(sizes, WORKLOADS["experts-steps"]) == (63 * active, 126 * active)


def test_the_report_shows_rates_shares_agreement_and_failures():
    results = results_with("decode", {"paddlegen": 100, "transformers": 12.34})
    results.series.append(Series("llama.cpp", "F16", "decode", error="bad | file\nat byte 3"))
    results.configs[SMOLLM.name] = SMOLLM_CONFIG
    results.limits[SMOLLM.name] = [machine.Limits(53.8e9, 400e9)]
    results.probes = [Probe(*REFERENCE, SMOLLM.name, [4, 5, 6]), Probe("paddlegen", "", SMOLLM.name, [4, 9, 6])]
    lines = report.render(results).splitlines()
    assert {"| paddlegen | 100 |", "| transformers | 12.3 |", "| llama.cpp | failed |"} <= set(lines)
    assert "| paddlegen | decode | share of the read bandwidth | 0.4999 | at least 0.7 | missed |" in lines
    assert "| paddlegen | 1 of 3 with transformers (float32) |" in lines
    assert "| llama.cpp (F16) | decode | bad \\| file at byte 3 |" in lines


def test_a_quick_run_says_so_and_judges_nothing():
    results = replace(results_with("beam4", {"paddlegen": 100, "ctranslate2": 1, "transformers": 1}), quick=True)
    assert report.QUICK in report.render(results)
    assert report.QUICK in chart.render(results)
    assert "| met |" not in report.render(results)


def test_the_report_and_the_chart_are_made_again_from_files(tmp_path):
    runs = {"gpt2": results_with("gpt2", {"paddlegen": 9}, "families")}
    runs["core"] = results_with("decode", {"paddlegen": 100, "llama.cpp": 50, "paddlegen-int8": 200})
    for name, results in runs.items():
        results.save(tmp_path / name)
    done = CliRunner().invoke(main, [*(str(tmp_path / name) for name in runs), "--chart", str(tmp_path / "c.svg")])
    assert done.output == "\n".join(map(report.render, runs.values()))
    _, *bars = ElementTree.parse(tmp_path / "c.svg").findall("{*}rect")
    assert [bar.get("class") for bar in bars] == ["ours", "peer", "ours"]
    assert [float(bar.get("width")) / float(bars[0].get("width")) for bar in bars] == [1, 0.5, 2]


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_limits_program_compiles(tmp_path):
    assert machine.build_limits(tmp_path).is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--systems", "paddlegen,vllm"], "'vllm' is not one of paddlegen,"),
        (["--systems", "llama.cpp", "--workloads", "beam4"], "None of these systems runs"),
        (["--peers-python", "no/such/python"], "does not exist"),
        (["--json", "no/such/results.json"], "there is no folder"),
        ([__file__], "not a file that --json wrote"),
    ],
)
def test_a_wrong_option_is_refused_before_any_work(arguments, message):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 2
    assert message in result.output
