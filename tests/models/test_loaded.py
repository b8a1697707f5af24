import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from speculative import Error
from speculative import kernels as operations
from speculative.decoding.protocols import Inputs, Tree
from speculative.kernels import XlaBackend
from speculative.kernels.xla import operations as xla
from speculative.loading.names import open_checkpoint
from speculative.models import layers
from speculative.models import model as loaded
from speculative.models.model import PREFILL_CHUNK, LoadedModel
from speculative.models.parameters import OUTPUT
from tests import tiny

score = jax.jit(LoadedModel.score)
prefill = jax.jit(LoadedModel.prefill, static_argnums=2)
TOKENS = np.random.default_rng(0).integers(0, 130, (2, 1024), np.int32)
ZERO = np.int32([0, 0])
BOTH = ["native", "xla"]
XLA_IS_SLOW = ["native", pytest.param("xla", marks=pytest.mark.slow)]
pytestmark = pytest.mark.optimised


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("qwen") / "3", model_type="qwen3", head_dim=32)


def prefilled(model, capacity):
    inputs = Inputs(TOKENS[:, :20], np.int32([20, 7]), TOKENS[:, :1], np.int32([1, 1]))
    return prefill(model, inputs, capacity)


def first_logits(model, state=None):
    return np.asarray(score(model, state or prefilled(model, 4), TOKENS[:, :4], ZERO, ZERO + 4)[0])


@pytest.mark.parametrize("kernels", XLA_IS_SLOW)
@pytest.mark.parametrize(("name", "length"), [("flan", 200), ("gpt2", 48), ("qwen3", 200)])
def test_blocks_with_rollback_give_the_logits_of_one_pass(folders, qwen3, name, length, kernels):
    model = tiny.network(getattr(folders, name, qwen3), kernels)
    state, tokens = prefilled(model, length), TOKENS[:, :length]
    whole = np.asarray(score(model, state, tokens, ZERO, ZERO + length)[0])

    position, kept = ZERO, np.int32([7, 5])
    while position.max() + 8 <= length:
        block = np.stack([row[at : at + 8] for row, at in zip(tokens, position, strict=True)])
        block = np.where(np.arange(8) < kept[:, None], block, 99)  # The rest will be rejected.
        logits, state = score(model, state, block, position, ZERO + 8)
        for row, (at, n) in enumerate(zip(position, kept, strict=True)):
            tolerance = 0 if kernels == "native" else 1e-3
            found = np.asarray(logits)[row, :n]
            np.testing.assert_allclose(found, whole[row, at : at + n], rtol=0, atol=tolerance)
        position = position + kept


@pytest.mark.slow
@pytest.mark.parametrize("name", ["flan", "gpt2", "qwen3"])
def test_bfloat16_logits_on_xla_do_not_depend_on_the_block_or_the_batch(folders, qwen3, name):
    model = tiny.network(getattr(folders, name, qwen3), "xla", "bfloat16")
    # Later releases pick a product by its number of rows, unless told not to.
    options = {"xla_cpu_enable_platform_dependent_math": jax.__version_info__ < (0, 11)}
    jit = functools.partial(jax.jit, compiler_options=options)
    score, prefill = jit(LoadedModel.score), jit(LoadedModel.prefill, static_argnums=2)
    inputs = Inputs(TOKENS[:, :20], np.int32([20, 7]), TOKENS[:, :1], ZERO + 1)
    whole = score(model, prefill(model, inputs, 48), TOKENS[:, :40], ZERO, ZERO + 40)[0]
    state = prefill(model, jax.tree.map(lambda array: array[:1], inputs), 41)
    for at in range(40):
        logits, state = score(model, state, TOKENS[:1, at : at + 1], ZERO[:1] + at, ZERO[:1] + 1)
        np.testing.assert_array_equal(logits[0, 0], whole[0, at])


@pytest.mark.slow
def test_softmax_on_xla_has_the_same_bits_in_a_large_batch():
    scores = np.random.default_rng(0).normal(size=(64, 6, 65)).astype(np.float32)
    softmax = jax.jit(lambda scores: xla._softmax(scores, in_fixed_order=True)[0])
    np.testing.assert_array_equal(np.stack([softmax(row) for row in scores]), softmax(scores))


@pytest.mark.parametrize("kernels", XLA_IS_SLOW)
def test_a_trees_tokens_are_rotated_by_their_depth(folders, kernels):
    model = tiny.network(folders.llama, kernels)
    # Slots 1 and 2 are both children of slot 0, and slot 3 is the child of slot 2.
    mask = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], bool)
    tree = Tree(np.stack([mask] * 2), np.int32([[0, 1, 1, 2]] * 2))
    state = prefilled(model, 4)
    found = score(model, state, TOKENS[:, :4], ZERO, ZERO + 4, tree=tree)[0]
    chain = score(model, state, TOKENS[:, [0, 2, 3, 3]], ZERO, ZERO + 4)[0]
    np.testing.assert_allclose(found[:, 2:], chain[:, 1:3], atol=1e-4)


@pytest.mark.parametrize("kernels", XLA_IS_SLOW)
def test_a_long_prompt_is_read_in_pieces_to_the_same_effect(folders, kernels):
    model, width = tiny.network(folders.llama, kernels), 2 * PREFILL_CHUNK + 9
    tokens, length = TOKENS[:, :width], np.int32([width, PREFILL_CHUNK - 3])
    state = prefill(model, Inputs(tokens[:, :1], ZERO, tokens, length), width)
    last = np.take_along_axis(tokens, length[:, None] - 1, 1)
    found = score(model, state, last, length - 1, ZERO + 1)[0][:, 0]
    whole = score(model, state, tokens, ZERO, length)[0]
    tolerance = 0 if kernels == "native" else 1e-3
    np.testing.assert_allclose(found, np.asarray(whole)[[0, 1], length - 1], rtol=0, atol=tolerance)


@pytest.mark.slow
def test_a_long_source_is_read_in_pieces_to_the_same_effect(folders, monkeypatch):
    monkeypatch.setattr(layers, "_QUERIES_AT_ONCE", 23)
    inputs = Inputs(TOKENS[:, :69], np.int32([69, 30]), TOKENS[:, :1], ZERO + 1)
    models = [tiny.network(folders.t5, kernels) for kernels in BOTH]
    np.testing.assert_allclose(*(first_logits(m, prefill(m, inputs, 4)) for m in models), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5", "llama"])
def test_memory_grows_linearly_with_the_input(folders, name):
    model = open_checkpoint(getattr(folders, name)).abstract(XlaBackend())

    def temporary_bytes(width):
        long, short = np.zeros((1, width), np.int32), np.zeros((1, 1), np.int32)
        source, prefix = (long, short) if model.has_encoder else (short, long)
        program = prefill.lower(model, Inputs(source, ZERO[:1], prefix, ZERO[:1]), width).compile()
        return program.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8192) < 5 * temporary_bytes(2048)


@pytest.mark.parametrize("kernels", XLA_IS_SLOW)
@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", 16), ("int8", 8)])
def test_a_narrower_dtype_rounds_the_matrices_and_keeps_float32_logits(
    folders, kernels, dtype, bits
):
    exact, narrow = (tiny.network(folders.flan, kernels, d) for d in ("float32", dtype))
    matrices = {name for name, p in narrow.config.parameters.items() if p.kind == "matrix"}
    assert {operations.matrix_bits(narrow.params[name]) for name in matrices - {OUTPUT}} == {bits}
    assert first_logits(narrow).dtype == jnp.float32
    assert 0 < np.abs(first_logits(exact) - first_logits(narrow)).mean() < 0.1


@pytest.mark.parametrize("kernels", XLA_IS_SLOW)
def test_a_rounded_copy_shares_all_but_a_steps_matrices_and_works_on_the_same_state(
    folders, kernels
):
    model = tiny.network(folders.flan, kernels)
    copy = model.quantize(8)
    own = [name for name in model.params if copy.params[name] is not model.params[name]]
    assert sum(model.config.parameters[name].size for name in own) == model.config.sizes.step
    assert not any(re.search("^encoder/|decoder_attention/(key|value)", name) for name in own)
    assert copy.step_bytes() < model.step_bytes() / 2
    assert 0 < np.abs(first_logits(copy, prefilled(model, 4)) - first_logits(model)).mean() < 0.1


@pytest.mark.parametrize("kernels", XLA_IS_SLOW)
def test_a_shortlist_cuts_the_logits_but_not_what_is_read(folders, kernels, monkeypatch):
    model = tiny.network(folders.flan, kernels)
    short = model.truncate_vocab(37)
    assert short.vocab_size == 37 < TOKENS[:, :4].max()
    np.testing.assert_allclose(first_logits(short), first_logits(model)[..., :37], atol=1e-5)
    assert (
        model.truncate_vocab().vocab_size == model.truncate_vocab(999).vocab_size == tiny.T5_VOCAB
    )
    monkeypatch.setattr(loaded, "_LARGE_VOCABULARY", 100)
    monkeypatch.setattr(loaded, "_SHORTLIST", 64)
    assert model.truncate_vocab().vocab_size == 64


def test_a_draft_shares_the_ids_before_its_targets_added_tokens(folders, tmp_path):
    draft, target = open_checkpoint(folders.t5), tmp_path / "target"
    tiny.write_t5(target)
    assert draft.shared_ids(open_checkpoint(str(target)).tokenizer) is None
    tiny.reconfigure(target / "added_tokens.json", **{"<dose>": tiny.PIECES + 100})
    assert draft.shared_ids(open_checkpoint(str(target)).tokenizer) == tiny.PIECES + 100


@pytest.mark.parametrize("kernels", XLA_IS_SLOW)
@pytest.mark.parametrize("name", ["t5", "llama"])
def test_a_loop_of_steps_never_copies_the_cache(folders, name, kernels):
    model = tiny.network(getattr(folders, name), kernels)

    def steps(model, state):
        def step(i, carried):
            state, tokens = carried
            logits, state = model.score(state, tokens, ZERO + i, ZERO + 1)
            return state, logits.argmax(-1)

        return jax.lax.fori_loop(0, 9, step, (state, TOKENS[:, :1]))

    state = jax.eval_shape(lambda: prefilled(model, 300))
    text = jax.jit(steps, donate_argnums=1).lower(model, state).compile().as_text()
    for array in (state.self_attention[0].keys, state.self_attention[0].values):
        shape = re.escape(f"f32[{','.join(map(str, array.shape))}]")
        assert re.search(shape, text) and not re.search(rf"= {shape}\S* copy\(", text)


def test_with_params_names_the_weights_that_do_not_fit(folders):
    model = tiny.network(folders.t5, "xla")
    params, name = model.trainable_params(), "decoder/layers_0/mlp/wi/kernel"
    others = {key: array for key, array in params.items() if key != name}
    for wrong, message in [
        (others | {name + "s": params[name]}, f"no weights named {name}s; did you mean {name}"),
        (others | {name: params[name].T}, r"wi/kernel has the shape \(56, 40\); it must be"),
        (others, f"lack {name}"),
    ]:
        with pytest.raises(Error, match=message):
            model.with_params(wrong)
