"""TPU chips and slices, and stand-ins for them that the compiler accepts."""

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from speculative.errors import Error
from speculative.options.validation import suggestion

if TYPE_CHECKING:
    import jax

Shape = tuple[int, ...]


class Chip(NamedTuple):
    """Memory, bandwidth and operations are Cloud TPU's figures; TPU7x's bandwidth is JAX's."""

    kinds: tuple[str, ...]  # JAX's names for it.
    memory: int  # Bytes.
    bandwidth: float  # Bytes in a second.
    operations: float  # FLOP/s in bfloat16. A multiply-add counts as two.
    # Cycles in a second: `operations` over the most that the matrix units do in one cycle.
    clock: float
    devices: int = 1  # The number that JAX shows for one chip. They share its figures evenly.


CHIPS = {
    "v4": Chip(("TPU v4",), 32 << 30, 1200e9, 275e12, 1.05e9),
    "v5e": Chip(("TPU v5 lite", "TPU v5e"), 16 << 30, 819e9, 197e12, 1.5e9),
    "v5p": Chip(("TPU v5", "TPU v5p"), 95 << 30, 2765e9, 459e12, 1.75e9),
    "v6e": Chip(("TPU v6 lite", "TPU v6e"), 32 << 30, 1640e9, 918e12, 1.75e9),
    "tpu7x": Chip(("TPU7x",), 192 << 30, 7400e9, 2307e12, 2.2e9, devices=2),
}


class Slice(NamedTuple):
    family: str
    shape: Shape

    @property
    def chip(self) -> Chip:
        return CHIPS[self.family]

    @property
    def chips(self) -> int:
        return math.prod(self.shape)

    @property
    def name(self) -> str:
        """The three-dimensional families count cores, of which a chip has two."""
        return f"{self.family}-{self.chips * (2 if len(self.shape) == 3 else 1)}"


_SQUARES = [(1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16)]
_ONE_CHIP = (1, 1, 1)
_CUBE_SIDE = 4  # Larger three-dimensional slices are built of such cubes.
_LONGEST_SIDE = 256


def _three_dimensional_shapes(most_chips: int) -> Iterator[Shape]:
    """For each slice size on offer, the shape that is nearest to a cube."""
    yield from [(2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4)]
    sides = range(_CUBE_SIDE, _LONGEST_SIDE + 1, _CUBE_SIDE)
    shapes = itertools.combinations_with_replacement(sides, 3)
    possible = [shape for shape in shapes if math.prod(shape) <= most_chips]
    for _, alike in itertools.groupby(sorted(possible, key=math.prod), math.prod):
        yield min(alike, key=sum)


# As in Cloud TPU's documentation, and in the table of Google's launcher, xpk.
_SHAPES: dict[str, Sequence[Shape]] = {
    "v4": [_ONE_CHIP, *_three_dimensional_shapes(4096)],
    "v5e": _SQUARES,
    "v5p": [*_three_dimensional_shapes(6144)],
    "v6e": _SQUARES,
    "tpu7x": [_ONE_CHIP, *_three_dimensional_shapes(9216)],
}
SLICES = [Slice(family, shape) for family, shapes in _SHAPES.items() for shape in shapes]


def find(name: str) -> Slice:
    by_name = {tpu.name: tpu for tpu in SLICES}
    wanted = name.lower().replace("v5litepod", "v5e").replace("v7x", "tpu7x")
    if wanted not in by_name:
        raise Error(f"There is no tpu {name}; {suggestion(wanted, by_name)}")
    return by_name[wanted]


def compile_only() -> None:
    """Keeps this process off accelerators and the cloud's metadata. Call it before using JAX."""
    os.environ.update(
        JAX_PLATFORMS="cpu",
        TPU_SKIP_MDS_QUERY="1",
        TPU_ACCELERATOR_TYPE="v4-8",
        TPU_WORKER_HOSTNAMES="localhost",
        ALLOW_MULTIPLE_LIBTPU_LOAD="1",
        TPU_LOG_DIR="disabled",
        TPU_STDERR_LOG_LEVEL="3",
    )
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # Loading needs a TPU.


def devices(tpu: Slice) -> "list[jax.Device]":
    from jax.experimental import topologies

    options: dict[str, object] = {"chips_per_host_bounds": _ONE_CHIP} if tpu.chips == 1 else {}
    if tpu.family in ("v4", "v5p"):  # Else each core is a device with half of the chip's memory.
        options["chip_config_name"] = "megacore"
    topology = f"{tpu.family}:{'x'.join(map(str, tpu.shape))}"
    return topologies.get_topology_desc(topology, "tpu", **options).devices
