"""Validates a user's own model, processor or verifier, naming the method and shape at fault."""

from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, PyTree

from speculative.decoding.processors import History, Logits, Processor
from speculative.decoding.protocols import Inputs, Model, Tree, Verdict, Verifier
from speculative.decoding.snapshots import snapshot
from speculative.errors import Error

T = TypeVar("T")


@jax.tree_util.register_static
class _Constant:
    """An object that is not a pytree. Its arrays become constants of the program."""

    def __init__(self, wrapped: object) -> None:
        self.wrapped = wrapped
        self.snapshot = snapshot(wrapped)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)

    def __call__(self, *arguments: object) -> Any:
        return cast(Callable, self.wrapped)(*arguments)

    def __hash__(self) -> int:
        return id(self.wrapped)

    def __eq__(self, other: object) -> bool:
        is_same = isinstance(other, _Constant) and other.wrapped is self.wrapped
        return is_same and cast(_Constant, other).snapshot == self.snapshot


def refreshed(tree: T) -> T:
    """Snapshots each constant again, so that a changed object gets a new program."""

    def is_constant(node: object) -> bool:
        return isinstance(node, _Constant)

    return jax.tree.map(
        lambda node: _Constant(node.wrapped) if is_constant(node) else node,
        tree,
        is_leaf=is_constant,
    )


def as_pytree(given: T) -> T:
    return cast(T, _Constant(given)) if jax.tree_util.all_leaves([given]) else given


def shape_of(array: object) -> tuple[int, ...]:
    return tuple(getattr(array, "shape", ())) or (0,)


def require_instance(option: str, given: object) -> None:
    if isinstance(given, type):
        name = given.__name__
        raise Error(f"{option} is the class {name}; pass an instance (in gin, @{name}()).")


def require_shape(who: str, what: str, array: object, wanted: tuple[int, ...]) -> None:
    if array is None or isinstance(array, tuple | list | dict):
        raise Error(f"{who} gave a {type(array).__name__} for {what}; give an array {wanted}.")
    if (shape := jnp.shape(array)) != wanted:  # type: ignore[arg-type]
        raise Error(f"{who} gave {what} the shape {shape}; it must be {wanted}.")


def require_rows(who: str, what: str, tree: PyTree, batch: int) -> None:
    for array in jax.tree.leaves(tree):
        require_shape(who, what, array, (batch, *jnp.shape(array)[1:]))


def require_alike(who: str, what: str, new: PyTree, old: PyTree) -> None:
    """The state that a loop carries must keep its structure, shapes and types."""
    before, after = (jax.tree.map(lambda a: jax.typeof(a).str_short(), t) for t in (old, new))
    if after != before:
        raise Error(f"{who} returned the {what} {after}; it must be like the one given, {before}.")


def checked_inputs(inputs: Inputs) -> Inputs:
    if not isinstance(inputs, Inputs):
        raise Error(
            "inputs must be speculative.Inputs(source, source_length, prefix, prefix_length)."
        )
    inputs = Inputs(*(jnp.asarray(array, jnp.int32) for array in inputs))
    if inputs.prefix.ndim != 2 or not inputs.prefix.shape[1]:
        raise Error(
            f"Inputs.prefix has the shape {inputs.prefix.shape}; it must be (batch, n ≥ 1)."
        )
    batch = len(inputs.prefix)
    require_shape(
        "The caller", "Inputs.source", inputs.source, (batch, shape_of(inputs.source)[-1])
    )
    for name in ("source_length", "prefix_length"):
        require_shape("The caller", f"Inputs.{name}", getattr(inputs, name), (batch,))
    return inputs


class CheckedProcessor(struct.PyTreeNode):
    processor: Processor

    @classmethod
    def adopt(cls, processor: Processor) -> Self:
        require_instance("A processor", processor)
        return cls(as_pytree(processor))

    def __call__(self, history: History, logits: Logits) -> Logits:
        processed = self.processor(history, logits)
        require_shape("A processor", "its logits", processed, logits.shape)
        return processed.astype(logits.dtype)


class CheckedVerifier(_Constant):
    def __init__(self, verifier: Verifier) -> None:
        require_instance("verifier", verifier)
        super().__init__(verifier)

    def __call__(self, *arguments: Any) -> Verdict:
        verdict = super().__call__(*arguments)
        vocab = arguments[1].shape[-1]
        if not (isinstance(verdict, tuple) and len(verdict) == 2):
            raise Error(f"The verifier must return (accepted, weights), shaped () and ({vocab},).")
        require_shape("The verifier", "the number accepted", verdict[0], ())
        require_shape("The verifier", "the next token's weights", verdict[1], (vocab,))
        return verdict


_SIGNATURES = {
    "vocab_size": "the number of its logits",
    "prefill": "prefill(inputs, capacity), which gives a cache",
    "score": "score(cache, tokens, position, count), which gives logits[batch, n, vocab] and it",
    "keep": "keep(cache, slots, position, count), which trees and beams need",
    "hidden_states": "hidden_states(cache), which gives [batch, capacity, embed]",
    "encoder_output": "encoder_output(cache), which gives [batch, source, embed] or None",
    "layer_states": "layer_states(cache, layers), which gives a [batch, capacity, embed] for each",
    "embed": "embed(tokens), which gives [..., embed]",
    "logits": "logits(hidden), which gives [..., vocab]",
}


class CheckedModel(struct.PyTreeNode):
    """Checks a user's model, and supplies `max_positions` and `last_only` if it lacks them."""

    model: Model

    @classmethod
    def adopt(cls, model: Model) -> Self:
        require_instance("A model", model)
        checked = cls(as_pytree(model))
        for name in ("vocab_size", "prefill", "score"):
            checked.member(name)
        return checked

    def member(self, name: str) -> Any:
        if not hasattr(self.model, name):
            raise Error(f"The model has no {name}; give it {_SIGNATURES[name]}.")
        return getattr(self.model, name)

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size

    @property
    def max_positions(self) -> int:
        return getattr(self.model, "max_positions", 2**31 - 1)

    def prefill(self, inputs: Inputs, capacity: int) -> PyTree:
        cache = self.model.prefill(inputs, capacity)
        require_rows("The model's prefill", "its cache", cache, len(inputs.prefix))
        return cache

    def score(
        self,
        cache: PyTree,
        tokens: Array,
        position: Array,
        count: Array,
        last_only: bool = False,
        tree: Tree | None = None,
    ) -> tuple[Array, PyTree]:
        if tree is not None:
            self.member("keep")
        extra = {} if tree is None else {"tree": tree}
        answer = self.model.score(cache, tokens, position, count, **extra)  # type: ignore[arg-type]
        who = "The model's score"
        shape = (*tokens.shape, self.vocab_size)
        if not (isinstance(answer, tuple) and len(answer) == 2):
            raise Error(f"{who} must return (logits, cache), with logits of the shape {shape}.")
        logits, new_cache = answer
        require_shape(who, "its logits", logits, shape)
        require_alike(who, "cache", new_cache, cache)
        if last_only:
            logits = jnp.take_along_axis(logits, jnp.maximum(count - 1, 0)[:, None, None], 1)
        return logits, new_cache

    def keep(self, cache: PyTree, slots: Array, position: Array, count: Array) -> PyTree:
        return self.member("keep")(cache, slots, position, count)

    def hidden_states(self, cache: PyTree) -> Array:
        return self.member("hidden_states")(cache)

    def layer_states(self, cache: PyTree, layers: tuple[int, ...]) -> tuple[Array, ...]:
        return self.member("layer_states")(cache, layers)

    def embed(self, tokens: Array) -> Array:
        return self.member("embed")(tokens)

    def logits(self, hidden: Array) -> Array:
        return self.member("logits")(hidden)

    def encoder_output(self, cache: PyTree) -> Array | None:
        return getattr(self.model, "encoder_output", lambda cache: None)(cache)
