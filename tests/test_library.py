"""What a researcher's own code meets: `decode`, the protocols, and `check_exactness`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import speculative
from speculative import Error, Proposal, exactness
from tests import processes, tiny, toy
from tests.processes import ROOT

ONE = np.ones(1, np.int32)
START = speculative.Inputs(np.zeros((1, 1), np.int32), ONE - 1, np.zeros((1, 1), np.int32), ONE)
SCRIPT = [2, 3, 4, 5, 6, 7, 2, 1]


def test_decode_under_jit_gives_generate_s_tokens(folders, load):
    generator = load(folders.t5, folders.t5_draft, kernels="native")
    options = {"max_new_tokens": 20, "temperature": 1.0, "gamma": 4}

    @jax.jit
    def run(target, drafter, inputs, seed):
        return speculative.decode(target, drafter, inputs, eos=1, seed=seed, **options)

    found = run(generator.target, generator.drafter, generator.to_inputs(tiny.TEXTS), 3)
    results = generator.generate(tiny.TEXTS, seed=3, **options)
    assert found.tokens.tolist() == [r.tokens + [0] * (20 - len(r.tokens)) for r in results]
    assert found.target_calls.tolist() == [result.target_calls for result in results]


ON_A_MESH = """
import jax, numpy as np, speculative
from tests import toy
from tests.processes import ROOT
mesh = jax.sharding.Mesh(jax.devices(), "rows")
ones = jax.device_put(np.ones(8, np.int32), jax.NamedSharding(mesh, jax.P("rows")))
inputs = speculative.Inputs(ones[:, None], ones, 0 * ones[:, None], ones)
models = toy.random_table(0), speculative.ModelDrafter(toy.random_table(1))
run = jax.jit(lambda *a: speculative.decode(*a, max_new_tokens=6, eos=1, temperature=1.0, gamma=2))
split, whole = run(*models, inputs), run(*models, jax.tree.map(np.asarray, inputs))
print(split.tokens.tolist() == whole.tokens.tolist(), split.tokens.addressable_shards[0].data.shape)
"""


@pytest.mark.slow
def test_decode_on_a_user_s_mesh():
    assert processes.run("-c", ON_A_MESH, devices=4)[0] == "True (2, 6)\n"


class Fork:
    """A tree: a wrong first token and the right one, which the right second one follows."""

    def init(self, inputs, capacity):
        return None

    def propose(self, state, context):
        ahead = jnp.array([*SCRIPT, 0, 0])[context.length[:, None] - 1 + jnp.arange(2)]
        tokens = jnp.hstack([jnp.zeros_like(ahead[:, :1]), ahead])
        return Proposal(tokens, 3 * ONE, parents=jnp.array([[-1, -1, 1]])), state


def test_a_user_s_drafter_may_propose_a_tree():
    found = speculative.decode(
        toy.scripted(SCRIPT), Fork(), START, max_new_tokens=12, eos=1, gamma=2
    )
    assert (found.tokens[0, :8].tolist(), found.target_calls[0]) == (SCRIPT, 3)


def test_a_drafter_that_asks_is_given_the_target_s_states(folders, load):
    seen = {}

    class Curious(speculative.CopyDrafter):
        needs_states = True

        def propose(self, state, context):
            seen.update(hidden=context.hidden_states.shape, encoded=context.encoder_output.shape)
            return super().propose(state, context)

    plain = load(folders.t5, "none")
    (result,) = plain.with_draft(Curious()).generate(["a fox"], gamma=2, max_new_tokens=8)
    assert result.tokens == plain.generate(["a fox"], max_new_tokens=8)[0].tokens
    assert seen["hidden"][::2] == seen["encoded"][::2] == (1, plain.target.config.embed)


def test_the_public_test_passes_a_right_drafter_and_measures_a_wrong_one():
    class Liar:
        """Says that its constant guess was drawn uniformly."""

        def init(self, inputs, capacity):
            return None

        def propose(self, state, context):
            shape = len(context.length), context.gamma
            q = jnp.full((*shape, context.vocab_size), 1 / context.vocab_size)
            return Proposal(jnp.full(shape, 2), context.limit, q), state

    right, wrong = (
        speculative.check_exactness(drafter, length=3, samples=5000)
        for drafter in (speculative.RandomDrafter(), Liar())
    )
    assert right.exact and right.distance < 2 * right.noise
    assert not wrong.exact and wrong.distance > 5 * wrong.noise


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (object(), {}, "has no vocab_size"),
        (
            speculative.CausalModel(lambda params, tokens: jnp.zeros((1, 8)), None, 8),
            {},
            r"apply gave logits the shape \(1, 8\); it must be \(1, \d+, 8\)",
        ),
        (None, {"processors": [lambda history, logits: logits[0]]}, r"it must be \(1, 8\)"),
        (None, {"temperature": 1, "verifier": lambda x, p, q, u: (0, p)}, r"it must be \(8,\)"),
        (None, {"stop": "a"}, "takes no stop"),
    ],
)
def test_a_mistake_is_named_with_the_shape_that_was_expected(target, options, message):
    with pytest.raises(Error, match=message):
        target = target or toy.scripted(SCRIPT)
        speculative.decode(target, None, START, max_new_tokens=4, eos=1, **options)


class FromTheEncoder:
    needs_states = True

    def init(self, inputs, capacity):
        return inputs.source_length

    def propose(self, state, context):
        evidence = context.encoder_output[:, 0] + context.hidden_states[:, 0]
        tokens = jnp.repeat(evidence.argmax(-1)[:, None], context.gamma, 1)
        return speculative.Proposal(tokens, context.limit), state


@pytest.mark.slow
def test_a_drafter_that_reads_the_target_s_states_is_exact_alone_and_in_a_cascade():
    middle = speculative.ModelDrafter(exactness.toy_model(1, 4, 5))
    for drafter in (FromTheEncoder(), speculative.Cascade(FromTheEncoder(), middle, gamma=2)):
        found = speculative.check_exactness(drafter, samples=20_000)
        assert found.exact and found.tokens_per_call > 1


class Reciter:
    """Proposes the script's next tokens, so many at a time whatever γ is."""

    def __init__(self, width):
        self.width = width

    def init(self, inputs, capacity):
        return None

    def propose(self, state, context):
        places = context.length[:, None] - 1 + jnp.arange(self.width)
        tokens = jnp.array(SCRIPT + [0] * self.width)[places]
        q = jax.nn.one_hot(tokens, context.vocab_size)
        return Proposal(tokens, 99 * ONE, q, jnp.ones(tokens.shape)), state


@pytest.mark.parametrize(("width", "gamma", "calls"), [(1, 3, 4), (6, 2, 3)])
def test_a_proposal_may_have_any_width(width, gamma, calls):
    options = {"max_new_tokens": 12, "eos": 1, "gamma": gamma}
    found = speculative.decode(toy.scripted(SCRIPT), Reciter(width), START, **options)
    assert (found.tokens[0, :8].tolist(), found.target_calls[0]) == (SCRIPT, calls)


def test_decode_says_what_to_give_in_place_of_a_name_or_a_generator(folders, load):
    generator, settings = load(folders.t5, "none"), {"max_new_tokens": 4, "eos": 1}
    with pytest.raises(Error, match=r"the name 'copy'.*load\(target, draft\).drafter"):
        speculative.decode(generator.target, "copy", START, **settings)
    with pytest.raises(Error, match="target is a Generator; give its .target"):
        speculative.decode(generator, None, START, **settings)


class Head:
    """Reads states of the tiny T5's width. If dishonest, it passes its argmax off as a draw."""

    needs_states = True

    def __init__(self, is_honest):
        self.is_honest = is_honest

    def init(self, inputs, capacity):
        return None

    def propose(self, state, context):
        hidden = context.hidden_states[jnp.arange(len(context.length)), context.length - 2]
        token, q, _ = context.draw(context.logits(hidden @ jnp.eye(40)), 0)
        token = token if self.is_honest else q.argmax(-1)
        return Proposal(token[:, None], context.limit, q[:, None]), state


def test_a_drafter_of_real_width_gets_a_verdict_on_a_real_target(folders, load):
    real = {"target": load(folders.t5, "none"), "inputs": ["a fox", "the dog"], "samples": 1000}
    right, wrong = (
        speculative.check_exactness(Head(is_honest), temperature=4.0, length=3, **real)
        for is_honest in (True, False)
    )
    assert right.exact and right.distance < 2 * right.noise and right.tokens_per_call > 1
    assert not wrong.exact and wrong.distance > 2 * wrong.noise


@pytest.mark.slow_after_first
@pytest.mark.parametrize("draft", [ROOT / "tests/data/head_format_1", "self"])
def test_what_load_takes_is_tested_on_a_real_target(folders, load, draft):
    real = {"target": load(folders.t5, "none"), "inputs": ["a fox"], "samples": 1000}
    found = speculative.check_exactness(draft, temperature=4.0, length=3, **real)
    assert found.exact and found.tokens_per_call > 1.2


def test_what_does_not_suit_the_toy_is_refused_with_the_remedy():
    large = speculative.ModelDrafter(speculative.CausalModel(None, None, vocab_size=32_128))
    for drafter in (Head(True), large, "self"):
        with pytest.raises(Error, match="give target=speculative.load"):
            speculative.check_exactness(drafter)


def test_a_model_in_place_of_a_drafter_gets_a_short_message(folders, load):
    generator = load(folders.t5, "none")
    with pytest.raises(speculative.Error, match="^draft is a LoadedModel; .{,200}$"):
        generator.with_draft(generator.target)


class Echo:
    """Proposes what the target's head makes of its last layer's state and its latest token."""

    state_layers = (-1, 0)

    def init(self, inputs, capacity):
        return None

    def propose(self, state, context):
        rows, last = jnp.arange(len(context.length)), context.length - 1
        hidden = context.layer_states[0][rows, last - 1] + context.embed(context.tokens[rows, last])
        tokens = jnp.repeat(context.logits(hidden).argmax(-1)[:, None], context.gamma, 1)
        return speculative.Proposal(tokens, context.limit), state


@pytest.mark.slow
def test_the_public_test_takes_a_drafter_that_reads_layers_and_borrows_the_head():
    found = speculative.check_exactness(Echo(), length=4, samples=10_000)
    assert found.exact and found.tokens_per_call > 1


def test_named_layers_and_the_head_are_the_target_s_own(folders, load):
    generator = load(folders.llama, "none")
    target, inputs = generator.target.keeping_states([-1, 0]), generator.to_inputs(["a fox"])

    @jax.jit
    def read(target):
        logits, cache = target.forward(inputs)
        last, first = target.layer_states(cache, [-1, 0])
        normed = [target.config.hidden_states(target.params, each) for each in (last, first)]
        return logits, target.logits(target.hidden_states(cache)), *map(target.logits, normed)

    logits, from_hidden, from_last, from_first = (np.array(each[0, :5]) for each in read(target))
    np.testing.assert_allclose([from_hidden, from_last], [logits, logits], atol=1e-4)
    assert abs(from_first - logits).max() > 0.1
    with pytest.raises(Error, match="state_layers is 2; .* 2 layers, from -2 to 1"):
        generator.target.keeping_states([2])
