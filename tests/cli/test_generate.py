import io
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest

from speculative.cli import display, flags
from speculative.loading.checkpoint import Checkpoint
from speculative.traces import Block, Trace
from tests import processes

ROOT = Path(__file__).parents[2]
USUAL = "--max-new-tokens=12", "--draft=none"
ASCII_ONLY = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


@pytest.fixture
def generate(cli, folders):
    return lambda *rest: cli("generate", "--target", folders.t5, *USUAL, *rest)


@pytest.fixture
def expected(folders, load):
    return lambda *texts, **o: load(folders.t5, "none").generate(texts, max_new_tokens=12, **o)


def rows(run):
    assert run.status == 0, run.err
    return [json.loads(line) for line in run.out.splitlines()]


def test_text_goes_to_standard_output_and_the_summary_to_standard_error(
    generate, expected, folders
):
    run = generate("--draft", folders.t5_draft, "--compare", "a fox", "")
    assert run.out.splitlines() == [result.text for result in expected("a fox", "")]
    assert "Identical to plain decoding: 2 of 2" in run.err and "Speed-up" in run.err


def test_without_a_vocabulary_the_output_is_token_ids(cli, t5x_folders, tmp_path):
    flags = "--target", t5x_folders / "v1_1_legacy", "--draft=none", "--max_new_tokens=1"
    case = json.loads((t5x_folders / "v1_1_legacy/expected.json").read_text())["cases"][0]
    (tmp_path / "ids").write_text(json.dumps(case["encoder_input_tokens"]))
    assert (
        cli("generate", *flags, "--input", tmp_path / "ids").out == f"{case['greedy_tokens'][:1]}\n"
    )


def test_compare_reports_a_difference(generate, folders):
    run = generate(
        "--draft", folders.t5_draft, "--compare", "--lenience=0.01", "--gamma=3", "--json", "a"
    )
    assert rows(run)[0]["identical"] is False and "0 of 1" in run.err and "Lenience" in run.err


def test_json_lines_from_a_file(generate, expected, tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text(
        '\ufeff{"en": "fox", "de": "x"}\r\n\n{"en": "lazy dog"}\n{"en": "unread"', "utf-8"
    )
    found = rows(generate("--input", path, "--field=en", "--prefix", "a ", "--limit=2", "--json"))
    assert [row["tokens"] for row in found] == [r.tokens for r in expected("a fox", "a lazy dog")]
    assert [row["line"] for row in found] == [1, 3]
    fields = "text tokens target_calls drafted accepted finish_reason truncated seconds"
    assert found[0].keys() == {*fields.split(), "line", "lenience", "draft", "cached_tokens"}


@pytest.mark.parametrize("arguments", [[], ["--input", "-"]])
def test_standard_input(generate, expected, monkeypatch, arguments):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"a fox\n \ndog")))
    assert generate(*arguments).out.splitlines() == [r.text for r in expected("a fox", "dog")]


def test_blank_lines_are_kept_on_request_and_else_reported(generate, expected, tmp_path):
    (tmp_path / "gaps.en").write_text("a fox\n\ndog\n\n")
    first, second = (result.text for result in expected("a fox", "dog"))
    skipped = generate("--input", tmp_path / "gaps.en")
    assert skipped.out.splitlines() == [first, second] and skipped.err.count("is blank") == 1
    kept = generate("--input", tmp_path / "gaps.en", "--keep_blank_lines")
    assert kept.out.splitlines() == [first, "", second, ""] and "warning" not in kept.err


def test_spaces_are_kept_for_a_tokenizer_that_tells_them_apart(generate, folders, load, tmp_path):
    (tmp_path / "spaces.txt").write_text("  a fox \n")
    (row,) = rows(generate("--target", folders.gpt2, "--input", tmp_path / "spaces.txt", "--json"))
    kept, stripped = load(folders.gpt2, "none").generate(["  a fox ", "a fox"], max_new_tokens=12)
    assert row["tokens"] == kept.tokens != stripped.tokens


def test_a_sampling_setting_without_a_temperature_is_reported(generate):
    assert "Greedy decoding ignores top_p" in generate("--top_p=0.9", "a").err


def test_a_gin_file_and_its_includes_are_utf_8_in_any_locale(tmp_path):
    (included := tmp_path / "seed.gin").write_text("generate.seed = -1  # Grüße", "utf-8-sig")
    (tmp_path / "mine.gin").write_text(f"load.target = 'a'  # Grüße\ninclude '{included}'", "utf-8")
    command = ("-m", "speculative", "generate", f"--gin_file={tmp_path}/mine.gin", "a")
    assert "seed is -1" in processes.run(*command, status=1, environment=ASCII_ONLY)[1]


def test_flags_win_over_bindings_and_bindings_over_files(cli, expected, folders, tmp_path):
    path = tmp_path / "mine.gin"
    path.write_text(
        f"include 'pairs/t5_large_small.gin'\nload.target = '{folders.t5}'\n"
        "generate.max_new_tokens = 12\ngenerate.seed = 1\n"
    )
    bindings = "--gin.generate.temperature=1.0", "--gin.generate.seed=2", "--gin.load.draft=copy"
    (row,) = rows(cli("generate", f"--gin_file={path}", *bindings, "--seed=3", "--json", "a"))
    assert row["tokens"] == expected("a", temperature=1.0, seed=3)[0].tokens


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gamma=-1"], "gamma is -1"),
        (["--gamma=many"], "gamma is 'many'"),
        (["--temperature=-0.5"], "temperature is -0.5"),
        (["--top-p=0"], "top_p is 0"),
        (["--top_p=1.5"], "top_p is 1.5"),
        (["--top-k=x"], "top_k"),
        (["--max-new-tokens=0"], "max_new_tokens is 0"),
        (["--batch_size=0"], "batch_size is 0"),
        (["--limit=-1"], "limit is -1"),
        (["--dtype=float16"], "dtype is 'float16'"),
        (["--kernels=triton"], "kernels is 'triton'"),
        (["--kernels=cuda"], "kernels=cuda runs on an NVIDIA GPU"),
        (["--verifier=best"], "verifier is 'best'"),
        (["--lenience=0.5", "--verifier=block"], "lenience works only with the token verifier"),
        (["--num_beams=2", "--temperature=1"], "temperature is 1.0; set it to 0 for beam search"),
        (["--num_beams=4", "--draft_beams=3"], "draft_beams is 3"),
        (["--num_beams=2", "--trace"], "not beams"),
        (["--model_parallel=0"], "model_parallel is 0"),
        (["--process_id=1"], "need a coordinator"),
        (["--target=gs://nobody/model"], "gs://nobody/model"),
        (["--temprature=1"], "did you mean temperature"),
        (["--gin.generate.temprature=1"], "generate.temprature; did you mean generate.temperature"),
        (["--gin.generate.draft=copy"], "did you mean load.draft"),
        (["--gin.genrate.seed=1"], "no gin name genrate"),
        (["--gin.load.draft=@Missing()"], "no gin name Missing"),
        (["--gin_bindings=???"], "gin config fails"),
        (["--gin_file=pairs/t5_large_smal.gin"], "did you mean pairs/t5_large_small.gin"),
        (["--target=./missing"], "./missing is not a folder"),
        (["--target=no such/model/here"], "Cannot get the model no such/model/here"),
        (["--draft=bigram"], "speculative ngram"),
        (["--draft=+copy"], "before +copy"),
        (["--draft={gpt2}"], "another tokenizer"),
        (["--num_beams=256", "--gamma=64"], "lower gamma, num_beams or draft_beams"),
        (["--max_length=9"], "use max_new_tokens"),
        (["--input=x.txt"], "use one or the other"),
    ],
)
def test_bad_flags_get_one_line_before_weights_load(
    generate, folders, monkeypatch, arguments, message
):
    monkeypatch.delattr(Checkpoint, "load")
    run = generate(*(argument.format(**vars(folders)) for argument in arguments), "a fox")
    assert (run.status, run.out, run.err.count("\n")) == (1, "", 1) and message in run.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b'"a"\n{"en": ', "Line 2 of"),
        (b'{"en": "a", "de": "b"}', "set field to one of: en, de"),
        (b'{"en": 7}', "holds 7"),
        (b"\x1f\x8b\x08\0", "is not text"),
        (b"[5, 999]", "token id 999"),
    ],
)
def test_bad_files_get_one_line(generate, tmp_path, content, message):
    if content is not None:
        (tmp_path / "in.jsonl").write_bytes(content)
    run = generate("--input", tmp_path / "in.jsonl")
    assert (run.status, run.out, run.err.count("\n")) == (1, "", 1) and message in run.err


def test_the_trace_has_figure_1_s_colours():
    blocks = [Block([97, 98], 120, 99), Block([], None, 27), Block([1], None, None)]
    trace = Trace(blocks, lambda ids: "".join(chr(i) for i in ids if i != 1), eos=1)
    lines = [display.coloured(line) for line in trace.lines()]
    assert [line.plain for line in lines] == ["ab[-x-]{c}", "{\\x1b}", "</s>"]
    assert [span.style for span in lines[0].spans] == ["green", "red strike", "bold blue"]


def test_the_trace_has_a_line_for_each_call(generate):
    run = generate("--trace", "--json", "--draft=copy", "--gamma=2", "a fox")
    assert len(run.err.splitlines()) == rows(run)[0]["target_calls"] + 3


@pytest.mark.slow
def test_a_terminal_gets_the_text_streamed(folders, expected):
    ours, theirs = pty.openpty()
    command = ["-m", "speculative", "generate", "--target", folders.t5, "--max_new_tokens=12", "a"]
    subprocess.run([sys.executable, *command], stdout=theirs, cwd=ROOT, check=True)
    assert os.read(ours, 4096).decode() == expected("a")[0].text + "\r\n"


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from speculative.cli.main import COMMANDS, main\n"
        "for command in COMMANDS: main([command, '--help'])\n"
        "sys.exit('jax' in sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0 and "--max_new_tokens" in run.stdout


def test_a_rejected_token_with_no_text_still_shows():
    trace = Trace([Block([], 0xE2, ord("a"))], lambda ids: bytes(ids).decode(errors="ignore"))
    assert list(trace.lines()) == [[("accepted", ""), ("rejected", "□"), ("own", "a")]]


def test_output_is_utf_8_in_any_locale():
    command = ("-m", "speculative", "tune", "--help")
    assert "γ" in processes.run(*command, environment=ASCII_ONLY, encoding="utf-8")[0]


def test_hyphens_in_a_flag_s_value_stay():
    parsed = flags.parse(["--bad-words", "---"], [flags.text("bad_words", "Words.")], "")
    assert parsed.flags == {"bad_words": "---"}
