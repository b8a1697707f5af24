"""A family's table of parameters: each one's shape, sharding axes and checkpoint name."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from speculative.kernels import Backend

EMBEDDING, OUTPUT = "token_embedder/embedding", "decoder/logits_dense/kernel"


@dataclasses.dataclass(frozen=True)
class Parameter:
    kind: Literal["matrix", "embedding", "vector"]  # Vectors are tiny, and stay float32.
    shape: tuple[int, ...]
    axes: tuple[str, ...]  # Logical names, which `Layout` maps to a mesh.
    stored: tuple[str, ...]  # Its name in Hugging Face's files, and those of any copies.
    transposed: bool = False  # In those files.
    in_step: bool = True  # False for what only reads the source.
    tied: bool = False  # The embedding stands in if the files lack it.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_step_matrix(self) -> bool:
        """Whether every decoder step reads all of it."""
        return self.kind == "matrix" and self.in_step


Table: TypeAlias = dict[str, Parameter]
# By the table's names: a `kernels.Matrix` for each matrix, and otherwise an array.
Params: TypeAlias = Mapping[str, Any]


def matrix(stored: str, *, transposed: bool = True, **sizes: int) -> Parameter:
    """An [in, out] matrix, as in `matrix("up_proj.weight", embed=512, mlp=2048)`."""
    return Parameter("matrix", tuple(sizes.values()), tuple(sizes), (stored,), transposed)


def embedding(*stored: str, **sizes: int) -> Parameter:
    return Parameter("embedding", tuple(sizes.values()), tuple(sizes), stored)


def vector(stored: str, *, transposed: bool = False, **sizes: int) -> Parameter:
    return Parameter("vector", tuple(sizes.values()), tuple(sizes), (stored,), transposed)


def output_matrix(embed: int, vocab: int, tied: bool) -> Parameter:
    """A tied model holds it too, as the embedding transposed: products need [in, out]."""
    return dataclasses.replace(matrix("lm_head.weight", embed=embed, vocab=vocab), tied=tied)


def biases(table: Table, *names: str) -> Table:
    """A bias for the output of each of these matrices or norms."""
    added = {}
    for name in names:
        weight = table[name]
        stored = weight.stored[0].removesuffix("weight") + "bias"
        bias = Parameter("vector", weight.shape[-1:], weight.axes[-1:], (stored,))
        added[f"{name.rpartition('/')[0]}/bias"] = bias
    return added


def nested(prefix: str, stored_prefix: str, table: Table) -> Table:
    return {
        prefix + name: dataclasses.replace(p, stored=tuple(stored_prefix + s for s in p.stored))
        for name, p in table.items()
    }


def stacked(prefix: str, stored_prefix: str, count: int, layer: Table) -> Table:
    """`layer`, `count` times. One matrix's layers are listed, and so read, together: a scanned
    T5X checkpoint has them in the same chunks."""
    table: Table = {}
    for name, parameter in layer.items():
        for i in range(count):
            table |= nested(f"{prefix}layers_{i}/", f"{stored_prefix}{i}.", {name: parameter})
    return table


def outside_step(table: Table) -> Table:
    return {name: dataclasses.replace(p, in_step=False) for name, p in table.items()}


def under(params: Params, prefix: str) -> Params:
    """Those whose names start with `prefix`, without it."""
    return {name[len(prefix) :]: value for name, value in params.items() if name.startswith(prefix)}


def quantized_bits(name: str, bits: int, backend: Backend) -> int:
    """For a matrix of a model that is quantized to `bits`, and should stay close to itself.

    Integer products round their input too, and the output matrix's has outliers a hundred times
    its median. Twice the bits there take two thirds off the error in Flan-T5-large's logits.
    """
    return 2 * bits if name == OUTPUT and backend.native else bits
