"""An append-only file of lines that survives a kill, and has a single writer."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import filelock

from speculative.errors import Error
from speculative.io.storage import Folder, Version


def _whole_lines(content: bytes | None) -> list[bytes]:
    """The file's lines, without a last one that a kill or a full disk cut short."""
    return (content or b"").split(b"\n")[:-1]


def _to_bytes(lines: Sequence[bytes]) -> bytes:
    return b"".join(line + b"\n" for line in lines)


class LocalLog:
    """Appends to the file, and holds a lock from `open` until `close`."""

    def __init__(self, folder: Folder, name: str, lock: str, busy: Error) -> None:
        self._folder = folder
        self._name = name
        self._path = f"{folder}/{name}"
        self._busy = busy
        self._lock = filelock.FileLock(f"{folder}/{lock}", blocking=False)
        self._size = 0  # The bytes in complete lines.
        self.torn_line = b""  # An incomplete last line. It is set once the lines are read.

    def open(self) -> Iterator[bytes]:
        """The lines so far. They must all be read before `append`."""
        with self._folder.faults("make", ""):
            os.makedirs(f"{self._folder}/", exist_ok=True)
        try:
            self._lock.acquire()
        except filelock.Timeout as error:
            raise self._busy from error
        except (OSError, NotImplementedError):
            pass  # A read-only folder, or a file system without locks, can still be read.
        return self._read()

    def _read(self) -> Iterator[bytes]:
        self._size = 0
        self.torn_line = b""
        if not os.path.exists(self._path):
            return
        with self._folder.faults("read", self._name), open(self._path, "rb") as file:
            for line in file:
                if line.endswith(b"\n"):
                    self._size += len(line)
                    yield line[:-1]
                else:
                    self.torn_line = line

    def append(self, lines: Sequence[bytes]) -> None:
        content = _to_bytes(lines)
        with self._folder.faults("write", self._name), open(self._path, "ab") as file:
            if file.tell() != self._size + len(self.torn_line):  # Another writer ignored the lock.
                raise Error(f"{self._path} was changed by another program; run the command again.")
            file.truncate(self._size)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        self._size += len(content)
        self.torn_line = b""

    def close(self) -> None:
        if self._lock.is_locked:
            with contextlib.suppress(OSError):  # filelock would leave it beside the user's files.
                os.unlink(self._lock.lock_file)
        self._lock.release()


class BucketLog:
    """A bucket has no append, so each append writes a segment, and `close` joins the segments.

    A segment is named by the number of lines before it, and written only if that name is free.
    That stops the second of two concurrent writers.
    """

    def __init__(self, folder: Folder, name: str, busy: Error) -> None:
        self._folder = folder
        self._name = name
        self._segments = folder / f"{name}.parts"
        self._busy = busy
        self._main_file = Version(None, b"")
        self.torn_line = b""
        self._lines: list[bytes] = []
        self._unmerged_segments: list[str] = []

    def open(self) -> Iterator[bytes]:
        """The lines so far."""
        self._main_file = self._folder.version(self._name)
        lines = _whole_lines(self._main_file.content)
        self.torn_line = (self._main_file.content or b"").rpartition(b"\n")[2]
        names = sorted(filter(str.isdecimal, self._segments.names()), key=int)
        for name in names:
            if int(name) > len(lines):
                raise Error(
                    f"{self._folder}/{self._name} lacks the lines before {self._segments}/{name}; "
                    "if no other run is writing there, delete that file and those after it."
                )
            if int(name) == len(lines):  # Earlier segments are joined, but not yet deleted.
                lines += _whole_lines(self._segments.read(name))
        self._lines = lines
        self._unmerged_segments = names
        return iter(list(lines))

    def append(self, lines: Sequence[bytes]) -> None:
        name = f"{len(self._lines):09}"
        free = self._segments.version(name)
        if free.content or not self._segments.replace(name, free, _to_bytes(lines)):
            self._unmerged_segments = []  # The other writer joins the segments.
            raise self._busy
        self._lines += lines
        self._unmerged_segments.append(name)

    def close(self) -> None:
        names = self._unmerged_segments
        self._unmerged_segments = []
        if names:
            if not self._folder.replace(self._name, self._main_file, _to_bytes(self._lines)):
                raise self._busy
            self._segments.delete(names)


def log_in(folder: Folder, name: str, lock: str, busy: Error) -> LocalLog | BucketLog:
    """`lock` names a file in the folder. `busy` is raised in the second of two writers."""
    return BucketLog(folder, name, busy) if folder.remote else LocalLog(folder, name, lock, busy)
