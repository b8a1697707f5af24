"""Both students of every family: their gradients, their files, and the head as a drafter."""

import jax
import numpy as np
import pytest

import speculative
from speculative.distillation import batches, scores
from speculative.distillation.students import choose_student
from speculative.distillation.teacher import Teacher
from speculative.distillation.train_step import Objective, Trainer
from speculative.kernels import XlaBackend
from speculative.loading.distilled import MANIFEST, DraftManifest
from speculative.loading.names import open_checkpoint
from speculative.loading.target import Target
from speculative.options import Options

FAMILIES = ["flan", "gpt2", "qwen3", "bart", "m2m_100", "gemma2", "t5gemma", "t5gemma2"]
INPUTS = [[5, 9, 7, 3, 8], [4, 6], [11, 3, 12, 7]]
SETTINGS = {"max_new_tokens": 12, "min_new_tokens": 0, "generation_config": "none"}


def write(files, folder):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)


@pytest.mark.parametrize(
    "name", [*FAMILIES, "t5", "umt5", "marian", "v1_1_orbax", "v1_0_legacy_bf16"]
)
def test_a_sibling_is_saved_as_transformers_stores_it(saved, t5x_folders, tmp_path, name):
    folder = str((saved if (saved / name).exists() else t5x_folders) / name)
    student = choose_student(folder, Target(open_checkpoint(folder), None))
    arrays = {key: np.float32(tensor.read()) for key, tensor in student.initial([]).items()}
    arrays |= {key: array + 1 for key, array in arrays.items() if student.is_trained(key)}
    write(student.files(arrays), tmp_path)
    config, tensors = open_checkpoint(str(tmp_path)).weights
    assert config == student.config
    for key, array in arrays.items():
        np.testing.assert_allclose(tensors[key].read(), array, atol=1e-6, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_head_learns_and_then_drafts_as_it_was_trained(saved, tmp_path, name):
    generator = speculative.load(saved / name, None)
    student, options = choose_student("head", generator.source), Options(**SETTINGS)
    plain = [result.tokens for result in generator.generate(INPUTS, **SETTINGS)]
    teacher = Teacher(generator, options, student.state_layers)
    examples = teacher.examples(generator.prompts(INPUTS, options), plain)
    batch, ids = batches.padded(examples, batches.Shape(8, 16, 4)), generator.target.vocab_size
    vocabulary = np.unique(np.concatenate([each.ids[:, :2].ravel() for each in examples]))
    trainer = Trainer(
        Objective(student, XlaBackend(), 0), student.initial(examples), vocabulary, ids
    )
    losses = [trainer.step(batch, 0.02) for _ in range(60)]
    assert losses[-1] < losses[0]

    replayed = trainer.figures([batch])
    manifest = DraftManifest(
        student="head", target="", target_fingerprint="", layers=student.layers,
        state_layers=student.state_layers, vocabulary=vocabulary.tolist(), **replayed._asdict(),
    )  # fmt: skip
    write(student.files(trainer.arrays()) | {MANIFEST: manifest.to_json().encode()}, tmp_path)
    results = generator.with_draft(tmp_path).generate(INPUTS, gamma=scores.GAMMA, **SETTINGS)
    assert [result.tokens for result in results] == plain
    calls, tokens = sum(result.target_calls for result in results), sum(map(len, plain))
    assert calls < 0.6 * tokens
    assert abs(calls - tokens / replayed.tokens_per_call) < 2.5  # The draft is quantized.


@pytest.mark.parametrize(("name", "is_tied"), [("t5", True), ("flan", False)])
@pytest.mark.slow_after_first
def test_gradients_reach_every_weight_and_tied_weights_stay_tied(folders, load, name, is_tied):
    generator = load(getattr(folders, name), "none", kernels="xla")
    target, inputs = generator.target, generator.to_inputs(["a fox"], outputs=[[7, 8]])
    params, output = target.trainable_params(), "decoder/logits_dense/kernel"

    @jax.jit
    @jax.value_and_grad
    def loss(params):
        return -jax.nn.log_softmax(target.with_params(params).forward(inputs)[0][0, 1])[8]

    before, gradients = loss(params)
    assert all(np.any(gradient) for gradient in gradients.values())
    params = jax.tree.map(lambda w, g: np.array(w) - 1e-3 * np.array(g), params, gradients)
    assert loss(params)[0] < before and (output not in params) == is_tied
    moved = target.with_params(params).params
    assert np.array_equal(moved[output], moved["token_embedder/embedding"].T) == is_tied


def test_the_native_kernels_have_no_gradients(folders, load):
    with pytest.raises(speculative.Error, match='load with kernels="xla"'):
        load(folders.t5, "none").target.trainable_params()
