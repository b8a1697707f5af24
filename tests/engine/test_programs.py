import multiprocessing
import os
import warnings

import numpy as np
import pytest

import speculative
from speculative import Error
from speculative.decoding import rows
from speculative.engine import programs, saved_programs
from speculative.engine.programs import Programs
from speculative.io import cache
from speculative.kernels import XlaBackend


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """Forgets the programs in memory, and gives the folder of those on disk."""
    monkeypatch.setenv("SPECULATIVE_CACHE", str(tmp_path))
    monkeypatch.setattr(programs, "_compiled", type(programs._compiled)())
    return tmp_path / "programs"


def first(width, dtype=np.int32):
    count = np.array([2], dtype)
    return Programs(XlaBackend()).get(rows.first, count, width=width)(count).tolist()


def test_only_the_latest_programs_are_kept_in_memory(fresh, monkeypatch):
    monkeypatch.setattr(programs, "MAX_PROGRAMS", 3)
    for width in range(1, 7):
        assert first(width) == [[i < 2 for i in range(width)]]
    assert len(programs._compiled) == 3


def test_the_type_of_an_argument_is_in_the_key(fresh):
    assert first(3) == first(3, np.float32) and len(list(fresh.iterdir())) == 2


def test_a_saved_program_is_reused_and_a_damaged_one_replaced(fresh, monkeypatch):
    expected = first(3)
    (path,) = fresh.iterdir()
    path.write_bytes(path.read_bytes()[:100])
    programs._compiled.clear()
    assert first(3) == expected and cache.fetch(path)
    programs._compiled.clear()
    monkeypatch.setattr(programs.jax, "jit", None)
    assert first(3) == expected


def test_what_a_saved_program_gives_can_be_carried_by_a_new_loop(fresh):
    def flipped(flags):
        return programs.jax.lax.while_loop(lambda flags: flags[0, 0], lambda flags: ~flags, flags)

    count = np.int32([2])
    for _ in range(2):  # Compiled, then read from the disk.
        programs._compiled.clear()
        flags = Programs(XlaBackend()).get(rows.first, count, width=3)(count)
        assert Programs(XlaBackend()).get(flipped, flags)(flags).tolist() == [[False, False, True]]


def test_equal_keys_name_one_file_whichever_of_their_parts_are_shared():
    part, device = tuple(range(3)), programs.jax.devices()[0]
    shared, apart = (part, part), (part, tuple(range(3)))
    assert saved_programs._path(shared, device) == saved_programs._path(apart, device)


def test_the_cache_on_disk_drops_what_was_used_longest_ago(tmp_path):
    for age, name in enumerate("abc"):
        cache.store(tmp_path / name, bytes(100), limit=10_000)
        os.utime(tmp_path / name, (age, age))
    cache.fetch(tmp_path / "a")
    cache.store(tmp_path / "d", bytes(100), limit=300)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "d"]


def test_an_unusable_cache_gives_way_to_a_temporary_one(tmp_path):
    (tmp_path / "file").touch()
    assert cache.writable(tmp_path / "file" / "cache").is_dir()


def test_a_forked_process_is_told_to_use_spawn(folders, load):
    generator, context = load(folders.t5, "none"), multiprocessing.get_context("fork")
    said = context.SimpleQueue()

    def child():
        for use in (lambda: generator.generate(["a"]), lambda: speculative.load(folders.t5)):
            try:
                use()
            except Error as error:
                said.put(str(error))

    process = context.Process(target=child, daemon=True)
    with warnings.catch_warnings(action="ignore"):
        process.start()
    process.join(60)
    assert process.exitcode == 0 and "'spawn'" in said.get() and "'spawn'" in said.get()
