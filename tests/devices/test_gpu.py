"""The real GPU compiler, with no GPU."""

import importlib.util
import json
import types

import pytest

from speculative import Error
from speculative.drafters.ngram_table import NgramTable
from speculative.hardware import gpus
from speculative.kernels import XlaBackend
from speculative.loading import placement
from speculative.loading.names import open_checkpoint
from tests import processes, tiny
from tests.cuda import families

needs_compiler = pytest.mark.skipif(
    not importlib.util.find_spec("jax_cuda13_plugin"), reason="the cuda extra is not installed"
)


XXL = {"d_model": 4096, "d_ff": 10240, "num_heads": 64}
SMALL = {"d_model": 512, "d_ff": 1024, "num_heads": 6}


def flan(folder, sizes, layers=1):
    """The flag for a few layers of a Flan-T5. `plan` reads only the config."""
    tiny.write_t5(folder, flan=True)
    sizes = sizes | {"d_kv": 64, "vocab_size": 32128, "num_decoder_layers": layers}
    tiny.reconfigure(folder / "config.json", **sizes)
    return f"--target={folder}"


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return flan(tmp_path_factory.mktemp("gpu") / "t5", XXL)


def compiled(*cases, gpu="h100"):
    flags = (json.dumps([f"--gpu={gpu}", *case]) for case in cases)
    return list(map(json.loads, processes.run("tests/devices/for_gpu.py", *flags)[0].splitlines()))


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize("kernels", ["xla", "cuda"])
def test_no_matrix_is_widened_or_joined_in_memory_and_no_cache_is_copied(target, kernels):
    cases = (
        [target, "--draft=self", "--gamma=3"],
        [target, "--draft=self", "--draft_nodes=15"],
        [target, "--dtype=int8", "--draft=none"],
        [target, "--dtype=int8", "--draft=copy", "--gamma=7"],
    )
    found = compiled(*([*case, f"--kernels={kernels}"] for case in cases))
    cached_keys = 256 * 4096  # Any matrix is larger.
    assert [facts["largest_written"] < cached_keys for facts in found] == [True] * 4


@pytest.mark.slow
@needs_compiler
def test_plan_compiles_a_head_s_training_step(tmp_path):
    flags = flan(tmp_path / "t5", SMALL), "--gpu=h100", "--draft=none", "--student=head", "--json"
    step = json.loads(processes.run("-m", "speculative", "plan", *flags)[0])["training"]
    assert step["fits"] and step["bytes_per_chip"] > 12 * step["trained_weights"] > 1e7


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(
    ("kernels", "sizes", "layers", "most"),
    [("xla", XXL, 24, 480), ("xla", SMALL, 8, 140), ("auto", XXL, 24, 230), ("auto", SMALL, 8, 90)],
)
def test_a_plain_step_takes_few_kernels(tmp_path, kernels, sizes, layers, most):
    flags = "--draft=none", f"--kernels={kernels}"
    found = compiled(*([flan(tmp_path / str(n), sizes, n), *flags] for n in (1, 2)))
    assert [facts["chains"] for facts in found] == [kernels == "auto"] * 2
    one, two = (facts["launches"][0] for facts in found)
    assert one + (two - one) * (layers - 1) <= most


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(("gpu", "most"), [("h100", 227), ("a100", 163), ("l4", 99)])
def test_every_kernel_compiles_for_each_card_within_its_shared_memory(tmp_path, saved, gpu, most):
    t5 = flan(tmp_path / "t5", XXL)
    gemma = f"--target={families.write(saved, tmp_path, 't5gemma2', embed=2304, head_size=256)}"
    gpt2 = f"--target={families.write(saved, tmp_path, 'gpt2', embed=768, head_size=64)}"
    cases = (
        [t5, "--draft=self", "--draft_nodes=31"],
        [gemma, "--draft=self", "--draft_nodes=15", "--max_input_tokens=32"],
        [gpt2, "--draft=none", "--num_beams=4", "--max_input_tokens=32"],
    )
    found = compiled(*([*case, "--kernels=cuda"] for case in cases), gpu=gpu)
    assert all(0 < facts["shared_bytes"] <= most << 10 for facts in found)


@pytest.mark.slow
@needs_compiler
def test_only_loops_that_run_a_model_wait_for_the_host(tmp_path):
    target = flan(tmp_path / "t5", SMALL)
    NgramTable.count([[2, 3, 2, 4]], 2, 32128, "toy").save(bigrams := tmp_path / "bigrams.npz")
    found = compiled(
        [target, f"--draft={bigrams},self", "--gamma=3"],
        [target, "--draft=none", "--num_beams=2"],
    )
    assert [facts["waiting_loops"] for facts in found] == [2, 1]


@pytest.mark.slow
@needs_compiler
@pytest.mark.parametrize(("gpu", "dtype"), [("a100", "bfloat16"), ("T4", "float32")])
def test_plan_counts_launches_and_waits(target, gpu, dtype):
    flags = target, "--draft=self", "--gamma=3", f"--gpu={gpu}", "--json"
    report = json.loads(processes.run("-m", "speculative", "plan", *flags)[0])
    assert report["fits"] and report["dtype"] == dtype
    assert report["kernels"] == ("xla" if gpu == "T4" else "cuda")
    assert report["bytes_per_chip"] > report["weight_bytes_per_chip"]
    seconds = report["estimate"]["seconds"]
    assert report["draft"] == "self" and seconds["target_pass"] > seconds["plain_step"] > 0
    launches, waits = (report["estimate"][name] for name in ("launches", "host_waits"))
    assert min(launches[part] for part in ("prefill", "plain_step", "draft_step")) > 15
    assert (waits["prefill"], waits["plain_step"], waits["draft_step"]) == (0, 1, 1)


@pytest.mark.slow
@needs_compiler
def test_plan_names_the_remedies_for_a_card_that_is_too_small():
    flags = "--target=flan_t5_xxl", "--draft=none", "--gpu=l4"
    out, err = processes.run("-m", "speculative", "plan", *flags, status=1)
    assert "too small" in out and "int8" in err and "XLA_CLIENT_MEM_FRACTION=" in err


def test_an_unknown_card_is_refused(cli):
    assert "did you mean h100" in cli("plan", "--target=t5_small", "--gpu=h1000").err


@pytest.mark.parametrize("name", ["XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"])
def test_a_card_s_memory_follows_jax_s_fraction(monkeypatch, name):
    monkeypatch.setenv(name, ".5")
    assert gpus.find("l4").memory == 11 << 30
    monkeypatch.setenv(name, "90%")
    with pytest.raises(Error, match=f"{name} is '90%'"):
        _ = gpus.find("l4").memory


def test_both_names_of_the_fraction_are_refused_together_as_by_jax(monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", ".5")
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", ".5")
    with pytest.raises(Error, match="unset the second"):
        _ = gpus.find("l4").memory


def test_a_model_that_does_not_fit_names_jax_s_memory_fraction(monkeypatch):
    monkeypatch.setattr(XlaBackend, "device", types.SimpleNamespace(platform="gpu"))
    devices, backend = placement.Devices([], 12e9), XlaBackend(dtype="bfloat16")
    with pytest.raises(Error, match="XLA_CLIENT_MEM_FRACTION=0.95"):
        placement.require_room(open_checkpoint("flan_t5_xxl"), [], backend, devices)
