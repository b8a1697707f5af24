"""Keeps compiled programs on disk. Unlike JAX's own cache, a hit here saves the tracing too."""

import contextlib
import hashlib
import io
import pickle
import types
import zlib
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable

from speculative.hardware import host
from speculative.io import cache
from speculative.kernels import Backend, Partitioner
from speculative.loading import hosts

DISK_BYTES = 1 << 30
# A key that names code from anywhere else could outlive a change to that code.
_KNOWN_CODE = ("speculative", "builtins", "numpy", "ml_dtypes", "jax", "jaxlib")


class _KeyWriter(pickle.Pickler):
    def reducer_override(self, part: object) -> Any:
        if isinstance(part, Partitioner):
            return str, (f"{part.mesh.device_ids.tolist()} {sorted(part.split)}",)
        is_code = isinstance(part, type | types.FunctionType | types.BuiltinFunctionType)
        module = (part if is_code else type(part)).__module__ or ""
        if module.partition(".")[0] not in _KNOWN_CODE:
            raise pickle.PicklingError(module)
        return NotImplemented


class _Writer(pickle.Pickler):
    """A sharded model's structure holds its mesh, whose devices are saved by their ids."""

    def persistent_id(self, part: object) -> int | None:
        return part.id if isinstance(part, jax.Device) else None


class _Reader(pickle.Unpickler):
    def persistent_load(self, number: int) -> object:
        return next(device for device in jax.devices() if device.id == number)


class SavedProgram:
    """One program's place on the disk."""

    def __init__(self, key: Hashable, backend: Backend) -> None:
        partitioner = backend.partitioner
        devices = list(partitioner.mesh.devices.flat) if partitioner else jax.local_devices()[:1]
        self._backend = backend
        self._devices = devices
        self._path = _path(key, devices[0]) if devices[0] in jax.devices() else None

    def load(self) -> jax.stages.Compiled | None:
        """GPU hosts share out the tuning of a program's kernels, so all compile it or none does."""
        if self._path is None:
            return None
        program = _load(self._path, self._backend, self._devices)
        return program if all(hosts.from_every_host(program is not None)) else None

    def store(self, program: jax.stages.Compiled) -> None:
        if self._path is None:
            return
        with contextlib.suppress(ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
            saved = self._backend.kernels_of(program), *serialize_executable.serialize(program)
            _Writer(written := io.BytesIO()).dump(saved)
            cache.store(self._path, zlib.compress(written.getvalue(), level=1), DISK_BYTES)


def _load(path: Path, backend: Backend, devices: list[Any]) -> jax.stages.Compiled | None:
    if content := cache.fetch(path):
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # As after a change of driver.
            kernels, code, inputs, outputs = _Reader(io.BytesIO(zlib.decompress(content))).load()
            backend.load_kernels(kernels)
            return serialize_executable.deserialize_and_load(
                code, inputs, outputs, execution_devices=devices
            )
    return None


def _path(key: Hashable, device: Any) -> Path | None:
    """None for a program with a user's own code in it."""
    described = io.BytesIO()
    writer = _KeyWriter(described)
    writer.fast = True  # Equal keys then give equal bytes, whichever of their parts are shared.
    try:
        writer.dump(key)
    except (pickle.PicklingError, AttributeError, TypeError):
        return None
    settings = sorted(jax.config.values.items()), host.speed_switches()
    hardware = device.device_kind, device.client.platform_version, jax.process_index()
    described.write(
        repr((cache.code_version(), settings, hardware, sorted(host.cpu_features()))).encode()
    )
    return cache.folder("programs") / hashlib.sha256(described.getvalue()).hexdigest()
