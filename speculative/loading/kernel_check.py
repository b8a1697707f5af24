"""Checks a back end on a model's own shapes, once for each kind of card.

Two of the model's layers get random weights and caches. Their logits must be near XLA's, and have
the same bits in single steps, in a short and a long chain, in both forms of tree, after a tree's
branch has been kept, and beside an unused row.
"""

import hashlib
import re

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from speculative.decoding import trees
from speculative.decoding.protocols import Inputs, Tree
from speculative.errors import Error, first_line, is_out_of_memory
from speculative.io import cache, progress
from speculative.kernels import Backend
from speculative.kernels.cuda import toolchain
from speculative.loading.random_weights import random_model
from speculative.models.config import ModelCache, ModelConfig
from speculative.models.model import LoadedModel
from speculative.models.parameters import EMBEDDING, SOURCE_EMBEDDING

_DISK_BYTES = 1 << 20
_MAX_RELATIVE_ERROR = 0.05  # bfloat16's rounding gives the logits up to a third of this error.
# The tokens cross the end of a segment of attention, whatever its length on this card.
_POSITION, _CAPACITY = 253, 336
_SOURCE_LENGTH, _SOURCE_WIDTH = 530, 576  # The source has several segments too.
_DRIVER_OUT_OF_MEMORY = re.compile(r"CUDA error 2\b")
_LONG_CHAIN = 72  # Past this, no further tokens change which kernels run.
# A tree, and the places in its block of a branch whose slots are not its positions.
_PARENTS = np.array([[-1, -1, 1, 0, 2, 2, 5, 4, 6, 6, 9, 8, 10, 10, 13]], np.int32)
_BRANCH = np.array([0, 2, 3, 6, 7, 10, 11, 14], np.int32)


def require_working(config: ModelConfig, backend: Backend) -> None:
    """Raises an `Error` whose text is the cause. The verdict is kept, whichever it is."""
    device = backend.device
    machine = device.device_kind, device.client.platform_version, toolchain.compiler_version()
    described = repr((cache.code_version(), machine, backend.dtype, config))
    path = cache.folder("checks") / hashlib.sha256(described.encode()).hexdigest()
    if (verdict := cache.fetch(path)) is None:
        with progress.bar("Checking the kernels"):
            verdict = (_fault(config, backend) or "").encode()
        cache.store(path, verdict, _DISK_BYTES)
    if verdict:
        raise Error(f"{verdict.decode()}; delete {path} to check again")


def _fault(config: ModelConfig, backend: Backend) -> str | None:
    try:
        expected, steps, others = jax.device_get(_logits(config, backend))
    except (Error, jax.errors.JaxRuntimeError) as error:
        is_full = isinstance(error, RuntimeError) and is_out_of_memory(error)
        if is_full or _DRIVER_OUT_OF_MEMORY.search(str(error)):
            # A full card says nothing about the kernels, so no verdict is kept.
            raise Error("the card had too little free memory to check them") from error
        return f"they failed on this card ({first_line(error)})"
    error_share = np.linalg.norm(steps - expected) / np.linalg.norm(expected)
    if not error_share <= _MAX_RELATIVE_ERROR:
        return f"on this card their logits differ from XLA's by {error_share:.0%}"
    for way, logits in others.items():
        if not np.array_equal(logits, steps[-len(logits) :]):
            return f"on this card a token's logits change in {way}"
    return None


def _logits(config: ModelConfig, backend: Backend) -> tuple[Array, Array, dict[str, Array]]:
    """The same tokens' logits on XLA, in single steps, and in each other kind of pass."""
    layers = sorted({0, config.decoder_layers - 1})
    unused = "encoder/", EMBEDDING, SOURCE_EMBEDDING
    model = random_model(config.with_layers(layers), backend, without=unused)
    start = _random_cache(model)
    x = np.random.default_rng(0).normal(0, 0.05, (1, _LONG_CHAIN, config.embed)).astype(np.float32)
    n = len(_BRANCH)

    nodes = x[:, -_PARENTS.size - 1 :].copy()
    nodes[:, _BRANCH] = x[:, :n]
    tree = jax.jit(trees.of_block, static_argnums=2)(
        _PARENTS, np.array([_POSITION], np.int32), _CAPACITY
    )
    in_tree, after_tree = _score(model, start, nodes, tree)
    others = {
        "a chain": _score(model, start, x[:, :n])[0],
        "a long chain": _score(model, start, x)[0][:n],
        "a tree": in_tree[_BRANCH],
        "the step after a tree": _after_keeping(model, after_tree, x[:, n - 1 : n]),
        "a batch": _beside_an_unused_row(model, start, x)[:n],
        "a beam search": _score(model, start, nodes, tree.replace(extent=None))[0][_BRANCH],
    }
    expected = _score(model.on(backend.for_prefill()), start, x[:, :n])[0]
    return expected, _in_single_steps(model, start, x[0, :n]), others


@jax.jit
def _random_cache(model: LoadedModel) -> ModelCache:
    """Its values are large, so that attention makes much of each layer's output."""
    config = model.config
    ids = jnp.zeros((1, _SOURCE_WIDTH), jnp.int32)
    length = jnp.full(1, _SOURCE_LENGTH)
    # Unscaled scores of large heads would make softmax so sharp that it magnifies mere rounding.
    spread = 2 if config.scales_attention else min(2, 8 / config.head_size**0.5)
    encoded = spread * jax.random.normal(jax.random.key(0), (*ids.shape, config.source_embed))
    start = model.begin(Inputs(ids, length, ids, length), _CAPACITY, encoded)

    def filled(like: Array) -> Array:
        return spread * jax.random.normal(jax.random.key(1), like.shape, like.dtype)

    return start._replace(self_attention=jax.tree.map(filled, start.self_attention))


@jax.jit
def _score(
    model: LoadedModel, start: ModelCache, x: Array, tree: Tree | None = None, offset: int = 0
) -> tuple[Array, ModelCache]:
    tokens = jnp.full(x.shape[:2], 3)
    span = jnp.full(1, _POSITION + offset), jnp.full(1, x.shape[1])
    logits, after = model.score(start, tokens, *span, tree=tree, embeddings=x)
    return logits[0], after


@jax.jit
def _after_keeping(model: LoadedModel, after_tree: ModelCache, x: Array) -> Array:
    """The logits of the branch's last token, once the tokens before it have been moved together."""
    kept = len(_BRANCH) - 1
    slots = jnp.asarray(_POSITION + _BRANCH[None, :kept])
    moved = model.keep(after_tree, slots, jnp.full(1, _POSITION), jnp.full(1, kept))
    return _score(model, moved, x, offset=kept)[0]


@jax.jit
def _beside_an_unused_row(model: LoadedModel, start: ModelCache, x: Array) -> Array:
    """The logits of a batch's second row. Its first is elsewhere in its text, and has ended."""
    start, x = jax.tree.map(lambda array: jnp.repeat(array, 2, 0), (start, x[:, :40]))
    span = jnp.array([5, _POSITION]), jnp.array([0, x.shape[1]])
    return model.score(start, jnp.full(x.shape[:2], 3), *span, embeddings=x)[0][1]


@jax.jit
def _in_single_steps(model: LoadedModel, start: ModelCache, x: Array) -> Array:
    """Runs the steps in a loop, as decoding does, since XLA may record it once and replay it."""

    def step(before: ModelCache, offset: Array) -> tuple[ModelCache, Array]:
        logits, after = _score(model, before, x[offset][None, None], offset=offset)
        return after, logits[0]

    return jax.lax.scan(step, start, jnp.arange(len(x)))[1]
