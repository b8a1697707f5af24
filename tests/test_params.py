"""Weights from memory: `params`, `update_params` and `load(params=...)`."""

import contextlib
import gc
import mmap
import shutil
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import speculative
from speculative import Error, kernels
from speculative.kernels.native import packing
from speculative.loading.huggingface import is_never_read
from speculative.models.layers import as_float32
from speculative.models.parameters import EMBEDDING, OUTPUT
from tests import processes, tiny
from tests.models.test_families import NAMES

INPUTS = [[5, 9, 3, 7, 11, 4, 8, 6, 10, 12], [6, 3]]
SAMPLED = {
    "max_new_tokens": 8,
    "min_new_tokens": 8,
    "temperature": 1.0,
    "seed": 1,
    "gamma": 2,
    "logprobs": True,
}
QUERY = "decoder.block.0.layer.0.SelfAttention.q.weight"
NORM = "decoder.final_layer_norm.weight"
slow = pytest.mark.slow


def outcome(generator):
    results = generator.generate(INPUTS, **SAMPLED)
    scores = generator.score(INPUTS[:1], INPUTS[1:])
    return [(r.tokens, r.logprobs) for r in results], scores


def perturbed(params, seed=0):
    rng = np.random.default_rng(seed)
    noise = {name: rng.normal(1, 0.3, array.shape) for name, array in params.items()}
    return {
        name: np.asarray(params[name] * noise[name].astype(np.float32), order="C")
        for name in params
    }


def copy_of(folder, to, params=None):
    """With those weights, or with none."""
    shutil.copytree(folder, to, ignore=shutil.ignore_patterns("*.safetensors"))
    if params is not None:
        save_file(params, to / "model.safetensors")
    return to


def assert_same_weights(found, expected):
    """In whatever form they are stored."""
    assert found.config == expected.config and found.params.keys() == expected.params.keys()
    for name, weights in found.params.items():
        arrays = (as_float32(kernels.float_array(w)) for w in (weights, expected.params[name]))
        np.testing.assert_array_equal(*arrays, err_msg=name)


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def generator(folders):
    return speculative.load(folders.t5, "self")


QUICK = ("t5", "early_flan", "gpt2", "marian", "gemma3", "t5gemma2")


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in QUICK else [slow]) for n in NAMES if "lora" not in n]
)
def test_every_family_s_weights_come_out_and_go_in(saved, tmp_path, name):
    generator = speculative.load(saved / name, None)
    params = generator.params
    in_files = {k: v for p in (saved / name).glob("*.safetensors") for k, v in load_file(p).items()}
    # transformers renames these two as it saves them.
    renamed = {
        key.replace("model.language_model.", "language_model.model.").replace("text_model.", ""): v
        for key, v in params.items()
    }
    for key in in_files.keys() & renamed.keys():
        np.testing.assert_allclose(renamed[key], in_files[key].astype(np.float32), atol=3e-7)
    assert all(map(is_never_read, in_files.keys() - renamed.keys()))
    assert all("embed_positions" in key for key in renamed.keys() - in_files.keys())

    new = perturbed(params)
    fresh = speculative.load(copy_of(saved / name, tmp_path / "new", new), None).target
    generator.update_params(new)
    assert_same_weights(generator.target, fresh)
    bare = copy_of(saved / name, tmp_path / "bare")
    assert_same_weights(speculative.load(bare, None, params=new).target, fresh)
    whole = speculative.load(bare, None, params=in_files).target
    assert_same_weights(whole, tiny.network(saved / name))


@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("native", "float32"),
        *(pytest.param("native", dtype, marks=slow) for dtype in ("bfloat16", "int8")),
        *(pytest.param("xla", dtype, marks=slow) for dtype in ("float32", "bfloat16", "int8")),
    ],
)
def test_an_update_compiles_nothing_and_equals_a_fresh_load(folders, tmp_path, backend, dtype):
    """The first weights are exactly bfloat16s, and the next ones need all of their bits."""
    stored = load_file(f"{folders.t5}/model.safetensors")
    narrow = {name: a.astype(jnp.bfloat16).astype(np.float32) for name, a in stored.items()}
    wide = perturbed(narrow)
    how = {"kernels": backend, "dtype": dtype}
    generator = speculative.load(copy_of(folders.t5, tmp_path / "narrow", narrow), "self", **how)
    before = outcome(generator)
    on_device = jax.device_put(wide)
    programs = generator.programs.count
    with compilations() as seen:
        generator.update_params(on_device)
        after = outcome(generator)
        generator.update_params(narrow)
        assert outcome(generator) == before != after
    assert not seen and generator.programs.count == programs
    with compilations() as seen:
        jax.jit(lambda: 1)()
    assert seen
    fresh = speculative.load(copy_of(folders.t5, tmp_path / "wide", wide), "self", **how)
    assert after == outcome(fresh)
    if dtype != "float32":  # `params` has what the rounded weights stand for.
        rounded = np.asarray(fresh.params[QUERY])
        assert 0 < np.abs(rounded - wide[QUERY]).max() < 0.01 * np.abs(rounded).max()


def test_self_follows_the_target_and_other_drafts_stay(generator, folders):
    model = generator.with_draft(folders.t5_draft)
    cascade = generator.with_draft(f"{folders.t5_draft}+copy,self")
    own = generator.with_draft(speculative.ModelDrafter(old := generator.target))
    itself = generator.with_draft(folders.t5)
    draft = model.drafter.model
    trials = generator.policy.trials
    planner = generator.policy.measured_planner
    model.update_params(perturbed(generator.params))
    new = generator.target
    assert new is not old and all(g.target is new for g in (model, cascade, own, itself))
    assert_same_weights(generator.drafter.model, new.quantize(8))
    assert cascade.drafter.middle.model is generator.drafter.model
    assert model.drafter.model is cascade.drafter.inner.other.model is draft
    assert generator.with_draft(folders.t5_draft).drafter.model is draft
    assert own.drafter.model is old and itself.drafter.model is new
    assert generator.policy.trials is trials and generator.policy.measured_planner is planner


def test_some_weights_by_either_name_and_tied_ones_stay_tied(generator, folders):
    old = generator.params
    trainable = tiny.network(folders.t5_draft, "xla").trainable_params()
    generator.update_params(trainable)
    assert_same_weights(generator.target, tiny.network(folders.t5_draft))
    generator.update_params({f"module.{name}": array for name, array in old.items()})
    table = np.asarray(old["shared.weight"])
    for factor, (name, array) in enumerate(
        [("lm_head.weight", table), ("encoder.embed_tokens.weight", table), (OUTPUT, table.T)], 2
    ):
        generator.update_params({name: factor * array})
        stored = generator.target.params
        np.testing.assert_array_equal(stored[EMBEDDING], factor * table)
        np.testing.assert_array_equal(kernels.float_array(stored[OUTPUT]), factor * table.T)
    np.testing.assert_array_equal(generator.params[QUERY], old[QUERY])


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_arrays_are_copied_both_ways(folders, backend):
    generator = speculative.load(folders.t5, None, kernels=backend)
    given = perturbed(generator.params)
    kept = {name: array.copy() for name, array in given.items()}
    on_device = {name: jax.device_put(array, may_alias=False) for name, array in given.items()}
    # XLA would use an aligned array in place.
    aligned = {name: packing.new_array(a.shape, "float32") for name, a in given.items()}
    for name, array in aligned.items():
        array[...] = given[name]
    for arrays, spoil in ((aligned, lambda a: a.fill(0)), (on_device, lambda a: a.delete())):
        generator.update_params(arrays)
        jax.tree.map(spoil, arrays)
        jax.tree.map(lambda array: array.delete(), generator.params)
        jax.tree.map(np.testing.assert_array_equal, generator.params, kept)


def deleted():
    array = jnp.ones(40)
    array.delete()
    return array


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({NORM + "s": np.ones(40)}, f"no weights named '{NORM}s'; did you mean {NORM}"),
        ({"ema." + NORM: np.ones(40)}, "no weights named 'ema.decoder"),
        ({"rotary_emb.inv_freq": np.ones(4)}, "no weights named 'rotary_emb.inv_freq'"),
        ({"decoder": {"scale": np.ones(40)}}, "no weights named 'decoder'"),
        ({QUERY: np.ones((40, 18))}, rf"{QUERY} has the shape \(40, 18\); it must be \(18, 40\)"),
        ({QUERY: np.full((18, 40), np.nan, jnp.bfloat16)}, f"{QUERY} holds a NaN"),
        ({NORM: np.full(40, 1e300)}, f"{NORM} holds a NaN or an infinity"),
        ({NORM: np.ones(40, np.int8)}, f"{NORM} has the type int8"),
        ({NORM: [1.0] * 40}, f"{NORM} is a list"),
        ({NORM: deleted}, f"{NORM} has been deleted"),
        ({"lm_head.weight": np.zeros((140, 40))}, "shared.weight and lm_head.weight are one"),
        ({"lm_head.weight": np.full((140, 40), np.nan)}, "lm_head.weight holds a NaN"),
        ({EMBEDDING: np.zeros((140, 40))}, f"shared.weight and {EMBEDDING} are one"),
    ],
)
def test_a_wrong_array_is_refused_by_name_and_changes_nothing(folders, load, wrong, message):
    generator = load(folders.t5, "none")
    policy = generator.policy
    wrong = {name: each() if callable(each) else each for name, each in wrong.items()}
    with pytest.raises(Error, match=message):
        generator.update_params({"shared.weight": np.ones((140, 40))} | wrong)
    assert generator.policy is policy


def test_load_wants_every_weight_and_keeps_none_of_the_arrays(generator, folders):
    params = perturbed(generator.params)
    given = weakref.ref(params[QUERY])
    loaded = speculative.load(folders.t5, "self", params=params, dtype="int8")
    del params[QUERY]
    assert given() is None and loaded.target.bits == 8
    with pytest.raises(Error, match=f"params lacks {QUERY}; give all"):
        speculative.load(folders.t5, params=params)
    with pytest.raises(Error, match="params is a list"):
        speculative.load(folders.t5, params=[])


def test_a_call_under_way_keeps_its_weights_and_then_frees_them(generator):
    """Without the garbage collector, which may not run for many updates."""
    settings = {key: value for key, value in SAMPLED.items() if key != "seed"}
    before = generator.generate(INPUTS[1:], **settings)[0]
    new = perturbed(generator.params)
    gc.disable()
    try:
        stream = generator.stream(INPUTS[0], **SAMPLED)
        (expected,) = generator.with_draft("self").generate(INPUTS[:1], **SAMPLED)
        models = generator.target, generator.drafter.model
        old = [weakref.ref(array) for array in jax.tree.leaves(models)]
        del models
        generator.update_params(new)
        assert "".join(stream) == expected.text and stream.result.logprobs == expected.logprobs
        del stream
        assert not any(array() is not None for array in old)
    finally:
        gc.enable()
    after = generator.generate(INPUTS[1:], **settings)[0]
    assert after.cached_tokens == 0 and after.seed != before.seed
    assert generator.generate(INPUTS[:1], **SAMPLED)[0].logprobs != expected.logprobs


@slow
@pytest.mark.parametrize("backend", ["native", "xla"])
def test_memory_stays_flat_over_a_hundred_updates(tmp_path, backend):
    """Every other update changes one matrix, which outlives those that were made beside it."""

    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    folder = tiny.write_llama(
        tmp_path / "model", hidden_size=256, intermediate_size=256, num_hidden_layers=8
    )
    generator = speculative.load(folder, "self", kernels=backend)
    params = perturbed(generator.params)
    size = sum(array.nbytes for array in params.values())
    for step in range(110):
        if step == 10:
            start = resident()
        generator.update_params(params)
        if step % 4 == 0:
            params.popitem()
    assert resident() - start < 3 * size


ON_A_MESH = """
import sys, jax, numpy as np, speculative
from tests.test_params import compilations, outcome, perturbed
folder, other, draft, dtype = sys.argv[1:]
how = {"model_parallel": 2, "dtype": dtype}
generator, fresh = (speculative.load(name, draft, **how) for name in (folder, other))
old = generator.params
new = speculative.load(other, None, kernels="xla", model_parallel=4).params
before, expected = outcome(generator), outcome(fresh)
from speculative.loading.state_dict import GivenArray
read = GivenArray.read
GivenArray.read = None  # Nothing may visit the host.
generator.update_params(old)
generator.update_params(new)
with compilations() as seen:
    generator.update_params(new)
    print(outcome(generator) == expected != before, not seen)
print(outcome(speculative.load(folder, draft, params=new, **how)) == expected)
GivenArray.read = read
generator.update_params(old)
generator.update_params(jax.device_get(new))
print(outcome(generator) == expected)
try:
    generator.update_params({"model.norm.weight": new["model.norm.weight"] / 0})
except speculative.Error as error:
    print("NaN" in str(error))
"""


@slow
@pytest.mark.parametrize(("draft", "dtype"), [("self", "float32"), ("none", "int8")])
def test_on_a_mesh(folders, draft, dtype):
    out, _ = processes.run(
        "-c", ON_A_MESH, folders.llama, folders.llama_draft, draft, dtype, devices=4
    )
    assert out.split() == ["True"] * 5
