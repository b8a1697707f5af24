"""tests/release also resumes a run that each release left half done."""

import json
import shutil

import pytest

from speculative import Error
from speculative.evaluation import format_1
from speculative.evaluation.config import EvalConfig
from speculative.evaluation.datasets import read_dataset
from speculative.loading.target import Target
from speculative.options import Options
from speculative.processing.input_processor import InputProcessor
from speculative.runs.run_folder import RunFolder
from tests import tiny
from tests.processes import ROOT


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests/data/run_format_1", tmp_path / "run")


def manifest_of(folder):
    return RunFolder(str(folder), "predictions.jsonl").read_manifest()


def test_a_stored_folder_opens_whole_and_a_later_format_is_refused(stored):
    settings = manifest_of(stored)["settings"]
    with RunFolder(str(stored), "predictions.jsonl") as run:
        records = run.resume(settings | {"later": 1}, {"later": 1}, {}, dict)
    assert [record["text"] for record in records] == ["Das Haus ist wunderbar.", "Vielen Dank."]
    tiny.reconfigure(stored / "run.json", format=4)
    with pytest.raises(Error, match="upgrade"):
        manifest_of(stored)


@pytest.mark.parametrize(
    ("target", "draft"),
    [("google-t5/t5-large", "google-t5/t5-small+copy"), ("t5_11B", "t5_small+copy"), ("x", "copy")],
)
def test_auto_stands_for_the_first_release_s_draft(stored, target, draft):
    settings = json.loads((stored / "run.json").read_text())["settings"]
    tiny.reconfigure(stored / "run.json", settings=settings | {"target": target})
    assert manifest_of(stored)["draft"] == draft


def test_a_command_gets_the_former_defaults(stored):
    manifest, config = manifest_of(stored), EvalConfig(task="wmt_ende")
    migrated, keywords, _ = format_1.migrate_command(manifest, config, {"max_new_tokens": 9})
    assert keywords == {"max_new_tokens": 9, "max_input_tokens": 256, "generation_config": "none"}
    assert migrated.bleu_tokenizer == "intl"
    with pytest.raises(Error, match="ignored output_prefix"):
        format_1.migrate_command(manifest, config, {"output_prefix": "a"})


def test_blank_inputs_count_and_a_chat_keeps_its_last_tokens(stored, folders, tmp_path):
    text = " ".join(tiny.WORDS * 3)
    (tmp_path / "rows.json").write_text(json.dumps([{"a": a, "b": "b"} for a in (text, " ")]))
    config = EvalConfig(input=str(tmp_path / "rows.json"), field="a", reference_field="b")
    model = shutil.copytree(folders.llama, tmp_path / "model")
    (model / "chat_template.jinja").write_text("<{{ messages[-1].content }}>")
    processor = InputProcessor.of(Target.open(model))
    options, whole = Options(chat=True, max_input_tokens=60), processor.tokens(text, "", chat=True)
    _, _, reader = format_1.migrate_command(manifest_of(stored), config, {})
    former, _blank = read_dataset(config, processor, options, reader).prompts
    (current,) = read_dataset(config, processor, options).prompts
    assert former.tokens == whole[-60:] != current.tokens
