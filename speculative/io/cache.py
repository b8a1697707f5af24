"""The disk cache: atomic writes, checksums, and eviction of the least recently used files."""

import atexit
import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import BinaryIO, cast

import platformdirs

from speculative.errors import logger

_DIGEST_BYTES = hashlib.sha256().digest_size
_PARTIAL = ".partial"


def folder(name: str) -> Path:
    """Where files of the kind `name` are cached. The folder may be missing or read-only."""
    return Path(
        os.environ.get("SPECULATIVE_CACHE") or platformdirs.user_cache_dir("speculative"), name
    )


@functools.cache
def code_version() -> str:
    """A hash of this package and JAX's version, for cache keys."""
    digest = hashlib.sha256(" ".join(map(metadata.version, ("jax", "jaxlib"))).encode())
    package = Path(__file__).parents[1]
    for path in sorted([*package.rglob("*.py"), *package.glob("kernels/*/csrc/*")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def writable(wanted: Path) -> Path:
    """`wanted` if files can be made in it, else a private folder that lasts until the exit."""
    try:
        wanted.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=wanted).close()
    except OSError as error:
        _warn_unwritable(str(folder("")), error.strerror or "")
        wanted = Path(tempfile.mkdtemp(prefix="speculative-"))
        atexit.register(shutil.rmtree, wanted, ignore_errors=True)
    return wanted


@contextlib.contextmanager
def writing(path: Path) -> Iterator[BinaryIO]:
    """Writes atomically: the file appears at `path` only once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _clear_abandoned(path.parent)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_PARTIAL, delete=False) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield cast(BinaryIO, file)
            file.flush()
            os.replace(file.name, path)
        finally:
            Path(file.name).unlink(missing_ok=True)


def _clear_abandoned(cached: Path) -> None:
    """Deletes the partial files of killed writers, which are those that nobody has locked."""
    for path in cached.glob(f"*{_PARTIAL}"):
        with contextlib.suppress(OSError), path.open("rb") as file:
            if path.stat().st_size:  # An empty file's writer may not have locked it yet.
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                path.unlink()


@contextlib.contextmanager
def if_writable() -> Iterator[None]:
    """Turns a failure to write into a warning, since the cache only saves time."""
    try:
        yield
    except OSError as error:
        _warn_unwritable(str(folder("")), error.strerror or "")


@functools.cache
def _warn_unwritable(location: str, cause: str) -> None:
    logger.warning(
        "Cannot write to the cache %s (%s), so each start repeats some work; name another folder "
        "in SPECULATIVE_CACHE.",
        location, cause,
    )  # fmt: skip


def store(path: Path, content: bytes, limit: int) -> None:
    """Saves `content` with its checksum, if possible. The folder stays within `limit` bytes."""
    with if_writable():
        with writing(path) as file:
            file.write(content + hashlib.sha256(content).digest())
        trim(path.parent, limit)


def fetch(path: Path) -> bytes | None:
    """What `store` saved, or None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    content = stored[:-_DIGEST_BYTES]
    digest = stored[-_DIGEST_BYTES:]
    mark_used(path)
    return content if hashlib.sha256(content).digest() == digest else None


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def trim(cached: Path, limit: int) -> None:
    """Evicts the least recently used files, until the rest fit in `limit` bytes."""
    with contextlib.suppress(FileNotFoundError):  # Another process is trimming too.
        files = [(path.stat(), path) for path in cached.rglob("*") if path.is_file()]
        for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
            limit -= status.st_size
            if limit < 0:
                path.unlink()
