"""Facts about the machine: its usable cores and memory, and its CPU."""

import contextlib
import ctypes
import functools
import math
import os
import platform
from pathlib import Path

from speculative.errors import Error

# A decoder step is bound by memory bandwidth long before this many threads.
_MAX_THREADS = 16


def thread_count() -> int:
    """SPECULATIVE_THREADS, else the usable cores."""
    if chosen := os.environ.get("SPECULATIVE_THREADS"):
        if not chosen.isdecimal() or int(chosen) < 1:
            raise Error(f"SPECULATIVE_THREADS is {chosen!r}; set it to a whole number from 1 up.")
        return int(chosen)
    return min(usable_cores(), _MAX_THREADS)


def usable_cores() -> int:
    """The number of cores that the CPU affinity and the container's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min(cores or 1, cpu_quota())))


def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float:
    """The container's limit in cores, under either version of cgroups."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / f).read_text() for f in files).split())
            if quota > 0:
                return quota / period
    return math.inf


def memory_bytes(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """The physical memory, or the container's limit if that is less."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for file in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((cgroup / file).read_text()))
    return min(limits)


def free_bytes() -> int:
    """What this process could still take without swapping."""
    import psutil

    own = psutil.Process().memory_info().rss
    return min(psutil.virtual_memory().available, memory_bytes() - own)


def release_freed_memory() -> None:
    """glibc keeps what each thread has freed, which after a compilation is hundreds of MB."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _cpuinfo(field: str) -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            name, _, value = line.partition(":")
            if name.strip() == field:
                return value.strip()
    return ""


@functools.cache
def cpu_features() -> frozenset[str]:
    """The CPU's feature flags, as Linux names them."""
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return frozenset(["asimddp"])  # Every Apple CPU has NEON's dot product.
    return frozenset((_cpuinfo("flags") or _cpuinfo("Features")).split())


def speed_switches() -> list[str | None]:
    """The environment variables that change a compiled program, or its speed."""
    names = "XLA_FLAGS", "LIBTPU_INIT_ARGS", "SPECULATIVE_ISA", "SPECULATIVE_THREADS"
    return [os.environ.get(name) for name in names]


def cpu_name() -> str:
    name = _cpuinfo("model name") or platform.processor() or platform.machine()
    family = _cpuinfo("cpu family")
    return f"{name} (family {family}, model {_cpuinfo('model')})" if family else name


def require_unforked() -> None:
    """A forked process has JAX's and the kernels' locks without their threads, and would hang."""
    if _first_caller_pid() != os.getpid():
        raise Error(
            "This process was forked after a model was loaded; start workers with "
            "multiprocessing.get_context('spawn'), and load the model in each."
        )


_first_caller_pid = functools.cache(os.getpid)
