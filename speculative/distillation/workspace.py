"""The output folder while `distill` runs: its clock, its log, and what a resumed run reads."""

import contextlib
import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pydantic
import safetensors.numpy

from speculative.distillation.examples import ExampleFiles
from speculative.errors import Error
from speculative.io.progress import bar
from speculative.loading.distilled import MANIFEST, WORK_FOLDER, DraftManifest
from speculative.loading.export import to_safetensors
from speculative.runs import resuming
from speculative.runs.resuming import Count, Fingerprints, Json, NonNegative
from speculative.runs.run_folder import RunFolder

LOG = "progress.jsonl"
_STATE = "state.safetensors"


class Progress(pydantic.BaseModel):
    """A line of the log. The last one says how far the run has come."""

    seconds: NonNegative = 0.0
    inputs: Count = 0  # Read so far.
    files: Count = 0
    file_bytes: Count = 0
    training_examples: Count = 0
    held_out_examples: Count = 0
    written_tokens: Count = 0  # In the training examples.
    writing_seconds: NonNegative | None = None  # It is set when the first round of writing ends.
    steps: Count = 0
    trained_tokens: Count = 0
    before: tuple[NonNegative, NonNegative] | None = None  # Held-out α and tokens per call.
    best_tokens_per_call: NonNegative = 0.0
    check_seconds: NonNegative = 0.0  # For one check on the held-out inputs.
    is_finished: bool = False


class Workspace:
    def __init__(
        self, run: RunFolder, settings: Json, defaults: Json, models: Fingerprints, began: float
    ) -> None:
        """`began` is the `time.monotonic()` at which this command started."""
        self.location = str(run.folder)
        self._run = run
        self._work = run.folder / WORK_FOLDER
        if not run.read_manifest() and (found := run.folder.names() - {LOG, ".lock"}):
            raise Error(f"{self.location} already holds {min(found)}; name an empty output_dir.")
        records = run.resume(settings, defaults, models, Progress)
        self.progress = Progress(**records[-1]) if records else Progress()
        self.examples = ExampleFiles(self._work, self.progress.files)
        self._began = began - self.progress.seconds

    @property
    def seconds(self) -> float:
        """Seconds spent by this command, and by the earlier ones up to their last record."""
        return time.monotonic() - self._began

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self.location).free

    @contextlib.contextmanager
    def timed_bar(self, label: str, deadline: float) -> Iterator[Callable[[], None]]:
        """A bar of seconds. Yields the function that brings it up to date."""
        shown = self.seconds

        def show() -> None:
            nonlocal shown
            advance((now := self.seconds) - shown)
            shown = now

        with bar(label, max(1, round(deadline - shown))) as advance:
            yield show

    def record(self, **changes: Any) -> None:
        self.progress = self.progress.model_copy(update=changes | {"seconds": self.seconds})
        self._run.append([self.progress.model_dump()])

    def save_draft(self, files: Mapping[str, bytes], manifest: DraftManifest) -> None:
        """Each file is replaced atomically. The manifest comes last, and makes it a draft."""
        for name, content in {**files, MANIFEST: manifest.to_json().encode()}.items():
            self._run.write(name, content)

    @property
    def has_draft(self) -> bool:
        return self._run.folder.exists(MANIFEST)

    def save_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._work.write(_STATE, to_safetensors(arrays))

    def forget_state(self) -> None:
        self._work.delete([_STATE])
        self.record(steps=0, trained_tokens=0)

    def read_state(self) -> dict[str, np.ndarray] | None:
        content = self._work.read(_STATE)
        try:
            return None if content is None else safetensors.numpy.load(content)
        except safetensors.SafetensorError as error:
            raise resuming.damaged(f"{self._work}/{_STATE}") from error

    def remove_work(self) -> None:
        """The examples hold the user's text, and the folder may well be shared."""
        if os.path.isdir(str(self._work)):
            shutil.rmtree(str(self._work))
