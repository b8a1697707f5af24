"""`self`, cascades, trees and the default's choice, on tiny networks."""

import math
import shutil

import pytest

import speculative
from speculative import Error
from speculative.cost_model.passes import ModelTiming, PassTimes
from speculative.decoding.costs import Costs, PassTime
from speculative.decoding.rules import Rules
from speculative.drafters.config import DraftEstimate, costs_against
from speculative.drafters.external import ExternalDraftConfig
from speculative.kernels import NativeBackend
from speculative.loading import placement
from speculative.loading.names import open_checkpoint
from speculative.loading.target import Target
from speculative.options import Options
from speculative.policy import defaults
from speculative.policy.planner import Planner
from speculative.policy.policy import Policy
from speculative.policy.strategies import Workload, expected_speedup
from tests import tiny

SAMPLED = {"max_new_tokens": 20, "temperature": 1.0, "seed": 3, "batch_size": 4}
TEXTS = [text[:20] for text in tiny.TEXTS]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def timing_of(target):
    backend = NativeBackend(dtype="float32")
    return ModelTiming(open_checkpoint(target).config, backend, 16 if target == "t5_large" else 32)


def tokens(results):
    return [result.tokens for result in results]


@pytest.mark.parametrize(
    ("family", "draft", "kernels", "options"),
    [
        ("t5", "{},self", "native", {"gamma": 6}),
        slow("llama", "self", "xla", {"gamma": 4}),
        ("t5", "{}", "native", {"gamma": 3, "draft_nodes": 9}),
        slow("gpt2", "copy,self", "native", {"gamma": 5}),
        slow("llama", "copy,{},self", "native", {"gamma": 5, "repetition_penalty": 1.5}),
        slow("t5", "{}+copy,self", "xla", {"gamma": 6}),
        slow("llama", "self", "native", {"gamma": 3, "draft_nodes": 9}),
        slow("gpt2", "{}", "xla", {"gamma": 3, "draft_nodes": 9, "no_repeat_ngram_size": 2}),
        slow("t5", "self", "native", {"gamma": 2, "num_beams": 3, "temperature": 0}),
    ],
)
@pytest.mark.optimised
def test_the_same_seed_gives_plain_decoding_s_tokens(
    folders, load, family, draft, kernels, options
):
    draft = draft.format(getattr(folders, f"{family}_draft"))
    generator = load(getattr(folders, family), draft, kernels=kernels)
    results = generator.generate(TEXTS, **SAMPLED | options)
    plain = generator.generate(TEXTS, **SAMPLED | options | {"gamma": 0, "draft_nodes": 0})
    assert tokens(results) == tokens(plain)
    assert {result.draft for result in results} == {draft} and plain[0].draft == "none"
    assert sum(r.target_calls for r in results) < 0.8 * sum(r.target_calls for r in plain)


@pytest.mark.parametrize("kernels", ["native", slow("xla")])
@pytest.mark.optimised
def test_an_int8_target_is_exact_against_its_own_plain_decoding(folders, load, kernels):
    generator = load(folders.t5, folders.t5_draft, dtype="int8", kernels=kernels)
    drafted, plain = (
        generator.generate(TEXTS, **SAMPLED | {"gamma": gamma, "batch_size": size}, logprobs=True)
        for gamma, size in [(4, 4), (0, 1)]
    )
    assert tokens(drafted) == tokens(plain)
    for one, other in zip(drafted, plain, strict=True):
        assert one.logprobs == pytest.approx(
            other.logprobs, abs=1e-5 if kernels == "native" else 0.1
        )


@pytest.mark.parametrize(
    ("draft", "message"),
    [
        ("copy,", "each side of a comma"),
        ("auto,self", "each side of a comma"),
        ("self,copy", "a model or self last"),
        ("self,{t5_draft}", "put it last"),
        ("{gpt2},self", "another tokenizer"),
    ],
)
def test_a_cascade_that_cannot_be_made(folders, draft, message):
    with pytest.raises(Error, match=message):
        speculative.load(folders.t5, draft.format(**vars(folders)))


def test_a_loaded_target_takes_another_draft_and_is_not_read_again(folders, load):
    plain = load(folders.t5, "none")
    drafted = plain.with_draft(folders.t5_draft)
    assert drafted.target is plain.target and plain.drafter is None
    assert drafted.generate(["a fox"], gamma=3, max_new_tokens=20)[0].accepted > 0


@pytest.mark.parametrize("target", ["t5_large", "flan_t5_large"])
def test_the_default_s_candidates_fit_in_memory_and_promise_a_gain(target):
    timing = timing_of(target)
    sibling = defaults.open_sibling(Target(open_checkpoint(target), None), fetch=False)
    for free in (1e10, 3e8, 0):
        estimates = [draft.estimate(timing) for draft in defaults.candidates(timing, sibling, free)]
        assert estimates and all(estimate.bytes <= free for estimate in estimates)
        assert expected_speedup(estimates[0]) > (1.2 if free else 0.95)


def test_short_of_memory_the_default_still_decodes(folders, monkeypatch):
    monkeypatch.setattr(placement, "free_bytes", lambda: 0)
    (result,) = speculative.load(folders.t5).generate(["a fox"], gamma=3, max_new_tokens=20)
    assert result.draft == "copy" and len(result.tokens) == 20


def test_one_line_says_that_a_large_batch_switched_drafting_off(folders, caplog):
    caplog.set_level("INFO", "speculative")
    generator = speculative.load(folders.t5, folders.t5)
    results = generator.generate(["a"] * 128, max_new_tokens=2, batch_size=64)
    assert results[0].draft == "none" and caplog.text.count("Drafting is off: 64 rows") == 1
    assert [record.levelname for record in caplog.records] == ["INFO"]
    generator.with_draft(folders.t5).generate(["a"] * 50, max_new_tokens=2, batch_size=64)
    assert "Drafting is off: 50 rows" in caplog.text  # Without the rows that only fill the batch.


@pytest.mark.parametrize(
    ("gain", "is_default", "options", "drafts"),
    [
        (1.07, True, {}, False),
        (1.13, True, {}, True),
        (1.07, False, {}, True),
        (1.07, True, {"gamma": 1}, True),
        (1.07, True, {"draft_beams": 4}, True),
    ],
)
def test_beams_get_a_draft_unasked_only_if_it_promises_a_clear_gain(
    folders, load, gain, is_default, options, drafts
):
    generator = load(folders.t5, folders.t5_draft)
    # Only a tree of 4 beams and one step fits the target's free places. It gives two steps.
    target = PassTime.of(lambda tokens: 1 + 98 * (tokens > 8))
    costs = Costs(target, PassTime.of(lambda tokens: 2 / gain - 1 + 0 * tokens), alpha=1)
    draft = ExternalDraftConfig(generator.drafter)
    draft.estimate = lambda target: DraftEstimate(costs)
    chooser = Policy(generator.target, [draft], is_default)
    decoder = chooser.guessed_decoder(Options(num_beams=4, **options), Rules(), rows=1)
    assert decoder.gamma == drafts and (decoder.draft is not None) == drafts


def test_a_draft_that_was_saved_again_is_read_again(folders, load, tmp_path, monkeypatch):
    plain, folder = load(folders.t5, "none"), tiny.write_t5(tmp_path / "draft", noise=1.0)
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "~/draft"
    before = plain.with_draft(name)
    shutil.copytree(folders.t5, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    calls = [
        each.generate(TEXTS[:1], gamma=3, max_new_tokens=20)[0].target_calls
        for each in (before, plain.with_draft(name))
    ]
    assert calls[1] < calls[0]


def test_a_native_draft_is_counted_in_int8_whatever_the_target_s_dtype(folders):
    config = open_checkpoint(folders.t5).config
    for dtype in ("float32", "bfloat16", "int8"):
        backend = NativeBackend(dtype=dtype)
        alone, pair = (placement.weight_bytes(config, d, backend) for d in ([], [config]))
        assert pair - alone >= sum(math.prod(p.shape) for p in config.parameters.values())


def test_a_verifier_that_works_on_every_slot_gets_few_spare_ones():
    sibling = defaults.open_sibling(Target(open_checkpoint("t5_large"), None), fetch=False)
    planner = Planner([sibling], True, timing_of("t5_large"), print)
    coupled, token = (
        planner.first_guess(Options(temperature=1, verifier=name), Workload(1, 1)).gamma
        for name in ("coupled", "token")
    )
    assert token < coupled <= 23


def test_a_padding_that_was_timed_as_free_does_not_give_the_widest_chain():
    timing = timing_of("t5_large")
    timing = timing._replace(timed={(timing.config, 16): PassTimes(timing.decoding, 0.0)})
    assert costs_against(timing, 0.06).first_gamma(1) < 64
