"""How arrays are sharded over a (data, model) mesh of devices."""

import dataclasses
import functools
import pickle
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import ArrayLike

_Arrays = TypeVar("_Arrays")  # An array, or a pytree of them.


@dataclasses.dataclass(frozen=True)
class Partitioner:
    """The logical axis `batch` is split over `data`, and those in `split` over `model`."""

    mesh: Mesh
    split: frozenset[str] = frozenset()

    def sharding(self, *axes: str) -> NamedSharding:
        """For an array whose leading axes have these logical names."""
        over = ("data" if a == "batch" else "model" if a in self.split else None for a in axes)
        return NamedSharding(self.mesh, PartitionSpec(*over))

    def constrain(self, arrays: _Arrays, *axes: str) -> _Arrays:
        """Shards arrays, or their shapes, by these logical axes."""
        sharding = self.sharding(*axes)

        def constrained(array: Any) -> Any:
            if isinstance(array, jax.ShapeDtypeStruct):
                return array.update(sharding=sharding)
            return jax.lax.with_sharding_constraint(array, sharding)

        return jax.tree.map(constrained, arrays)

    def replicate(self, tree: _Arrays) -> _Arrays:
        """Copies to every device the leaves that are not on the mesh yet."""
        if self.mesh.devices.flat[0] not in jax.devices():  # A plan's devices hold nothing.
            return self.abstract(tree)

        def copied(leaf: ArrayLike) -> jax.Array:
            array = np.asarray(leaf)
            return jax.make_array_from_callback(array.shape, self.sharding(), array.__getitem__)

        return jax.tree.map(lambda leaf: leaf if _is_placed(leaf) else copied(leaf), tree)

    def abstract(self, tree: _Arrays) -> _Arrays:
        """What `replicate` would give, as shapes: for compiling without the devices."""

        def shaped(leaf: ArrayLike) -> jax.ShapeDtypeStruct:
            if isinstance(leaf, jax.ShapeDtypeStruct):
                return self.constrain(leaf)
            dtype = jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype)
            return jax.ShapeDtypeStruct(np.shape(leaf), dtype, sharding=self.sharding())

        return jax.tree.map(lambda leaf: leaf if _is_placed(leaf) else shaped(leaf), tree)


def _is_placed(leaf: object) -> bool:
    """A tracer is placed by the program that it belongs to."""
    return isinstance(leaf, jax.core.Tracer) or isinstance(
        getattr(leaf, "sharding", None), NamedSharding
    )


def to_host(tree: _Arrays) -> _Arrays:
    """Whole NumPy copies, in every process. A view would keep its buffer from being donated.

    The arrays of an accelerator or a mesh are joined first, so that they take one transfer.
    """
    sharding = jax.tree.leaves(tree)[0].sharding
    if len(sharding.device_set) == 1 and next(iter(sharding.device_set)).platform == "cpu":
        return jax.tree.map(np.array, tree)
    is_on_mesh = isinstance(sharding, NamedSharding)
    words = _join(tree, Partitioner(sharding.mesh) if is_on_mesh else None)
    return split_words(np.asarray(words), tree)


def join_words(tree: object) -> jax.Array:
    """The 32-bit words of all the arrays. A boolean takes a word."""
    widened = (a.astype(np.uint32) if a.dtype == bool else a for a in jax.tree.leaves(tree))
    return jnp.concatenate([jax.lax.bitcast_convert_type(a, np.uint32).ravel() for a in widened])


def split_words(words: np.ndarray, like: _Arrays) -> _Arrays:
    """The inverse of `join_words`, on the host."""
    start = 0

    def copy(array: Any) -> np.ndarray:
        nonlocal start
        dtype = np.dtype(np.uint32 if array.dtype == bool else array.dtype)
        own = words[start : start + array.size * dtype.itemsize // words.itemsize]
        start += len(own)
        return own.view(dtype).astype(array.dtype).reshape(array.shape)

    return jax.tree.map(copy, like)


@functools.partial(jax.jit, static_argnums=1)
def _join(tree: object, partitioner: Partitioner | None) -> jax.Array:
    """`join_words`, with the result on every device."""
    words = join_words(tree)
    return partitioner.constrain(words) if partitioner else words


def from_first_host(value: _Arrays) -> _Arrays:
    """Process 0's value in every process, so that all hosts decide alike."""
    if jax.process_count() == 1:
        return value
    own = np.frombuffer(pickle.dumps(value), np.uint8)
    size = int(multihost_utils.broadcast_one_to_all(np.int32(own.size)))
    padded = np.resize(own, 1 << size.bit_length())  # Padding keeps the compiled sizes few.
    return pickle.loads(np.uint8(multihost_utils.broadcast_one_to_all(padded)).tobytes()[:size])


def wait_for_other_hosts() -> None:
    """Call it before starting a clock, or another host's compilation counts as this one's work."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("start of a timed program")
