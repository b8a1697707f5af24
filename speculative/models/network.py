"""A model with its weights, as the loop sees it."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct, traverse_util
from jaxtyping import Array

from speculative.decoding.protocols import Inputs
from speculative.kernels import Backend, Span
from speculative.models.gpt2 import Gpt2, Gpt2Config
from speculative.models.t5 import T5, T5Config

Config = T5Config | Gpt2Config


def _module(config: Config, backend: Backend) -> T5 | Gpt2:
    return T5(config, backend) if isinstance(config, T5Config) else Gpt2(config, backend)


class Network(struct.PyTreeNode):
    """Meets `decoding.protocols.Model`."""

    params: Any
    config: Config = struct.field(pytree_node=False)
    backend: Backend = struct.field(pytree_node=False)

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def max_positions(self) -> int:
        return self.config.max_positions

    def prefill(self, inputs: Inputs, capacity: int) -> Any:
        return self._apply("prefill", inputs, capacity)

    def score(
        self, state: Any, tokens: Array, position: Array, count: Array, last_only: bool = False
    ) -> tuple[Array, Any]:
        return self._apply("score", state, tokens, Span(position, count), last_only)

    def step_matrices(self) -> list[Array]:
        """The stored matrices that every decoder step reads."""
        once = ("encoder/", "encoder_decoder_attention/key", "encoder_decoder_attention/value")
        return [
            jax.tree.leaves(weights)[0]
            for name, weights in traverse_util.flatten_dict(self.params, sep="/").items()
            if name.endswith("kernel") and not any(part in name for part in once)
        ]

    def step_bytes(self) -> int:
        return sum(matrix.size * matrix.dtype.itemsize for matrix in self.step_matrices())

    def _apply(self, method: str, *arguments: Any) -> Any:
        module = _module(self.config, self.backend)
        return module.apply({"params": self.params}, *arguments, method=method)


def parameter_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Every parameter's name and shape. Only one layer of each stack is traced, for speed."""
    depths = {k: v for k, v in vars(config).items() if k.endswith("_layers")}
    shallow: dict[str, Any] = dict.fromkeys(depths, 1)
    module = _module(dataclasses.replace(config, **shallow), Backend())

    def touch_all(module: T5 | Gpt2) -> None:
        tokens, one = jnp.zeros((1, 1), jnp.int32), jnp.ones(1, jnp.int32)
        state: Any = module.prefill(Inputs(tokens, one, tokens, one), 1)
        module.score(state, tokens, Span(one - 1, one), False)

    declared = jax.eval_shape(lambda: module.init(jax.random.key(0), method=touch_all))["params"]
    shapes = {}
    for name, weights in traverse_util.flatten_dict(declared, sep="/").items():
        stack = "encoder_layers" if name.startswith("encoder/") else "decoder_layers"
        for layer in range(depths[stack]):
            shapes[name.replace("layers_0", f"layers_{layer}")] = weights.value.shape
    return shapes
