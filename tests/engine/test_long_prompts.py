"""What only an accelerator gets: long passes over a prompt, and a batch as large as the memory."""

import dataclasses
import functools
import logging

import jax
import numpy as np
import pytest

from speculative.decoding.protocols import Inputs
from speculative.engine import admission, loop_program, shapes, sizing
from speculative.engine.request import Prompt, Request
from speculative.engine.signatures import signature
from speculative.hardware import profiles
from speculative.kernels import XlaBackend
from speculative.kernels.cuda.backend import XlaOnCudaLayout
from speculative.kernels.xla import long_passes
from speculative.loading.names import open_checkpoint
from speculative.options import Options
from tests import tiny

TOKENS = np.random.default_rng(0).integers(3, 250, (2, 512), np.int32)
LENGTHS = np.int32([500, 270])
INPUTS = Inputs(TOKENS[:, :1], 0 * LENGTHS, TOKENS, LENGTHS)


@pytest.fixture
def long_pass_bytes(monkeypatch):
    return functools.partial(monkeypatch.setattr, XlaBackend, "long_pass_bytes")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """In a GPU's layout, with heads that cuDNN takes."""
    folder = tiny.write_llama(tmp_path_factory.mktemp("long") / "model", head_dim=64)
    return open_checkpoint(folder).load(XlaOnCudaLayout())


def next_logits(model, capacity=520):
    def read(model):
        last = TOKENS[[0, 1], LENGTHS - 1][:, None]
        return model.score(model.prefill(INPUTS, capacity), last, LENGTHS - 1, LENGTHS * 0 + 1)[0]

    return np.asarray(jax.jit(read)(model))


@pytest.fixture(scope="module")
def in_short_passes(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(XlaBackend, "long_pass_bytes", 0)
        return next_logits(model)


def test_a_card_s_own_cudnn_passes_its_check(model, in_short_passes):
    if not long_passes._has_cudnn(jax.devices()[0]):
        pytest.skip("it needs a GPU")
    assert long_passes._works((2, 512, 4, 64), 2)
    assert np.linalg.norm(next_logits(model) - in_short_passes) < 0.03 * np.linalg.norm(
        in_short_passes
    )


def causal(queries, keys, values, scale, is_causal=True):
    return jax.nn.dot_product_attention(queries, keys, values, scale=scale, is_causal=is_causal)


def missing(*_):
    raise RuntimeError("cuDNN is not detected.")


@pytest.mark.parametrize(
    ("cudnn", "notice"),
    [
        (causal, None),
        (missing, "not detected"),
        (functools.partial(causal, is_causal=False), "results are wrong"),
    ],
)
def test_one_long_pass_reads_what_short_ones_do_whether_or_not_cudnn_works(
    model, in_short_passes, long_pass_bytes, monkeypatch, caplog, cudnn, notice
):
    """JAX's plain attention stands in for cuDNN's."""
    calls = []
    # A layer is traced once for each config, so this case gets its own.
    config = dataclasses.replace(model.config, max_positions=2000 + len(notice or ""))
    model = dataclasses.replace(model, config=config)
    long_pass_bytes(1e9)
    caplog.set_level(logging.INFO, "speculative")
    monkeypatch.setattr(long_passes, "_has_cudnn", lambda device: True)
    monkeypatch.setattr(long_passes, "_attention", lambda *a: calls.append(None) or cudnn(*a))
    monkeypatch.setattr(long_passes, "_works", functools.cache(long_passes._works.__wrapped__))
    error = np.linalg.norm(next_logits(model) - in_short_passes) / np.linalg.norm(in_short_passes)
    assert error < 0.03
    assert len(calls) == (1 if notice else 2)  # The check, and the layers.
    assert (notice in caplog.text) if notice else not caplog.text


def test_a_pass_is_as_long_as_the_memory_allows(model, long_pass_bytes):
    long_pass_bytes(0)
    assert [model.longest_pass(1, width) for width in (1, 32, 4096)] == [1, 32, 256]
    long_pass_bytes(3000 * model.activation_bytes)
    assert [model.longest_pass(rows, 4096) for rows in (1, 2, 64)] == [2048, 1024, 256]
    assert model.longest_pass(1, 700) == 512


def test_a_long_pass_gives_the_same_bits_in_any_capacity(model, long_pass_bytes):
    long_pass_bytes(1e9)
    caches = (jax.jit(model.prefill, static_argnums=1)(INPUTS, slots) for slots in (520, 700))
    small, large = (cache.self_attention[-1].keys[:, :, :512] for cache in caches)
    assert small.any() and np.array_equal(small, large)


def test_only_a_prompt_that_is_mostly_cached_is_read_in_short_passes(
    folders, load, long_pass_bytes, monkeypatch
):
    generator, text = (
        load(folders.llama, "none", kernels="xla").with_draft(None),
        TOKENS[0].tolist(),
    )
    prompts = [text[:400], text[:400] + text[:20], text[:40] + text[::-1][:400]]
    expected = [r.tokens for r in generator.generate(prompts, max_new_tokens=4, batch_size=1)]
    long_pass_bytes(1e9)
    fresh = generator.with_draft(None)
    found = [fresh.generate([prompt], max_new_tokens=4)[0] for prompt in prompts]
    assert [result.tokens for result in found] == expected
    assert [result.cached_tokens for result in found] == [0, 399, 0]


@pytest.mark.parametrize(
    ("free", "tokens", "options", "rows"),
    [
        (38e9, 30, {}, 128),
        (38e9, 500, {}, 32),
        (2e9, 30, {}, 8),
        (38e9, 30, {"num_beams": 4}, 32),
        (38e9, 30, {"gamma": 4}, 32),  # The CUDA kernels would not draft for more.
        (38e9, 30, {"temperature": 1, "verifier": "token"}, 32),
        (38e9, 30, {"batch_size": 5}, 5),
    ],
)
def test_the_default_batch_on_an_accelerator_follows_the_free_memory(free, tokens, options, rows):
    xxl = open_checkpoint("flan_t5_xxl").abstract(XlaBackend(dtype="bfloat16"))
    room = shapes.room_of(xxl, free)
    geometry = sizing.Geometry(profiles.gpu("NVIDIA H100 80GB HBM3"), 1, True, 2**20, room)
    request = Request(Prompt(0, [5] * tokens, False), Options(max_new_tokens=256, **options))
    assert admission.footprint_of(geometry, request).max_size == rows


def test_a_scheduler_of_few_shapes_compiles_one_loop_for_mixed_inputs(folders, load, monkeypatch):
    generator, loops, get = load(folders.t5, "none", kernels="xla"), set(), loop_program.get

    def recorded(programs, decoder, state):
        loops.add(signature(state))
        return get(programs, decoder, state)

    monkeypatch.setattr(loop_program, "get", recorded)
    scheduler = generator.scheduler()
    scheduler.has_few_shapes = True
    for lengths in ([3, 100, *[40] * 20], [5]):
        requests = [
            Request(Prompt(i, [7] * n, False), Options(max_new_tokens=limit, batch_size=8))
            for i, n in enumerate(lengths)
            for limit in [200 if n == 3 else 4]
        ]
        assert len(list(scheduler.complete(requests))) == len(lengths)
    assert len(loops) == 1
