"""With the prefix cache, every result is what a generator without one gives."""

import dataclasses

import jax
import numpy as np
import pytest

from speculative.engine import prefix_cache
from speculative.engine.batch import Batch

DOCUMENT = np.random.default_rng(0).integers(3, 50, 300).tolist()
USUAL = {"max_new_tokens": 12, "min_new_tokens": 12, "gamma": 2, "logprobs": True}
EACH_BACKEND = pytest.mark.parametrize(
    "kernels", ["native", pytest.param("xla", marks=pytest.mark.slow)]
)


class Pair:
    """A generator with a new cache, beside one with none."""

    def __init__(self, loaded, draft):
        self.generator, self._uncached = loaded.with_draft(draft), loaded.with_draft(draft)
        self._uncached.prefix_cache_bytes = 0
        self._tolerance = 0 if loaded.target.backend.name == "native" else 1e-4

    def cached_tokens(self, *inputs, **keywords):
        self.results, expected = (
            each.generate(inputs, **USUAL | keywords) for each in (self.generator, self._uncached)
        )
        for found, wanted in zip(self.results, expected, strict=True):
            assert (found.tokens, found.accepted) == (wanted.tokens, wanted.accepted)
            assert found.logprobs == pytest.approx(wanted.logprobs, rel=0, abs=self._tolerance)
            assert wanted.cached_tokens == 0
        return [result.cached_tokens for result in self.results]


@pytest.fixture
def kernels():
    return "native"


@pytest.fixture
def llama(folders, load, kernels):
    return Pair(load(folders.llama, "none", kernels=kernels), folders.llama_draft)


@EACH_BACKEND
def test_a_later_turn_reads_only_what_is_new(llama):
    assert llama.cached_tokens(DOCUMENT) == [0]
    assert llama.cached_tokens([*DOCUMENT, *llama.results[0].tokens, 7, 8]) == [311]
    assert llama.cached_tokens(DOCUMENT) == [299]


@EACH_BACKEND
def test_an_edited_middle_is_read_again_from_the_edit(llama):
    llama.cached_tokens(DOCUMENT)
    assert llama.cached_tokens([*DOCUMENT[:141], 2, *DOCUMENT[142:]]) == [141]
    assert llama.cached_tokens([2, *DOCUMENT[1:]]) == [0]


@EACH_BACKEND
def test_the_inputs_of_one_batch_share_a_reading(llama):
    questions = [[*DOCUMENT, 51 + i, 9] for i in range(3)]
    assert llama.cached_tokens(*questions, DOCUMENT[::-1]) == [0, 300, 300, 0]


def test_the_draft_too_reads_only_what_is_new(llama, monkeypatch):
    llama.cached_tokens(DOCUMENT)
    found, find = [], prefix_cache.PrefixCache.find

    def spy(cache, model, tokens):
        found.append((model.bits, (hit := find(cache, model, tokens)).tokens))
        return hit

    monkeypatch.setattr(prefix_cache.PrefixCache, "find", spy)
    llama.cached_tokens([*DOCUMENT[:290], 2, 2])
    assert {(8, 290), (32, 290)} <= set(found)


def test_a_model_that_differs_in_one_weight_or_in_its_config_has_its_own_entries(folders, load):
    target, cache = load(folders.llama, "none").target, prefix_cache.PrefixCache(1 << 20)
    name = next(name for name in target.params if name.endswith("scale"))
    changed = dataclasses.replace(target, params=target.params | {name: 2 * target.params[name]})
    pruned = dataclasses.replace(
        target, config=dataclasses.replace(target.config, decoder_layers=1)
    )
    cache.add(target, DOCUMENT, np.zeros(1))
    same = jax.tree.map(lambda array: array, target)
    assert [cache.find(model, DOCUMENT).tokens for model in (same, changed, pruned)] == [300, 0, 0]


def test_the_least_recently_used_is_evicted_and_the_bound_holds(llama, monkeypatch):
    monkeypatch.setattr(prefix_cache, "device_bytes", lambda cache: 10**7)
    first, second, third = ([token, *DOCUMENT] for token in (51, 52, 53))
    llama.generator.prefix_cache_bytes = 4 * 10**7  # Two inputs, for two models.
    found = [llama.cached_tokens(text)[0] for text in (first, second, first, third, first, second)]
    assert found == [0, 0, 300, 0, 300, 0]
    llama.generator.prefix_cache_bytes = 1000
    assert llama.cached_tokens(first) == llama.cached_tokens(first) == [0]


def test_the_number_of_entries_is_bounded_too(llama, monkeypatch):
    monkeypatch.setattr(prefix_cache, "MAX_ENTRIES", 2)
    assert [llama.cached_tokens([token, *DOCUMENT])[0] for token in (51, 52, 51)] == [0, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draft", "keywords"),
    [
        ("self", {}),
        ("copy,self", {}),
        ("llama_draft", {"draft_nodes": 5}),
        ("llama_draft", {"num_beams": 2}),
        ("llama_draft", {"temperature": 1.0, "seed": 1, "num_return_sequences": 2}),
    ],
)
def test_other_drafts_and_searches_leave_no_stale_slot(folders, load, draft, keywords):
    pair = Pair(load(folders.llama, "none"), getattr(folders, draft, draft))
    pair.cached_tokens(DOCUMENT, **keywords)
    turn = [*DOCUMENT, *pair.results[0].tokens, 7]
    assert min(pair.cached_tokens(turn, **keywords)) >= 299 and pair.cached_tokens(turn)[0] >= 311


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["native", "xla"])
def test_an_output_that_outgrew_its_buffers_is_reused(llama, profile):
    profile(first_capacity=16)
    llama.cached_tokens(DOCUMENT[:120], max_new_tokens=60, min_new_tokens=60)
    assert llama.cached_tokens([*DOCUMENT[:120], *llama.results[0].tokens]) == [179]


def test_an_interrupted_call_leaves_only_whole_entries(llama, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Batch, "step", interrupt)
        llama.generator.generate([DOCUMENT], **USUAL)
    assert llama.cached_tokens([*DOCUMENT, 5]) == [299]


@EACH_BACKEND
def test_an_encoder_s_work_is_reused_for_an_equal_input_only(folders, load, kernels):
    t5, source = Pair(load(folders.t5, "none", kernels=kernels), folders.t5_draft), DOCUMENT[:20]
    found = [t5.cached_tokens(text) for text in (source, source, [*source, 5], source[:-1])]
    assert found == [[0], [20], [0], [0]]
    assert t5.cached_tokens(source, output_prefix="a fox") == [20]
    assert t5.cached_tokens(*[source[1:]] * 3) == [0, 19, 19]


def test_scores_come_from_the_cache_and_feed_it(llama, folders):
    outputs = [[5, 6, 7], [8]]
    first, again = (llama.generator.score([DOCUMENT] * 2, outputs) for _ in range(2))
    assert first == again and llama.cached_tokens(DOCUMENT) == [299]


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        ["generate", "--compare"],
        ["evaluate", "--output_dir=run", "--reference_field=output", "--metric=exact_match"],
        ["tune", "--gamma=2", "--repeats=1"],
    ],
    ids=lambda command: command[0],
)
def test_whatever_is_timed_bypasses_it(cli, folders, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text("input,output\n" + "the quick brown fox jumps,b\n" * 3)
    uses, find = [], prefix_cache.PrefixCache.find
    monkeypatch.setattr(prefix_cache.PrefixCache, "find", lambda *a: uses.append(1) or find(*a))
    flags = ["--target", folders.llama, "--draft", folders.llama_draft, "--max_new_tokens=6"]
    flags += ["--input=in.csv", "--field=input"]
    assert cli(*command, *flags).status == 0 and not uses
    assert cli("generate", *flags).status == 0 and uses


@pytest.mark.slow
def test_a_sliding_window_is_right_when_a_later_input_leaves_an_entry_far_before_its_end(
    saved, load
):
    pair = Pair(load(str(saved / "gemma2"), "none"), "copy")
    text = [token % 40 for token in DOCUMENT[:45]]
    assert pair.cached_tokens(text) == [0]
    assert pair.cached_tokens([*text[:20], 41, 42]) == [20]
