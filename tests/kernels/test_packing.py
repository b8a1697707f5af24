"""The memory and the shapes of the native kernels' matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from speculative import kernels
from speculative.kernels.native import packing
from speculative.models import layers

WIDE = np.random.default_rng(0).normal(size=(70, 75)).astype(np.float32)
NARROW = WIDE.astype(jnp.bfloat16).astype(np.float32)


def test_narrow_and_wide_weights_run_in_one_program_and_lose_nothing():
    narrow = packing.pack(NARROW)
    count = np.int32([70])

    def weights_of(matrix):
        return kernels.NativeBackend().linear(jnp.eye(70)[None], [matrix], count)[0][0]

    program = jax.jit(weights_of).lower(narrow).compile()
    np.testing.assert_array_equal(program(narrow), NARROW)
    np.testing.assert_array_equal(program(narrow.replace(panels=packing.pack(WIDE).panels)), WIDE)
    assert 2 * kernels.matrix_bytes(narrow) == kernels.matrix_bytes(packing.pack(WIDE))


@pytest.mark.parametrize("matrix", [WIDE, NARROW, NARROW[:1, :3], NARROW[:2, :3]])
def test_unpacking_gives_the_weights_back(matrix):
    np.testing.assert_array_equal(packing.unpack(packing.pack(matrix)), matrix)


@pytest.mark.parametrize("table", [WIDE, NARROW, NARROW.astype(jnp.bfloat16)])
def test_an_embedding_in_halves_loses_nothing(table):
    halves = packing.in_halves(table)
    np.testing.assert_array_equal(layers.as_float32(halves), table.astype(np.float32))
    rows = layers.embed(halves, jnp.array([[0, 69, 70]]))
    np.testing.assert_array_equal(rows[0], table[[0, 69, 69]].astype(np.float32))


def test_an_array_s_pages_are_freed_while_its_neighbours_live():
    slabs = packing._Slabs()
    before, freed, after = (slabs.take(100_000) for _ in range(3))
    for array in (before, freed, after):
        array[:] = 1
    del array, freed
    kept = np.frombuffer(slabs._slab, np.uint8, 400_000)
    assert before.all() and after.all()
    assert kept.sum() == 200_000


@pytest.mark.parametrize("bits", [None, 16, 8])
@pytest.mark.parametrize("value", [np.nan, -np.inf, np.finfo(np.float32).max])
def test_packing_finds_any_weight_that_is_not_finite(bits, value):
    for place in ((0, 0), (33, 47), (69, 74)):
        matrix = WIDE.copy()
        matrix[place] = value
        assert packing.pack_and_check(matrix, bits)[1] == np.isfinite(value)
