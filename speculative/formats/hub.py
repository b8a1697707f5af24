"""The files of a Hugging Face model, from a folder, the local cache or the hub."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any, TypeAlias

from speculative.errors import Error, first_line, logger

Json: TypeAlias = dict[str, Any]

CONFIG_FILES = ("config.json", "adapter_config.json")


class Gated(Error):
    """The hub has the model, but requires a login."""


class ModelFiles:
    """A model's files. On the hub all come from one commit: the latest, or offline the cached."""

    def __init__(self, name: str, branch: str | None = None) -> None:
        self.name = name
        self._branch = branch
        self.revision: str | None = None  # The commit. None for a folder.
        self._on_hub: set[str] = set()
        self._outage: Exception | None = None
        if os.path.isdir(os.path.expanduser(name)):
            return
        if os.path.exists(name) or name.startswith(("/", ".", "~")):
            raise Error(f"{name} is not a folder; give a model's folder or its Hugging Face name.")
        self._list_files()

    def find(self, *filenames: str, required: bool = False) -> Path | None:
        """The first of these files that the model has, downloaded unless one is cached.

        Offline, a file that is not cached counts as absent, as in transformers, unless `required`.
        """
        if path := self.find_local(*filenames):
            return path
        if required and self._outage:
            raise self._unavailable(self._outage) from self._outage
        return next((self._download(name) for name in filenames if name in self._on_hub), None)

    def find_local(self, *filenames: str) -> Path | None:
        if self.revision is None:
            paths = (Path(self.name, filename).expanduser() for filename in filenames)
            return next(filter(Path.is_file, paths), None)
        import huggingface_hub as hub

        cached = (hub.try_to_load_from_cache(self.name, f, None, self.revision) for f in filenames)
        return next((Path(path) for path in cached if isinstance(path, str)), None)

    def read_json(self, filename: str) -> Json | None:
        path = self.find(filename)
        return None if path is None else read_json(path)

    def _list_files(self) -> None:
        import huggingface_hub as hub
        from huggingface_hub import constants, errors

        name = self.name
        branch = self._branch
        with contextlib.suppress(errors.RevisionResolutionError, OSError, ValueError):
            cached = hub.resolve_revision(name, revision=branch, local_files_only=True)
            self.revision = cached.resolved
        try:
            info = hub.model_info(name, revision=branch, timeout=constants.HF_HUB_ETAG_TIMEOUT)
            listed = {file.rfilename for file in info.siblings or ()}
            if info.sha != self.revision:
                # The hub lists a gated model's files even without access. So the cached commit is
                # replaced only after the hub has served a file of the new one.
                for filename in listed.intersection(CONFIG_FILES):
                    hub.hf_hub_download(name, filename, revision=info.sha)
                hub.resolve_revision(name, revision=branch)  # Caches the commit for offline use.
            self.revision = info.sha
            self._on_hub = listed
        except Exception as error:  # The client does not wrap its transport's errors.
            if self.revision is None or isinstance(error, errors.RevisionNotFoundError):
                raise self._unavailable(error) from error
            self._outage = error
            if not hub.is_offline_mode():
                logger.info("Cannot reach the hub; using the cached files of %s.", name)

    def _download(self, filename: str) -> Path:
        import huggingface_hub as hub

        try:
            return Path(hub.hf_hub_download(self.name, filename, revision=self.revision))
        except Exception as error:
            raise self._unavailable(error) from error

    def _unavailable(self, error: Exception) -> Error:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return Gated(
                f"The model {self.name} is gated; accept its licence on its Hugging Face page, and "
                "run `hf auth login`."
            )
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


def damaged(path: Path | str, error: BaseException) -> Error:
    return Error(f"Cannot read {path} ({first_line(error)}); download or copy it again.")
