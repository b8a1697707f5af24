import importlib.util
import itertools
import json
import shutil

import numpy as np
import pytest

import speculative
from speculative.distillation import teacher, train_loop, train_step
from speculative.distillation.pipeline import writing_options
from speculative.distillation.workspace import Workspace
from speculative.drafters.registry import draft_configs
from speculative.loading.target import Target
from tests import processes, tiny

TEXTS = [" ".join(words) for words in itertools.permutations(tiny.WORDS[:8], 3)]
LIMIT = {"max_new_tokens": 16}
STORED_HEAD = processes.ROOT / "tests/data/head_format_1"  # For `folders.t5`.


@pytest.fixture
def command(folders, tmp_path):
    (tmp_path / "texts").write_text("\n".join(TEXTS))
    return (
        "distill", "--target", folders.t5, "--input", tmp_path / "texts", "--dtype=float32",
        "--max_new_tokens=16", "--output_dir", tmp_path / "draft",
    )  # fmt: skip


def tokens_per_call(generator, draft, texts=TEXTS[::40], **options):
    """Also checks that the tokens are those of plain decoding."""
    results = generator.with_draft(draft).generate(texts, **LIMIT | {"gamma": 7} | options)
    plain = generator.generate(texts, **LIMIT | options | {"gamma": 0, "draft_nodes": 0})
    assert [result.tokens for result in results] == [result.tokens for result in plain]
    return sum(len(r.tokens) for r in results) / sum(r.target_calls for r in results)


def test_a_head_of_format_1_drafts_for_its_target(folders, load, caplog):
    assert tokens_per_call(load(folders.t5, "none"), STORED_HEAD) > 2.5
    assert not caplog.records


@pytest.mark.slow
def test_a_head_drafts_in_every_way(folders, load):
    generator = load(folders.t5, "none")
    chain = tokens_per_call(generator, STORED_HEAD)
    assert tokens_per_call(generator, STORED_HEAD, draft_nodes=24) > chain
    assert tokens_per_call(generator, f"{STORED_HEAD}+copy,self") > chain
    assert tokens_per_call(generator, STORED_HEAD, gamma="auto", temperature=0.3, seed=1) > 1
    on_xla = load(folders.t5, "none", kernels="xla")
    assert tokens_per_call(on_xla, STORED_HEAD) == pytest.approx(chain, rel=0.1)
    # Rows are refilled, and then buffers grow.
    many = tokens_per_call(generator, STORED_HEAD, TEXTS[::4], batch_size=4, stop="x")
    assert many > 1.5 and tokens_per_call(generator, STORED_HEAD, max_new_tokens=300) > 1


def test_another_target_is_named_and_one_of_other_shapes_refused(folders, load, caplog):
    draft_configs(STORED_HEAD, load(folders.t5_draft, "none").source)
    assert "was distilled for another target" in caplog.text
    for name in (folders.flan, folders.llama):
        with pytest.raises(speculative.Error, match="does not fit this target, whose"):
            speculative.load(name, STORED_HEAD)
    with pytest.raises(speculative.Error, match="cannot run in T5X"):
        draft_configs(STORED_HEAD, None)
    with pytest.raises(speculative.Error, match="put a model or self last"):
        speculative.load(folders.t5, f"copy,{STORED_HEAD}")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": 2}, "has draft format 2, .* upgrade"),
        ({"layers": "all"}, "its layers is missing or wrong"),
        ({"vocabulary": [-1]}, "empty or out of range"),
        ({"layers": [5]}, "has no layer 5"),
    ],
)
def test_a_damaged_or_newer_manifest_is_refused(folders, tmp_path, changes, message):
    tiny.reconfigure(shutil.copytree(STORED_HEAD, tmp_path / "head") / "draft.json", **changes)
    with pytest.raises(speculative.Error, match=message):
        speculative.load(folders.t5, tmp_path / "head")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--limit=19"], "Too few inputs: 19 different ones"),
        (["--minutes=0"], "minutes is 0.0"),
        (["--minutes=nan"], "minutes is nan"),
        (["--student=sibling"], "has no small sibling"),
        (["--student={gpt2}"], "another tokenizer"),
        (["--output_dir={t5}"], "already holds config.json"),
        (["--output_dir=gs://tests/draft"], "local folder"),
        (["--task=wmt_ende"], "Both a task and input"),
        (["--gin.generate.num_beams=2"], "leave num_beams out"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(cli, command, folders, flags, message):
    before = set(command[-1].parent.rglob("*"))
    run = cli(*command, *(flag.format(**vars(folders)) for flag in flags))
    assert run.status == 1 and message in run.err and run.err.count("\n") == 1
    assert set(command[-1].parent.rglob("*")) == before


def test_a_generation_config_cannot_make_the_outputs_long(folders, tmp_path):
    target = shutil.copytree(folders.t5, tmp_path / "t5")
    tiny.reconfigure(target / "generation_config.json", max_new_tokens=4096, num_beams=4)
    usual, given = (writing_options(Target.open(target), g) for g in ({}, {"max_new_tokens": 999}))
    assert (usual.max_new_tokens, usual.num_beams, given.max_new_tokens) == (256, 1, 999)


@pytest.mark.slow
def test_a_stopped_run_resumes_and_its_figures_are_the_loop_s(
    cli, command, folders, load, monkeypatch
):
    folder, calls = command[-1], {"write": 0, "step": 0}
    monkeypatch.setattr(train_loop, "_PAUSE_SECONDS", 0)
    monkeypatch.setattr(train_loop, "_PAUSE_SHARE", 1)

    def stop_at(owner, name, number):
        real = getattr(owner, name)

        def counted(*arguments):
            calls[name] += 1
            if calls[name] == number:
                raise KeyboardInterrupt
            return real(*arguments)

        monkeypatch.setattr(owner, name, counted)

    stop_at(teacher.Teacher, "write", 2)
    stop_at(train_step.Trainer, "step", 100)
    assert cli(*command).status == 130
    assert "holds no draft yet" in cli("generate", *command[1:3], "--draft", folder, "a").err
    assert "whose max_new_tokens is 16" in cli(*command, "--max_new_tokens=9").err
    assert cli(*command).status == 130
    report = json.loads(cli(*command).out)
    assert calls["write"] == 4 and calls["step"] < 260  # Three windows, and 200 steps.
    assert (report["training_inputs"], report["held_out_inputs"]) == (302, 34)
    assert report["after"]["alpha"] > 2 * report["before"]["alpha"]
    found = tokens_per_call(load(folders.t5, "none"), folder, TEXTS[::10])
    assert found == pytest.approx(report["after"]["tokens_per_call"], rel=0.05)

    assert not (folder / "training").exists()
    counts, again = dict(calls), cli(*command)
    assert json.loads(again.out) == report and "is finished" in again.err and calls == counts


@pytest.mark.slow
def test_a_sibling_gains_and_drafts_in_every_way(folders, load, tmp_path, monkeypatch):
    monkeypatch.setattr("speculative.distillation.vocabulary._MULTIPLE", 8)
    student, generator = tiny.write_t5(tmp_path / "small", noise=0.3), load(folders.t5, "none")
    done = speculative.distill(
        folders.t5, iter(TEXTS), tmp_path / "draft", student=student, **LIMIT
    )
    assert done.vocabulary_size < tiny.T5_VOCAB
    assert tokens_per_call(generator, done.output_dir) > 1.5 * tokens_per_call(generator, student)
    assert tokens_per_call(generator, f"copy,{done.output_dir}", draft_nodes=15) > 2
    assert tokens_per_call(generator, done.output_dir, num_beams=2, gamma=2) > 1
    assert tokens_per_call(load(folders.t5, "none", kernels="xla"), done.output_dir) > 2
    assert draft_configs(done.output_dir, None)[0].alpha == done.after.alpha  # As T5X opens it.


@pytest.mark.slow
def test_a_student_that_gets_worse_is_not_kept(cli, command, folders):
    flags = *command, "--limit=40", "--student", folders.t5_draft
    diverged = cli(*flags, "--learning_rate=1e30")
    assert diverged.status == 1 and "error: The loss is not a number at step" in diverged.err
    assert not (command[-1] / "draft.json").exists()
    worse = cli(*flags, "--learning_rate=30")
    report = json.loads(worse.out)
    assert "did not improve" in worse.err and report["after"] == report["before"]
    kept, stock = (
        tiny.load_file(f"{f}/model.safetensors") for f in (command[-1], folders.t5_draft)
    )
    np.testing.assert_equal(kept, stock)


@pytest.mark.slow
def test_a_decoder_only_head_is_trained_on_a_mesh(folders, load, command):
    flags = *command, "--target", folders.llama, "--model_parallel=2", "--limit=100"
    report = json.loads(processes.run("-m", "speculative", *flags, devices=4)[0])
    assert report["after"]["alpha"] > report["before"]["alpha"] + 0.1
    assert tokens_per_call(load(folders.llama, "none"), command[-1], TEXTS[1:100:11]) > 1.5


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("seqio"), reason="needs the seqio extra")
def test_minutes_bound_a_seqio_task_without_end(folders, tmp_path):
    out, _ = processes.run(
        "-m", "speculative", "distill", "--target", folders.t5, "--task=word_pairs",
        "--module_import=tests.seqio_task", "--max_new_tokens=8", "--minutes=0.1",
        "--output_dir", tmp_path,
        environment={"TEST_VOCABULARY": f"{folders.t5}/spiece.model"},
    )  # fmt: skip
    assert json.loads(out)["training_inputs"] > 0 and (tmp_path / "draft.json").exists()


@pytest.mark.slow
def test_compiling_takes_none_of_the_writing_s_share_and_a_student_gets_more_examples(
    folders, tmp_path, monkeypatch
):
    """The run's clock is simulated: half of it goes on compiling, and steps are nearly free."""
    spent, rounds = {"compiling": 0, "work": 0}, []
    write, step, load = teacher.Teacher.write, train_step.Trainer.step, teacher.Teacher.__init__

    def loaded(self, *arguments):
        load(self, *arguments)
        self.compiled_before = spent["compiling"]
        rounds.append(0)

    def written(self, prompts, has_time):
        spent["compiling"] = 300
        outputs = write(self, prompts, has_time)
        spent["work"] += 20
        rounds[-1] += sum(map(bool, outputs))
        return outputs

    def stepped(*arguments):
        spent["work"] += 0.3
        return step(*arguments)

    compiling = property(lambda self: spent["compiling"] - self.compiled_before)
    monkeypatch.setattr(Workspace, "seconds", property(lambda _: sum(spent.values())))
    monkeypatch.setattr(teacher.Teacher, "compile_seconds", compiling)
    monkeypatch.setattr(teacher.Teacher, "__init__", loaded)
    monkeypatch.setattr(teacher.Teacher, "write", written)
    monkeypatch.setattr(train_step.Trainer, "step", stepped)
    monkeypatch.setattr("speculative.distillation.writing._WINDOW", 32)
    for module in (teacher, train_loop):  # As on an accelerator.
        monkeypatch.setattr(module, "compiles_slowly", lambda backend: True)
    monkeypatch.setattr(teacher.sizing, "LARGE_SIZES", (8,))
    done = speculative.distill(folders.t5, TEXTS, tmp_path, minutes=10, dtype="float32", **LIMIT)
    assert rounds[0] == 5 * 32 and len(rounds) > 1 and 9 < done.minutes < 10.5
    assert done.held_out_inputs == 16 and done.training_inputs == sum(rounds) - 16
    assert done.after.alpha > 1.5 * done.before.alpha
