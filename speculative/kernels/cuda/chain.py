"""Joins a function's kernel launches into as few XLA custom calls as their data allows.

Within one call a kernel may start, and fetch its weights, while the previous one still runs. XLA
leaves no such overlap between calls. Models are still written one operation at a time: `chained`
traces them, and replays the trace with its launches held back until XLA needs one of their results.
"""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import mlir
from jaxtyping import Array

from speculative.kernels.cuda import binaries, toolchain
from speculative.kernels.cuda.binaries import Kernel

_T = TypeVar("_T")


class Launch(NamedTuple):
    kernel: Kernel
    is_read_early: tuple[bool, ...]  # Whether the kernel reads each operand before it waits.
    results: tuple[jax.ShapeDtypeStruct, ...]
    in_place: int | None  # The operand that is also the last result.
    # Whether its first result is used up before the same kernel runs again, which may overwrite it.
    has_scratch: bool


def run(launch: Launch, operands: Sequence[Array]) -> list[Array]:
    """Launches a kernel. Outside `chained`, the launch is a custom call of its own."""
    return _launch_p.bind(*operands, launch=launch)


def chained(function: Callable[[], _T]) -> _T:
    closed, shapes = jax.make_jaxpr(function, return_shape=True)()
    replay = _Replay()
    outputs = [replay.as_array(output) for output in replay.evaluate(closed, [])]
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def kernels_in(hlo: str) -> list[Kernel]:
    """The kernels that the custom calls in a program's text launch, in order."""
    chains = re.findall(r'kernel_ids = "([0-9a-f ]+)"', hlo)
    return [binaries.loaded(kernel_id) for ids in chains for kernel_id in ids.split()]


class _Chain:
    """One custom call as it grows. A place is i for its operand i, and ~i for its result i."""

    def __init__(self) -> None:
        self.results: Sequence[Array] = ()  # These exist once it has been emitted.
        self._operands: list[Array] = []
        self._places: dict[int, int] = {}  # The places of read-only operands, by their ids.
        self._shapes: list[jax.ShapeDtypeStruct] = []
        self._aliases: dict[int, int] = {}
        self._scratch: dict[Kernel, int] = {}  # The place of each kernel's scratch result.
        self._kernels: list[Kernel] = []
        self._steps: list[int] = []  # As launcher.cc reads them.

    def add(self, launch: Launch, operands: Sequence["Array | _Pending"]) -> list["_Pending"]:
        kernel = launch.kernel
        places = [self._place(each, i == launch.in_place) for i, each in enumerate(operands)]
        read_early = (
            p for p, is_early in zip(places, launch.is_read_early, strict=True) if is_early
        )
        is_ready = all(place >= 0 for place in read_early)
        starts_early = kernel.card.overlaps_kernels and is_ready and bool(self._steps)

        overwritten: list[int | None] = [None] * len(launch.results)
        if launch.in_place is not None:
            overwritten[-1] = places[launch.in_place]
        if launch.has_scratch:
            overwritten[0] = self._scratch.get(kernel)
        results = list(map(self._result, launch.results, overwritten))
        if launch.has_scratch:
            self._scratch[kernel] = results[0].place
        places += [result.place for result in results]
        self._kernels.append(kernel)
        self._steps += [int(kernel.id, 16), starts_early, len(places), *places]
        return results

    def emit(self) -> None:
        binaries.load(self._kernels)
        target = toolchain.CALL_TARGET
        call = jax.ffi.ffi_call(target, self._shapes, input_output_aliases=self._aliases)
        ids = " ".join(kernel.id for kernel in self._kernels)  # For `kernels_in`.
        self.results = call(*self._operands, steps=np.array(self._steps, np.int64), kernel_ids=ids)

    def _place(self, operand: "Array | _Pending", is_overwritten: bool) -> int:
        """An overwritten operand is never shared, since all layers' empty caches are one array."""
        if isinstance(operand, _Pending):
            return operand.place
        place = len(self._operands)
        if not is_overwritten:
            place = self._places.setdefault(id(operand), place)
        if place == len(self._operands):
            self._operands.append(operand)
        return place

    def _result(self, like: jax.ShapeDtypeStruct, overwritten: int | None) -> "_Pending":
        if overwritten is not None and overwritten < 0:
            return _Pending(self, overwritten, like.shape)
        if overwritten is not None:
            self._aliases[overwritten] = len(self._shapes)
        self._shapes.append(like)
        return _Pending(self, ~(len(self._shapes) - 1), like.shape)


@dataclasses.dataclass(frozen=True)
class _Pending:
    """A result of a chain that may not have been emitted yet."""

    chain: _Chain
    place: int
    shape: tuple[int, ...]


class _Replay:
    def __init__(self) -> None:
        self._chain = _Chain()

    def evaluate(self, closed: core.ClosedJaxpr, inputs: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *inputs], strict=True)
        )

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for equation in jaxpr.eqns:
            outputs = self._apply(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def as_array(self, value: Any) -> Array:
        """A result of the open chain ends that chain."""
        if not isinstance(value, _Pending):
            return value
        if value.chain is self._chain:
            self._chain.emit()
            self._chain = _Chain()
        return value.chain.results[~value.place].reshape(value.shape)

    def _apply(self, equation: Any, operands: list[Any]) -> Sequence[Any]:
        primitive = equation.primitive
        if primitive is _launch_p:
            operands = [each if self._is_open(each) else self.as_array(each) for each in operands]
            return self._chain.add(equation.params["launch"], operands)
        if primitive is core.primitives.jit_p:
            return self.evaluate(equation.params["jaxpr"], operands)
        if primitive is jax.lax.reshape_p and self._is_open(operands[0]):
            assert equation.params["dimensions"] is None  # It would transpose too.
            return [dataclasses.replace(operands[0], shape=equation.outvars[0].aval.shape)]
        parameters = primitive.get_bind_params(equation.params)
        outputs = primitive.bind(*map(self.as_array, operands), **parameters)
        return outputs if primitive.multiple_results else [outputs]

    def _is_open(self, value: Any) -> bool:
        return isinstance(value, _Pending) and value.chain is self._chain


def _launch_alone(*operands: Array, launch: Launch) -> Sequence[Array]:
    chain = _Chain()
    chain.add(launch, operands)
    chain.emit()
    return chain.results


def _result_types(*operands: Any, launch: Launch) -> list[Any]:
    return [jax.core.ShapedArray(like.shape, like.dtype) for like in launch.results]


_launch_p = core.Primitive("launch_kernel")
_launch_p.multiple_results = True
_launch_p.def_impl(_launch_alone)
_launch_p.def_abstract_eval(_result_types)
mlir.register_lowering(_launch_p, mlir.lower_fun(_launch_alone, multiple_results=True))
