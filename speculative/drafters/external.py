"""Takes in a drafter that was written outside the package."""

from typing import Any

import jax

from speculative.decoding.protocols import Context, Drafter, Inputs, Proposal
from speculative.errors import Error


@jax.tree_util.register_pytree_node_class
class ExternalDrafter:
    """Lets a plain object cross `jax.jit`, and names what is wrong with a faulty one."""

    def __init__(self, drafter: Drafter) -> None:
        self._drafter = drafter

    @classmethod
    def adopt(cls, drafter: Any) -> "ExternalDrafter":
        if isinstance(drafter, type):
            raise Error(
                f"draft is the class {drafter.__name__}; pass an instance "
                f"(in gin, @{drafter.__name__}())."
            )
        if not all(callable(getattr(drafter, name, None)) for name in ("init", "propose")):
            raise Error(f"draft is {drafter!r}; give a name, or an object with init and propose.")
        is_plain = jax.tree_util.all_leaves([drafter])
        return cls(_Constant(drafter) if is_plain else drafter)

    def tree_flatten(self) -> tuple[tuple[Drafter], None]:
        return (self._drafter,), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Drafter]) -> "ExternalDrafter":
        return cls(*children)

    @property
    def cost(self) -> float:
        return float(getattr(self._drafter, "cost", 0.0))

    def init(self, inputs: Inputs, capacity: int) -> Any:
        state = self._drafter.init(inputs, capacity)
        for array in jax.tree.leaves(state):
            _check_shape("init's state", array, (len(inputs.prefix), *jax.numpy.shape(array)[1:]))
        return state

    def propose(self, state: Any, context: Context) -> tuple[Proposal, Any]:
        answer = self._drafter.propose(state, context)
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[0], Proposal)):
            raise Error("The drafter's propose must return (speculative.Proposal(...), state).")
        block = (len(context.length), context.gamma)
        shapes = (block, block[:1], (*block, context.vocab_size), block)
        for (name, array), shape in zip(vars(answer[0]).items(), shapes, strict=True):
            if array is not None:
                _check_shape(f"Proposal.{name}", array, shape)
        return answer


@jax.tree_util.register_static
class _Constant:
    """An object that is not a pytree. Its arrays become constants of the program."""

    def __init__(self, drafter: Drafter) -> None:
        self.init, self.propose = drafter.init, drafter.propose
        self.cost = getattr(drafter, "cost", 0.0)


def _check_shape(name: str, array: Any, wanted: tuple[int, ...]) -> None:
    if (shape := jax.numpy.shape(array)) != wanted:
        raise Error(f"The drafter gave {name} the shape {shape}; it must be {wanted}.")
