"""NVIDIA GPUs by their data sheets, and stand-ins for them that the compiler accepts."""

import os
import re
from typing import TYPE_CHECKING, NamedTuple

from speculative.errors import Error
from speculative.options.validation import require, suggestion

if TYPE_CHECKING:
    import jax

# JAX reads either name, and refuses both together.
_FRACTION, _OLD_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_DEFAULT_FRACTION = "0.75"
MORE_MEMORY = f"give JAX more of the card with {_FRACTION}=0.95 and no {_OLD_FRACTION}"


class Multiprocessor(NamedTuple):
    shared_memory: int  # Bytes.
    threads: int
    float32_units: int


class Card(NamedTuple):
    kind: str  # JAX's name for it.
    compute_capability: str
    memory_gib: int
    bandwidth: float  # Bytes in a second.
    operations: float  # FLOP/s in bfloat16, or in float32 on a card without bfloat16.
    multiprocessors: int
    clock_ghz: float
    l2_cache_mib: int
    devices: int = 1  # The number of devices that JAX shows for one card.

    @property
    def memory(self) -> int:
        """The bytes that JAX may use."""
        if os.environ.get(_FRACTION) and os.environ.get(_OLD_FRACTION):
            raise Error(f"JAX refuses {_FRACTION} beside {_OLD_FRACTION}; unset the second.")
        name = _OLD_FRACTION if os.environ.get(_OLD_FRACTION) else _FRACTION
        fraction = os.environ.get(name) or _DEFAULT_FRACTION
        require(name, fraction, bool(re.fullmatch(r"0?\.\d+|1\.?0*", fraction)), "0 to 1")
        return int(float(fraction) * (self.memory_gib << 30))

    @property
    def float32_rate(self) -> float:
        """Multiply-adds in a second."""
        units = _MULTIPROCESSORS[self.compute_capability].float32_units
        return self.multiprocessors * units * self.clock_ghz * 1e9


CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", "9.0", 79, 3350e9, 989e12, 132, 1.98, 50),
    "h200": Card("NVIDIA H200", "9.0", 139, 4800e9, 989e12, 132, 1.98, 50),
    "a100": Card("NVIDIA A100-SXM4-40GB", "8.0", 39, 1555e9, 312e12, 108, 1.41, 40),
    "l4": Card("NVIDIA L4", "8.9", 22, 300e9, 121e12, 58, 2.04, 48),
    "t4": Card("Tesla T4", "7.5", 15, 320e9, 8.1e12, 40, 1.59, 4),
}
_MULTIPROCESSORS = {
    "9.0": Multiprocessor(228 << 10, 2048, 128),
    "8.9": Multiprocessor(100 << 10, 1536, 128),
    "8.0": Multiprocessor(164 << 10, 2048, 64),
    "7.5": Multiprocessor(64 << 10, 1024, 64),
}


def find(name: str) -> Card:
    if name.lower() not in CARDS:
        raise Error(f"There is no gpu {name}; {suggestion(name.lower(), CARDS)}")
    return CARDS[name.lower()]


def predates_ampere(device: "jax.Device") -> bool:
    """Such a card has no bfloat16 arithmetic."""
    return getattr(device, "compute_capability", "").startswith(("5.", "6.", "7."))


def devices(card: Card) -> "list[jax.Device]":
    """One card, described as XLA's `GpuTargetConfigProto`."""
    from jax.experimental import topologies

    major, minor = map(int, card.compute_capability.split("."))
    core = _MULTIPROCESSORS[card.compute_capability]
    figures = {
        "core_count": card.multiprocessors,
        "clock_rate_ghz": card.clock_ghz,
        "device_memory_size": card.memory_gib << 30,
        "memory_bandwidth": int(card.bandwidth),
        "l2_cache_size": card.l2_cache_mib << 20,
        "fpus_per_core": core.float32_units,
        "threads_per_core_limit": core.threads,
        "shared_memory_per_core": core.shared_memory,
        # From Ampere on, CUDA keeps 1 KiB for itself.
        "shared_memory_per_block_optin": core.shared_memory - 1024 * (major >= 8),
        "shared_memory_per_block": 48 << 10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "registers_per_core_limit": 1 << 16,
        "registers_per_block_limit": 1 << 16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} }}",
    }
    info = " ".join(f"{name}: {value}" for name, value in figures.items())
    config = (
        f'gpu_device_info {{ {info} }} platform_name: "CUDA" device_description_str: "{card.kind}"'
        " runtime_version { major: 13 } dnn_version_info { major: 9 minor: 10 }"
    )
    return topologies.get_topology_desc("", "cuda", target_config=config, topology="1x1x1").devices
