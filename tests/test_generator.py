"""The Python interface, end to end on tiny models."""

import json
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest

import speculative
from speculative import Error
from speculative.decoding.protocols import Inputs
from tests import tiny, toy

SHORT = {"max_new_tokens": 20}
SAMPLED = SHORT | {"temperature": 1.0, "seed": 3}


@pytest.fixture
def pair(folders, load):
    return load(folders.t5, folders.t5_draft, kernels="native")


def tokens(results):
    return [result.tokens for result in results]


@pytest.mark.parametrize("kernels", ["native", pytest.param("xla", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["t5", "gpt2", pytest.param("llama", marks=pytest.mark.slow)])
@pytest.mark.parametrize("options", [SHORT, SAMPLED], ids=["greedy", "sampled"])
@pytest.mark.optimised
def test_drafted_batches_equal_plain_decoding(folders, load, family, kernels, options):
    target, texts = getattr(folders, family), [text[:20] for text in tiny.TEXTS]
    plain = load(target, "none").generate(texts, batch_size=1, **options)
    generator = load(target, getattr(folders, f"{family}_draft") + "+copy", kernels=kernels)
    results = generator.generate(texts, gamma=4, batch_size=3, **options)
    assert tokens(results) == tokens(plain)
    assert 0 < sum(r.accepted for r in results) < sum(r.drafted for r in results)
    for result in results:
        assert len(result.blocks) == result.target_calls
        assert [
            t for b in result.blocks for t in (*b.accepted, b.own) if t is not None
        ] == result.tokens


@pytest.mark.slow
@pytest.mark.parametrize("verifier", ["token", "coupled"])
def test_samples_of_a_real_network_follow_its_distribution(pair, verifier):
    network, source, one = pair.target, [5, 9, 1], np.ones(1, np.int32)
    state = network.prefill(Inputs(np.int32([source]), 3 * one, np.int32([[0]]), one), 3)
    score = jax.jit(lambda block: network.score(state, block, one - 1, 3 * one)[0][0])
    sampling = {"temperature": 1.5, "top_k": 4}
    truth = toy.enumerate_outputs(
        lambda prefix: score(np.int32([[0, *prefix, 0, 0][:3]]))[len(prefix)], 3, **sampling
    )
    options = {"gamma": 2, "max_new_tokens": 3, "batch_size": 500, "verifier": verifier, "seed": 0}
    results = pair.generate([source] * 4000, **options, **sampling)
    assert toy.p_value([tuple(result.tokens) for result in results], truth) > toy.SIGNIFICANT


def test_the_target_as_its_own_draft_is_always_right(folders, load):
    (result,) = load(folders.t5, folders.t5).generate(["a fox"], gamma=4, **SHORT)
    assert (result.target_calls, result.drafted, result.accepted) == (4, 16, 16)


def test_runs_repeat_and_equal_inputs_are_sampled_independently(pair):
    first, again = (tokens(pair.generate(["a fox"] * 2, **SAMPLED)) for _ in range(2))
    assert first == again and first[0] != first[1]


def test_sampling_settings_seed_limit_and_nearby_lengths_share_one_program(pair, folders):
    pair = pair.with_draft(folders.t5_draft)
    pair.prefix_cache_bytes = 0  # Its copies are small programs of their own, one for each size.
    pair.generate(["a"], temperature=1.0, max_new_tokens=3)
    programs = pair.programs.count
    pair.generate(
        ["a fox " * 9],
        temperature=0.3,
        top_k=5,
        top_p=0.5,
        min_p=0.1,
        seed=2**32 - 1,
        max_new_tokens=99,
    )
    assert pair.programs.count == programs


def test_a_huge_length_limit_allocates_nothing_for_it(pair):
    (result,) = pair.generate(["a fox"], temperature=50.0, seed=0, max_new_tokens=10**9)
    assert result.finish_reason == "eos" and result.tokens[-1] == 1


def test_empty_text_and_an_empty_list(pair):
    assert pair.generate([]) == []
    assert tokens(pair.generate([""], **SHORT)) == tokens(pair.generate([[1]], **SHORT))


def test_a_long_input_is_cut_before_eos_is_added(pair, caplog):
    caplog.set_level("INFO", "speculative")
    text = tiny.TEXTS[-1]
    (cut,) = pair.generate([text], max_input_tokens=6, **SAMPLED)
    (same,) = pair.generate([np.array([*pair.tokenizer.encode(text)[:5], 1])], **SAMPLED)
    assert cut.truncated and not same.truncated and cut.tokens == same.tokens
    assert "max_input_tokens" in caplog.text


def test_gpt2_stops_at_its_last_position_and_says_so(folders, load, caplog):
    generator, prompts = load(folders.gpt2, folders.gpt2_draft), [[65] * 40, [66] * 60]
    fits, cut = generator.generate(prompts, gamma=3, max_input_tokens=512)
    assert (len(fits.tokens), fits.finish_reason, fits.truncated) == (8, "length", False)
    assert (len(cut.tokens), cut.truncated) == (1, True)
    assert "the last of the model's 48 positions" in caplog.text


def test_a_stream_joins_up_to_the_result(pair):
    (result,) = pair.generate(["a fox"], gamma=3, **SAMPLED)
    pieces = list(pair.stream("a fox", gamma=3, **SAMPLED))
    assert "".join(pieces) == result.text and 1 < len(pieces) <= result.target_calls


def test_a_stream_never_yields_half_a_character(tmp_path, monkeypatch):
    monkeypatch.setattr("speculative.engine.scheduler._STREAMED_CALL_SECONDS", 0)
    text = "né 日本😀!"
    folder = tiny.write_gpt2(tmp_path / "model")

    def recite(tensors):
        """Each position points at the next byte of the text, and nothing else contributes."""
        for name, array in tensors.items():
            if "c_proj" in name or name in ("wte.weight", "ln_f.bias"):
                array[:] = 0
        tensors["ln_f.weight"][:] = 1
        tensors["wpe.weight"] = np.eye(48, 24, dtype=np.float32)
        tensors["lm_head.weight"] = np.zeros((257, 24), np.float32)
        for position, token in enumerate([*text.encode(), 256]):
            tensors["lm_head.weight"][token, position] = 1

    tiny.edit_tensors(folder, recite)
    assert list(speculative.load(folder, "none").stream("")) == list(text)


def test_lenience_is_reported(pair):
    lenient, strict = (
        pair.generate(["a"], lenience=value, gamma=3, **SHORT)[0] for value in (0.01, 1)
    )
    assert (lenient.lenience, strict.lenience) == (0.01, 1) and lenient.tokens != strict.tokens
    assert json.loads(json.dumps(lenient.to_json()))["lenience"] == 0.01


def test_a_result_renders_itself_escaped_and_can_be_pickled(pair):
    (result,) = pair.generate(["a fox"], gamma=3, temperature=9.0, seed=0, **SHORT)
    assert "<extra_id" in result.text and "<extra_id" not in (page := result._repr_html_())
    assert page.count("\n") + 1 == result.target_calls and "line-through" in page
    assert pickle.loads(pickle.dumps(result)) == result


def test_a_draft_with_fewer_logits(folders, load, tmp_path):
    draft = Path(tiny.write_t5(tmp_path / "draft", vocab_size=tiny.T5_VOCAB - 4))
    options = {"temperature": 9.0, "max_new_tokens": 60, "gamma": 2, "seed": 0}
    results = speculative.load(folders.t5, draft).generate(tiny.TEXTS, **options)
    assert tokens(results) == tokens(load(folders.t5, "none").generate(tiny.TEXTS, **options))
    assert max(map(max, tokens(results))) >= tiny.T5_VOCAB - 4


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([[5, tiny.T5_VOCAB]], {}, "token id 140, which is outside the vocabulary"),
        (["a", [-1]], {}, "Input 2 has the token id -1"),
        ([[1.5]], {}, "token id 1.5"),
        ([5, 6], {}, "Input 1 is 5"),
        ("a fox", {}, "takes a list"),
        (["\ud800"], {}, "not valid Unicode"),
        (["a"], {"temprature": 1}, "did you mean temperature"),
        (["a"], {"gamma": 2.5}, "gamma is 2.5"),
        (["a"], {"temperature": float("nan")}, "temperature is nan"),
    ],
)
def test_bad_input(pair, inputs, options, message):
    with pytest.raises(Error, match=message):
        pair.generate(inputs, **options)


def test_a_dictionary_is_not_taken_for_a_list_of_its_keys(pair):
    with pytest.raises(Error, match="takes a list of inputs"):
        pair.generate({"prompt": "a fox"})
