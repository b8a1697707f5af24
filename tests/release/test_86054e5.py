"""Uses what release 86054e5's manual shows, as a program would. Never edit an expectation here.

The archive holds what that release wrote for the earlier archives' models: two distilled drafts,
jobs' files and run folders. 86054e5.json has what it gave. Only public names are imported.
"""

import functools
import json
import tarfile
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import speculative

HERE = Path(__file__).parent
RECORDED = json.loads((HERE / "86054e5.json").read_text("utf-8"))
TEXTS = ["the quick brown fox", "seven wizards vex my jolly sphinx"]
TALK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
OWN = [{}, {"temperature": 1.0, "seed": 7}, {"max_new_tokens": 2}]
# Name: target, inputs, keywords.
CASES = {
    "per_input": ("t5", TEXTS[:1] * 3, {"max_new_tokens": 12, "per_input": OWN}),
    "whole_input": ("t5", [" ".join(TEXTS * 30)], {"max_new_tokens": 12}),
    "saved_settings": ("t5_beams", TEXTS, {}),
    "t5x_beams": ("t5", TEXTS, {"max_new_tokens": 12, "num_beams": 3, "beam_search": "t5x"}),
    "continued_chat": ("llama", [[*TALK, {"role": "assistant", "content": "Be"}]],
                       {"max_new_tokens": 12, "chat": True}),
}  # fmt: skip
# Some rows of job_rows.jsonl have an empty input. All jobs but `done` were cut within a line.
JOBS = {
    "done": ["--max_input_tokens=16"],
    "sampled": ["--temperature=1", "--num_return_sequences=2"],
    "beams": ["--num_beams=3"],
}
RUNS = {
    "done": ["--group_by=kind"],
    "sampled": ["--temperature=1", "--metric=chrf", "--group_by=kind"],
    "beams": ["--num_beams=3"],
}


def unpack(folder):
    for release in ("6091618", "cb87484", "86054e5"):
        with tarfile.open(HERE / f"{release}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    for pattern in ("*/run.json", "*/config.gin", "*/draft.json", "job_*.jsonl"):
        for path in folder.glob(pattern):
            path.write_bytes(path.read_bytes().replace(b"FOLDER", bytes(folder)))
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release"))


@functools.cache
def loaded(models, target):
    return speculative.load(models / target, None, kernels="xla")


def outcome(models, case):
    target, inputs, keywords = CASES[case]
    results = loaded(models, target).generate(inputs, **keywords)
    return [[r.tokens, r.text, r.finish_reason, r.truncated] for r in results]


def drafted(models, student):
    generator = loaded(models, "t5").with_draft(models / student)
    results = generator.generate(TEXTS, max_new_tokens=12, gamma=3)
    return [[result.tokens, result.target_calls, result.accepted] for result in results]


def unseeded(models):
    generator = speculative.load(models / "t5", None, kernels="xla")
    calls = [generator.generate(TEXTS[:1], temperature=1.0, max_new_tokens=12) for _ in range(2)]
    return [[result.seed, result.tokens] for (result,) in calls]


def job_flags(folder, job):
    return [
        "generate", f"--target={folder}/t5", "--draft=none", "--kernels=xla", "--batch_size=2",
        "--max_new_tokens=12", f"--input={folder}/job_rows.jsonl", "--field=en", "--keep_field=id",
        f"--output={folder}/job_{job}.jsonl", *JOBS[job],
    ]  # fmt: skip


def evaluate_flags(folder, run):
    return [
        "evaluate", f"--target={folder}/t5", "--draft=self", "--gamma=2", "--kernels=xla",
        "--max_new_tokens=12", f"--input={folder}/run_rows.jsonl", "--field=en",
        "--reference_field=de", f"--output_dir={folder}/run_{run}", *RUNS[run],
    ]  # fmt: skip


def distill_flags(folder, student):
    return [
        "distill", f"--target={folder}/t5", f"--input={folder}/texts.txt", "--dtype=float32",
        "--max_new_tokens=16", f"--output_dir={folder}/{student}",
        f"--student={folder}/t5_draft" if student == "sibling" else "--student=head",
    ]  # fmt: skip


def fields(path, *names):
    return [[json.loads(line).get(n) for n in names] for line in path.read_text().splitlines()]


def job_lines(folder, job):
    return fields(folder / f"job_{job}.jsonl", "line", "kept", "tokens", "text", "truncated")


def predicted(folder, run):
    return fields(folder / f"run_{run}/predictions.jsonl", "index", "tokens", "group")


@pytest.mark.slow_after_first
@pytest.mark.parametrize("case", CASES)
def test_the_same_keywords_give_the_same_results(models, case):
    assert outcome(models, case) == RECORDED["outcomes"][case]


@pytest.mark.slow
def test_calls_without_a_seed_draw_the_same_samples(models):
    assert unseeded(models) == RECORDED["unseeded"]


@pytest.mark.slow
def test_a_stream_s_result_a_greedy_score_and_the_prefix_cache(models):
    generator = speculative.load(models / "llama", None, kernels="xla")
    stream = generator.stream(TEXTS[1], max_new_tokens=6)
    assert "".join(stream) == stream.result.text and not stream.result.cached_tokens
    assert generator.generate(TEXTS[1:], max_new_tokens=6)[0].cached_tokens >= 8
    own, other = generator.score(TEXTS[1:] * 2, [stream.result.tokens, "no"])
    assert own.is_greedy and not other.is_greedy
    generator.prefix_cache_bytes = 0
    assert not generator.generate(TEXTS[1:], max_new_tokens=6)[0].cached_tokens


@pytest.mark.slow_after_first
@pytest.mark.parametrize("student", ["head", "sibling"])
def test_a_distilled_draft_proposes_what_it_did(models, student, caplog):
    assert drafted(models, student) == RECORDED["drafted"][student]
    assert "another target" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("student", ["head", "sibling"])
def test_a_finished_distillation_is_not_done_again(cli, tmp_path, student):
    pytest.importorskip("optax")
    weights = unpack(tmp_path) / student / "model.safetensors"
    before, run = weights.read_bytes(), cli(*distill_flags(tmp_path, student))
    assert run.status == 0 and weights.read_bytes() == before, run.err
    assert json.loads(run.out)["after"] == RECORDED["distilled"][student]


def test_a_finished_job_stays_as_it_is(cli, tmp_path):
    path = unpack(tmp_path) / "job_done.jsonl"
    before, run = path.read_bytes(), cli(*job_flags(tmp_path, "done"))
    assert run.status == 0 and path.read_bytes() == before, run.err


@pytest.mark.slow_after_first
@pytest.mark.parametrize("job", ["beams", "sampled"])
def test_a_job_resumes_with_the_search_and_the_rows_that_it_began_with(cli, tmp_path, job):
    path = unpack(tmp_path) / f"job_{job}.jsonl"
    stored = path.read_bytes().rpartition(b"\n")[0]
    assert 0 < len(stored.splitlines()) < len(RECORDED["jobs"][job])
    run = cli(*job_flags(tmp_path, job))
    assert run.status == 0 and path.read_bytes().startswith(stored), run.err
    assert job_lines(tmp_path, job) == RECORDED["jobs"][job]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["command", "config.gin"])
@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_with_the_settings_that_it_began_under(cli, tmp_path, name, source):
    folder = unpack(tmp_path)
    assert (predicted(folder, name) == RECORDED["runs"][name]) == (name == "done")
    from_gin = ["evaluate", f"--gin_file={folder}/run_{name}/config.gin"]
    run = cli(*(evaluate_flags(folder, name) if source == "command" else from_gin))
    assert run.status == 0, run.err
    assert predicted(folder, name) == RECORDED["runs"][name]
    metrics = json.loads((folder / f"run_{name}/metrics.json").read_text())
    assert metrics.keys() >= set(RECORDED["metrics"][name])


class FromLayers:
    """Reads the fields of `Context` that this release added."""

    state_layers = (0, -1)

    def init(self, inputs, capacity):
        return inputs.source_length

    def propose(self, state, context):
        first, last = context.layer_states
        assert first.shape == last.shape == context.hidden_states.shape and not context.on_gpu
        logits = context.logits(context.embed(context.tokens[:, :1]))[:, 0]
        tokens = jnp.repeat(logits.argmax(-1)[:, None], context.gamma, 1)
        return speculative.Proposal(tokens, jnp.full(len(state), context.gamma)), state


@pytest.mark.slow
def test_a_drafter_that_reads_layers_the_embedding_and_the_head(models):
    generator = loaded(models, "t5").with_draft(FromLayers())
    (result,) = generator.generate(TEXTS[:1], max_new_tokens=12, gamma=2)
    assert result.tokens == RECORDED["outcomes"]["per_input"][0][0] and result.drafted


def training_losses(models):
    """Before and after one step of gradient descent."""
    student = loaded(models, "t5_draft")
    inputs = student.to_inputs(TEXTS[:1], outputs=[[5, 6, 7, 1]])

    @jax.jit
    @jax.value_and_grad
    def loss(params, model):
        logits, _ = model.with_params(params).forward(inputs)
        return -jax.nn.log_softmax(logits[0])[jnp.arange(4), inputs.prefix[0, 1:5]].mean()

    params = student.target.trainable_params()
    before, gradients = loss(params, student.target)
    params = jax.tree.map(lambda weights, gradient: weights - 1e-2 * gradient, params, gradients)
    return [float(before), float(loss(params, student.target)[0])]


@pytest.mark.slow
def test_training_and_reading_states(models):
    assert training_losses(models) == pytest.approx(RECORDED["losses"], abs=1e-3)
    generator = loaded(models, "t5")
    assert sorted(generator.target.trainable_params()) == RECORDED["params"]
    reader = generator.target.keeping_states(layers=[1])
    logits, cache = jax.jit(type(reader).forward)(reader, generator.to_inputs(TEXTS[:1]))
    (second,), last = reader.layer_states(cache, [1]), reader.hidden_states(cache)
    assert second.shape == last.shape
    assert jnp.allclose(reader.logits(last)[:, 0], logits[:, 0], atol=1e-4)


@pytest.mark.parametrize("command", RECORDED["flags"])
def test_every_flag_is_still_offered(cli, command):
    offered = {word[2:] for word in cli(command, "--help").out.split() if word.startswith("--")}
    assert offered >= set(RECORDED["flags"][command])


def test_every_packaged_config_and_public_name_is_still_there():
    assert all((HERE.parents[1] / "configs" / name).is_file() for name in RECORDED["configs"])
    assert all(getattr(speculative, name) for name in RECORDED["names"])
