"""How many threads there are, and how they live beside Python's."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from paddlegen.backends.arrays import to_tensor
from paddlegen.backends.native import runtime
from paddlegen.backends.native.backend import NativeBackend
from paddlegen.errors import OptionError
from tests.backends.kernels import normal, running_on


@pytest.mark.parametrize(
    ("cores", "quotas", "environment", "expected"),
    [
        (8, [], {}, 8),
        (8, [16, 2.5], {}, 2),
        (8, [0.5], {}, 1),
        (8, [], {"PADDLE_LOCAL_SIZE": "3"}, 2),
        (2, [], {"PADDLE_LOCAL_SIZE": "4"}, 1),
        (2, [1], {"PADDLEGEN_NUM_THREADS": "5", "PADDLE_LOCAL_SIZE": "4"}, 5),
    ],
)
def test_the_default_count(monkeypatch, cores, quotas, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(runtime, "physical_cores", lambda: cores)
    monkeypatch.setattr(runtime, "cpu_quotas", lambda: quotas)
    assert runtime.default_threads() == expected


@pytest.mark.parametrize(("quotas", "expected"), [([], 4), ([6], 3)])
def test_a_pinned_rank_shares_only_the_quota(monkeypatch, quotas, expected):
    with running_on(threads=1), monkeypatch.context() as patch:
        patch.setattr(os, "environ", {"PADDLE_LOCAL_SIZE": "2"})
        patch.setattr(runtime, "physical_cores", lambda: 4)
        patch.setattr(runtime, "cpu_quotas", lambda: quotas)
        patch.setattr(runtime, "_owns_cores", False)
        runtime.own_cores()
        assert runtime.settings().threads == expected


@pytest.mark.parametrize(
    ("siblings", "usable", "expected"),
    [
        (["0,4", "1,5", "2,6", "3,7"] * 2, range(8), 4),
        (["0,4", "1,5", "2,6", "3,7"] * 2, [0, 1, 2, 4], 3),
        (["0-1", "0-1", "2-3", "2-3", "4", "5"], range(6), 4),  # performance and efficiency cores
        (["0-1", "0-1"], range(2), 2),
        (["0-1", "0-1"], [1], 1),
        ([], range(5), 5),
    ],
)
def test_the_hardware_threads_of_a_core_count_once(monkeypatch, tmp_path, siblings, usable, expected):
    for index, text in enumerate(siblings):
        (folder := tmp_path / f"cpu{index}/topology").mkdir(parents=True)
        (folder / "thread_siblings_list").write_text(text + "\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(usable), raising=False)
    assert runtime.physical_cores(tmp_path) == expected


@pytest.mark.parametrize("given", ["0", "-1", "two", "1.5", "99999"])
def test_a_bad_count_is_refused(monkeypatch, given):
    monkeypatch.setenv("PADDLEGEN_NUM_THREADS", given)
    with pytest.raises(OptionError, match="PADDLEGEN_NUM_THREADS"):
        runtime.default_threads()


@pytest.mark.parametrize("arguments", [("mmx", 1), ("generic", 0), ("generic", -1)])
def test_a_bad_configuration_is_refused(arguments):
    with pytest.raises(OptionError):
        runtime.configure(*arguments)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000", "cpu.max": "400 100"}, [1.5, 4]),
        (
            "3:memory:/a\n2:cpu,cpuacct:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            [3],
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, []),
        ("", {}, []),
    ],
)
def test_quotas_of_control_groups(tmp_path, membership, files, expected):
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(runtime.cpu_quotas(tmp_path, tmp_path / "membership")) == expected


@pytest.fixture
def multiply():
    rng = np.random.default_rng(0)
    product, x = NativeBackend().matrix([normal(rng, 500, 90)]).linear(), normal(rng, 60, 90)
    with running_on(threads=3):
        yield lambda rows=60: product(to_tensor(x[:rows])).numpy()


def test_several_python_threads_at_once(multiply):
    expected = multiply()
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(multiply, list(range(1, 61)) * 3):
            assert_array_equal(result, expected[: len(result)])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_workers_of_its_own(multiply):
    expected = multiply()
    child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)
            os._exit(0 if np.array_equal(multiply(), expected) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def worker_states():
    fields = (path.read_text().split() for path in Path("/proc/self/task").glob("*/stat"))
    return [state for _, name, state, *_ in fields if name == "(paddlegen)"]


def test_idle_workers_sleep(multiply):
    multiply()
    for _ in range(600):
        if worker_states() == ["S", "S"]:
            break
        time.sleep(0.05)
    assert worker_states() == ["S", "S"]
