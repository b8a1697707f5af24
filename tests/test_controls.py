"""Stop strings, banned words, forced starts, several samples, probabilities and scores."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
import scipy

import speculative
from speculative import Error
from speculative.decoding import scoring
from tests import tiny

SAMPLED = {"max_new_tokens": 30, "temperature": 1.0, "seed": 3, "gamma": 4}


@pytest.fixture
def pair(folders, load):
    return load(folders.t5, folders.t5_draft, kernels="native")


@pytest.fixture
def free(pair):
    """An output with no control."""
    return pair.generate(["a fox"], **SAMPLED)[0]


def across_tokens(generator, tokens, at):
    """Text that starts in token `at` − 1 and ends inside the next, and the text up to its end."""
    cut = len(generator.to_text(tokens[:at]))
    text = generator.to_text(tokens)
    phrase = text[cut - 2 : cut + 2]
    return phrase, text[: text.index(phrase) + len(phrase)]


def test_a_stop_string_ends_the_output_and_the_stream_wherever_it_falls(pair, free):
    for at in range(6, 11):  # So in every place of a block.
        stop, text = across_tokens(pair, free.tokens, at)
        (result,) = pair.generate(["a fox"], stop=[stop, "never said"], **SAMPLED)
        assert (result.text, result.finish_reason) == (text, "stop")
        assert result.tokens == free.tokens[: len(result.tokens)]
        assert stop not in pair.to_text(result.tokens[:-1])
        assert "".join(pair.stream("a fox", stop=stop, **SAMPLED)) == text


def test_a_bad_word_never_appears_however_it_is_spelt(pair, free):
    word, _ = across_tokens(pair, free.tokens, 6)
    (result,) = pair.generate(["a fox"], bad_words=[word], **SAMPLED)
    assert word not in result.text and result.tokens[:2] == free.tokens[:2]


def test_a_forced_start_is_continued_as_if_it_had_been_generated(folders, load):
    generator, options = load(folders.gpt2, "none"), {"max_new_tokens": 8}
    (forced,) = generator.generate(["a"], output_prefix="bcd", **options)
    (prompted,) = generator.generate(["abcd"], **options)
    assert forced.tokens == [*b"bcd", *prompted.tokens] and forced.text.startswith("bcd")


@pytest.mark.slow
def test_several_samples_differ_and_the_first_is_the_only_one_s(pair, free):
    results = pair.generate(["a fox", "a"], num_return_sequences=3, **SAMPLED)
    assert len({tuple(result.tokens) for result in results}) == 6
    assert results[0].tokens == free.tokens


def test_logprobs_and_scores_are_those_of_the_model_before_any_control(pair):
    texts = tiny.TEXTS[:2]
    results = pair.generate(texts, logprobs=True, repetition_penalty=2.0, **SAMPLED)
    outputs = [result.tokens for result in results]
    scores = pair.score([*texts, texts[0]], [*outputs, outputs[0][:3]])
    inputs = pair.to_inputs(texts[:1])
    block, one = jnp.array([[0, *outputs[0][:-1]]]), np.ones(1, np.int32)
    logits, _ = pair.target.score(pair.target.prefill(inputs, 32), block, one - 1, one * block.size)
    expected = scipy.special.log_softmax(np.asarray(logits[0]), -1)
    assert results[0].logprobs == pytest.approx(
        expected[np.arange(block.size), outputs[0]], abs=1e-4
    )
    for result, score in zip(results, scores, strict=False):
        assert score.logprobs == pytest.approx(result.logprobs, abs=1e-4)
    assert scores[2].total == pytest.approx(sum(results[0].logprobs[:3]), abs=1e-4)


def test_outputs_that_differ_only_in_their_last_token_share_a_row(pair, monkeypatch):
    outputs = [*([7, n] for n in range(3, 13)), [8, 3], [7], [9], [7, 3]]
    alone = [pair.score(["a fox"], [output], batch_size=16)[0] for output in outputs]
    rows, run = [], pair.programs.run

    def counted(function, *arguments, **keywords):
        if function is scoring.logprobs:
            rows.append(np.count_nonzero(arguments[-1]))
        return run(function, *arguments, **keywords)

    monkeypatch.setattr(pair.programs, "run", counted)
    together = pair.score(["a fox"] * len(outputs), outputs)
    assert rows == [4] and len({each.total for each in alone}) == len(outputs) - 1
    for found, expected in zip(together, alone, strict=True):
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert (found.tokens, found.is_greedy) == (expected.tokens, expected.is_greedy)


def test_a_score_is_greedy_only_if_every_token_is(pair):
    texts = tiny.TEXTS[:2]
    first, second = (result.tokens for result in pair.generate(texts, max_new_tokens=6))
    outputs = [first, second[:1], [*first[:-1], first[-1] + 1], [first[0] + 1, *first[1:]]]
    scores = pair.score([*texts, texts[0], texts[0]], outputs)
    assert [score.is_greedy for score in scores] == [True, True, False, False]


def test_the_score_command_reads_arguments_fields_and_parallel_files(cli, folders, pair, tmp_path):
    expected = [score.total for score in pair.score(["a fox"] * 2, ["a dog", "my sphinx"])]
    (tmp_path / "both.csv").write_text("input,output\na fox,a dog\na fox,my sphinx\n")
    (tmp_path / "in.txt").write_text("a fox\na fox\n")
    (tmp_path / "out.txt").write_text("a dog\nmy sphinx\n")
    for arguments in (
        ["a fox", "a dog", "my sphinx"],
        ["--input", tmp_path / "both.csv"],
        ["--input", tmp_path / "in.txt", "--outputs", tmp_path / "out.txt"],
    ):
        run = cli("score", "--target", folders.t5, *arguments)
        assert [json.loads(line)["total"] for line in run.out.splitlines()] == pytest.approx(
            expected
        )


def test_a_user_s_processor_sees_the_history(pair):
    def count_up(history, logits):
        wanted = 5 + history.length - history.start
        return jnp.where(jnp.arange(logits.shape[1]) == wanted[:, None], logits, -jnp.inf)

    (result,) = pair.generate(["a"], processors=[count_up], gamma=4, max_new_tokens=10)
    assert result.tokens == list(range(5, 15)) and result.target_calls == 2  # The draft obeys too.


def test_banning_every_token_gets_one_line(pair):
    with pytest.raises(Error, match="Every token was banned"):
        pair.generate(["a"], bad_words=[[token] for token in range(tiny.T5_VOCAB)], gamma=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_new_tokens": 9, "max_new_tokens": 8}, "min_new_tokens is 9"),
        ({"num_return_sequences": 2}, "needs a temperature or as many beams"),
        ({"stop": "a fox", "bad_words": "fox"}, "holds one of bad_words"),
        ({"output_prefix": "a fox", "stop": "fox"}, "output_prefix holds text"),
        ({"beam_search": "t5x", "early_stopping": True}, "add beam_search=transformers"),
        ({"draft_nodes": 9, "temperature": 1, "verifier": "block"}, "draft_nodes needs"),
        ({"do_sample": True}, "set temperature above 0"),
    ],
)
def test_settings_that_contradict_each_other(pair, options, message):
    with pytest.raises(Error, match=message):
        pair.generate(["a"], **options)


def test_a_place_that_no_beam_finished_in_cannot_be_taken_for_a_result(pair):
    def only_one_end(history, logits):
        may_end = (history.length - history.start == 0)[:, None]
        is_eos = jnp.arange(logits.shape[1]) == 1
        return jnp.where(is_eos, jnp.where(may_end, 99.0, -jnp.inf), logits)

    keywords = {"num_beams": 2, "num_return_sequences": 2, "max_new_tokens": 4, "gamma": 0}
    keywords["beam_search"] = "t5x"
    ended, empty = pair.generate(
        ["a"], processors=[only_one_end], output_prefix="my", logprobs=True, **keywords
    )
    assert ended.tokens[-1] == 1 and sum(ended.logprobs) > sum(empty.logprobs) == -np.inf
    assert (empty.tokens, empty.text) == ([], "")


class Forcing:
    def __init__(self, token):
        self.token = token

    def __call__(self, history, logits):
        return jnp.where(jnp.arange(logits.shape[1]) == self.token, logits, -jnp.inf)

    def init(self, inputs, capacity):
        return inputs.source_length

    def propose(self, state, context):
        tokens = jnp.full((len(state), context.gamma), self.token)
        return speculative.Proposal(tokens, context.limit), state


def test_a_plain_object_that_changes_between_calls_gets_a_new_program(pair):
    processor, drafter, accepted = Forcing(5), Forcing(5), []
    generator = pair.with_draft(drafter)
    for processor.token, drafter.token in ((5, 5), (6, 5), (6, 6)):
        (result,) = generator.generate(["a"], processors=processor, gamma=2, max_new_tokens=3)
        assert result.tokens == [processor.token] * 3
        accepted.append(result.accepted)
    programs = generator.programs.count
    generator.generate(["a"], processors=processor, gamma=2, max_new_tokens=3)
    assert accepted == [2, 0, 2] and generator.programs.count == programs
