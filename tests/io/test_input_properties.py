"""Seeded random files: what was written comes back, and damage gives a message."""

import contextlib
import csv
import io
import json
import random
from pathlib import Path

import pytest

from speculative import Error
from speculative.io.inputs import Column, ReadOptions, read_rows

PARTS = [*'""\',;|\t\n\\ {}[]<&', "text", "word", "Zwei Wörter", "語", "😀", "\u2028", "7", ". "]
ENCODINGS = ["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32"]
SEEDS = range(4)
FILES_A_SEED = 150


def random_rows(rng):
    """The header and the rows. A letter in each cell keeps a row from being blank."""
    names = rng.sample(["id", "de", "note"], rng.randrange(3))
    names.insert(rng.randrange(len(names) + 1), "text")
    parts = rng.sample(PARTS, rng.randrange(1, 7))

    def cell():
        pieces = [*rng.choices(parts, k=rng.randrange(5)), "x"]
        return "".join(rng.sample(pieces, len(pieces)))

    return names, [[cell() for _ in names] for _ in range(rng.randrange(1, 7))]


def written(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def read_back(path, names, **reading):
    columns = [Column(str(path), name) for name in names]
    return [
        list(row.contents) for row in read_rows(columns, ReadOptions(keep_spaces=True, **reading))
    ]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_spreadsheet_s_rows_come_back(tmp_path, caplog, seed):
    """Only a file that unquoted rows would also give may differ, and then with a warning."""
    rng = random.Random(seed)
    for _ in range(FILES_A_SEED):
        names, rows = random_rows(rng)
        text = written(
            [names, *rows],
            delimiter=rng.choice(",;\t|"),
            quoting=rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC]),
            lineterminator=rng.choice(["\n", "\r\n"]),
        )
        path = tmp_path / rng.choice(["a.csv", "a.tsv", "a"])
        path.write_bytes(text.encode(rng.choice(ENCODINGS)))
        caplog.clear()
        assert read_back(path, names) == rows or "--quoting csv" in caplog.text, text
        assert read_back(path, names, quoting="csv") == rows, text


@pytest.mark.parametrize("seed", SEEDS)
def test_unquoted_rows_come_back(tmp_path, caplog, seed):
    rng, path = random.Random(seed), tmp_path / "a.tsv"
    for _ in range(FILES_A_SEED):
        names, rows = random_rows(rng)
        rows = [[cell.replace("\t", "").replace("\n", "") for cell in row] for row in rows]
        text = written([names, *rows], delimiter="\t", quoting=csv.QUOTE_NONE, quotechar=None)
        path.write_bytes(text.encode())
        caplog.clear()
        found = read_back(path, names)
        is_a_spreadsheet_s = written([names, *found], delimiter="\t") == text
        assert len(found) == len(rows), text
        assert found == rows or "--quoting none" in caplog.text or is_a_spreadsheet_s, text
        assert read_back(path, names, quoting="none") == rows, text


@pytest.mark.parametrize("seed", SEEDS)
def test_rows_in_other_dialects_come_back_or_get_a_message(tmp_path, caplog, seed):
    """Unless a usual dialect writes the same file for what came back: no reader could tell."""
    rng, path = random.Random(seed), tmp_path / "a.csv"
    dialects = [
        {"quotechar": "'"},
        {"quotechar": "'", "quoting": csv.QUOTE_ALL},
        {"escapechar": "\\", "doublequote": False},
        {"escapechar": "\\", "doublequote": False, "quoting": csv.QUOTE_ALL},
        {"escapechar": "\\", "quoting": csv.QUOTE_NONE},
    ]
    for _ in range(FILES_A_SEED):
        names, rows = random_rows(rng)
        delimiter, dialect = rng.choice(",;\t| :"), rng.choice(dialects)
        text = written([names, *rows], delimiter=delimiter, **dialect)
        path.write_bytes(text.encode())
        caplog.clear()
        with contextlib.suppress(Error):
            found = read_back(path, names)
            usual = {
                written([names, *found], delimiter=delimiter, quoting=quoting)
                for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
            }
            usual.add("".join(delimiter.join(row) + "\r\n" for row in [names, *found]))
            is_usual = text.replace("\r", "") in {other.replace("\r", "") for other in usual}
            assert found == rows or caplog.messages or is_usual, (text, dialect)


@pytest.mark.parametrize("seed", SEEDS)
def test_json_rows_come_back(tmp_path, caplog, seed):
    rng = random.Random(seed)
    for _ in range(FILES_A_SEED):
        names, rows = random_rows(rng)
        objects = [dict(zip(names, row, strict=True), n=rng.random(), big=7**40) for row in rows]
        style = {
            "ensure_ascii": rng.random() < 0.5,
            "indent": rng.choice([None, None, 0, 2, "\t"]),
            "separators": rng.choice([None, (",", ":")]),
            "sort_keys": rng.random() < 0.5,
        }
        values = rng.choice([objects, [objects]])
        text = rng.choice(["\n", "\r\n"]).join(json.dumps(value, **style) for value in values)
        path = tmp_path / rng.choice(["a.json", "a.jsonl", "a"])
        path.write_bytes(text.encode(rng.choice(ENCODINGS)))
        assert read_back(path, names) == rows and not caplog.messages, text


def damaged(rng, content):
    content = bytearray(content)
    for _ in range(rng.randrange(1, 5)):
        start = rng.randrange(len(content) + 1)
        other = rng.randrange(len(content) + 1)
        choices = [b"", rng.randbytes(1), rng.choice([*PARTS, "\r", "<![", "\\ud800"]).encode()]
        content[start : start + rng.choice([0, 1, 9])] = rng.choice(
            [*choices, content[other : other + 20]]
        )
    return content


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_file_gives_inputs_or_one_line(tmp_path, seed):
    rng, refused = random.Random(seed), 0
    samples = sorted((Path(__file__).parents[1] / "data/inputs").iterdir())
    for _ in range(FILES_A_SEED):
        sample = rng.choice(samples)
        path = tmp_path / rng.choice([sample.name, sample.name, "a", "a.csv", "a.json"])
        path.write_bytes(damaged(rng, rng.choice([b"", b"", b"[\n"]) + sample.read_bytes()))
        try:
            read_back(path, [rng.choice([None, "en", "translation.en", "0"])])
        except Error as error:
            assert str(error).endswith(".") and "; " in str(error)
            refused += 1
    assert 0 < refused < FILES_A_SEED
