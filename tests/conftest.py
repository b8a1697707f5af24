import os

# Set before JAX is imported: no accelerator unless one is named, and no probing of cloud addresses.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.update(TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a card.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import collections
import dataclasses
import functools
import itertools
import json
import tarfile
import types

import jax
import pytest

import speculative
from speculative.cli.main import main
from speculative.cost_model.passes import ModelTiming, PassTimes
from speculative.engine import programs
from speculative.hardware import clock, profiles, spare_cores
from speculative.loading.names import open_checkpoint
from speculative.policy import timing_cache
from tests import accelerator, tiny
from tests import bucket as stand_in
from tests.processes import ROOT, with_last_values

STORAGE = stand_in.serve()  # For every test, so that no gs:// path can leave the machine.
OPTIMISED_PROGRAMS = collections.OrderedDict()


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slower checks")
    parser.addoption("--as-accelerator", action="store_true", help="see tests/accelerator.py")


def pytest_configure(config):
    """Compiling is most of a run, and JAX 0.10's older emitters take a third less time.

    They are chosen for a whole process, so only `-m optimised` has the emitters that users have.
    """
    if config.getoption("markexpr") != "optimised" and jax.__version_info__ < (0, 11):
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_after_first") and item.function in seen:
            item.add_marker("slow")
        seen.add(item.function)


def is_on_accelerator(config):
    return config.getoption("--as-accelerator") or jax.default_backend() != "cpu"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A fixture would come too late for the models that a module's fixtures load."""
    if not is_on_accelerator(item.config) or item.nodeid.startswith(accelerator.OWN_DEFAULTS):
        return (yield)
    with accelerator.in_float32_on_xla(is_simulated=jax.default_backend() == "cpu"):
        return (yield)


def pytest_runtest_setup(item):
    if is_on_accelerator(item.config):
        accelerator.skip_if_for_cpu(item)
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


@pytest.fixture(autouse=True)
def optimisation(request, monkeypatch):
    """XLA's optimisations double a test's time, so only `--slow` has them, and only where marked.

    Commands that run in a process of their own always have them.
    """
    wanted = request.config.getoption("--slow") and request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", not wanted)
    if wanted:
        monkeypatch.setattr(programs, "_compiled", OPTIMISED_PROGRAMS)


@pytest.fixture(autouse=True)
def fake_clock(request, monkeypatch):
    """Tests run the controller that users get. Unless one is marked, each reading of the clock
    adds a microsecond, passes take as long as was guessed, and no timing outlives its generator.
    So counts repeat."""
    if request.node.get_closest_marker("timed"):
        return
    ticks = itertools.count()
    monkeypatch.setattr(clock, "now", lambda: next(ticks) * 1e-6)
    monkeypatch.setattr(timing_cache, "_path", lambda *subject: None)
    monkeypatch.setattr(timing_cache, "forget_passes", lambda model: None)
    monkeypatch.setattr(timing_cache, "time_passes", guessed_passes)


@pytest.fixture(autouse=True)
def no_spare_cores(monkeypatch):
    """On a large machine too, nothing compiles in the background unless a test asks for it."""
    monkeypatch.setattr(spare_cores, "count", lambda platform: 0)


def guessed_passes(model):
    guess = ModelTiming.of(model)
    return PassTimes(guess.decoding, guess.padding)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for all workers, apart from the user's own."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["SPECULATIVE_CACHE"] = str(shared / "cache")


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Tiny random models in Hugging Face's layout. Each draft is its target with noise added."""
    root = tmp_path_factory.mktemp("models")
    return types.SimpleNamespace(
        t5=tiny.write_t5(root / "t5"),
        t5_draft=tiny.write_t5(root / "t5_draft", noise=0.15),
        wide=tiny.write_t5(root / "wide", num_heads=8),
        flan=tiny.write_t5(root / "flan", flan=True),
        llama=tiny.write_llama(root / "llama"),
        llama_draft=tiny.write_llama(root / "llama_draft", noise=0.15),
        gpt2=tiny.write_gpt2(root / "gpt2"),
        gpt2_draft=tiny.write_gpt2(root / "gpt2_draft", noise=0.15, n_positions=24),
    )


@pytest.fixture(scope="session")
def t5x_folders(tmp_path_factory):
    """Four tiny checkpoints that T5X wrote, with its outputs. The archive's README has more."""
    root = tmp_path_factory.mktemp("t5x")
    with tarfile.open(ROOT / "tests/data/tiny_checkpoints.tar.gz") as archive:
        archive.extractall(root, filter="data")
    return root


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Tiny models that transformers and PEFT saved, from scripts/make_reference.py."""
    root = tmp_path_factory.mktemp("saved")
    with tarfile.open(ROOT / "tests/data/families.tar.xz") as archive:
        archive.extractall(root, filter="data")
    for path in root.glob("*/adapter_config.json"):
        base = json.loads(path.read_text())["base_model_name_or_path"]
        tiny.reconfigure(path, base_model_name_or_path=str(root / base))
    return root


@pytest.fixture
def bucket(tmp_path):
    """Serves the test's folder at `bucket.url`."""
    STORAGE.reset({"tests": tmp_path})
    return STORAGE


@pytest.fixture(scope="session")
def load():
    """`speculative.load`, with generators and their compiled programs shared between tests."""
    return functools.cache(speculative.load)


@pytest.fixture(scope="session")
def hub():
    """Downloads a public model. Away from CI, a hub that cannot be reached skips the test."""

    def download(name):
        try:
            open_checkpoint(name).fetch()
        except speculative.Error as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(error))
        return name

    return download


@pytest.fixture
def profile(monkeypatch):
    """Changes figures of the CPU's profiles."""

    def change(**figures):
        for name in ("native_cpu", "xla_cpu"):
            usual = getattr(profiles, name)
            changed = lambda *given, usual=usual: dataclasses.replace(usual(*given), **figures)  # noqa: E731
            monkeypatch.setattr(profiles, name, changed)

    return change


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main(with_last_values(arguments))
        out, err = capsys.readouterr()
        return types.SimpleNamespace(status=status, out=out, err=err)

    return run
