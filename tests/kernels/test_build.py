import json
import shutil
import subprocess
import types
from pathlib import Path

import pytest

from speculative import Error
from speculative.hardware import host
from speculative.io import cache
from speculative.kernels import choose_backend, cxx
from speculative.kernels.native import build
from tests import processes


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def run_kernel_tests(**environment):
    tests = "tests/kernels/test_kernels.py", "tests/models/test_loaded.py"
    out, _ = processes.run("-m", "pytest", *tests, "-k", "not xla", environment=environment)
    assert " passed" in out


@pytest.mark.slow
@pytest.mark.parametrize("name", build.supported_instruction_sets()[1:])
def test_the_other_instruction_sets_with_more_threads_than_cores(name):
    run_kernel_tests(SPECULATIVE_ISA=name, SPECULATIVE_THREADS="5")


@pytest.mark.slow
@needs("clang++")
def test_built_with_clang():
    run_kernel_tests(CXX="clang++")


ARM_GCC, ARM_CLANG = "aarch64-linux-gnu-g++", "clang++ --target=aarch64-linux-gnu"
X86_GCC = "x86_64-linux-gnu-g++"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiler", "emulator", "features", "expected"),
    [
        pytest.param(compiler, emulator, *rest, marks=needs(gcc, *(
            command.split()[0] for command in (compiler, emulator)
        )))
        for gcc, compiler, emulator, *rest in [
            (ARM_GCC, ARM_GCC, "qemu-aarch64 -cpu neoverse-n1", "asimd asimddp", "neon"),
            (ARM_GCC, ARM_CLANG, "qemu-aarch64 -cpu neoverse-n1", "asimd asimddp", "neon"),
            (ARM_GCC, ARM_GCC, "qemu-aarch64 -cpu cortex-a53", "asimd", "portable"),
            (X86_GCC, X86_GCC, "qemu-x86_64 -cpu Haswell", "avx avx2 fma", "avx2"),
            (X86_GCC, "clang++ --target=x86_64-linux-gnu", "qemu-x86_64 -cpu Haswell",
             "avx avx2 fma", "avx2"),
            (X86_GCC, X86_GCC, "qemu-x86_64 -cpu core2duo", "ssse3", "portable"),
        ]
    ],
)  # fmt: skip
def test_on_an_emulated_cpu(compiler, emulator, features, expected, tmp_path, monkeypatch):
    """The emulator stops at any instruction that its CPU lacks."""
    monkeypatch.delenv("SPECULATIVE_ISA", raising=False)
    monkeypatch.setattr(host, "cpu_features", lambda: frozenset(features.split()))
    variant, program = build.chosen_variant(), tmp_path / "check"
    assert variant.instruction_set == expected
    source = Path(__file__).with_name("check.cc")
    build.compile_source(source, program, "-static", *variant.flags, compiler=compiler)
    run = subprocess.run([*emulator.split(), program], capture_output=True, text=True, check=False)
    assert (run.returncode, run.stdout) == (0, "")


@pytest.mark.slow
@needs(X86_GCC, "qemu-x86_64")
def test_avx_vnni_with_its_instruction_in_software(tmp_path):
    source, program = Path(__file__).with_name("check.cc"), tmp_path / "check"
    flags = "-static", "-mavx2", "-mfma", "-include", str(source.with_name("soft_vnni.h"))
    build.compile_source(source, program, *flags, compiler=X86_GCC)
    run = subprocess.run(
        ["qemu-x86_64", "-cpu", "Haswell", program], capture_output=True, check=False
    )
    assert (run.returncode, run.stdout) == (0, b"")


@pytest.mark.slow
@needs(X86_GCC)
@pytest.mark.parametrize("more", ["avx_vnni", "avx512f avx512bw", "avx512f avx512bw avx512_vnni"])
def test_what_qemu_cannot_run_compiles(more, tmp_path):
    (variant,) = (v for v in build.VARIANTS if v.features == ("avx2", "fma", *more.split()))
    source, assembly = Path(__file__).with_name("check.cc"), tmp_path / "check.s"
    build.compile_source(source, assembly, "-S", *variant.flags, compiler=X86_GCC)
    assert ("vpdpbusd" in assembly.read_text()) == variant.has_dot_product


@pytest.mark.parametrize(("compiler", "used"), [("true", True), ("false", False), ("absent", True)])
def test_avx_vnni_is_used_unless_the_compiler_refuses_it(compiler, used, monkeypatch):
    monkeypatch.delenv("SPECULATIVE_ISA", raising=False)
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setattr(host, "cpu_features", lambda: frozenset({"avx2", "fma", "avx_vnni"}))
    variant = build.chosen_variant()
    assert (variant.instruction_set, variant.has_dot_product) == ("avx2", used)


@pytest.mark.parametrize(
    "damage",
    [
        lambda whole: b"",
        lambda whole: whole[: len(whole) // 2],
        lambda whole: whole[:4096] + bytes(4096) + whole[8192:],
    ],
    ids=["emptied", "cut short", "partly zeroed"],
)
def test_a_damaged_library_is_rebuilt_and_a_sound_one_is_not(damage, tmp_path, monkeypatch):
    builds = [cache.fetch(build.library_path())] * 2
    monkeypatch.setattr(build, "_compile_library", builds.pop)
    monkeypatch.setenv("SPECULATIVE_CACHE", str(tmp_path))
    path = build.library_path()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    for _ in range(2):
        assert build.library_path().read_bytes() == whole


@pytest.mark.slow
def test_without_a_compiler_xla_is_used_and_that_is_said_once(folders, tmp_path, load):
    command = "-m", "speculative", "generate", "--target", folders.t5, "--draft", folders.t5_draft
    bare = {"CXX": "no-such-compiler", "SPECULATIVE_CACHE": str(tmp_path)}
    out, err = processes.run(*command, "--json", "--max_new_tokens=9", "a fox", environment=bare)
    assert err.count("no C++ compiler") == 1
    (expected,) = load(folders.t5, "none").generate(["a fox"], max_new_tokens=9)
    assert json.loads(out)["tokens"] == expected.tokens
    assert any((tmp_path / "programs").iterdir()), "compiled programs are kept on disk"

    _, err = processes.run(*command, "--kernels=native", "a fox", status=1, environment=bare)
    assert err.count("\n") == 1


@pytest.mark.slow
@pytest.mark.parametrize("writable", [True, False])
def test_two_first_runs_at_once(folders, tmp_path, writable):
    (tmp_path / "file").touch()  # Not even root can make a folder inside a file.
    cache = {"SPECULATIVE_CACHE": str(tmp_path / ("new" if writable else "file/cache"))}
    command = "-m", "speculative", "generate", "--target", folders.t5, "--kernels=native"
    runs = [processes.start(*command, "--max_new_tokens=9", "a", environment=cache) for _ in "ab"]
    first, second = (processes.finish(run)[0] for run in runs)
    assert first == second != "" and len(list(tmp_path.glob("new/kernels/*.so"))) == writable


def test_the_library_is_cached_by_jaxlib_instruction_set_and_compiler(monkeypatch):
    monkeypatch.delenv("SPECULATIVE_ISA", raising=False)
    monkeypatch.setattr(host, "cpu_features", lambda: frozenset({"avx2", "fma"}))
    names = [build.library_name()]
    monkeypatch.setattr(host, "cpu_features", frozenset)
    names.append(build.library_name())
    monkeypatch.setenv("CXX", "another")
    names.append(build.library_name())
    monkeypatch.setattr(cxx.jaxlib, "__version__", "0.0.1")
    assert len({*names, build.library_name()}) == 4


def test_an_instruction_set_that_the_cpu_lacks_is_refused(monkeypatch):
    monkeypatch.setenv("SPECULATIVE_ISA", "avx512")
    monkeypatch.setattr(host, "cpu_features", lambda: frozenset({"avx2", "fma", "avx512f"}))
    with pytest.raises(Error, match="this CPU has avx2, portable"):
        build.chosen_variant()


def test_a_mac_gets_the_neon_kernels(monkeypatch):
    monkeypatch.setattr(host.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(host.platform, "machine", lambda: "arm64")
    monkeypatch.setattr(host, "cpu_features", host.cpu_features.__wrapped__)
    assert build.supported_instruction_sets() == ["neon", "portable"]


@pytest.mark.parametrize(("capability", "dtype"), [("7.5", "float32"), ("10.0", "bfloat16")])
def test_a_gpu_gets_bfloat16_only_if_it_has_the_arithmetic(capability, dtype):
    gpu = types.SimpleNamespace(platform="gpu", compute_capability=capability)
    assert choose_backend("xla", None, gpu).dtype == dtype


def test_a_tpu_gets_xla_in_bfloat16():
    tpu = types.SimpleNamespace(platform="tpu")
    backend = choose_backend("auto", None, tpu)
    assert (backend.name, backend.dtype) == ("xla", "bfloat16")
    with pytest.raises(Error, match="kernels=native runs on a CPU"):
        choose_backend("native", None, tpu)
