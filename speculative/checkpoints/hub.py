"""The files of a Hugging Face model, from a folder, the local cache or the hub."""

import hashlib
import json
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeAlias

from speculative.errors import Error, first_line, logger
from speculative.io import cache

Json: TypeAlias = dict[str, Any]

CONFIG_FILES = ("config.json", "adapter_config.json")
_MARKS_BYTES = 64 << 10


class Gated(Error):
    """The hub has the model, and wants a login for it."""


class ModelFiles:
    def __init__(self, name: str, branch: str | None = None) -> None:
        self.name, self._branch = name, branch
        self.revision: str | None = None  # The hub's commit. The first file fixes it for the rest.
        self._folder = Path(name).expanduser()
        self.is_folder = os.path.isdir(self._folder)
        self._outage: Exception | None = None
        if not self.is_folder and (os.path.exists(name) or name.startswith(("/", ".", "~"))):
            raise Error(f"{name} is not a folder; give a model's folder or its Hugging Face name.")

    def find(self, *filenames: str, needed: bool = False) -> Path | None:
        """The first of these that the model has. The first call asks the hub for its commit.

        While the hub cannot be reached, the cache serves. A file that is not cached then counts as
        absent, as it does for transformers, unless it is `needed`.
        """
        if self.is_folder or (self.revision and self.find_local(*filenames)):
            return self.find_local(*filenames)
        for filename in filenames:
            if (needed or self._may_exist(filename)) and (path := self._download(filename)):
                return path
        if path := self.find_local(*filenames):
            return path
        if self._outage is not None and (needed or not self.revision):
            raise self._unavailable(self._outage) from self._outage
        return None

    def find_local(self, *filenames: str) -> Path | None:
        """The first of these that is on this machine."""
        if self.is_folder:
            return next((self._folder / f for f in filenames if (self._folder / f).is_file()), None)
        paths = zip(filenames, map(self._cached, filenames), strict=True)
        cached = (self._pin(path, filename) for filename, path in paths if isinstance(path, str))
        return next(cached, None)

    def read_json(self, filename: str) -> Json | None:
        path = self.find(filename)
        return None if path is None else read_json(path)

    @property
    def _wanted(self) -> str | None:
        return self.revision or self._branch

    def _may_exist(self, filename: str) -> bool:
        if not self.revision:
            return True
        return self._cached(filename) is None and not self._absent_mark(filename).exists()

    def _download(self, filename: str) -> Path | None:
        import huggingface_hub as hub

        if self._outage is not None:
            return None
        try:
            path = hub.hf_hub_download(self.name, filename, revision=self._wanted)
            return self._pin(path, filename)
        except hub.errors.GatedRepoError as error:
            raise Gated(
                f"The model {self.name} is gated; accept its licence on its Hugging Face page, and "
                "run `hf auth login`."
            ) from error
        except hub.errors.EntryNotFoundError as error:
            # A mirror's plain 404 arrives as the cause of a local miss.
            response = getattr(error.__cause__ or error, "response", None)
            if getattr(response, "status_code", None) != HTTPStatus.NOT_FOUND:
                self._outage = error
                if self.revision:
                    logger.info("Cannot reach the hub; using the cached files of %s.", self.name)
            elif self.revision:
                cache.store(self._absent_mark(filename), b"", _MARKS_BYTES)
            return None
        except Exception as error:  # The client raises its transport's errors as they are.
            raise self._unavailable(error) from error

    def _absent_mark(self, filename: str) -> Path:
        """The hub's client remembers that a commit lacks a file, but not if a mirror says so."""
        key = f"{self.name} {self.revision} {filename}"
        return cache.folder("absent") / hashlib.sha256(key.encode(errors="replace")).hexdigest()

    def _cached(self, filename: str) -> object:
        """Its path, a mark that the model is known to lack it, or None."""
        import huggingface_hub as hub

        try:
            return hub.try_to_load_from_cache(self.name, filename, revision=self._wanted)
        except ValueError as error:
            raise self._unavailable(error) from error

    def _pin(self, snapshot_file: str, filename: str) -> Path:
        path = Path(snapshot_file)
        self.revision = path.parents[filename.count("/")].name
        return path

    def _unavailable(self, error: Exception) -> Error:
        at = f" at the revision {self._branch}" if self._branch else ""
        return Error(
            f"Cannot get the model {self.name}{at} ({first_line(error)}); check its spelling and "
            "the connection, or give a local folder."
        )


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    return content


def damaged(path: Path | str, error: Exception) -> Error:
    return Error(f"Cannot read {path} ({first_line(error)}); download or copy it again.")
