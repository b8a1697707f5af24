"""Compiles C++ libraries on first use, because the FFI headers belong to the local jaxlib."""

import contextlib
import functools
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import filelock
import jax
import jaxlib

from speculative.errors import Error, first_line
from speculative.io import cache

_CACHE_BYTES = 16 << 20  # Room for a few dozen builds.


def library_name(sources: Iterable[Path], flags: object) -> str:
    """A file name that changes with the sources, the flags, jaxlib, CXX and the system."""
    system = (platform.system(), platform.machine(), platform.libc_ver(), os.environ.get("CXX"))
    digest = hashlib.sha256(repr((flags, jaxlib.__version__, system)).encode())
    for source in sorted(sources):
        digest.update(source.read_bytes())
    return f"{digest.hexdigest()[:24]}.so"


def cached_library(name: str, build: Callable[[], bytes]) -> Path:
    """The path of a library in the cache, which is built if it is missing or damaged."""
    path = cache.folder("kernels") / name
    if cache.fetch(path) is not None:
        return path
    path = cache.writable(path.parent) / path.name
    # Of several first runs at once, one compiles and the others wait for it.
    with filelock.FileLock(path.with_suffix(".lock")):
        if cache.fetch(path) is None:
            # The loader ignores the checksum that this appends.
            cache.store(path, build(), _CACHE_BYTES)
    if cache.fetch(path) is None:
        raise Error(f"they could not be saved in {path.parent}; is the disk full?")
    return path


def compile_library(source: Path, *flags: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "library.so")
        compile_source(source, output, "-shared", "-fPIC", *flags)
        return output.read_bytes()


def compile_source(source: Path, output: Path, *flags: str, compiler: str | None = None) -> None:
    """The source may include XLA's headers."""
    command = _compiler(compiler or os.environ.get("CXX"))
    arguments = [*command, *flags, "-I", jax.ffi.include_dir(), str(source), "-o", str(output)]
    try:
        subprocess.run(arguments, check=True, capture_output=True, text=True)
    except subprocess.CalledProcessError as error:
        causes = [line for line in error.stderr.splitlines() if "error" in line]
        cause = causes[0] if causes else f"exit status {error.returncode}"
        raise Error(f"{command[0]} could not compile them ({cause})") from error
    except OSError as error:
        raise Error(f"{command[0]} could not be run ({first_line(error)})") from error


@functools.cache
def refuses(compiler: str | None, flag: str) -> bool:
    """A compiler that cannot be run refuses nothing, so that a cached library is still found."""
    with contextlib.suppress(Error, OSError):
        command = [*_compiler(compiler), flag, "-E", "-x", "c++", os.devnull]
        return subprocess.run(command, capture_output=True, check=False).returncode != 0
    return False


def _compiler(named: str | None) -> list[str]:
    for command in [shlex.split(named)] if named else [["g++"], ["clang++"], ["c++"]]:
        if shutil.which(command[0]):
            return command
    raise Error("no C++ compiler was found; install g++ or clang++, or name one in CXX")
