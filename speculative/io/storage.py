"""A folder on the local disk or in Google Cloud Storage. Tensorstore reads and writes both."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from speculative.errors import Error

if TYPE_CHECKING:
    import tensorstore

# Offline, Tensorstore's default of 32 retries would take a quarter of an hour.
_RETRIES = {"max_retries": 5, "initial_delay": "0.5s", "max_delay": "4s"}
# Cloud Storage answers 401 to a stale token, and OAuth `invalid_grant` to a stale login.
_STALE_CREDENTIALS = re.compile(r"http_response_code='401'|invalid_grant")
_MAX_CAUSE_LENGTH = 400


def is_remote(location: str) -> bool:
    return location.startswith("gs://")


def store_fault(error: Exception) -> str:
    """An error's cause, without the specs and source locations that tensorstore appends."""
    cause = getattr(error, "strerror", None) or str(error)
    if _STALE_CREDENTIALS.search(cause):
        return (
            "the Google Cloud credentials are missing or have expired: renew them with "
            "`gcloud auth application-default login`"
        )
    return re.split(r" \[[a-z_ ]+='|\n", cause)[0].rstrip(".")[:_MAX_CAUSE_LENGTH]


class Version(NamedTuple):
    """A file's content and generation, for a conditional write."""

    content: bytes | None  # None if there was no such file.
    generation: bytes  # Changes with each write.


class Folder:
    def __init__(self, location: str | os.PathLike[str]) -> None:
        location = os.fspath(location)
        self.remote = is_remote(location)
        absolute = location if self.remote else os.path.abspath(os.path.expanduser(location))
        self._location = absolute.rstrip("/")

    def __str__(self) -> str:
        return self._location

    def __truediv__(self, name: str) -> "Folder":
        return Folder(f"{self}/{name}")

    @functools.cached_property
    def store(self) -> "tensorstore.KvStore":
        import tensorstore

        # A spec and not a URL, in which %, # and ? would need escaping.
        spec: dict[str, object] = {"driver": "file"}
        path = f"{self}/"
        if self.remote:
            bucket, _, path = path.removeprefix("gs://").partition("/")
            spec = {"driver": "gcs", "bucket": bucket, "gcs_request_retries": _RETRIES}
        return tensorstore.KvStore.open(spec).result() + os.fsencode(path)

    def read(self, name: str) -> bytes | None:
        """None if there is no such file."""
        return self.version(name).content

    def exists(self, name: str) -> bool:
        with self.faults("read", name):
            return self.store.read(name, byte_range=slice(0, 0)).result().state == "value"

    def version(self, name: str) -> Version:
        with self.faults("read", name):
            found = self.store.read(os.fsencode(name)).result()
        return Version(found.value if found.state == "value" else None, found.stamp.generation)

    def names(self, prefix: str = "") -> set[str]:
        """The files, and the folders that hold any, whose names start with `prefix`."""
        if os.path.isfile(self._location):
            return set()
        with self.faults("list", ""):
            keys = (self.store + prefix).list().result()
        return {(prefix + os.fsdecode(key)).split("/")[0] for key in keys}

    def write(self, name: str, content: str | bytes) -> None:
        """Replaces the file atomically."""
        with self.faults("write", name):
            self.store.write(name, content).result()

    def replace(self, name: str, expected: Version, content: bytes) -> Version | None:
        """Writes only if the file is still `expected`. Returns None if it has changed."""
        with self.faults("write", name):
            stamp = self.store.write(name, content, if_equal=expected.generation).result()
        if stamp.generation:
            return Version(content, stamp.generation)
        found = self.version(name)  # A retried write conflicts with its own first attempt.
        return found if found.content == content else None

    def delete(self, names: list[str]) -> None:
        with self.faults("delete from", ""):
            for deletion in [self.store.write(name, None) for name in names]:
                deletion.result()

    @contextlib.contextmanager
    def faults(self, verb: str, name: str) -> Iterator[None]:
        """Turns a failure to `verb` the file into an `Error`."""
        try:
            yield
        except (OSError, ValueError) as error:  # Tensorstore raises ValueError.
            needs = "the connection" if self.remote else "the free space"
            raise Error(
                f"Cannot {verb} {self}/{name} ({store_fault(error)}); check the path, its "
                f"permissions and {needs}, then run the command again."
            ) from error


def write_file(path: str | os.PathLike[str], content: str | bytes) -> None:
    """Replaces the file atomically, following symbolic links."""
    folder, name = os.path.split(os.path.realpath(path))
    encoded = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    Folder(folder).write(name, encoded)


def read_file(location: str) -> bytes | None:
    folder, name = os.path.split(location)
    return Folder(folder or ".").read(name) if name else None
