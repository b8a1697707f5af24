"""Tells apart the arguments that need different programs, without walking a model's weights."""

import dataclasses
import weakref
from collections.abc import Hashable

import jax
from jaxtyping import PyTree

from speculative.models.model import LoadedModel


@dataclasses.dataclass(frozen=True, eq=False)
class _ModelSignature:
    """Models of equal shapes share one object, so that its identity is all that is compared."""

    content: Hashable


_by_content: weakref.WeakValueDictionary[Hashable, _ModelSignature] = weakref.WeakValueDictionary()
_by_model: weakref.WeakKeyDictionary[LoadedModel, _ModelSignature] = weakref.WeakKeyDictionary()


def is_model(node: object) -> bool:
    return isinstance(node, LoadedModel)


def signature(arguments: PyTree) -> Hashable:
    leaves, structure = jax.tree.flatten(arguments, is_model)
    return structure, tuple([_of_model(leaf) if is_model(leaf) else _type(leaf) for leaf in leaves])


def _of_model(model: LoadedModel) -> _ModelSignature:
    if (found := _by_model.get(model)) is None:
        arrays, structure = jax.tree.flatten(model)
        content = structure, tuple(map(_type, arrays))
        found = _by_model[model] = _by_content.setdefault(content, _ModelSignature(content))
    return found


def _type(leaf: object) -> tuple:
    return getattr(leaf, "shape", ()), getattr(leaf, "dtype", type(leaf))
