"""A decoder with the shape of its batch, from which its programs can be compiled in advance."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax

from speculative.decoding import loop
from speculative.decoding.state import BatchInputs
from speculative.engine import loop_program, programs, shapes, states
from speculative.engine.prefill import Prefiller
from speculative.engine.programs import Programs
from speculative.engine.signatures import signature


class Layout(NamedTuple):
    decoder: Any
    # The shape that the batch began with, which the next batch will probably have too.
    first_inputs: BatchInputs
    first_capacity: int
    # The shape that the batch has now, or is about to have.
    rows: int
    widths: tuple[int, ...]
    capacity: int

    @property
    def key(self) -> Hashable:
        return signature(self[:2]), *self[2:]

    def prepare(self, compiler: Programs) -> None:
        """Compiles what such a batch needs to begin with this decoder, or to change to it."""
        prefiller = Prefiller(compiler)
        decoder = self.decoder
        states.prepare_start(prefiller, decoder, self.first_inputs, self.first_capacity)
        inputs = shapes.widened(self.first_inputs.inputs, self.widths)
        batch_inputs = self.first_inputs._replace(inputs=inputs)
        state = jax.eval_shape(lambda each: each.start(batch_inputs, self.capacity), decoder)
        state = programs.as_outputs(self._resized(state), compiler.backend)
        loop_program.prepare(compiler, decoder, state)
        if isinstance(decoder, loop.Decoder) and decoder.drafter is not None:
            states.prepare_drafter(prefiller, decoder.drafter, self._resized(inputs), self.capacity)

    def _resized(self, arrays: Any) -> Any:
        return jax.tree.map(
            lambda like: jax.ShapeDtypeStruct((self.rows, *like.shape[1:]), like.dtype), arrays
        )
