"""The loop as the host calls it. Only one array is transferred in each direction."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Int, PyTree

from speculative.decoding import loop
from speculative.engine.programs import Program, Programs
from speculative.kernels.partitioning import join_words, split_words

_LIMITS = np.zeros(2, np.int32)


class Outcome(NamedTuple):
    state: PyTree
    blocks: int
    view: PyTree  # The state on the host, without its caches.


def prepare(programs: Programs, decoder: loop.AnyDecoder, state: PyTree) -> Program:
    copies = programs.backend.replicas
    return programs.prepare(_run, decoder, state, _LIMITS, donate=(1,), copies=copies)


def get(
    programs: Programs, decoder: loop.AnyDecoder, state: PyTree
) -> tuple[Callable[..., Outcome], bool]:
    """A function of `loop.run`'s arguments, and whether its next run is its first."""
    prepared = prepare(programs, decoder, state)
    program = programs.runner(prepared)

    def run(decoder: loop.AnyDecoder, state: PyTree, max_blocks: int, min_live: int) -> Outcome:
        limits = np.array([min(max_blocks, loop.UNLIMITED), min_live], np.int32)
        state, words = program(decoder, state, limits)
        own = np.asarray(words.addressable_data(0))[0]
        blocks, view = split_words(own, (limits[0], state.without_caches()))
        return Outcome(state, int(blocks), view)

    return run, not prepared.has_run


def _run(
    decoder: loop.AnyDecoder, state: PyTree, limits: Int[Array, " 2"], *, copies: int
) -> tuple[PyTree, Array]:
    """A mesh splits outputs by their rows, so each replica gets a row with all the words."""
    blocks, state = loop.run(decoder, state, limits[0], limits[1])
    return state, jax.numpy.tile(join_words((blocks, state.without_caches())), (copies, 1))
