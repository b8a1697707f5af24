"""Chooses the kernels and the mesh for a pair of models, and refuses a pair that cannot fit."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AxisType, Mesh

from speculative.errors import Error
from speculative.hardware import gpus, host
from speculative.kernels import Backend, Partitioner, choose_backend
from speculative.loading import hosts, kernel_check, sharding
from speculative.loading.checkpoint import Checkpoint
from speculative.models.config import ModelConfig
from speculative.options import DEFAULT_LOADING, LoadOptions

# By default the weights may take this share of a device's memory. Caches and activations need the
# rest.
_WEIGHTS_SHARE = 0.75
_REMEDIES = {"float32": "dtype bfloat16", "bfloat16": "dtype int8", "int8": "more devices"}


class Devices(NamedTuple):
    all: Sequence[Any]
    memory: float  # The bytes of one device.
    present: bool = True

    @classmethod
    def of_this_job(cls) -> "Devices":
        stats = jax.local_devices()[0].memory_stats() or {}
        shared = host.memory_bytes() / jax.local_device_count()
        # Hosts of unlike memory must still choose the same mesh.
        return cls(jax.devices(), min(hosts.from_every_host(stats.get("bytes_limit", shared))))


def free_bytes() -> float:
    """A device's free memory. Hosts must agree on it, since it decides the default draft."""
    stats = jax.local_devices()[0].memory_stats() or {}
    free = host.free_bytes() / jax.local_device_count()
    if "bytes_limit" in stats:
        free = stats["bytes_limit"] - stats["bytes_in_use"]
    if jax.process_count() == 1:
        return free
    return float(multihost_utils.process_allgather(np.float32(free)).min())


def choose(
    target: ModelConfig,
    drafts: Sequence[ModelConfig],
    devices: Devices,
    loading: LoadOptions = DEFAULT_LOADING,
) -> Backend:
    """The target's back end. By default it is split as far as is faster, or as memory needs."""
    count = len(devices.all)
    device = devices.all[0]
    kernels = loading.kernels
    dtype = loading.dtype
    model_parallel = loading.model_parallel
    divisors = [parts for parts in range(1, count + 1) if count % parts == 0]
    if model_parallel not in (None, *divisors):
        raise Error(
            f"model_parallel is {model_parallel}, which does not divide the {count} "
            f"{device.platform} device(s); set it to one of {', '.join(map(str, divisors))}."
        )
    is_for_one_device = kernels in ("native", "cuda")
    if is_for_one_device and (model_parallel or 1) > 1:
        raise Error(f"kernels={kernels} runs on one device; leave it or model_parallel out.")
    # Of the back ends for one device, only the CUDA kernels can be compiled from shapes alone.
    if is_for_one_device or (count == 1 and (devices.present or device.platform == "gpu")):
        check = functools.partial(_require_usable, target, devices.present)
        unplaced = choose_backend(kernels, dtype, device, check)
        if devices.present:
            return unplaced
    else:
        unplaced = choose_backend("xla", dtype, device)

    for parts in [model_parallel] if model_parallel else divisors:
        shape = (count // parts, parts)
        grid = mesh_utils.create_device_mesh(shape, devices.all, allow_split_physical_axes=True)
        mesh = Mesh(grid, ("data", "model"), axis_types=(AxisType.Auto,) * 2)
        partitioner = Partitioner(mesh, sharding.split_axes(target, parts))
        backend = dataclasses.replace(unplaced, partitioner=partitioner)
        finer = 2 * parts
        gains = count % finer == 0 and "heads" in sharding.split_axes(target, finer)
        gains = gains and sharding.gains_from_split(target, backend.dtype, finer)
        if not gains and weight_bytes(target, drafts, backend) <= _WEIGHTS_SHARE * devices.memory:
            break
    return backend


def _require_usable(target: ModelConfig, has_device: bool, backend: Backend) -> None:
    if cause := target.unsupported_by(backend):
        raise Error(cause)
    if backend.needs_check and has_device:
        kernel_check.require_working(target, backend)


def weight_bytes(target: ModelConfig, drafts: Sequence[ModelConfig], backend: Backend) -> int:
    """The bytes on one device."""
    drafted = (
        sharding.bytes_per_device(draft, sharding.draft_backend(draft, backend), backend.draft_bits)
        for draft in drafts
    )
    return sharding.bytes_per_device(target, backend) + sum(drafted)


def require_room(
    target: Checkpoint, drafts: Sequence[ModelConfig], backend: Backend, devices: Devices
) -> None:
    """Fetches the weights only if the answer depends on whether bfloat16 holds them exactly."""
    needed = weight_bytes(target.config, drafts, backend)
    if needed > devices.memory and backend.narrows_weights and backend.dtype == "float32":
        narrow = weight_bytes(target.config, drafts, dataclasses.replace(backend, dtype="bfloat16"))
        if narrow > devices.memory or target.stored_bits() == 16:
            needed = narrow
    if needed > devices.memory:
        remedy = _REMEDIES[backend.dtype]
        if backend.platform == "gpu":
            remedy += f", or {gpus.MORE_MEMORY}"
        raise Error(
            f"The weights for {target.name} take at least {needed / 1e9:.3g} GB, and a device has "
            f"{devices.memory / 1e9:.3g} GB; use a smaller model, or {remedy}."
        )
