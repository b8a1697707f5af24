"""A model's weights as a flat dictionary, by the names of transformers' `state_dict`."""

import dataclasses
import difflib
import re
from collections.abc import Iterable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from speculative import kernels
from speculative.errors import Error, excerpt
from speculative.formats.tensors import Index
from speculative.loading.huggingface import is_never_read
from speculative.models.config import ModelConfig
from speculative.models.layers import as_float32
from speculative.models.model import LoadedModel
from speculative.models.parameters import OUTPUT, Table

Arrays = Mapping[str, np.ndarray | jax.Array]

# What transformers' classes, and PyTorch's wrappers around them, put before a name.
_WRAPPERS = re.compile(r"^((module|_orig_mod|base_model|model|transformer|language_model)\.)+")


@dataclasses.dataclass(frozen=True)
class GivenArray:
    """A user's array, which as a `Tensor` reads in the layout of the model's own table."""

    name: str  # As the user spelt it.
    array: np.ndarray | jax.Array
    transposed: bool = False
    offset: float = 0.0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape[::-1] if self.transposed else self.array.shape

    def read(self, index: Index = ()) -> np.ndarray:
        """On a CPU, a JAX array is not copied."""
        array = np.asarray(self.array)
        array = (array.T if self.transposed else array)[index]
        return array.astype(np.float32) + self.offset if self.offset else array

    def flipped(self) -> Self:
        return dataclasses.replace(self, transposed=not self.transposed)

    def equals(self, other: Self) -> bool:
        is_aligned = self.transposed == other.transposed
        if self.array is other.array and is_aligned and self.offset == other.offset:
            return True
        if self._is_on_host and other._is_on_host:
            is_equal = np.array_equal(self.read(), other.read())
        else:
            aligned = other.array if is_aligned else other.array.T
            is_equal = bool(jnp.array_equal(self.array + self.offset, aligned + other.offset))
        if not is_equal:  # A NaN differs from itself, and is then the real cause.
            self.require_finite()
            other.require_finite()
        return is_equal

    def require_finite(self) -> None:
        is_finite = np.isfinite if self._is_on_host else _is_finite_on_device
        if not is_finite(self.array).all():
            raise self.not_finite()

    def not_finite(self) -> Error:
        return Error(
            f"{self.name} holds a NaN or an infinity; give finite weights, such as those of an "
            "earlier step."
        )

    @property
    def _is_on_host(self) -> bool:
        if isinstance(self.array, np.ndarray):
            return True
        first, *others = self.array.devices()
        return first.platform == "cpu" and not others


@jax.jit
def _is_finite_on_device(array: jax.Array) -> jax.Array:
    return jnp.isfinite(array).all()


def of_model(model: LoadedModel, ties_output: bool) -> dict[str, jax.Array]:
    """Float32 copies. A tied weight comes once, as `save_pretrained` writes it."""
    config = model.config
    arrays = {}
    for name, parameter in config.parameters.items():
        if parameter.stored and not (name == OUTPUT and ties_output):
            array = as_float32(kernels.float_array(model.params[name]))
            array = array - parameter.offset if parameter.offset else array
            # A copy, since a training step may donate it.
            copy = array.T if parameter.transposed else jnp.copy(array)
            arrays[config.state_dict_name(parameter)] = copy
    return arrays


def match(config: ModelConfig, params: Arrays) -> dict[str, GivenArray]:
    """The arrays by the names of the model's table, after checking their names and shapes."""
    if not isinstance(params, Mapping):
        raise Error(
            f"params is a {type(params).__name__}; give a flat dictionary of arrays, as "
            "Generator.params does."
        )
    table = config.parameters
    by_stored = {stored: name for name, parameter in table.items() for stored in parameter.stored}
    matched: dict[str, GivenArray] = {}
    unknown = []
    for key, array in params.items():
        if key in table:
            name = key
            given = GivenArray(key, array)
        elif name := by_stored.get(_WRAPPERS.sub("", str(key)), ""):
            given = GivenArray(key, array, table[name].transposed, table[name].offset)
        else:
            unknown.append(str(key))
            continue
        given = _checked(given, table[name].shape)
        require_equal(matched.setdefault(name, given), given)
    # A whole state_dict also holds what transformers computes or never reads.
    is_whole = not missing(table, matched)
    if strays := [key for key in unknown if not (is_whole and is_never_read(key))]:
        stray = next((key for key in strays if not is_never_read(key)), strays[0])
        raise _unknown_name(config, stray)
    return matched


def missing(table: Table, names: Iterable[str]) -> list[str]:
    """The parameters that are not among these, and that nothing can stand in for."""
    given = set(names)
    return [name for name, p in table.items() if not (name in given or p.tied or p.default)]


def require_equal(first: GivenArray, second: GivenArray) -> None:
    if not first.equals(second):
        raise Error(
            f"{first.name} and {second.name} are one weight in this model, but they differ; give "
            "only one of them."
        )


def _checked(given: GivenArray, shape: tuple[int, ...]) -> GivenArray:
    name = given.name
    array = given.array
    if isinstance(array, jax.core.Tracer):
        raise Error(f"{name} is traced; give the weights outside jit, or use with_params there.")
    if not isinstance(array, np.ndarray | jax.Array):
        raise Error(
            f"{name} is a {type(array).__name__}; give a JAX or NumPy array, such as a PyTorch "
            "tensor's detach().float().cpu().numpy()."
        )
    if isinstance(array, jax.Array) and array.is_deleted():
        raise Error(f"{name} has been deleted or donated; give the array that replaced it.")
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise Error(f"{name} has the type {array.dtype}; give floats, even for an int8 target.")
    if given.shape != shape:
        wanted = shape[::-1] if given.transposed else shape
        raise Error(f"{name} has the shape {array.shape}; it must be {wanted}.")
    if array.dtype.itemsize <= 4:
        return given
    with np.errstate(over="ignore"):  # What overflows is then refused as an infinity.
        return dataclasses.replace(given, array=array.astype(np.float32))


def _unknown_name(config: ModelConfig, key: str) -> Error:
    table = config.parameters
    known = [
        *table,
        *(config.state_dict_name(parameter) for parameter in table.values() if parameter.stored),
    ]
    close = difflib.get_close_matches(key, known, n=1)
    remedy = f"did you mean {close[0]}?" if close else "use the flat names of Generator.params."
    return Error(f"The model has no weights named {excerpt(key)}; {remedy}")
