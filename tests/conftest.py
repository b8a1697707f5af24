import os

# Set before JAX is imported: no accelerator, and no probing of cloud addresses.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true")
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import functools
import types

import pytest

import speculative
from speculative.checkpoints.huggingface import Checkpoint
from speculative.cli.main import main
from tests import tiny


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slower checks")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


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
        flan=tiny.write_t5(root / "flan", flan=True),
        gpt2=tiny.write_gpt2(root / "gpt2"),
        gpt2_draft=tiny.write_gpt2(root / "gpt2_draft", noise=0.15, n_positions=24),
    )


@pytest.fixture(scope="session")
def load():
    """`speculative.load`, with generators and their compiled programs shared between tests."""
    return functools.cache(speculative.load)


@pytest.fixture(scope="session")
def hub():
    """Downloads a public model. Away from CI, a hub that cannot be reached skips the test."""

    def download(name):
        try:
            Checkpoint(name).locate_weights()
        except speculative.Error as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(str(error))
        return name

    return download


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return types.SimpleNamespace(status=status, out=out, err=err)

    return run
