"""The cores that each rank gets, on machines that are described as Linux describes them."""

import itertools

import pytest

from paddlegen.parallel.placement import plan, read_topology


def describe(root, node_of_core, threads=2, cores_a_cache=8):
    """As on x86 servers, core c has the hardware threads c and c + cores. Returns all of them."""
    cores = len(node_of_core)
    for cpu in range(cores * threads):
        folder, core = root / f"cpu{cpu}", cpu % cores
        for part in (f"node{node_of_core[core]}", "topology", "cache/index3"):
            (folder / part).mkdir(parents=True)
        siblings = ",".join(str(core + cores * thread) for thread in range(threads))
        (folder / "topology/thread_siblings_list").write_text(siblings + "\n")
        first = core - core % cores_a_cache
        (folder / "cache/index3/shared_cpu_list").write_text(f"{first}-{first + cores_a_cache - 1}\n")
    return range(cores * threads)


def cores_of(shares, cores):
    return [sorted({cpu % cores for cpu in share}) for share in shares]


@pytest.mark.parametrize("node_of_core", [[0] * 8 + [1] * 8, [0, 1] * 8, [0, 0, 1, 1, 2, 2, 3, 3] * 2], ids=str)
@pytest.mark.parametrize("ranks", [1, 2, 4, 8, 16])
def test_ranks_get_equal_shares_of_whole_cores_and_never_part_of_two_nodes(tmp_path, node_of_core, ranks):
    cpus = describe(tmp_path, node_of_core)
    shares = plan(read_topology(cpus, tmp_path), ranks)
    assert sorted(itertools.chain(*shares)) == list(cpus)
    for cores in cores_of(shares, 16):
        assert len(cores) == 16 // ranks
        assert len({node_of_core[core] for core in cores}) == max(len(set(node_of_core)) // ranks, 1)


def test_neighbouring_ranks_are_on_one_node(tmp_path):
    shares = plan(read_topology(describe(tmp_path, [0, 1] * 4), tmp_path), 4)
    assert cores_of(shares, 8) == [[0, 2], [4, 6], [1, 3], [5, 7]]


def test_three_ranks_keep_to_two_nodes_at_a_small_loss(tmp_path):
    shares = plan(read_topology(describe(tmp_path, [0] * 6 + [1] * 6), tmp_path), 3)
    assert cores_of(shares, 12) == [[0, 1, 2], [3, 4, 5], [6, 7, 8, 9, 10, 11]]


def test_a_container_with_few_cores_of_one_node_splits_evenly(tmp_path):
    describe(tmp_path, [0] * 8 + [1] * 8, threads=1)
    shares = plan(read_topology([7, *range(8, 15)], tmp_path), 2)
    assert cores_of(shares, 16) == [[7, 8, 9, 10], [11, 12, 13, 14]]


def test_hardware_threads_are_split_only_when_cores_run_out(tmp_path):
    nodes = read_topology(describe(tmp_path, [0, 0]), tmp_path)
    assert plan(nodes, 2) == [{0, 2}, {1, 3}]
    assert plan(nodes, 4) == [{0}, {2}, {1}, {3}]
    assert plan(nodes, 5) is None


def test_a_hidden_topology_is_one_node(tmp_path):
    assert plan(read_topology({2, 3, 4, 5}, tmp_path), 2) == [{2, 3}, {4, 5}]
