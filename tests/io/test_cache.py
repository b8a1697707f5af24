import signal

from speculative.io import cache
from tests import processes

KILLED = """
import os, pathlib, sys
from speculative.io import cache
with cache.writing(pathlib.Path(sys.argv[1])) as file:
    file.write(bytes(100_000))
    os.kill(os.getpid(), 9)
"""


def test_a_killed_writer_s_file_is_cleared_and_a_living_one_s_is_not(tmp_path):
    processes.run("-c", KILLED, tmp_path / "killed", status=-signal.SIGKILL)
    assert len(list(tmp_path.iterdir())) == 1
    with cache.writing(tmp_path / "slow") as file:
        file.write(bytes(100_000))
        cache.store(tmp_path / "quick", b"", limit=10**6)
    assert {path.name for path in tmp_path.iterdir()} == {"slow", "quick"}


def test_a_cache_that_cannot_be_written_gets_one_line(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPECULATIVE_CACHE", str(tmp_path / "file/cache"))
    for name in ("programs", "weights"):
        cache.store(cache.folder(name) / "one", b"", limit=99)
    assert len(caplog.messages) == 1 and "SPECULATIVE_CACHE" in caplog.text
