"""Both back ends against NumPy in float64, at sizes that fill no panel or tile evenly."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from speculative import kernels
from speculative.decoding.protocols import Tree
from speculative.kernels import NativeBackend, Norm, Span, Window, XlaBackend
from speculative.kernels.native import build
from speculative.kernels.native.packing import pack

NATIVE = NativeBackend()
BACKENDS = pytest.mark.parametrize("backend", [NATIVE, XlaBackend()], ids=["native", "xla"])

linear = jax.jit(NATIVE.linear, static_argnames=["activation", "gated"])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def in_bfloat16(matrix):
    return matrix.astype(jnp.bfloat16).astype(np.float32)


ACTIVATIONS = {
    "none": lambda x: x,
    "relu": lambda x: x.clip(0),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "gelu_exact": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / np.sqrt(2))),
    "silu": lambda x: x / (1 + np.exp(-x)),
}


def assert_rows_close(found, expected, count, tolerance=2e-4):
    for row, used in enumerate(count):
        np.testing.assert_allclose(
            np.asarray(found)[row, :used], expected[row, :used], tolerance, tolerance
        )


@pytest.mark.parametrize("store", [np.asarray, in_bfloat16])
@pytest.mark.parametrize(("depth", "columns"), [(1, 1), (45, 77), (4100, 33)])
def test_products_of_every_row_count(store, depth, columns):
    x, w = normal(2, 50, depth), store(normal(depth, columns) / np.float32(depth**0.5))
    packed = pack(w)
    for used in [*range(14), 50]:
        count = np.int32([used, used // 13])
        (y,) = linear(x, [packed], count)
        assert_rows_close(np.asarray(y), x.astype(float) @ w, count)
        assert not np.asarray(y)[0, used:].any()


@BACKENDS
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(("centred", "gated"), [(False, True), (True, False)])
def test_the_fused_operations(backend, activation, centred, gated):
    x, count = normal(2, 5, 45) + 1, np.int32([5, 2])
    scale, shift, residual = normal(45), normal(45, seed=1), normal(2, 5, 77)
    matrices = [normal(45, 77, seed=i) for i in range(1 + gated)]
    biases = [normal(77, seed=i) for i in range(1 + gated)]
    h = x.astype(float) - centred * x.mean(-1, keepdims=True)
    h = h / np.sqrt((h**2).mean(-1, keepdims=True) + 0.01) * scale + centred * shift
    y = ACTIVATIONS[activation](h @ matrices[0] + biases[0])
    y = y * (h @ matrices[1] + biases[1]) if gated else y
    fused = functools.partial(
        backend.linear, biases=biases, gated=gated, activation=activation, residual=residual,
        norm=Norm(scale, 0.01, shift if centred else None),
    )  # fmt: skip
    (found,) = jax.jit(fused)(x, list(map(backend.store_matrix, matrices)), count)
    assert_rows_close(found, y + residual, count)


def test_several_matrices_in_one_pass():
    x, matrices = normal(1, 3, 20), [normal(20, 40), in_bfloat16(normal(20, 7)), normal(20, 64)]
    found = NATIVE.linear(x, list(map(pack, matrices)), np.int32([3]))
    for y, matrix in zip(found, matrices, strict=True):
        assert_rows_close(y, x @ matrix, [3])
    with pytest.raises(ValueError, match="quantized alike"):
        NATIVE.linear(x, [pack(matrices[0]), pack(matrices[0], 8)], np.int32([3]))


def weights_of(matrix):
    """What a stored matrix stands for. Rounding a row of the identity loses nothing."""
    depth, _ = kernels.matrix_shape(matrix)
    backend = NATIVE if isinstance(matrix, kernels.PackedMatrix) else XlaBackend()
    (found,) = backend.linear(np.eye(depth, dtype=np.float32)[None], [matrix], np.int32([depth]))
    return np.asarray(found[0])


def test_storage_is_narrowed_only_when_nothing_is_lost():
    matrix = in_bfloat16(normal(40, 40))
    assert pack(matrix).bits == 16
    matrix[39, 39] = np.nextafter(matrix[39, 39], np.float32(9))
    assert pack(matrix).bits == 32


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_a_matrix_is_packed_from_any_type_and_strides(dtype):
    matrix = normal(70, 75).astype(dtype)
    spread = np.repeat(matrix[::-1], 2, axis=1)[::-1, ::2]
    for view in (matrix, np.asfortranarray(matrix), spread):
        np.testing.assert_array_equal(weights_of(pack(view)), matrix.astype(np.float32))
        np.testing.assert_array_equal(weights_of(pack(view, 16)), in_bfloat16(matrix))


@BACKENDS
@pytest.mark.parametrize(("bits", "group", "steps"), [(8, 96, 127), (4, 32, 8)])
def test_a_rounded_weight_is_within_half_a_step_of_its_group(backend, bits, group, steps):
    matrix = normal(96, 50) * np.logspace(-3, 3, 50, dtype=np.float32)
    matrix[:32] *= 0.01
    matrix[:, 7] = 0
    stored = backend.store_matrix(matrix, bits)
    assert kernels.matrix_bits(stored) == bits
    step = np.abs(matrix).reshape(-1, group, 50).max(1).repeat(group, 0) / steps
    if backend is NATIVE and bits == 8 and not build.chosen_variant().has_dot_product:
        # The 16 weights whose products share 16 bits are also no longer than 208 steps together.
        lengths = np.sqrt(np.square(matrix).reshape(-1, 8, 2, 2, 50).sum((1, 3)))
        step = np.maximum(step, lengths.max((0, 1)) / 208)
    # Four bits reach 8 steps on one side of zero, and only 7 on the other.
    allowed = np.where((bits == 4) & (np.abs(matrix) > 7.4 * step), 1.04, 0.51) * step
    assert np.all(np.abs(weights_of(stored) - matrix) <= allowed)
    first = weights_of(kernels.first_columns(stored, 20))
    np.testing.assert_array_equal(first, weights_of(stored)[:, :20])


@pytest.mark.parametrize(("before", "after"), [(32, 8), (16, 8), (32, 4), (16, 4), (8, 4)])
def test_rounding_a_packed_matrix_is_like_packing_its_weights(before, after):
    packed = pack(normal(70, 75), before)
    expected = weights_of(pack(weights_of(packed), after))
    np.testing.assert_allclose(weights_of(kernels.quantize(packed, after)), expected, atol=1e-6)


@pytest.mark.parametrize("bits", [8, 4])
def test_an_outlier_coarsens_only_its_own_group_of_activations(bits):
    x, w = normal(1, 3, 1024), normal(1024, 40)
    x[..., 5], w[:128] = 1e4, 0
    packed = pack(w, bits)
    expected = x @ weights_of(packed)
    (found,) = linear(x, [packed], np.int32([3]))
    assert np.abs(found - expected).mean() < 0.015 * np.abs(expected).mean()


@pytest.mark.parametrize("bits", [8, 4])
def test_the_largest_integers_do_not_overflow(bits):
    signs = np.float32([1, -1])
    x, w = np.ones((1, 2, 256), np.float32) * signs[:, None], np.ones((256, 2), np.float32) * signs
    (found,) = linear(x, [pack(w, bits)], np.int32([2]))
    np.testing.assert_allclose(found, x @ w, rtol=0.01)


@pytest.mark.parametrize("power", [0, 0.1, 0.5, 1, 3])
def test_a_row_that_lies_along_a_column_does_not_overflow(power):
    """Such a pair has the largest sum that their lengths allow. `power` makes them peakier."""
    w = normal(32, 200)
    w = np.sign(w) * np.abs(w) ** power
    x = np.stack([w.T, -w.T])
    (found,) = linear(x, [pack(w, 8)], np.int32([200, 200]))
    np.testing.assert_allclose(found.diagonal(0, 1, 2), (x @ w).diagonal(0, 1, 2), rtol=0.03)


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_a_row_s_bits_do_not_depend_on_its_neighbours(bits):
    x, matrices = normal(2, 300, 2100), [pack(normal(2100, 70, seed=i), bits) for i in range(2)]
    options = {"norm": Norm(normal(2100), 1e-6), "activation": "gelu", "gated": True}
    run = jax.jit(lambda x, matrices, count: NATIVE.linear(x, matrices, count, **options)[0][1, 0])
    alone, *others = (run(x, matrices, np.int32([used, 1])) for used in [*range(26), 300])
    for other in others:
        np.testing.assert_array_equal(other, alone)


def mostly_zeros(x):
    """Row by row, ever more of `x`: from none of it to a quarter."""
    share = np.linspace(0, 0.25, x.shape[1])[:, None]
    return x * (np.random.default_rng(0).random(x.shape) < share)


@pytest.mark.parametrize("bits", [32, 16])
def test_skipping_zeros_changes_no_bit_of_a_float_product(bits):
    x, w = mostly_zeros(normal(1, 400, 2100)), normal(2100, 70)
    w[:300] = 0
    filled = x.copy()
    filled[..., :300] = 1  # Too full to be skipped through, and the products are the same.
    sparse, dense = (linear(rows, [pack(w, bits)], np.int32([400]))[0] for rows in (x, filled))
    np.testing.assert_array_equal(sparse, dense)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_row_is_not_rounded_if_an_eighth_of_it_is_nonzero_or_less(bits):
    x, packed = mostly_zeros(normal(1, 400, 2100)), pack(normal(2100, 70), bits)
    (found,) = linear(x, [packed], np.int32([400]))
    errors = np.abs(found - x @ weights_of(packed)).max(-1)
    np.testing.assert_array_equal(errors < 1e-3, np.count_nonzero(x, -1) <= 2100 // 8)
    assert errors.max() < 1


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_sparse_and_dense_rows_do_not_depend_on_each_other(bits):
    x = np.random.default_rng(0).permutation(mostly_zeros(normal(1, 40, 2100)), axis=1)
    packed, residual = pack(normal(2100, 70), bits), normal(1, 40, 70)
    (together,) = linear(x, [packed], np.int32([40]), residual=residual)
    for row in range(40):
        (alone,) = linear(x[:, [row]], [packed], np.int32([1]), residual=residual[:, [row]])
        np.testing.assert_array_equal(alone[0, 0], together[0, row])


def test_nan_among_zeros_is_not_skipped():
    x = np.zeros((1, 1, 64), np.float32)
    x[..., 9] = np.nan
    assert np.isnan(linear(x, [pack(normal(64, 5))], np.int32([1]))[0]).all()


def attention(q, k, v, first, visible, bias):
    k, v = (np.repeat(shared, q.shape[1] // k.shape[1], axis=1) for shared in (k, v))
    distance = np.arange(len(k)) - (first + np.arange(len(q)))[:, None]
    scores = (
        0.5 * np.einsum("qhd,khd->hqk", q.astype(float), k) + bias[:, distance.clip(-20, 20) + 20]
    )
    weights = np.where(visible(distance), np.exp(scores), 0)
    return np.einsum("hqk,khd->qhd", weights / weights.sum(-1, keepdims=True), v)


@BACKENDS
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("size", "group"), [(6, 1), (64, 3)])
def test_attention_uses_each_row_s_own_position_and_no_stale_entry(backend, causal, size, group):
    q = normal(2, 15, 3 * group, size)
    k, v = normal(2, 90, 3, size), normal(2, 90, 3, size, seed=1)
    bias, span = normal(3 * group, 41), Span(np.int32([70, 2]), np.int32([15, 4]))
    length = span.position + span.count
    (cache,) = backend.empty_caches(1, 2, 90, 3, size)
    stale = np.full_like(k, np.nan if backend is NATIVE else 1e4)
    cache = jax.jit(backend.write)(cache, stale, stale, Span(np.int32([0, 0]), np.int32([90, 90])))
    cache = jax.jit(backend.write)(cache, k, v, Span(np.int32([0, 0]), length))
    attend = jax.jit(functools.partial(backend.attend, scale=0.5))
    found = np.asarray(attend(q, cache, span, length=None if causal else length, bias=bias))
    for row, end in enumerate(length):
        visible = (lambda d: d <= 0) if causal else (lambda d: True)
        expected = attention(q[row], k[row, :end], v[row, :end], span.position[row], visible, bias)
        assert_rows_close(found[row][None], expected[None], span.count[row, None])


@BACKENDS
@pytest.mark.parametrize("causal", [True, False])
def test_a_window_a_soft_cap_and_a_second_cache_share_one_softmax(backend, causal):
    q, k, v = normal(1, 9, 4, 6), normal(1, 110, 2, 6), normal(1, 110, 2, 6, seed=1)
    span, length, extra = Span(np.int32([70]), np.int32([9])), np.int32([90]), np.int32([17])

    @jax.jit
    def run(q, k, v):
        cache = backend.fill_cache(k[:, :90], v[:, :90], length)
        source = backend.fill_cache(k[:, 90:], v[:, 90:], extra), extra
        options = {"soft_cap": 2.0, "window": Window(21, 3), "source": source}
        return backend.attend(q, cache, span, length=None if causal else length, **options)

    slots = np.arange(110)
    distance = slots - np.arange(70, 79)[:, None]
    visible = (distance >= -21) & (distance <= (0 if causal else 3)) | (slots >= 90) & (slots < 107)
    scores = np.einsum("qhd,khd->hqk", q[0].astype(float), k[0].repeat(2, 1))
    weights = np.exp(2 * np.tanh(scores / 2)) * visible
    expected = np.einsum("hqk,khd->qhd", weights / weights.sum(-1)[..., None], v[0].repeat(2, 1))
    assert_rows_close(run(q, k, v), expected[None], [9])


@BACKENDS
def test_a_window_counts_a_node_s_ancestors_and_not_the_slots_between_them(backend):
    q, k, v = (normal(1, 100, 1, 6, seed=seed) for seed in range(3))
    path = np.r_[:40, 41:100:2]  # From slot 40 on, two branches take turns.
    positions = np.int32([np.r_[:40, np.arange(40, 70).repeat(2)]])
    tree = Tree(mask=np.isin(np.arange(100), path)[None, None], positions=positions)

    @jax.jit
    def last(k, v, tree):
        slots = np.int32([k.shape[1]])
        cache, span = backend.fill_cache(k, v, slots), Span(slots - 1, np.int32([1]), tree)
        return backend.attend(q[:, -1:], cache, span, window=Window(33))

    found, expected = last(k, v, tree), last(k[:, path], v[:, path], None)
    np.testing.assert_allclose(found, expected, rtol=0, atol=0 if backend is NATIVE else 1e-6)


@BACKENDS
def test_a_norm_on_its_own_takes_heads_and_a_residual(backend):
    x, residual, count = normal(2, 30, 3, 13), normal(2, 30, 3, 13, seed=1), np.int32([30, 2])
    norm = Norm(normal(13), 0.01, normal(13, seed=1))
    found = jax.jit(lambda x: backend.normalize(x, norm, count, residual))(x)
    h = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.01)
    assert_rows_close(found, residual + h * norm.scale + norm.bias, count)


@pytest.mark.parametrize("size", [6, 64])
def test_an_int8_model_s_cache_is_a_float_cache_of_rounded_entries_in_half_the_memory(size):
    q, k, v = (normal(1, 70, 2, size, seed=seed) for seed in range(3))
    count, slots = np.int32([70]), np.int32([[69, 3, 40]])

    def attended(backend, k, v):
        cache = backend.fill_cache(k, v, count)
        (cache,) = backend.keep([cache], slots, Span(np.int32([2]), np.int32([3])))
        return backend.attend(q, cache, Span(np.int32([0]), count)), cache.keys.nbytes

    found, halved = attended(NativeBackend(dtype="int8"), k, v)
    expected, whole = attended(NATIVE, in_bfloat16(k), in_bfloat16(v))
    np.testing.assert_array_equal(found, expected)
    assert 2 * halved == whole


@BACKENDS
def test_a_write_past_the_end_is_dropped(backend):
    (cache,) = backend.empty_caches(1, 1, 32, 1, 32)
    old, new = normal(1, 32, 1, 32), normal(1, 5, 1, 32)
    cache = jax.jit(backend.write)(cache, old, old, Span(np.int32([0]), np.int32([32])))
    overrun, fitted = (
        backend.write(cache, new, new, Span(np.int32([30]), np.int32([count]))) for count in (5, 2)
    )
    jax.tree.map(np.testing.assert_array_equal, overrun, fitted)
    assert not np.array_equal(fitted.keys, cache.keys)
