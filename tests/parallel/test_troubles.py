"""Mistakes, failures and costs in real jobs."""

import json
import os
import time

import numpy as np
import pytest

import paddlegen
from paddlegen.errors import OptionError
from paddlegen.parallel.axis import Axis
from paddlegen.parallel.heads import share_heads
from tests.parallel import late_peer, troubles
from tests.parallel.launching import launch, run
from tests.support.tiny import tiny_weights, write_tiny

AXES = ["tensor", "pipeline"]
WIDE = {
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "vocab_size": 2048,
}


@pytest.fixture
def folder(tmp_path):
    write_tiny(tmp_path / "llama", "llama")
    return tmp_path


def seen_by_ranks(name, folder, axis="tensor", ranks=2):
    run(troubles.__file__, ranks, name, folder, axis)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.slow
def test_a_mistake_on_any_rank_is_an_error_on_all(folder, axis, load):
    write_tiny(folder / "t5", "t5")
    (write_tiny(folder / "damaged", "llama") / "model.safetensors").write_bytes(b"\0" * 9)
    first, second = seen_by_ranks("mistakes", folder, axis)
    assert first == second
    for name, words in {
        "too many ranks": "needs 3 ranks, but this job has 2",
        "a mode without its axis": "needs sequence above 1",
        "different degrees": f"differ in {axis}, data",
        "a damaged folder on one rank": "model.safetensors is cut off",
        "no folder on one rank": "There is no folder",
        "an encoder-decoder": "no error" if axis == "tensor" else "but not pipeline",
        "different prompts": "differ in the prompts.",
        "different options": "differ in max_new_tokens.",
        "different methods": "differ in the method",
        "a bad id on one rank": "the id 500",
        "an exception on one rank": "ZeroDivisionError",
        "all banned": "every token is banned",
        "saving onto a file": "config.json",
        "other degrees later": "already set up",
        "an exception inside a pass": "ZeroDivisionError",
    }.items():
        assert words in first[name], name
    model = load(folder / "llama")
    assert first["afterwards"] == model.generate(troubles.PROMPTS)[0].tolist()
    [streamed] = first["a closed stream"]
    assert 3 <= len(streamed) <= 6
    assert (
        streamed == model.generate(troubles.PROMPTS[:1], max_new_tokens=len(streamed), eos_token_id=None)[0][0].tolist()
    )
    assert [len(row) for row in first["out of time"]] == [1, 1]


@pytest.mark.slow
def test_a_dead_rank_ends_the_job(folder):
    status, logs = launch(troubles.__file__, 2, "death", folder, "tensor", timeout=120)
    print(f"The job ended {time.time() - (folder / 'died').stat().st_mtime:.1f} s after the rank.")
    assert status != 0
    assert "Rank 1 has ended" in logs[0]
    for rank in range(2):
        # Such memory has no name, and ends with the last process that maps it.
        assert "/memfd:paddlegen (deleted)" in (folder / f"{rank}.maps").read_text()
        with pytest.raises(ProcessLookupError):
            os.kill(int((folder / f"{rank}.pid").read_text()), 0)


@pytest.mark.slow
@pytest.mark.parametrize(("setup", "ranks", "host"), [("ours", 2, 0), ("own fleet", 2, 0), ("ours", 4, 2)])
def test_a_rank_that_hosts_a_store_exits_cleanly_whenever_its_peers_end(tmp_path, setup, ranks, host):
    run(late_peer.__file__, ranks, tmp_path, setup, host, timeout=120)
    assert (tmp_path / "exiting").exists()


@pytest.mark.large
@pytest.mark.parametrize("axis", AXES)
def test_a_rank_may_be_a_minute_slower(folder, axis, load):
    wanted = load(folder / "llama").generate(troubles.LONG)[0].tolist()
    assert seen_by_ranks("slowness", folder, axis) == [wanted, wanted]


@pytest.mark.slow
@pytest.mark.parametrize("axis", AXES)
def test_a_rank_reads_only_its_share_and_sends_no_logits(folder, axis):
    write_tiny(folder / "wide", "llama", **WIDE)
    # Ids travel as decimal numbers, so both vocabularies have five digits.
    write_tiny(folder / "few tokens", "llama", vocab_size=20011)
    write_tiny(folder / "many tokens", "llama", vocab_size=99991)
    whole = sum(array.size for array in tiny_weights("llama", **WIDE).values())
    first, second = seen_by_ranks("costs", folder, axis)
    assert len(os.sched_getaffinity(0)) == 1 or not set(first["cpus"]) & set(second["cpus"])
    for seen in (first, second):
        print(f"weights {seen['weights'] / whole:.3f} of the whole, peak {seen['peak'] / (4 * whole):.3f}")
        assert seen["weights"] <= 1.15 / 2 * whole
        assert seen["peak"] < 4 * whole * 0.8
        for search in ("greedy", "top-k", "beams"):
            assert 0 < seen[f"{search}, many tokens"] <= 1.02 * seen[f"{search}, few tokens"]


def test_the_users_own_fleet_and_own_sharded_model(folder, load):
    first, second = seen_by_ranks("own_fleet", folder)
    assert "fleet is already set up" in first["other degrees"]
    assert first["mesh"].startswith("Mesh(tensor=2, pipeline=1")
    assert first["tokens"] == second["tokens"] == load(folder / "llama").generate(troubles.LONG)[0].tolist()
    assert (first["synced"], second["synced"]) == ([[4, 6, 8, 10]], [[10]])


def test_one_process_is_a_mesh_of_one(folder, load):
    sharded = load(folder / "llama", parallel=paddlegen.init_parallel())
    assert (
        sharded.generate(troubles.PROMPTS)[0].tolist() == load(folder / "llama").generate(troubles.PROMPTS)[0].tolist()
    )
    with pytest.raises(OptionError, match="needs 2 ranks, but this job has 1"):
        paddlegen.init_parallel(tensor=2)
    with pytest.raises(OptionError, match="whole number"):
        paddlegen.init_parallel(tensor=0)
    with pytest.raises(OptionError, match=r"expert_parallel .* with tensor above 1"):
        paddlegen.init_parallel(expert_parallel=True)


@pytest.mark.parametrize("kv_heads", range(1, 7))
@pytest.mark.parametrize("group", range(1, 5))
@pytest.mark.parametrize("ranks", range(1, 9))
def test_each_head_has_one_rank_which_also_has_its_keys(kv_heads, group, ranks):
    axis, heads = Axis(), kv_heads * group
    axis.size = ranks
    if ranks > heads:
        with pytest.raises(OptionError, match=f"{heads} attention heads"):
            share_heads(axis, heads, kv_heads, 0)
        return
    shares = [share_heads(axis, heads, kv_heads, rank) for rank in range(ranks)]
    assert [head for share in shares for head in share.heads] == list(range(heads))
    for share in shares:
        assert np.unique(np.array(share.heads) // group).tolist() == list(share.kv_heads)


@pytest.mark.large
@pytest.mark.parametrize("attempt", range(10))
@pytest.mark.parametrize("axes", ["tensor,pipeline", "sequence,pipeline"])
def test_jobs_with_two_axes_start_every_time(folder, load, axes, attempt):
    """Gloo's groups can get crossed by chance, so one pass proves little."""
    wanted = load(folder / "llama").generate(troubles.LONG, max_new_tokens=4)[0].tolist()
    assert seen_by_ranks("start", folder, axes, ranks=4) == [wanted] * 4
