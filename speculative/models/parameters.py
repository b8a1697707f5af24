"""A family's table of parameters: each one's shape, sharding axes and checkpoint name."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import numpy as np

from speculative.errors import Error
from speculative.kernels import Backend
from speculative.options.validation import suggestion

EMBEDDING, OUTPUT = "token_embedder/embedding", "decoder/logits_dense/kernel"
# Only some families have these.
SOURCE_EMBEDDING, OUTPUT_BIAS = "source_embedder/embedding", "decoder/logits_dense/bias"
# Only distilled drafts have these. The first gives each id's column of a shortened output matrix.
OUTPUT_COLUMNS = "decoder/logits_dense/columns"
FUSION, FUSION_NORM = "fusion/kernel", "fusion/norm/scale"


@dataclasses.dataclass(frozen=True)
class Parameter:
    kind: Literal["matrix", "embedding", "vector"]  # Vectors are tiny, and stay float32.
    shape: tuple[int, ...]
    axes: tuple[str, ...]  # Logical names, which `Partitioner` maps to a mesh.
    stored: tuple[str, ...]  # Its name in Hugging Face's files, and those of any copies.
    transposed: bool = False  # In those files.
    in_step: bool = True  # False for weights that only the prefill uses.
    tied: bool = False  # The embedding stands in if the files lack it.
    default: Callable[..., np.ndarray] | None = None  # Makes it from its shape, if they lack it.
    offset: float = 0.0  # Added to the stored values.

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
    """A tied model also stores its embedding transposed, since products need [in, out]."""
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


def nested(prefix: str, stored_prefix: str | tuple[str, ...], table: Table) -> Table:
    """With several stored prefixes, a file may use any of them."""
    starts = (stored_prefix,) if isinstance(stored_prefix, str) else stored_prefix
    return {
        prefix + name: dataclasses.replace(p, stored=tuple(a + b for a in starts for b in p.stored))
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


def with_keys_outside_step(cross_attention: Table) -> Table:
    """Cross-attention's keys and values are computed once, in the prefill."""
    of_source = {name: p for name, p in cross_attention.items() if re.search("/(key|value)/", name)}
    return cross_attention | outside_step(of_source)


def with_shortlist(table: Table, size: int) -> Table:
    """The table with output columns for only `size` of the ids."""
    shortened = {
        name: dataclasses.replace(p, shape=(p.shape[0], size), axes=(p.axes[0], "shortlist"))
        for name, p in table.items()
        if name in (OUTPUT, OUTPUT_BIAS)
    }
    return table | shortened | {OUTPUT_COLUMNS: vector("", ids=table[OUTPUT].shape[1])}


def of_draft_head(table: Table, states: int) -> Table:
    """The decoder's layers and output, after a matrix that fuses that many target states."""
    borrowed = ("encoder/", "token_embedder/", "source_embedder/")
    embed = table[OUTPUT].shape[0]
    return {name: p for name, p in table.items() if not name.startswith(borrowed)} | {
        FUSION: matrix("", states=states * embed, embed=embed),
        FUSION_NORM: vector("", states=states, embed=embed),
    }


def under(params: Params, prefix: str) -> Params:
    """The parameters whose names start with `prefix`, with the prefix removed."""
    return {name[len(prefix) :]: value for name, value in params.items() if name.startswith(prefix)}


def require_like(table: Table, params: Params) -> None:
    """Raises unless these are the table's weights. The embedding may stand in for the output."""
    for name, weights in params.items():
        if name not in table:
            raise Error(f"The model has no weights named {name}; {suggestion(name, table)}")
        if (shape := np.shape(weights)) != table[name].shape:
            raise Error(f"{name} has the shape {shape}; it must be {table[name].shape}.")
    if missing := [name for name in table if name not in params and name != OUTPUT]:
        raise Error(f"The weights lack {missing[0]}; give all that trainable_params gives.")


def quantized_bits(name: str, bits: int, backend: Backend) -> int:
    """The bits for this matrix, in a model that is quantized to `bits`.

    Integer products round their input too, and the output matrix's has outliers a hundred times
    its median. Twice the bits there take two thirds off the error in Flan-T5-large's logits.
    """
    return 2 * bits if name == OUTPUT and backend.rounds_activations else bits
