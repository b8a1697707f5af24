"""With no settings, an input is read whole, an output is written whole, and samples are fresh."""

import shutil

import pytest

import speculative
from speculative import Error
from speculative.loading.checkpoint import Checkpoint
from speculative.loading.target import Target
from speculative.options import MAX_ENCODER_INPUT, Options
from speculative.processing.input_processor import InputProcessor
from tests import tiny

SAMPLED = {"temperature": 1.0, "max_new_tokens": 12}


def test_a_long_input_is_read_whole(folders, load):
    generator, source = load(folders.t5, "none"), [5, 9, 17] * 250
    whole, other, cut = (
        generator.generate([ids], max_new_tokens=2, logprobs=True, **keywords)[0]
        for ids, keywords in (
            (source, {}),
            ([*source[:700], *[30] * 50], {}),
            (source, {"max_input_tokens": 512}),
        )
    )
    assert (whole.truncated, cut.truncated) == (False, True) and whole.logprobs != other.logprobs


@pytest.mark.parametrize(("family", "most"), [("t5", MAX_ENCODER_INPUT), ("llama", 1023)])
def test_an_input_past_the_limit_is_refused_with_the_flag_named(folders, load, family, most):
    generator = load(getattr(folders, family), "none")
    assert generator.to_inputs([[5] * most])
    for use in (generator.generate, generator.to_inputs, lambda ids: generator.score(ids, [[5]])):
        with pytest.raises(Error, match=f"has {most + 1} tokens, .* {most}; .*--max_input_tokens"):
            use([[5] * (most + 1)])


@pytest.mark.parametrize("command", ["generate", "score", "tune", "evaluate"])
def test_commands_refuse_it_before_the_weights_load(cli, folders, tmp_path, monkeypatch, command):
    monkeypatch.delattr(Checkpoint, "load")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text(f"input,output\na,b\n{'a' * 99},b\n")
    more = ["--output_dir=run"] * (command == "evaluate")
    run = cli(command, "--target", folders.gpt2, "--input=in.csv", "--field=input", *more)
    assert (run.status, run.out) == (1, "") and "Line 3" in run.err and "99 tokens" in run.err


@pytest.mark.parametrize(
    ("family", "length", "options", "limit"),
    [
        ("t5", 10, {}, 256),
        ("t5", 300, {}, 1200),
        ("t5", 300, {"max_new_tokens": 9}, 9),
        ("t5", 10, {"min_new_tokens": 400}, 400),
        ("llama", 300, {}, 256),
        ("llama", 300, {"chat": True}, 724),
    ],
)
def test_each_prompt_s_limit(folders, family, length, options, limit):
    input_processor, options = (
        InputProcessor.of(Target.open(getattr(folders, family))),
        Options(**options),
    )
    assert input_processor.prompt(0, [5] * length, options).limit(options) == limit


def test_rows_of_one_batch_each_run_to_their_own_limit_and_one_line_says_so(folders, load, caplog):
    generator, endless = load(folders.t5, "none"), {"bad_words": [[1]]}
    results = generator.generate([[5] * 9, [5] * 70, [6] * 9], **endless)
    assert [len(result.tokens) for result in results] == [256, 280, 256]
    assert len(caplog.messages) == 1 and "the default limit" in caplog.text
    generator.generate([[5]], max_new_tokens=3, **endless)
    assert len(caplog.messages) == 1


def test_a_chat_ends_at_the_tokenizer_s_eos_too(folders, load, tmp_path, caplog):
    (free,) = load(folders.llama, "none").generate(["Hi>"], max_new_tokens=9)
    folder = shutil.copytree(folders.llama, tmp_path / "tuned")
    piece = Target.open(folder).tokenizer.pieces[free.tokens[4]]
    tiny.reconfigure(folder / "tokenizer_config.json", eos_token=piece)
    generator = speculative.load(folder, "none")
    (result,) = generator.generate(["Hi"], chat=True)
    assert (result.tokens, result.finish_reason) == (free.tokens[:5], "eos")
    assert generator.generate(["Hi>"], max_new_tokens=9)[0].tokens == free.tokens
    (stopped,) = generator.generate(["Hi>"], stop=piece)  # A special token, which has no text.
    assert (stopped.tokens, stopped.finish_reason) == (free.tokens[:5], "stop")
    assert not caplog.messages


def test_a_chat_model_that_ends_a_bare_question_at_once_gets_a_hint(
    folders, load, tmp_path, caplog
):
    (free,) = load(folders.llama, "none").generate(["Hi"], max_new_tokens=1)
    folder = shutil.copytree(folders.llama, tmp_path / "tuned")
    tiny.reconfigure(folder / "config.json", eos_token_id=free.tokens[0])
    assert speculative.load(folder, "none").generate(["Hi"])[0].text == ""
    assert "try --chat" in caplog.text


def test_each_call_samples_afresh_and_its_seed_repeats_it(folders):
    generator = speculative.load(folders.t5, "none")
    assert generator.generate(["a"], max_new_tokens=2)[0].seed is None
    first, second = (generator.generate(["a", "a fox"], **SAMPLED) for _ in range(2))
    streams = ["".join(generator.stream("a", **SAMPLED)) for _ in range(2)]
    assert first[0].seed == 0 and len({first[0].text, second[0].text, *streams}) == 4
    again = generator.generate(["a", "a fox"], seed=second[1].seed, **SAMPLED)
    assert [result.tokens for result in again] == [result.tokens for result in second]


def test_a_command_repeats_and_quiet_leaves_only_results_and_errors(cli, folders):
    flags = "generate", "--target", folders.t5, "--draft=none", "--temperature=1", "ü"
    loud, quiet = cli(*flags), cli(*flags, "--quiet")
    assert loud.out == quiet.out and "warning: " in loud.err and "\nDraft: none." in loud.err
    assert quiet.err == "" and cli(*flags, "--quiet", "--gamma=-1").err.startswith("error: ")
