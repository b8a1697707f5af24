"""A run's folder: what made the run, and a log of finished work from which it resumes.

docs/evaluation.md sets out the format.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from speculative.errors import Error, excerpt, logger
from speculative.evaluation import format_1, processes, schema
from speculative.evaluation.schema import Schema
from speculative.io.logs import another_writer, log_in
from speculative.io.storage import Folder, Version

FORMAT_VERSION = 2
_MANIFEST = "run.json"
_ELSEWHERE = "name another output_dir."

Json = dict[str, Any]  # A JSON object.
Models = dict[str, dict[str, str | None]]  # By a model's name: its revision and fingerprints.


class RunFolder:
    """A context manager. Nothing is stored until there is work to keep, so that a mistyped run
    leaves the folder free."""

    def __init__(self, location: str, log: str) -> None:
        self.folder, self.writes = Folder(location), processes.is_first()
        self.manifest: Json = {}  # The content of run.json, as this run will leave it.
        self._log_name, self._log = log, log_in(self.folder, log)
        self._stored_manifest: Version | None = None
        self._manifest_has_changed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._log.close()

    def begun(self) -> Json:
        """The content of run.json, or nothing for a run that has not begun."""

        def read() -> Json:
            content = self.folder.read(_MANIFEST)
            return {} if content is None else self._parse_manifest(content)

        return processes.from_first(read)

    def resume(self, settings: Json, defaults: Json, models: Models, record: Schema) -> list[Json]:
        """The records logged so far. A folder with other settings or models is refused.

        A setting that the folder lacks is newer than the folder, and a new setting's default is
        what held before it: so it must be as in `defaults`, or None.
        """
        settings, defaults = json.loads(json.dumps([settings, defaults]))
        stored, records = processes.from_first(lambda: self._read(record))
        self.manifest = stored or {"format": FORMAT_VERSION, "settings": settings, "models": {}}
        self._manifest_has_changed = stored is None
        if "models" not in self.manifest:
            self.manifest |= {"models": {}, "unverified": True}
        self.require_models(models)  # First, since another tokenizer also changes the examples.
        earlier = defaults | self.manifest["settings"]
        for name in settings | self.manifest["settings"]:
            if settings.get(name) != earlier.get(name):
                raise Error(
                    f"{self.folder} holds a run whose {name} is {excerpt(earlier.get(name))}, not "
                    f"{excerpt(settings.get(name))}; repeat that setting, or {_ELSEWHERE}"
                )
        if self.manifest.get("unverified"):
            logger.warning(
                "%s was begun by a release that kept no fingerprints, so it cannot be checked that "
                "the models are still the same. If they may have changed, %s",
                self.folder, _ELSEWHERE,
            )  # fmt: skip
        return records

    def require_models(self, models: Models) -> None:
        """Refuses a model that is not as it was when the folder first used it."""
        known = self.manifest["models"]
        for name, now in models.items():
            for part, before in known.get(name, {}).items():
                if now.get(part) != before:
                    raise Error(
                        f"The {part} of {name} changed after the run in {self.folder} began "
                        f"({before} then, {now.get(part)} now); restore the model, or {_ELSEWHERE}"
                    )
        self.note(models=models | known)

    def note(self, **fields: object) -> None:
        """Adds to run.json."""
        self._manifest_has_changed |= self.manifest != self.manifest | fields
        self.manifest |= fields

    def append(self, records: Sequence[Mapping[str, object]]) -> None:
        if self.writes:
            self._claim()
            self._log.append([json.dumps(record).encode() for record in records])

    def write(self, name: str, content: str | bytes) -> None:
        if self.writes:
            self._claim()
            self.folder.write(name, content)

    def read_json(self, name: str, expected: Schema) -> Json | None:
        """None if there is no such file."""
        return processes.from_first(lambda: read_json(self.folder, name, expected))

    def _claim(self) -> None:
        """Stores run.json, unless another run has done so since it was read."""
        if self._manifest_has_changed and self._stored_manifest:
            content = json.dumps(self.manifest, indent=1).encode()
            self._stored_manifest = self.folder.replace(_MANIFEST, self._stored_manifest, content)
            self._manifest_has_changed = False
            if self._stored_manifest is None:
                raise another_writer(self.folder)

    def _read(self, record: Schema) -> tuple[Json | None, list[Json]]:
        lines = self._log.open()
        self._stored_manifest = self.folder.version(_MANIFEST)
        if self._stored_manifest.content is None:
            for name in (self._log_name, "config.gin", "metrics.json"):
                if lines or self.folder.read(name) is not None:
                    raise Error(f"{self.folder} has another program's {name}; {_ELSEWHERE}")
            return None, []
        manifest = self._parse_manifest(self._stored_manifest.content)
        return manifest, [
            _parse(f"Line {number} of {self.folder}/{self._log_name}", line, record)
            for number, line in enumerate(lines, 1)
        ]

    def _parse_manifest(self, content: bytes) -> Json:
        path = f"{self.folder}/{_MANIFEST}"
        manifest = _parse(path, content, dict)
        if manifest.get("format") not in (1, FORMAT_VERSION):
            raise Error(
                f"{path} is not in run format 1 or {FORMAT_VERSION}; upgrade speculative, or "
                f"{_ELSEWHERE}"
            )
        fields = {"settings": dict, "models": schema.values(dict), "draft": str}
        if not schema.fits({"models": {}, "draft": ""} | manifest, fields):
            raise damaged(path)
        if manifest["format"] == 1:
            manifest["settings"] = format_1.migrated_settings(manifest["settings"])
        return manifest


def read_json(folder: Folder, name: str, expected: Schema) -> Json | None:
    content = folder.read(name)
    return None if content is None else _parse(f"{folder}/{name}", content, expected)


def damaged(where: str) -> Error:
    return Error(f"{where} is damaged; mend it, or {_ELSEWHERE}")


def _parse(where: str, content: bytes, expected: Schema) -> Json:
    try:
        value = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise damaged(where) from error
    if not schema.fits(value, expected):
        raise damaged(where)
    return value
