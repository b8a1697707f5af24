"""Arrays that stay in their checkpoint until they are read."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Protocol, TypeAlias

import numpy as np

Index: TypeAlias = tuple[slice, ...]  # A slice for each axis, or none for the whole array.

_SAMPLED_ROWS = 256


class Tensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    def read(self, index: Index = ()) -> np.ndarray:
        """The indexed part, in the stored dtype. The array may be mapped from its file."""


@dataclasses.dataclass(frozen=True)
class LazyTensor:
    shape: tuple[int, ...]
    reader: Callable[[Index], np.ndarray]

    def read(self, index: Index = ()) -> np.ndarray:
        return self.reader(index or (slice(None),) * len(self.shape))


def in_memory(array: np.ndarray) -> Tensor:
    return LazyTensor(array.shape, array.__getitem__)


def transposed(matrix: Tensor) -> Tensor:
    return LazyTensor(matrix.shape[::-1], lambda index: matrix.read(index[::-1]).T)


def shifted(tensor: Tensor, offset: float) -> Tensor:
    """Adds the offset in float32, since a narrower sum would round."""
    return LazyTensor(tensor.shape, lambda index: tensor.read(index).astype(np.float32) + offset)


class NamedTensors:
    """Finds a tensor by the end of its name, since wrappers add prefixes such as `module.`."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._ending_in = collections.defaultdict(list)
        for name in tensors:
            parts = name.split(".")
            for start in range(len(parts)):
                self._ending_in[".".join(parts[start:])].append(name)

    def full_name(self, name: str) -> str | None:
        """Raises ValueError if several tensors end in `name`."""
        matches = [name] if name in self._tensors else self._ending_in.get(name, [])
        if len(matches) > 1:
            raise ValueError(f"it has both {matches[0]} and {matches[1]}")
        return matches[0] if matches else None

    def get(self, name: str) -> Tensor | None:
        full_name = self.full_name(name)
        return None if full_name is None else self._tensors[full_name]

    def other_than(self, names: Iterable[str]) -> set[str]:
        """The full names of the tensors that none of these names finds."""
        return set(self._tensors).difference(map(self.full_name, names))


def are_copies(first: Tensor, second: Tensor) -> bool:
    """Compares a sample of rows, since matrices that were trained apart differ in every row."""
    step = max(1, first.shape[0] // _SAMPLED_ROWS)
    rows = slice(None, None, step), *(slice(None) for _ in first.shape[1:])
    return first.shape == second.shape and np.array_equal(first.read(rows), second.read(rows))
