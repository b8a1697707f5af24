"""A batch that changes its strategy still gives plain decoding's tokens."""

import dataclasses
import itertools
import time

import jax
import jax.numpy as jnp
import pytest

import speculative
from speculative.drafters.registry import parse_draft
from speculative.engine.request import Prompt
from speculative.generator import Generator
from speculative.options import Options
from speculative.policy import controller, timing_cache
from speculative.policy.strategies import PLAIN, Strategy


def tokens(requests):
    return [[each.tokens for each in request.completions] for request in requests]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kernels", "samples"), [("llama", "native", 1), ("t5", "xla", 2)]
)
def test_any_strategy_may_follow_any_other(folders, load, family, kernels, samples):
    plain, small = load(getattr(folders, family), "none", kernels=kernels), f"{family}_draft"
    small = getattr(folders, small)
    drafts = [parse_draft(name, plain.source) for name in (small, "copy")]
    generator = Generator(plain.source, plain.target, drafts)
    chain, tree = Strategy(small, 2), Strategy(small, 2, 4)
    turns = itertools.cycle([chain, PLAIN, chain, Strategy("copy", 2), PLAIN, tree])

    class Restless(controller.FirstGuess):
        def choose(self, size, rows):
            strategy, policy = next(turns), self._policy
            decoder = policy.decoder(strategy, self._options, self._rules, policy.planner)
            return controller.Choice(decoder, strategy)

    options = Options(
        temperature=1.0, max_new_tokens=30, gamma=2, batch_size=2, num_return_sequences=samples
    )
    scheduler = generator.scheduler(lambda *batch: Restless(generator.policy, *batch))
    prompts = [Prompt(i, [5 + i, 9, 17] * (1 + i), False) for i in range(5)]
    requests = [scheduler.add(prompt, options) for prompt in prompts]
    while scheduler.has_requests:
        scheduler.step(stream=True)
    expected = plain.scheduler().run(prompts, dataclasses.replace(options, gamma=0))
    assert tokens(requests) == tokens(expected)
    assert sum(request.completions[0].accepted for request in requests) > 10


class Sleeper:
    """Claims to be free, and takes a twentieth of a second for each block."""

    def init(self, inputs, capacity):
        return None

    def propose(self, state, context):
        def slowly(length):
            time.sleep(0.05)
            return length

        count = jax.pure_callback(slowly, jax.typeof(context.length), context.length)
        return speculative.Proposal(jnp.zeros((1, context.gamma), jnp.int32), count), state


@pytest.mark.timed
def test_a_draft_that_is_slower_than_it_claims_is_dropped_in_mid_output(folders):
    generator, endless = speculative.load(folders.llama, Sleeper()), {"min_new_tokens": 200}
    (result,), (plain,) = (generator.generate(["a"], gamma=g, **endless) for g in ("auto", 0))
    assert result.tokens == plain.tokens and result.draft == "Sleeper"
    assert all(block.rejected is None for block in result.blocks[100:])
    assert any(block.rejected is not None for block in result.blocks[:4])


@pytest.mark.timed
def test_passes_are_timed_once_on_a_machine(folders, load, monkeypatch):
    target = load(folders.llama, "none").target
    first = timing_cache.timed_passes(target)
    monkeypatch.setattr(timing_cache, "time_passes", None)
    again = timing_cache.timed_passes(target)
    assert 0 < again.decoding(1) == first.decoding(1) <= again.decoding(64) <= again.decoding(999)
