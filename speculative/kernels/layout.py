"""Where arrays lie on a (data, model) mesh of devices."""

import dataclasses
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import ArrayLike

_Arrays = TypeVar("_Arrays")  # An array, or a pytree of them.


@dataclasses.dataclass(frozen=True)
class Layout:
    """The logical axis `batch` is split over `data`, and those in `split` over `model`."""

    mesh: Mesh
    split: frozenset[str] = frozenset()

    def sharding(self, *axes: str) -> NamedSharding:
        """For an array whose leading axes have these logical names."""
        over = ("data" if a == "batch" else "model" if a in self.split else None for a in axes)
        return NamedSharding(self.mesh, PartitionSpec(*over))

    def constrain(self, arrays: _Arrays, *axes: str) -> _Arrays:
        return jax.lax.with_sharding_constraint(arrays, self.sharding(*axes))

    def replicate(self, tree: _Arrays) -> _Arrays:
        """Copies to every device the leaves that are not on the mesh yet."""

        def copied(leaf: ArrayLike) -> jax.Array:
            array = np.asarray(leaf)
            return jax.make_array_from_callback(array.shape, self.sharding(), array.__getitem__)

        return jax.tree.map(lambda leaf: leaf if _is_placed(leaf) else copied(leaf), tree)

    def abstract(self, tree: _Arrays) -> _Arrays:
        """What `replicate` would give, as shapes: it works for devices that are not there."""

        def shaped(leaf: ArrayLike) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype)
            return jax.ShapeDtypeStruct(np.shape(leaf), dtype, sharding=self.sharding())

        return jax.tree.map(lambda leaf: leaf if _is_placed(leaf) else shaped(leaf), tree)


def _is_placed(leaf: object) -> bool:
    """A tracer is placed by the program that it belongs to."""
    return isinstance(leaf, jax.core.Tracer) or isinstance(
        getattr(leaf, "sharding", None), NamedSharding
    )


def to_host(tree: _Arrays) -> _Arrays:
    """Whole NumPy copies, in every process. A view would keep its buffer from being donated."""
    if not all(leaf.is_fully_addressable for leaf in jax.tree.leaves(tree)):
        tree = multihost_utils.process_allgather(tree, tiled=True)
    return jax.tree.map(np.array, tree)


def wait_for_other_hosts() -> None:
    """Call it before starting a clock, or another host's compilation counts as this one's work."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("start of a timed program")
