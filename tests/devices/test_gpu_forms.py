"""The forms that decoding and the kernels take on a GPU, run on a CPU against the usual ones."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from speculative.decoding import processors
from speculative.decoding.automata import Automaton
from speculative.decoding.phrases import PhraseMatcher
from speculative.decoding.protocols import Inputs
from speculative.decoding.sampling import Sampling
from speculative.drafters.cascade import Cascade
from speculative.drafters.model import ModelDrafter
from speculative.drafters.ngram import NgramDrafter
from speculative.drafters.ngram_table import NgramTable
from speculative.kernels import XlaBackend
from speculative.kernels.xla import gpu
from speculative.loading.names import open_checkpoint
from tests import tiny, toy


class OnGpu(toy.Table):
    platform = "gpu"


TARGET = toy.random_table(0, vocab=6)
CLOSE = ModelDrafter(toy.Table(TARGET.logits + 0.5 * toy.random_table(1, vocab=6).logits))
TEXTS = [[0, 2, 3, 3, 5, 1], [2, 4, 0, 2, 1], [3, 2, 5, 4]]
BIGRAM = NgramDrafter.from_table(NgramTable.count(TEXTS, 2, 6, "toy", start=[0]))
SAMPLED = {"temperature": 1.0, "processors": (processors.NoRepeatNgram(3),)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("drafter", "options"),
    [
        (CLOSE, SAMPLED | {"nodes": 9}),
        (Cascade(BIGRAM, CLOSE, gamma=3), {"costs": toy.costs(0.05, 1e9), "eos": -1}),
        (Cascade(CLOSE, CLOSE, gamma=2), SAMPLED | {"verifier": "block"}),
        (toy.random_table(2, vocab=6), {"lenience": np.float32(0.3), "eos": -1}),
    ],
    ids=["tree", "bigram in a cascade", "cascade with q", "lenient"],
)
def test_the_loops_give_the_usual_tokens_and_counts(drafter, options):
    options = {"length": 12, "rows": 200, "gamma": 4, "verifier": "coupled"} | options
    usual, on_gpu = (
        toy.decode(target, drafter, **options) for target in (TARGET, OnGpu(TARGET.logits))
    )
    assert 0 < toy.accepted(usual).sum() < usual.drafted.sum()
    jax.tree.map(np.testing.assert_array_equal, on_gpu.without_caches(), usual.without_caches())


@pytest.fixture
def on_both(monkeypatch):
    """Calls a function as it is compiled for a CPU, and as for a GPU."""

    def for_gpu(*operands, default, cuda=None, **_):
        return (cuda or default)(*operands)

    def call(function):
        usual = jax.jit(lambda: function(on_gpu=False))()
        with monkeypatch.context() as patch:
            patch.setattr(jax.lax, "platform_dependent", for_gpu)
            jax.clear_caches()
            special = jax.jit(lambda: function(on_gpu=True))()
        jax.clear_caches()
        return usual, special

    return call


@pytest.mark.slow
def test_sampling_keeps_the_usual_tokens(on_both):
    logits = np.random.default_rng(0).normal(size=(4, 3, 50)).astype(np.float32).round(1)
    sampling = Sampling(1.0, np.float32([1, 7, 99, 0]), np.float32([1, 0.8, 1, 0.3]))
    np.testing.assert_array_equal(*on_both(lambda on_gpu: sampling.scores(logits)))


@pytest.mark.slow
def test_phrases_are_found_as_usual_with_no_loop_of_unknown_length(on_both):
    phrases = PhraseMatcher.build(Automaton.of([b"abba"]), [b"a", b"b", b"ab"], b"", False)
    tokens = np.random.default_rng(0).integers(0, 3, (60, 60), np.int32)
    history = processors.History(tokens, np.arange(60), np.zeros(60, np.int32), None)

    def found(on_gpu):
        jaxpr = jax.make_jaxpr(PhraseMatcher.found)(phrases, history)
        assert ("while[" in str(jaxpr)) != on_gpu
        return jax.device_put(phrases).found(history)

    usual, special = on_both(found)
    assert 0 < usual.sum() < 60
    np.testing.assert_array_equal(special, usual)


class ForGpu(XlaBackend):
    platform = "gpu"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("write", "sizes", "bits"),
    [
        (tiny.write_t5, {"flan": True, "d_kv": 32, "num_heads": 2, "d_ff": 64}, 16),  # Joined.
        (tiny.write_llama, {}, 8),
        (tiny.write_gpt2, {}, 16),
    ],
)
def test_the_kernels_give_the_usual_logits(tmp_path, on_both, monkeypatch, write, sizes, bits):
    checkpoint = open_checkpoint(write(tmp_path / "model", **sizes))
    model = checkpoint.load(XlaBackend(dtype="bfloat16")).quantize(bits)
    one, tokens = np.ones(1, np.int32), np.arange(3, 15, dtype=np.int32)[None]
    monkeypatch.setattr(gpu, "_SMALL_ATTENTION", 0 if bits == 8 else 2**20)

    def logits(on_gpu):
        own = dataclasses.replace(model, backend=ForGpu(dtype="bfloat16")) if on_gpu else model
        cache = own.prefill(Inputs(tokens, 9 * one, tokens[:, :1], one), 16)
        block, cache = own.score(cache, tokens[:, :5], 0 * one, 5 * one)
        cache = own.keep(cache, np.int32([[2, 4]]), one, 2 * one)
        return jnp.hstack([block, own.score(cache, tokens[:, 5:6], 3 * one, one)[0]])

    usual, special = on_both(logits)
    assert np.abs(special - usual).max() < 0.03 * np.abs(usual).max()


def test_a_cache_that_holds_keys_and_values_together_can_be_cut():
    (cache,) = ForGpu().empty_caches(layers=1, batch=2, capacity=9, heads=3, size=4)
    assert [array.shape for array in jax.tree.leaves(cache.first_slots(5))] == [(2, 3, 5, 8)]
