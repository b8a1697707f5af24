"""Keeps timings in the cache folder, so that a later run starts informed and chooses alike."""

import hashlib
import pickle
import time
import weakref
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax

from speculative.cost_model.passes import ModelTiming, PassTimes, time_passes
from speculative.hardware import host
from speculative.io import cache, progress
from speculative.kernels import Backend
from speculative.kernels.partitioning import from_first_host
from speculative.models.model import LoadedModel
from speculative.policy.trials import Trials

_DISK_BYTES = 1 << 24
_SAVE_SECONDS = 10  # The least time between writes. There is a last write at exit.


def timed_passes(model: LoadedModel) -> PassTimes:
    """Times the model, unless one of its shapes and precision has been timed on this machine."""
    path = _path(model.backend, model.config, model.bits)
    if (passes := _read(path)) is None:
        with progress.bar("Timing"):
            passes = time_passes(model)
        _write(path, passes)
    return from_first_host(passes)


def forget_passes(model: ModelTiming) -> None:
    with cache.if_writable():
        _path(model.backend, model.config, model.bits).unlink(missing_ok=True)


class TrialsFile:
    """One target's `Trials` for each kind of batch. If `names` is None, they are not saved."""

    def __init__(self, target: LoadedModel, names: list[str] | None) -> None:
        self._path = None if names is None else _path(target.backend, target.config, names)
        self._trials: dict[Hashable, Trials] = from_first_host(_read(self._path)) or {}
        self._saved = time.monotonic()
        weakref.finalize(self, _write, self._path, self._trials)

    def get(self, kind: Hashable, beams: int) -> Trials:
        if time.monotonic() - self._saved > _SAVE_SECONDS:
            _write(self._path, self._trials)
            self._saved = time.monotonic()
        return self._trials.setdefault(kind, Trials(beams))


def _path(backend: Backend, *subject: object) -> Path:
    mesh = backend.partitioner and dict(backend.partitioner.mesh.shape)
    device = backend.device.device_kind, mesh, backend.name, backend.dtype
    machine = host.cpu_name(), host.thread_count(), host.speed_switches()
    described = repr((cache.code_version(), device, machine, subject))
    return cache.folder("timings") / hashlib.sha256(described.encode()).hexdigest()


def _read(path: Path | None) -> Any:
    content = path and cache.fetch(path)
    return pickle.loads(content) if content else None


def _write(path: Path | None, timings: object) -> None:
    if path and jax.process_index() == 0:
        cache.store(path, pickle.dumps(timings), _DISK_BYTES)
