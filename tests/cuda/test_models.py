"""Whole models on the CUDA kernels: their logits, their bits, and the chain that a pass is."""

import re

import jax
import numpy as np
import pytest

from speculative.decoding.protocols import Inputs
from speculative.kernels import Norm
from speculative.kernels.cuda import chain, launch, rows
from speculative.kernels.cuda.backend import CudaBackend
from speculative.loading import kernel_check
from speculative.loading.names import open_checkpoint
from tests import processes, tiny
from tests.cuda import emulator, families
from tests.kernels.test_kernels import normal

TOKENS = np.random.default_rng(0).integers(3, 48, (2, 2, 24)).tolist()
IN_INT8 = ("t5", "gpt2", "gemma2", "qwen2", "bart", "t5gemma2")


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "bfloat16") for name in families.NAMES), *((name, "int8") for name in IN_INT8)],
)
@pytest.mark.slow_after_first
def test_logits_are_as_close_to_float32_s_as_xla_s_are(card, saved, tmp_path, name, dtype):
    folder = families.write(saved, tmp_path, name)
    model = open_checkpoint(folder).load(CudaBackend(card=card, dtype=dtype))
    on_xla = model.on(model.backend.for_prefill())
    if dtype == "bfloat16":
        on_xla = tiny.network(folder, "xla", dtype)
    exact, ours, theirs = (
        tiny.forced_logits(each, *TOKENS)
        for each in (tiny.network(folder, "xla", "float32"), model, on_xla)
    )
    errors = [np.linalg.norm(logits - exact) / np.linalg.norm(exact) for logits in (ours, theirs)]
    # The two round in other places, so on so few logits either may be a little nearer.
    assert errors[0] <= 1.25 * errors[1] < 0.25


@pytest.mark.parametrize("name", ["llama3", "t5gemma2", "gpt2", "bart"])
@pytest.mark.slow
def test_a_token_s_logits_have_the_same_bits_in_every_kind_of_pass(card, saved, tmp_path, name):
    config = open_checkpoint(families.write(saved, tmp_path, name)).config
    assert kernel_check._fault(config, CudaBackend(card=card)) is None


@pytest.mark.slow
def test_rounding_alone_does_not_fail_the_check_of_unscaled_heads_of_256(card, saved, tmp_path):
    config = open_checkpoint(families.write(saved, tmp_path, "t5", 256, head_size=256)).config
    assert kernel_check._fault(config, CudaBackend(card=card)) is None


def traced_pass(model):
    one, ids = np.ones(2, np.int32), np.ones((2, 3), np.int32)
    cache = jax.eval_shape(lambda model: model.begin(Inputs(ids, one, ids, one), 300), model)
    return jax.make_jaxpr(lambda model, cache: model.score(cache, ids, one, one, True))(
        model, cache
    )


@pytest.mark.parametrize("name", families.NAMES)
def test_a_pass_is_one_chained_call(card, saved, tmp_path, monkeypatch, name):
    monkeypatch.setattr(chain.binaries, "load", lambda kernels: None)
    model = open_checkpoint(families.write(saved, tmp_path, name)).abstract(CudaBackend(card=card))
    text = str(traced_pass(model.keeping_states([0])))
    assert text.count("ffi_call") == 1 and "launch_kernel" not in text and "dot_general" not in text


def test_the_layers_share_the_memory_of_attention_s_parts(card, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(chain.binaries, "load", lambda kernels: None)
    model = open_checkpoint(families.write(saved, tmp_path, "t5")).abstract(CudaBackend(card=card))
    (call,) = (each for each in traced_pass(model).eqns if each.primitive.name == "ffi_call")
    is_parts = [result.aval.shape[1:] == (2, model.config.head_size + 1) for result in call.outvars]
    assert sum(is_parts) == 1 < model.config.decoder_layers


def test_a_prefill_s_sums_do_not_depend_on_the_capacity(saved, tmp_path):
    """A draft's tree changes the capacity, and XLA may sum in another order for another shape."""
    checkpoint = open_checkpoint(families.write(saved, tmp_path, "llama3"))
    model = checkpoint.abstract(CudaBackend(card=emulator.H100))
    ids, length = np.ones((1, 32), np.int32), np.int32([30])

    def sums(capacity):
        prefill = jax.jit(lambda model: model.prefill(Inputs(ids, length, ids, length), capacity))
        text = prefill.trace(model).lower(lowering_platforms=("cuda",)).as_text()
        return re.findall(r"stablehlo\.(?:reduce|dot_general)\b.*: (.*)", text)

    assert sums(160) == sums(223) != []


def twice_normalized(card, is_declared):
    """The second norm's scale is the first one's result. Also counts the early launches."""
    x = normal(1, 64)

    def operations():
        scale = rows.normalize(card, x, Norm(x[0], 0.0))
        buffers = {"X": x, "BIAS": None, "RESIDUAL": None}
        return launch.launch(
            "normalize",
            card,
            early={"SCALE": scale} if is_declared else None,
            late=buffers if is_declared else {"SCALE": scale} | buffers,
            results=[launch.floats(1, 64)],
            constants={"ROWS": 1, "DEPTH": 64, "ROW_WARPS": 1, "EPSILON": 0.0},
            grid=(1, 1, 1),
        )[0]

    before = emulator.library().count_early_launches()
    is_right = np.allclose(chain.chained(operations), x**3 / np.mean(x**2), rtol=1e-4)
    return is_right, emulator.library().count_early_launches() - before


@pytest.mark.emulated
def test_a_kernel_that_reads_its_chain_s_result_early_does_not_start_early(card):
    assert twice_normalized(card, is_declared=False) == (True, 1)
    early_read = "const float early = buffers.get<float>(SCALE)[threadIdx.x % 32];\n"
    wait = "wait_for_previous_kernel();"
    use = " if (early != early) return;"
    with emulator.mutated("normalize.cu", wait, early_read + wait + use):
        assert twice_normalized(card, is_declared=False) == (False, 1)
        assert twice_normalized(card, is_declared=True) == (True, 0)


@pytest.mark.emulated
@pytest.mark.parametrize("card", [emulator.A100], indirect=True)
def test_no_kernel_starts_early_on_a_card_that_cannot_overlap_them(card):
    assert twice_normalized(card, is_declared=False) == (True, 0)


@pytest.mark.emulated
def test_a_kernel_that_never_waits_is_caught(card):
    with emulator.mutated("normalize.cu", "wait_for_previous_kernel();", ""):  # noqa: SIM117
        with pytest.raises(Exception, match="normalize: CUDA error 719"):
            rows.normalize(card, normal(1, 8), Norm(normal(8), 0.0)).block_until_ready()


def sanitized(*arguments, status=0):
    return processes.run(*arguments, environment=emulator.sanitizer_environment(), status=status)


@pytest.mark.slow
@pytest.mark.emulated
def test_the_kernels_pass_under_address_sanitizer():
    cases = "not (l4 or that_fails or 96 or 256 or tile)"
    out, _ = sanitized(
        "-m", "pytest", "--slow", "-sq", "tests/cuda/test_operations.py", "-k", cases
    )
    assert " passed" in out and "skipped" not in out


@pytest.mark.slow
@pytest.mark.emulated
def test_address_sanitizer_catches_a_read_past_a_buffer():
    program = """
import numpy as np
from speculative.kernels.cuda import rows
from tests.cuda import emulator
with emulator.emulating(), emulator.mutated("copy_rows.cu", "= x[i]", "= x[i + 1]"):
    rows.split_heads(emulator.H100, np.ones((1, 1, 2, 8), np.float32), 2)[0].block_until_ready()
"""
    assert "heap-buffer-overflow" in sanitized("-c", program, status=1)[1]
