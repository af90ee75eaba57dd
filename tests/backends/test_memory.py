from paddlegen.backends.native.memory import Arena, SparePages


def test_an_arena_gives_aligned_zeros_that_do_not_overlap():
    arena = Arena()
    for size in (1, 100, 3 << 20, 65, 1 << 20):
        memory = arena.take(size)
        assert (memory.ctypes.data % 64, len(memory) >= size, memory.any()) == (0, True, False)
        memory[:] = 1


def test_spares_are_given_out_once_and_the_oldest_go_first():
    spares = SparePages(250)
    used = [spares.take(100) for _ in range(3)]
    spares.give(used)
    assert len(spares.take(99)) == 99
    again = [spares.take(100) for _ in range(3)]
    assert [sum(memory is other for other in again) for memory in used] == [0, 1, 1]
