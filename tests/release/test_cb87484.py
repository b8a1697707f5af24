"""Uses what release cb87484's manual shows, as a program would. Never edit an expectation here.

The archive adds two tiny random models to the first release's, and a half-finished run folder from
each release. cb87484.json has what that release gave. Only public names are imported.
"""

import functools
import json
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import speculative

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "cb87484.json").read_text("utf-8"))
TEXTS = ["the quick brown fox", "seven wizards vex my jolly sphinx"]
LONG = " ".join(TEXTS * 30)  # Over 512 tokens.
TALK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
SAMPLED = {"temperature": 1.0, "seed": 7, "gamma": 3}
THEIR_BEAMS = {"beam_search": "transformers", "num_beams": 3, "length_penalty": 2.0}
# Name: target, draft, inputs, keywords.
CASES = {
    "controls": ("t5", "self", TEXTS, {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2,
                                       "min_new_tokens": 3, "bad_words": ["o", [5, 6]]}),
    "stop": ("t5", "self", TEXTS, SAMPLED | {"stop": ["e", "a"], "output_prefix": "my dog"}),
    "samples": ("t5", "copy,self", TEXTS, SAMPLED | {"min_p": 0.1, "num_return_sequences": 2}),
    "tree": ("t5", "t5_draft", TEXTS, SAMPLED | {"draft_nodes": 6}),
    "their_beams": ("t5", "self", TEXTS, THEIR_BEAMS | {"early_stopping": True,
                                                        "num_return_sequences": 2}),
    "saved_beams": ("t5_beams", "none", TEXTS, {"generation_config": "model"}),
    "chat": ("llama", "random", ["Hello", TALK], {"chat": True}),
    "cut": ("llama", "copy", TEXTS, {"max_input_tokens": 5}),
}  # fmt: skip
QUICK = ("controls", "chat")
# What that release did by default, and the keywords that CHANGELOG.md gives for it.
FORMER_DEFAULTS = {
    "long_input": ("t5", LONG, {"max_input_tokens": 512, "max_new_tokens": 256}),
    "long_answer": ("llama", TALK, {"max_new_tokens": 256}),
    "saved_settings": ("t5_beams", TEXTS[0], {"generation_config": "none", "max_new_tokens": 256}),
}
RUNS = {
    "6091618": ["--task=wmt_ende", "--temperature=1", "--gamma=2"],
    "cb87484": ["--field=en", "--reference_field=de", "--temperature=1", "--metric=chrf"],
}


def unpack(folder):
    for release in ("6091618", "cb87484"):
        with tarfile.open(HERE / f"{release}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    for path in [*folder.glob("run_*/run.json"), *folder.glob("run_*/config.gin")]:
        path.write_text(path.read_text().replace("FOLDER", str(folder)))
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release"))


@functools.cache
def loaded(models, target, draft):
    draft = models / draft if (models / draft).exists() else draft
    return speculative.load(models / target, draft, kernels="xla")


def outcome(models, case):
    target, draft, inputs, keywords = CASES[case]
    results = loaded(models, target, draft).generate(inputs, max_new_tokens=12, **keywords)
    return [[r.tokens, r.text, r.finish_reason, r.truncated] for r in results]


def by_default(models, case, **keywords):
    target, given, _ = FORMER_DEFAULTS[case]
    generator = loaded(models, target, "none")
    return generator.generate([given], chat=given is TALK, **keywords)[0].tokens


def unseeded(models):
    generator = speculative.load(models / "t5", None, kernels="xla")
    return [r.tokens for r in generator.generate(TEXTS, temperature=1.0, max_new_tokens=12)]


def scores(models):
    pairs = loaded(models, "t5", "none").score([TEXTS[0]] * 2, ["my dog", [5, 1]], batch_size=2)
    chat = loaded(models, "llama", "none").score([TALK], ["No."], chat=True, max_input_tokens=99)
    return [[score.tokens, score.logprobs, score.total] for score in (*pairs, *chat)]


def evaluate_flags(folder, release):
    return [
        "evaluate", f"--target={folder}/t5_beams", "--draft=copy", f"--input={folder}/rows.jsonl",
        "--kernels=xla", f"--output_dir={folder}/run_{release}", *RUNS[release],
    ]  # fmt: skip


def predicted(folder, release):
    lines = (folder / f"run_{release}/predictions.jsonl").read_text().splitlines()
    return [[record["input_tokens"], record["tokens"]] for record in map(json.loads, lines)]


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c not in QUICK)) for c in CASES]
)
def test_the_same_keywords_give_the_same_results(models, case):
    assert outcome(models, case) == RECORDED["outcomes"][case]


@pytest.mark.slow
@pytest.mark.parametrize("case", FORMER_DEFAULTS)
def test_keywords_bring_a_former_default_back(models, case):
    assert by_default(models, case, **FORMER_DEFAULTS[case][2]) == RECORDED["defaults"][case]


def test_a_first_call_without_a_seed_repeats(models):
    assert unseeded(models) == RECORDED["unseeded"]


@pytest.mark.slow
def test_scores_and_logprobs(models):
    for found, (tokens, logprobs, total) in zip(scores(models), RECORDED["scores"], strict=True):
        assert found == [tokens, pytest.approx(logprobs, abs=1e-3), pytest.approx(total, abs=1e-3)]
    generator = loaded(models, "t5", "none")
    (result,) = generator.generate(TEXTS[:1], max_new_tokens=12, logprobs=True)
    (score,) = generator.score(TEXTS[:1], [result.tokens])
    assert isinstance(score, speculative.Score) and result.draft == "none"
    assert result.logprobs == pytest.approx(score.logprobs, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["command", "config.gin"])
@pytest.mark.parametrize("release", RUNS)
def test_a_run_resumes_with_the_settings_that_it_began_under(cli, tmp_path, release, source):
    folder = unpack(tmp_path)
    assert 0 < len(predicted(folder, release)) < len(RECORDED["runs"][release])
    from_gin = ["evaluate", f"--gin_file={folder}/run_{release}/config.gin"]
    run = cli(*(evaluate_flags(folder, release) if source == "command" else from_gin))
    assert run.status == 0, run.err
    assert predicted(folder, release) == RECORDED["runs"][release]


class FromStates:
    """Reads the fields of `Context` that this release added, and proposes a tree."""

    needs_states = True

    def init(self, inputs, capacity):
        return inputs.source_length

    def propose(self, state, context):
        assert context.hidden_states.ndim == context.encoder_output.ndim == 3 and not context.nodes
        logits = jnp.zeros((len(state), context.vocab_size))
        token, _, _ = context.draw(logits, 0, drafted=None)
        tokens = jnp.stack([token, token + 1, token], 1)
        parents = jnp.broadcast_to(jnp.array([-1, -1, 0]), tokens.shape)
        return speculative.Proposal(tokens, jnp.full_like(token, 3), parents=parents), state


def no_double_tokens(history: "speculative.History", logits):
    assert history.length.shape == history.start.shape == history.end.shape
    return jnp.where(jnp.arange(logits.shape[1]) == history.last(1), -jnp.inf, logits)


def rejects_everything(x, p, q, u):
    return jnp.int32(0), p[0]


@pytest.mark.slow
def test_drafters_verifiers_and_processors_of_ones_own(models):
    plain = loaded(models, "t5", "none")
    keywords = {"max_new_tokens": 12, "gamma": 2, "processors": [no_double_tokens]}
    expected = [result.tokens for result in plain.generate(TEXTS, **keywords)]
    assert all(a != b for tokens in expected for a, b in zip(tokens, tokens[1:], strict=False))
    middle = speculative.ModelDrafter(loaded(models, "t5_draft", "none").target, cost=0.1)
    cascade = speculative.Cascade(speculative.CopyDrafter(), middle, gamma=4)
    for drafter in (FromStates(), cascade):
        results = plain.with_draft(drafter).generate(TEXTS, **keywords)
        assert [result.tokens for result in results] == expected and results[0].drafted
    found = speculative.check_exactness(
        speculative.RandomDrafter(), verifier=rejects_everything, vocab_size=3, length=3
    )
    assert found.exact and found.p_value > 1e-4 and found.distance < 3 * found.noise


@pytest.mark.slow
def test_the_loop_as_a_function(models):
    generator = loaded(models, "t5", "t5_draft")

    @jax.jit
    def run(target, drafter, inputs, seed):
        keywords = {"max_new_tokens": 12, "eos": 1, "gamma": 2, "temperature": 1.0, "seed": seed}
        return speculative.decode(target, drafter, inputs, logprobs=True, **keywords)

    found = run(generator.target, generator.drafter, generator.to_inputs(TEXTS), 7)
    assert isinstance(found, speculative.Decoded) and found.logprobs.shape == (2, 12)
    assert (
        generator.to_text(found.tokens[0, : found.length[0]]) == RECORDED["outcomes"]["tree"][0][1]
    )
    assert generator.target.keeping_states().hidden_states and found.target_calls.all()

    model = speculative.CausalModel(lambda table, tokens: table[tokens], jnp.eye(3)[::-1], 3)
    zeros, ones = jnp.zeros((1, 1), int), jnp.ones(1, int)
    inputs = speculative.Inputs(zeros, ones, zeros, ones)
    found = speculative.decode(model, None, inputs, max_new_tokens=3, eos=None)
    assert found.tokens.tolist() == [[2, 0, 2]]


@pytest.mark.parametrize("command", RECORDED["flags"])
def test_every_flag_is_still_offered(cli, command):
    offered = {word[2:] for word in cli(command, "--help").out.split() if word.startswith("--")}
    assert offered >= set(RECORDED["flags"][command])


def test_every_packaged_config_and_public_name_is_still_there():
    assert all((HERE.parents[1] / "configs" / name).is_file() for name in RECORDED["configs"])
    assert all(getattr(speculative, name) for name in RECORDED["names"])
