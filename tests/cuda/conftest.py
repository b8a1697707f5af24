import jax
import pytest

from speculative.kernels.cuda import toolchain
from tests.cuda import emulator


@pytest.fixture(autouse=True)
def emulator_only(request):
    can_emulate = emulator.IS_SUPPORTED and jax.default_backend() == "cpu"
    if request.node.get_closest_marker("emulated") and not can_emulate:
        pytest.skip("it needs the emulated card")


@pytest.fixture
def card(request):
    """The real card where there is one, and otherwise an emulated one."""
    if real := toolchain.card_of(jax.devices()[0]):
        yield real
        return
    if not emulator.IS_SUPPORTED:
        pytest.skip("the emulator's fibers are for Linux on x86-64")
    emulated = getattr(request, "param", emulator.H100)
    with emulator.emulating(emulated):
        yield emulated
