"""How long a model is expected to take on a back end, from its shapes and the device's profile."""

from typing import NamedTuple, Protocol, Self

import jax

from speculative.decoding.costs import PassTime
from speculative.hardware import profiles
from speculative.hardware.profiles import Profile
from speculative.kernels import Backend, build, matrix_bits
from speculative.models.config import Config
from speculative.models.model import LoadedModel
from speculative.models.parameters import OUTPUT

_USUAL_CONTEXT = 96  # Tokens that a step attends to: a sentence and half of its translation.
_ATTENTION_SLOWDOWN = 8  # Of a multiply-add in a step's attention, against one in a product.
_SCALE_BITS = {4: 0.5}  # For each weight, where scales are kept for small groups.


def profile_of(backend: Backend) -> Profile:
    if backend.native:
        variant = build.chosen_variant()
        return profiles.cpu.native(variant.instruction_set, variant.has_dot_product)
    device = backend.layout.mesh.devices.flat[0] if backend.layout else jax.devices()[0]
    return profiles.for_xla(device.platform, device.device_kind)


class PassTiming(Protocol):
    """What is known of any target."""

    @property
    def decoding(self) -> PassTime: ...

    @property
    def skips_unused(self) -> bool: ...


class UnknownTiming:
    """For a user's own model: at 16 tokens, arithmetic takes as long as reading the weights."""

    decoding = PassTime(overhead=0, reading=1, arithmetic=1 / 16, per_token=0)
    skips_unused = False

    def tree_nodes(self, rows: int) -> int:
        return 0


class ModelTiming(NamedTuple):
    """A model with `bits` for each weight of its matrices."""

    config: Config
    backend: Backend
    bits: int
    output_bits: int | None = None  # Where the output matrix has another number.

    @classmethod
    def of(cls, model: LoadedModel) -> Self:
        return cls(model.config, model.backend, model.bits, matrix_bits(model.params[OUTPUT]))

    @property
    def skips_unused(self) -> bool:
        return profile_of(self.backend).skips_unused

    def tree_nodes(self, rows: int) -> int:
        """The default size of a draft tree. Only a lone sequence has room for one."""
        return profile_of(self.backend).tree_nodes if rows <= self.backend.replicas else 0

    @property
    def step_bytes(self) -> float:
        """On one device."""
        total = sum(n * (bits + _SCALE_BITS.get(bits, 0)) for n, bits in self._step_weights)
        return total / 8 / self._parts

    @property
    def decoding(self) -> PassTime:
        config, size, profile = self.config, self.config.sizes, profile_of(self.backend)
        attention = 2 * _USUAL_CONTEXT * config.decoder_layers * config.heads * config.head_size
        attending = attention * _ATTENTION_SLOWDOWN / profile.multiply_adds[32] / self._parts
        sampling = config.vocab_size * profile.logit_seconds
        return PassTime(
            overhead=size.step_calls * profile.call_seconds,
            reading=self.step_bytes / profile.bandwidth,
            arithmetic=sum(n / self._multiply_adds(bits) for n, bits in self._step_weights),
            per_token=(attending + sampling) / self.backend.replicas,
            padding=config.vocab_size * profile.padding_seconds,
        )

    @property
    def prefill(self) -> float:
        """The seconds for each token of an input."""
        return self.config.sizes.prefill / self._multiply_adds(self.bits)

    @property
    def _step_weights(self) -> list[tuple[int, int]]:
        """How many weights a step reads, and their bits: the layers', and the output matrix's."""
        size = self.config.sizes
        return [(size.step - size.output, self.bits), (size.output, self.output_bits or self.bits)]

    def _multiply_adds(self, bits: int) -> float:
        devices = self._parts * self.backend.replicas
        return profile_of(self.backend).multiply_adds[bits] * devices

    @property
    def _parts(self) -> int:
        layout = self.backend.layout
        return layout.mesh.shape["model"] if layout and layout.split else 1
