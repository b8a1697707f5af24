"""Every row gets its line, under its own settings, and every flag its one value."""

import gzip
import importlib
import json
import shutil

import pytest

from speculative import Error
from speculative.cli import flags as flag_parsing
from speculative.cli.main import COMMANDS, main
from speculative.errors import one_line
from speculative.io.inputs import Column, ReadOptions, read_rows
from speculative.io.inputs.records import MAX_LENGTH
from speculative.loading.target import Target
from speculative.options import DECLARATIONS, Options
from speculative.profiling.export import to_csv
from tests.processes import ROOT

INPUTS = ROOT / "tests/data/inputs"


def parsed(text):
    return [json.loads(line) for line in text.splitlines()]


def written(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def t5(folders):
    return "--target", folders.t5, "--draft=none", "--max_new_tokens=12"


@pytest.mark.parametrize("prefix", ["", "a: "])
def test_a_row_with_an_empty_input_and_other_fields_gets_its_line(cli, t5, tmp_path, prefix):
    source, out = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text((INPUTS / "empty_input.jsonl").read_text() + '\n{"id": null, "en": ""}\n')
    (table := tmp_path / "in.csv").write_text("id,en\na,Good morning.\nb,\nc, \n,\nd,Thank you.\n")
    command = "generate", *t5, "--field=en", "--keep_field=id", f"--prefix={prefix}"
    assert cli(*command, "--input", source, "--output", out).status == 0
    for lines in (parsed(out.read_text()), parsed(cli(*command, "--input", table).out)):
        found = [(line["kept"]["id"], bool(line["tokens"])) for line in lines]
        assert found == [("a", True), ("b", False), ("c", False), ("d", True)]


def test_score_gives_such_a_row_its_line_too(cli, folders, tmp_path):
    rows = [{"input": "", "output": "a"}, {"id": 1, "input": "", "output": ""}, {"input": ""}]
    source = written(tmp_path / "in.jsonl", rows)
    run = cli("score", "--target", folders.t5, "--prefix=a: ", "--input", source)
    assert [line["line"] for line in parsed(run.out)] == [1, 2]


def test_a_batch_file_s_requests_keep_their_settings_and_tools():
    how = ReadOptions(chat=True)
    rows = list(read_rows([Column(str(INPUTS / "openai_batch.jsonl"), "body.messages")], how))
    assert [row.settings for row in rows] == [{"max_completion_tokens": 4}, {"stop": [","]}, {}]
    assert rows[2].contents[0]["tools"][0]["function"]["name"] == "weather"


def test_other_data_is_no_request(tmp_path):
    source = written(tmp_path / "in.jsonl", [{"en": "Warm.", "temperature": 31, "n": 2}])
    assert not next(read_rows([Column(str(source), "en")])).settings


@pytest.mark.slow_after_first
@pytest.mark.parametrize("is_job", [True, False])
def test_a_request_s_settings_hold_for_its_row(cli, t5, load, folders, tmp_path, is_job):
    generate = load(folders.t5, "none").generate
    stop = generate(["a fox"], max_new_tokens=12)[0].text.split()[0][:3]
    cases = [
        ({"presence_penalty": 0, "stop": None, "stream": True}, {}),
        ({"max_tokens": 2}, {"max_new_tokens": 2}),
        ({"stop": stop}, {"stop": stop}),
        ({"temperature": 1, "seed": 7, "n": 2, "top_k": -1},
         {"temperature": 1, "seed": 7, "num_return_sequences": 2}),
    ]  # fmt: skip
    rows = [{"body": {"model": "m", "prompt": "a fox", **theirs}} for theirs, _ in cases]
    wanted = [r.tokens for _, o in cases for r in generate(["a fox"], **{"max_new_tokens": 12} | o)]
    assert len(set(map(tuple, wanted))) >= 4
    source, out = written(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    command = "generate", *t5, "--input", source, "--field=body.prompt", "--json"
    run = cli(*command, *(["--output", out] if is_job else ["--compare"]))
    assert [line["tokens"] for line in parsed(out.read_text() if is_job else run.out)] == wanted
    if is_job:  # It resumes between the two samples of a row.
        out.write_text("".join(out.read_text().splitlines(keepends=True)[:-1]))
        assert cli(*command, "--output", out).status == 0
        assert [line["tokens"] for line in parsed(out.read_text())] == wanted
    ignored = parsed(cli(*command, "--ignore_row_settings").out)
    assert [line["tokens"] for line in ignored] == wanted[:1] * 4


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"response_format": {"type": "structural_tag"}}, "response_format"),
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logprobs": 5}, "logprobs"),
        ({"made_up": 1}, "made_up"),
        ({"temperature": "warm"}, "temperature"),
        ({"max_tokens": 2, "max_completion_tokens": 3}, "twice"),
        ({"tools": [{"name": "clock"}]}, "add --chat"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_refused_by_name(cli, t5, tmp_path, setting, message):
    rows = [{"body": {"model": "m", "prompt": "a", **own}} for own in ({}, setting)]
    given = *t5, "--input", written(tmp_path / "in.jsonl", rows), "--field=body.prompt"
    run = cli("generate", *given)
    assert (run.status, run.out) == (1, "") and "Line 2" in run.err and message in run.err
    assert cli("generate", *given, "--output", tmp_path / "out.jsonl").status == 2
    first, second = parsed((tmp_path / "out.jsonl").read_text())
    assert first["tokens"] and message in second["error"]
    assert "Line 2" in cli("evaluate", *given, "--output_dir", tmp_path / "run").err


@pytest.mark.parametrize("command", COMMANDS)
def test_no_flag_that_takes_one_value_takes_two(command):
    known = importlib.import_module(f"speculative.cli.{command}").FLAGS
    assert (single := [flag.name for flag in known if flag.takes_one_value])
    for name in single:
        with pytest.raises(Error, match=f"--{name} takes one value"):
            flag_parsing.parse([f"--{name}=1", f"--{name.replace('_', '-')}", "2"], known, "")
        assert flag_parsing.parse([f"--{name}=1"] * 2, known, "").flags.keys() == {name}


@pytest.mark.parametrize(
    "twice", [["--field=instruction", "--field=input"], ["--chat", "--nochat"]]
)
def test_the_command_refuses_a_second_value(capsys, twice):
    assert main(["generate", "--target=t", "--input", str(INPUTS / "alpaca.json"), *twice]) == 1
    assert "takes one value" in capsys.readouterr().err


def test_a_quoted_cell_of_several_lines_is_one_input():
    (row,) = read_rows([Column(str(INPUTS / "one_column.csv"))])
    assert row.contents == ((INPUTS / "one_column.csv").read_text().strip('"\n'),)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "a\nLONG\nb\n"),
        ("a.jsonl", '{"en": "a"}\n{"en": "LONG"}\n{"en": "b"}'),
        ("first.jsonl", '{"en": "LONG"}\n{"en": "a"}\n{"en": "b"}'),
        ("a.json", '[{"en": "a"},\n{"en": "LONG"}, {"en": "b"}]'),
        ("a.csv", "id,en\n1,a\n2,LONG\n3,b\n"),
        ("quoted.csv", 'id,en\n1,a\n2,"LONG\nmore"\n3,b\n'),
        ("a.sgm", "<srcset><seg>a</seg>\n<seg>LONG</seg>\n<seg>b</seg></srcset>"),
    ],
    ids=lambda value: value[:12],
)
def test_a_job_passes_over_a_line_that_is_too_long(tmp_path, name, text):
    (tmp_path / name).write_text(text.replace("LONG", "x" * (MAX_LENGTH + 100_000)))
    columns = [Column(str(tmp_path / name), "en" if "en" in text else None)]
    rows = list(read_rows(columns, ReadOptions(keep_bad_rows=True)))
    assert [row.contents[0] for row in rows if not row.error] == ["a", "b"]
    assert ["over 1,000,000" in row.error for row in rows if row.error] == [True]
    with pytest.raises(Error, match="over 1,000,000"):
        list(read_rows(columns))


def test_text_cannot_reorder_a_terminal_or_run_in_a_spreadsheet():
    assert one_line("a\u202eb\u2067ש\u200d") == "a\\u202eb\\u2067ש\u200d"
    cells = ["=1+1", "+a", "-1+a", "@a", " =a", "a=1", "-0.5", -1]
    lines = to_csv([{"draft": cell} for cell in cells]).splitlines()[1:]
    assert lines == ["'=1+1", "'+a", "'-1+a", "'@a", "' =a", "a=1", "-0.5", "-1"]


@pytest.mark.parametrize("name", [n for n, o in DECLARATIONS.items() if o.domain.flag != "text"])
def test_no_option_takes_a_number_that_float32_cannot_hold(name):
    for value in (10**400, -(10**5000), 1e39):
        with pytest.raises(Error, match=name):
            Options(**{name: value})


def test_an_input_in_a_bucket_is_read_and_what_cannot_go_there_is_refused(
    cli, t5, bucket, tmp_path
):
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
    rows = read_rows([Column(f"{bucket.url}/a.txt.gz")])
    assert [row.contents for row in rows] == [("one",), ("two",)]
    assert f"no file {bucket.url}/b.txt" in cli("generate", *t5, f"--input={bucket.url}/b.txt").err
    run = cli("ngram", *t5[:2], f"--output={bucket.url}/a.npz", "text")
    assert run.status == 1 and f"{bucket.url}/a.npz to a bucket" in run.err


def test_a_checkpoint_gets_the_search_of_its_own_library(folders, t5x_folders, tmp_path):
    def search(name, **given):
        options = Target.open(name).options({"num_beams": 4} | given)
        return options.beam_search, options.length_penalty

    assert search(folders.t5) == search(folders.t5, generation_config="none") == ("transformers", 1)
    t5x = next(t5x_folders.rglob("checkpoint_*"))
    assert search(t5x) == search(folders.t5, beam_search="t5x") == ("t5x", 0.6)
    folder = shutil.copytree(folders.t5, tmp_path / "saved")
    (folder / "generation_config.json").write_text('{"length_penalty": 2.0}')
    assert search(folder) == ("transformers", 2)
