"""The JSON Lines that `generate --output` writes, and from which it resumes.

The file stands alone: its first line also has the job's settings, and every line has a digest of
its input. docs/usage.md sets out the format.
"""

import itertools
import json
import os
from collections.abc import Iterator, Sequence
from typing import Self

import pydantic
import xxhash

from speculative.errors import Error
from speculative.io.inputs import Row
from speculative.io.logs import log_in
from speculative.io.storage import Folder, is_remote
from speculative.runs import resuming
from speculative.runs.resuming import Count, Fingerprints, Json

FORMAT_VERSION = 1
_FLAG = "output"
# Every line starts with this, so that even a torn line is recognized as a job's.
_LINE_PREFIX = b'{"job_format": '


class _Line(pydantic.BaseModel):
    """The fields that a resumed job reads."""

    line: Count
    input_hash: str
    error: str = ""


class _FirstLine(_Line):
    job: resuming.Manifest


class OutputFile:
    """A context manager. Pass the inputs in order to `count_stored` before any `append`."""

    def __init__(self, location: str) -> None:
        self.name = location
        folder, name = os.path.split(
            location if is_remote(location) else os.path.realpath(os.path.expanduser(location))
        )
        busy = Error(f"Another job is writing to {location}; wait for it, or name another output.")
        self._log = log_in(Folder(folder), name, f".{name}.lock", busy)
        self._stored: Iterator[Json] = iter(())
        self._job: Json = {}
        self._is_empty = True
        self._errors = 0
        self._first_error = ""

    def __enter__(self) -> Self:
        self._job = resuming.in_writer(self._open)
        self._is_empty = not self._job
        return self

    def __exit__(self, *exception: object) -> None:
        self._log.close()

    @property
    def manifest(self) -> Json:
        """The job's settings and models. For a new job it is empty until `resume`."""
        return self._job

    def revision_of(self, model: str) -> str | None:
        return resuming.revision_of(self._job, model)

    def resume(
        self, settings: Json, defaults: Json, models: Fingerprints, inputs: str | None
    ) -> None:
        """Refuses another job's file. `inputs` is the inputs' fingerprint, or None for a pipe."""
        if self._is_empty:
            self._job = {"settings": settings, "models": models, "inputs": inputs}
            return
        resuming.require_models(self.name, self._job.get("models", {}), models, _FLAG)
        resuming.require_settings(self.name, self._job["settings"], settings, defaults, _FLAG)
        if inputs and self._job.get("inputs") not in (None, inputs):
            raise self._other_inputs_error("their digest differs")

    def count_stored(self, rows: Sequence[Row]) -> int:
        """Counts the rows that already have a line. A line from a different input is refused."""

        def count() -> int:
            pairs = list(zip(rows, self._stored, strict=False))
            for row, stored in pairs:
                if (stored["line"], stored["input_hash"]) != (row.line, _hash(row)):
                    raise self._other_inputs_error(f"they differ at line {row.line} of the input")
                self._note_error(stored)
            return len(pairs)

        return resuming.in_writer(count)

    def append(self, results: Sequence[tuple[Row, Json]]) -> None:
        def write() -> None:
            lines = [
                {"job_format": FORMAT_VERSION, **fields, "input_hash": _hash(row)}
                for row, fields in results
            ]
            if self._is_empty and lines:
                lines[0]["job"] = self._job
            self._log.append([json.dumps(line, default=str).encode() for line in lines])
            self._is_empty = False
            for line in lines:
                self._note_error(line)

        resuming.in_writer(write)

    def finish(self) -> tuple[int, str]:
        """Returns the number of lines with an error, and the first error. Call it last."""
        if resuming.in_writer(lambda: next(self._stored, None) is not None):
            raise self._other_inputs_error("it has more rows")
        if self._is_empty:  # No inputs give an empty file.
            self.append([])
        return resuming.in_writer(lambda: (self._errors, self._first_error))

    def _other_inputs_error(self, detail: str) -> Error:
        return Error(
            f"{self.name} holds the results of other inputs ({detail}); restore the input, or name "
            "another output."
        )

    def _open(self) -> Json:
        """The stored job, if there is one."""
        self._stored = self._read()
        if (first := next(self._stored, None)) is None:
            return {}
        self._stored = itertools.chain([first], self._stored)
        return first["job"]

    def _read(self) -> Iterator[Json]:
        number = 0
        for number, line in enumerate(self._log.open(), 1):
            if number == 1 and not line.startswith(_LINE_PREFIX):
                raise self._not_a_job_error()
            where = f"Line {number} of {self.name}"
            fields = resuming.parse(where, line, dict, _FLAG)
            if fields.get("job_format") != FORMAT_VERSION:
                raise Error(
                    f"{where} is not in job format {FORMAT_VERSION}; upgrade speculative, or name "
                    "another output."
                )
            yield resuming.validate(where, fields, _Line if number > 1 else _FirstLine, _FLAG)
        if not _LINE_PREFIX.startswith(self._log.torn_line[: len(_LINE_PREFIX)]):
            where = f"Line {number + 1} of {self.name}"
            raise resuming.damaged(where, flag=_FLAG) if number else self._not_a_job_error()

    def _not_a_job_error(self) -> Error:
        return Error(f"{self.name} is not a job's output, and is left as it is; name another file.")

    def _note_error(self, line: Json) -> None:
        if error := line.get("error"):
            self._errors += 1
            self._first_error = self._first_error or error


def _hash(row: Row) -> str:
    return xxhash.xxh3_64_hexdigest(row.to_bytes())
