"""Every kernel at real models' shapes, compiled for three GPUs without the interpreter, Paddle or PyTorch."""

import json
import os
import subprocess
import sys

import pytest

# The most that a block of threads may have, in KiB.
SHARED_MEMORY = {80: 163, 90: 227, 100: 227}
KERNELS = {"_embed", "_norm", "_linear", "_rotate_and_store", "_attend", "_merge_segments", "_scale_add"}
KERNELS |= {"_copy_blocks", "_edit", "_sample", "_reorder", "_gate", "_soft_cap"}
KERNELS |= {"_route", "_sort_pairs", "_reorder_pairs", "_expert_linear", "_combine"}
PRODUCTS = ("_linear", "_expert_linear")


@pytest.mark.slow
@pytest.mark.parametrize("capability", SHARED_MEMORY)
def test_kernels_fit_and_use_wide_loads_and_tensor_cores(capability, tmp_path, pytestconfig):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    result = subprocess.run(
        [sys.executable, "-m", "tests.triton.compiling", str(capability)],
        env=variables | {"TRITON_CACHE_DIR": str(tmp_path)},
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    assert {report["kernel"] for report in reports} == KERNELS
    for report in reports:
        assert report["shared"] <= SHARED_MEMORY[capability] * 1024, report
        assert report["spilled"] == 0, report
        assert report["wide loads"] or report["kernel"] == "_sort_pairs", report  # whose ids lie between weights
        assert report["tensor cores"] == (report["kernel"] in (*PRODUCTS, "_attend")), report
        if report["kernel"] in PRODUCTS:
            assert set(report["depths"]) <= {2}, report  # any other sums in another order than the large tiles do
            assert report["waiting loads"] == 0, report
    assert {report["constants"]["BITS"] for report in reports if report["kernel"] == "_linear"} == {0, 4, 6, 8}
