"""What a trainer needs of a rollout: sampled log-probabilities, keys, and traced settings."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import speculative
from speculative import Error
from speculative.options import Options
from tests import tiny, toy

ONES = np.ones(2, np.int32)
START = speculative.Inputs(ONES[:, None], ONES, 0 * ONES[:, None], ONES)
SAMPLED = {"max_new_tokens": 10, "temperature": 0.7, "top_k": 5, "seed": 3, "gamma": 3}


def no_double_tokens(history, logits):
    return jnp.where(jnp.arange(logits.shape[1]) == history.last(1), -jnp.inf, logits)


@pytest.mark.parametrize(
    "way",
    [
        {},
        *(
            pytest.param(way, marks=pytest.mark.slow)
            for way in ({"verifier": "block"}, {"draft_nodes": 6}, {"gamma": 0})
        ),
    ],
)
def test_sampled_logprobs_follow_processors_temperature_and_truncation(folders, load, way):
    pair = load(folders.t5, folders.t5_draft, kernels="native")
    settings = SAMPLED | way | {"logprobs": "sampled", "processors": [no_double_tokens]}
    own = [{}, {"temperature": 0}, {"output_prefix": "my dog"}][: 2 if way else 3]
    results = pair.generate(["a fox"] * len(own), per_input=own, **settings)
    sampled, greedy, *prefixed = results
    assert sampled.accepted or way == {"gamma": 0}
    assert greedy.logprobs == [0] * len(greedy.tokens)
    for result in (sampled, *prefixed):
        read = [0, *result.tokens[:-1]]
        steps = np.arange(len(read))
        source = pair.prompts(["a fox"], Options())[0].tokens
        logits = tiny.forced_logits(pair.target, [source], [read])[0] / 0.7
        logits[steps, read] = -np.inf
        logits[logits < np.sort(logits)[:, -5:-4]] = -np.inf
        expected = log_softmax(logits, -1)[steps, result.tokens]
        forced = 0 if result is sampled else len(pair.tokenizer.encode("my dog"))
        expected[:forced] = 0
        assert result.logprobs == pytest.approx(expected, abs=1e-4) and expected.min() < -0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logprobs": "sampled", "num_beams": 2}, "leave num_beams out"),
        ({"logprobs": "sampled", "lenience": 0.5}, "leave lenience out"),
        ({"logprobs": "sample"}, "True, False or sampled"),
        ({"temperature": np.ones(3)}, r"the shape \(3,\); give one number, or 2"),
        ({"temperature": jnp.float32(-1)}, "temperature is negative"),
        ({"temperature": np.ones(2), "num_beams": 2}, "Beam search takes no temperature"),
        ({"seed": "keys"}, "seed holds 2 keys"),
        ({"drafter": "self"}, "self needs a target that was loaded"),
    ],
)
def test_what_decode_refuses(options, message):
    if "seed" in options:
        options = {"seed": jax.random.split(jax.random.key(0))}
    options = {"drafter": None, "inputs": START, "max_new_tokens": 4, "eos": None} | options
    with pytest.raises(Error, match=message):
        speculative.decode(toy.random_table(0), **options)


def test_one_program_takes_any_temperature_and_any_key():
    def decode(temperature, seed):
        return speculative.decode(
            toy.random_table(0), None, START, max_new_tokens=24, eos=None, logprobs="sampled",
            temperature=temperature, seed=seed,
        )  # fmt: skip

    traced = jax.jit(decode)
    key = jax.random.key(1)
    for temperature in (0.0, 0.6):
        static = decode(temperature, jax.random.PRNGKey(1))
        found = traced(np.float32([temperature] * 2), key)
        assert found.tokens.tolist() == static.tokens.tolist()
        np.testing.assert_allclose(found.logprobs, static.logprobs, atol=1e-5)
    other = traced(np.float32([0.6, 0.6]), jax.random.key(2))
    assert len({tuple(row) for row in found.tokens.tolist() + other.tokens.tolist()}) == 4
    mixed = traced(np.float32([0, 0.6]), key)
    assert not mixed.logprobs[0].any() and mixed.tokens[1].tolist() == found.tokens[1].tolist()
    with pytest.raises(jax.errors.JaxRuntimeError, match="temperature is negative"):
        jax.block_until_ready(traced(np.float32([1, np.nan]), key))
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # JAX would raise it again at the exit.
        jax.effects_barrier()


@pytest.mark.parametrize("kernels", ["native", pytest.param("xla", marks=pytest.mark.slow)])
def test_decode_makes_self_from_the_weights_of_each_call(folders, load, kernels):
    @jax.jit
    def run(target, inputs):
        return speculative.decode(target, "self", inputs, eos=1, **SAMPLED)

    for folder in (folders.t5, folders.t5_draft):
        generator = load(folder, "self", kernels=kernels)
        found = run(generator.target, generator.to_inputs(["a fox"]))
        (result,) = generator.generate(["a fox"], **SAMPLED)
        assert found.tokens[0, : found.length[0]].tolist() == result.tokens
        assert found.target_calls[0] == result.target_calls < len(result.tokens) / 2
