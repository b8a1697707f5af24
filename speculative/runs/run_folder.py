"""A run's folder: the settings and models of the run, and a log from which the run resumes.

docs/evaluation.md sets out the format. With several processes, only process 0 touches the folder.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from speculative.errors import Error, logger
from speculative.io.logs import log_in
from speculative.io.storage import Folder, Version
from speculative.runs import migration, resuming
from speculative.runs.resuming import Fingerprints, Json, in_writer, parse

FORMAT_VERSION = 2
# Format 3 adds several drafts. A run of one stays in format 2, which earlier releases can read.
COMPARISON_FORMAT = 3
_MANIFEST = "run.json"
_REMEDY = "name another output_dir."


class RunFolder:
    """A context manager.

    Nothing is stored until there is work to keep, so a mistyped command leaves the folder free.
    """

    def __init__(self, location: str, log: str) -> None:
        self.folder = Folder(location)
        self.is_writer = resuming.is_writer()
        self.manifest: Json = {}  # The content of run.json, as this run will leave it.
        self._busy = Error(f"Another run is writing to {self.folder}; wait for it, or {_REMEDY}")
        self._log_name, self._log = log, log_in(self.folder, log, ".lock", self._busy)
        self._stored_manifest: Version | None = None
        self._manifest_has_changed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._log.close()

    def read_manifest(self) -> Json:
        """The content of run.json. Empty for a new run."""
        return in_writer(lambda: self._parse_manifest(self.folder.read(_MANIFEST)))

    def revision_of(self, model: str) -> str | None:
        return resuming.revision_of(self.read_manifest(), model)

    def read_json(self, name: str, schema: Any) -> Json | None:
        return in_writer(lambda: read_json(self.folder, name, schema))

    def resume(
        self, settings: Json, defaults: Json, models: Fingerprints, record_schema: Any
    ) -> list[Json]:
        """The records logged so far. A folder with other settings or models is refused."""
        settings = json.loads(json.dumps(settings))
        stored, records = in_writer(lambda: self._open(record_schema))
        self.manifest = stored or {"format": FORMAT_VERSION, "settings": settings, "models": {}}
        self._manifest_has_changed = not stored
        self.require_models(models)  # Checked first, since a new tokenizer changes the examples.
        resuming.require_settings(self.folder, self.manifest["settings"], settings, defaults)
        if self.manifest.get("unverified"):
            logger.warning(
                "%s was begun by a release that kept no fingerprints, so it cannot be checked that "
                "the models are still the same. If they may have changed, %s",
                self.folder, _REMEDY,
            )  # fmt: skip
        return records

    def require_models(self, models: Fingerprints) -> None:
        """Refuses a model that has changed since this run first used it, and records a new one."""
        known = self.manifest["models"]
        resuming.require_models(self.folder, known, models)
        self.update_manifest(models=models | known)

    def update_manifest(self, **fields: object) -> None:
        self._manifest_has_changed |= self.manifest != self.manifest | fields
        self.manifest |= fields

    def append(self, records: Sequence[Mapping[str, object]]) -> None:
        if self.is_writer:
            self._save_manifest()
            self._log.append([json.dumps(record).encode() for record in records])

    def write(self, name: str, content: str | bytes) -> None:
        if self.is_writer:
            self._save_manifest()
            self.folder.write(name, content)

    def _save_manifest(self) -> None:
        """Fails if another run has written run.json since this run read it."""
        if self._manifest_has_changed and self._stored_manifest:
            content = json.dumps(self.manifest, indent=1).encode()
            self._stored_manifest = self.folder.replace(_MANIFEST, self._stored_manifest, content)
            self._manifest_has_changed = False
            if self._stored_manifest is None:
                raise self._busy

    def _open(self, record_schema: Any) -> tuple[Json, list[Json]]:
        lines = list(self._log.open())
        self._stored_manifest = self.folder.version(_MANIFEST)
        if not (manifest := self._parse_manifest(self._stored_manifest.content)):
            for name in (self._log_name, "config.gin", "metrics.json", "metrics.md", "metrics.tex"):
                if lines or self.folder.read(name) is not None:
                    raise Error(f"{self.folder} has another program's {name}; {_REMEDY}")
        return manifest, [
            parse(f"Line {number} of {self.folder}/{self._log_name}", line, record_schema)
            for number, line in enumerate(lines, 1)
        ]

    def _parse_manifest(self, content: bytes | None) -> Json:
        if content is None:
            return {}
        path = f"{self.folder}/{_MANIFEST}"
        manifest = parse(path, content, dict)
        if manifest.get("format") not in (1, FORMAT_VERSION, COMPARISON_FORMAT):
            raise Error(
                f"{path} is not in run format 1 to {COMPARISON_FORMAT}; upgrade speculative, or "
                f"{_REMEDY}"
            )
        resuming.validate(path, manifest, resuming.Manifest)
        return migration.migrate_manifest(manifest)


def read_json(folder: Folder, name: str, schema: Any) -> Json | None:
    """None if there is no such file."""
    content = folder.read(name)
    return None if content is None else parse(f"{folder}/{name}", content, schema)
