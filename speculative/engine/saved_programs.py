"""Keeps compiled programs on disk. Unlike JAX's own cache, a hit here saves the tracing too."""

import contextlib
import hashlib
import io
import pickle
import types
import zlib
from collections.abc import Callable, Hashable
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


def load_or_build(
    key: Hashable, backend: Backend, build: Callable[[], jax.stages.Compiled]
) -> jax.stages.Compiled:
    partitioner = backend.partitioner
    devices = list(partitioner.mesh.devices.flat) if partitioner else jax.local_devices()[:1]
    path = _path(key, devices[0]) if devices[0] in jax.devices() else None
    if path is None:
        return build()
    program = _load(path, backend, devices)
    # GPU hosts share out the tuning of a program's kernels, so either all compile it or none does.
    if all(hosts.from_every_host(program is not None)) and program is not None:
        return program
    program = build()
    with contextlib.suppress(ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
        saved = backend.kernels_of(program), *serialize_executable.serialize(program)
        _Writer(written := io.BytesIO()).dump(saved)
        cache.store(path, zlib.compress(written.getvalue(), level=1), DISK_BYTES)
    return program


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
