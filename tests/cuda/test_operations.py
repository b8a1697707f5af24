"""Each CUDA kernel against NumPy in float64, at awkward sizes, and for its bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from speculative.decoding import trees
from speculative.kernels import KVCache, Norm, Span, Window
from speculative.kernels.cuda import attention, products
from speculative.kernels.cuda.backend import CudaBackend
from tests.cuda import emulator
from tests.kernels.test_kernels import ACTIVATIONS, in_bfloat16, normal

ON_EACH_CARD = pytest.mark.parametrize(
    "card", [emulator.H100, emulator.L4], ids=["h100", "l4"], indirect=True
)


@pytest.fixture
def backend(card):
    return CudaBackend(card=card)


def error(found, expected):
    return np.linalg.norm(np.asarray(found, float) - expected) / np.linalg.norm(expected)


def weights_of(matrix):
    scales = 1 if matrix.scales is None else np.asarray(matrix.scales, float)
    return np.asarray(matrix.values, float).T * scales


@pytest.mark.parametrize(
    ("tokens", "depth", "widths", "bits", "activation", "norm"),
    [
        (1, 16, [5], None, "none", "rms"),
        (3, 576, [70, 24, 24], None, "none", "rms"),
        (9, 400, [1001, 1001], 8, "silu", "rms"),
        (33, 1472, [90], 8, "relu", "layer"),
        (5, 4672, [40], None, "gelu_exact", None),
        (2, 48, [8200], None, "gelu", "rms"),
    ],
)
def test_products(backend, tokens, depth, widths, bits, activation, norm):
    x, gated = normal(1, tokens, depth) + 1, activation == "silu"
    scale, shift = normal(depth), normal(depth, seed=1) if norm == "layer" else None
    floats = [normal(depth, w, seed=i) / depth**0.5 for i, w in enumerate(widths)]
    matrices = [backend.store_matrix(matrix, bits) for matrix in floats]
    biases = [None if i == 2 else normal(w, seed=i) for i, w in enumerate(widths)]
    residual = normal(1, tokens, widths[0]) if len(widths) == 1 else None
    found = backend.linear(
        x, matrices, np.int32([tokens]), norm=norm and Norm(scale, 1e-6, shift), biases=biases,
        activation=activation, gated=gated, residual=residual,
    )  # fmt: skip

    h = x.astype(float) - (x.mean(-1, keepdims=True) if norm == "layer" else 0)
    if norm:
        h = h / np.sqrt((h**2).mean(-1, keepdims=True)) * scale + (0 if shift is None else shift)
    ys = [
        h @ weights_of(m) + (0 if b is None else b) for m, b in zip(matrices, biases, strict=True)
    ]
    activate = ACTIVATIONS[activation]
    expected = activate(ys[0]) * ys[1] if gated else activate(np.concatenate(ys, -1))
    assert (
        error(np.concatenate(found, -1), expected + (0 if residual is None else residual)) < 0.006
    )
    assert error(weights_of(matrices[0]), floats[0]) < 0.01


def product_bits(backend, bits):
    """One token's result alone, beside others, and with the norm in a kernel of its own."""
    x, norm = normal(1, 41, 1104), Norm(normal(1104), 1e-6)
    matrix = backend.store_matrix(normal(1104, 40), bits)

    def last(tokens):
        return backend.linear(x[:, -tokens:], [matrix], np.int32([tokens]), norm=norm)[0][0, -1]

    found = [last(1), last(41)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(products, "_LARGE_MATRIX", 0)
        patch.setattr(type(backend.card), "busy_blocks", 1)  # The tallest tiles.
        return [*found, last(12)]


@ON_EACH_CARD
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.slow_after_first
def test_a_product_s_bits_do_not_depend_on_its_tile(backend, bits):
    alone, *others = product_bits(backend, bits)
    np.testing.assert_array_equal(others, [alone] * 2)


def test_that_fails_on_a_kernel_whose_order_of_summing_depends_on_the_tile(backend):
    wrong = "shares[(w + TOKEN_TILES) % WARPS][place]"
    with emulator.mutated("linear.cu", "shares[w][place]", wrong):
        alone, beside, _ = product_bits(backend, None)
    assert error(beside, alone) < 1e-5 and not np.array_equal(beside, alone)


def test_a_block_of_unused_tokens_is_skipped(backend):
    x, matrix = normal(3, 40, 32), backend.store_matrix(normal(32, 16))
    (found,) = backend.linear(x, [matrix], np.int32([3, 0, 1]))
    expected = (x @ weights_of(matrix)).reshape(120, -1)
    found = np.reshape(found, (120, -1))
    assert error(found[:32], expected[:32]) < 0.006 and error(found[80], expected[80]) < 0.006
    assert not found[32:64].any() and not found[96:].any()


@pytest.mark.parametrize(("depth", "centred"), [(24, False), (1100, True)])
def test_a_norm_on_its_own_takes_heads_and_a_residual(backend, depth, centred):
    x, residual = normal(2, 3, 3, depth) + 2, normal(2, 3, 3, depth, seed=1)
    norm = Norm(normal(depth), 0.01, normal(depth, seed=1) if centred else None)
    h = x.astype(float) - centred * x.mean(-1, keepdims=True)
    expected = h / np.sqrt((h**2).mean(-1, keepdims=True) + 0.01) * norm.scale + residual
    found = backend.normalize(x, norm, np.int32([3, 3]), residual)
    assert error(found, expected + (norm.bias if centred else 0)) < 1e-6


def test_heads_are_split_and_each_row_s_last_token_is_taken(backend):
    x = normal(3, 4, 6, 50)
    np.testing.assert_array_equal(backend.split_heads(x, 3), np.split(x, 3, 2))
    found = backend.last_token(x.reshape(3, 4, -1), np.int32([4, 0, 2]))
    np.testing.assert_array_equal(found[:, 0], x[[0, 1, 2], [3, 0, 1]].reshape(3, -1))


def random_cache(batch, key_heads, capacity, size):
    return KVCache(jnp.asarray(normal(batch, key_heads, capacity, 2 * size), jnp.bfloat16), None)


def rotated(x, cos, sin):
    first, second = np.split(x, 2, -1)
    cos, sin = cos[:, :, None], sin[:, :, None]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


@ON_EACH_CARD
@pytest.mark.parametrize(
    ("tokens", "heads", "size", "capacity", "positions", "counts", "options"),
    [
        (8, (2, 2), 64, 300, [0, 252, 296, 0], [8, 8, 8, 0], {"soft_cap": 5.0}),
        (1, (9, 3), 64, 129, [0, 128, 5], [1, 1, 0], {}),
        (19, (14, 2), 128, 300, [120, 250], [19, 3], {"window": Window(70)}),
        (5, (4, 1), 256, 100, [62], [5], {"source": 70}),
        (3, (2, 1), 8, 20, [4], [3], {"source": 9}),
        (70, (1, 1), 80, 200, [100, 140], [70, 66], {}),
    ],
)
@pytest.mark.slow_after_first
def test_self_attention(backend, tokens, heads, size, capacity, positions, counts, options):
    (heads, key_heads), batch, options = heads, len(positions), dict(options)
    q, (k, v) = normal(batch, tokens, heads, size), normal(2, batch, tokens, key_heads, size)
    cache, bias = random_cache(batch, key_heads, capacity, size), normal(heads, 9)
    angles = normal(batch, tokens, size // 2)
    rotation = np.cos(angles), np.sin(angles)
    extra = in_bfloat16(normal(2, batch, options.get("source", 0) + 3, key_heads, size))
    if length := options.get("source", 0):
        options["source"] = backend.fill_cache(*extra, None), np.int32([length] * batch)
    span, scale = Span(np.int32(positions), np.int32(counts)), size**-0.5
    found, stored = backend.self_attend(
        q, k, v, cache, span, rotation=rotation, bias=bias, scale=scale, **options
    )

    entries, q, pairs = np.array(cache.keys), rotated(q, *rotation), []
    for row, (position, count) in enumerate(zip(positions, counts, strict=True)):
        for i in range(min(count, capacity - position)):
            entries[row, :, position + i] = np.hstack([rotated(k, *rotation)[row, i], v[row, i]])
            seen = entries[row, :, : position + i + 1].astype(float)
            seen = np.hstack([seen, np.dstack(extra[:, row, :length]).swapaxes(0, 1)])
            keys, values = np.split(seen.repeat(heads // key_heads, 0), 2, -1)
            scores = np.einsum("hd,hkd->hk", q[row, i], keys) * scale
            if cap := options.get("soft_cap"):
                scores = cap * np.tanh(scores / cap)
            weights, distance = np.exp(scores), np.arange(-position - i, 1)
            is_near = distance >= -options.get("window", [capacity])[0]
            weights[:, : len(distance)] *= np.exp(bias[:, np.maximum(distance, -4) + 4]) * is_near
            attended = np.einsum("hk,hkd->hd", weights / weights.sum(-1, keepdims=True), values)
            pairs.append((np.asarray(found)[row, i], attended))
    np.testing.assert_array_equal(stored.keys, entries)
    assert np.isfinite(np.asarray(found, float)).all()
    assert error(*map(np.array, zip(*pairs, strict=True))) < 0.008


def test_attention_to_a_source_reads_each_row_s_own_length(backend):
    q, (k, v) = normal(2, 3, 2, 64), in_bfloat16(normal(2, 2, 600, 2, 64))
    length, span = np.int32([600, 7]), Span(np.int32([0]), np.int32([3, 3]))
    found = backend.attend(q, backend.fill_cache(k, v, length), span, length=length, scale=0.1)
    weights = np.exp(0.1 * np.einsum("bqhd,bkhd->bhqk", q.astype(float), k))
    weights *= np.arange(600) < length[:, None, None, None]
    expected = np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v)
    assert error(found, expected) < 0.008


PARENTS = np.int32([[-1, -1, 0, 1, 1, 2, 4, 4, 3, 7, 7, 10, 9, 11, 11, 14, 13, 15, 15, 18]])
BRANCH = np.int32([0, 2, 5, 8, 11, 12, 15, 16])


def attention_bits(backend, size):
    """The results for eight tokens that cross the end of a segment, in each kind of pass."""
    x, cache, bias = normal(3, 1, 70, 6, size), random_cache(1, 2, 330, size), normal(6, 41)

    @functools.partial(jax.jit, static_argnums=2)
    def attend(x, cache, capacity, position, tree=None):
        span = Span(position, jnp.full(1, x.shape[2]), tree)
        heads = x[0], x[1, :, :, :2], x[2, :, :, :2]
        options = {"bias": bias, "window": Window(200), "scale": 0.1}
        found, cache = backend.self_attend(*heads, cache.first_slots(capacity), span, **options)
        return found[0].astype(jnp.float32), cache

    position, steps, stepped = np.int32([251]), [], cache
    for i in range(8):
        found, stepped = attend(x[:, :, i : i + 1], stepped, 330, position + i)
        steps.append(found[0])
    nodes = x[:, :, -21:].copy()
    nodes[:, :, BRANCH] = x[:, :, :8]
    tree = trees.of_block(PARENTS, position, 330)
    return np.array(steps), {
        "a chain": attend(x[:, :, :8], cache, 330, position)[0],
        "a long chain": attend(x, cache, 330, position)[0][:8],
        "a smaller cache": attend(x[:, :, :5], cache, 256, position)[0],
        "a tree": attend(nodes, cache, 330, position, tree)[0][BRANCH],
        "beams": attend(nodes, cache, 330, position, tree.replace(extent=None))[0][BRANCH],
    }


@ON_EACH_CARD
@pytest.mark.parametrize("size", [64, 96, 256])
@pytest.mark.slow_after_first
def test_attention_has_the_same_bits_in_every_kind_of_pass(backend, size):
    steps, others = attention_bits(backend, size)
    for way, found in others.items():
        np.testing.assert_array_equal(found, steps[: len(found)], way)


@pytest.mark.slow
def test_that_fails_if_a_chunk_s_warp_depends_on_the_tokens(backend):
    wrong = "start + 16 * ((warp + TOKENS) % WARPS);"
    with emulator.mutated("attention.cu", "start + 16 * warp;", wrong):
        steps, others = attention_bits(backend, 64)
    assert error(others["a long chain"], steps) < 0.01
    assert not all(np.array_equal(found, steps[: len(found)]) for found in others.values())


@pytest.mark.parametrize("words", [8192, 10])
def test_keep_reads_every_entry_before_it_writes_any(backend, monkeypatch, words):
    monkeypatch.setattr(attention, "_KEEP_WORDS", words)
    cache, slots = random_cache(3, 2, 20, 24), np.int32([[6, 5, 19, 0], [9, 9, 9, 9], [1, 2, 3, 4]])
    span = Span(np.int32([5, 0, 18]), np.int32([3, 0, 4]))
    first, second = backend.keep([cache] * 2, slots, span)
    expected = np.array(cache.keys)
    expected[0, :, 5:8], expected[2, :, 18:] = cache.keys[0][:, [6, 5, 19]], cache.keys[2, :, 1:3]
    np.testing.assert_array_equal([first.keys, second.keys], [expected] * 2)
