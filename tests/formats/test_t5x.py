"""Checkpoints that T5X itself wrote, against its own logits and tokens."""

import itertools
import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import tensorstore as ts
from flax import serialization

import speculative
from speculative import Error
from speculative.loading.names import open_checkpoint, pinned
from speculative.models import t5
from tests import processes, tiny

NAMES = ["v1_1_legacy", "v1_0_legacy_bf16", "v1_1_orbax", "scalable_scanned"]
WO = "target.decoder.layers_1.mlp.wo.kernel"


def cases(folder):
    return json.loads((folder / "expected.json").read_text())["cases"]


def read(name):
    return {
        key: np.float32(t.read()) for key, t in open_checkpoint(str(name)).weights.tensors.items()
    }


@pytest.fixture
def copy(t5x_folders, tmp_path):
    return lambda name: shutil.copytree(t5x_folders / name, tmp_path / name) / "checkpoint_1000"


def edit_index(step, edit):
    tree = serialization.msgpack_restore((step / "checkpoint").read_bytes())
    (step / "checkpoint").write_bytes(serialization.msgpack_serialize(edit(tree) or tree))


@pytest.mark.parametrize("kernels", ["native", "xla"])
@pytest.mark.parametrize("name", NAMES)
def test_logits(t5x_folders, load, name, kernels):
    network = load(t5x_folders / name, "none", kernels=kernels).target
    stored = cases(t5x_folders / name)
    columns = ([case[f"{part}_input_tokens"] for case in stored] for part in ("encoder", "decoder"))
    for found, case in zip(tiny.forced_logits(network, *columns), stored, strict=True):
        np.testing.assert_allclose(found[: len(case["logits"])], case["logits"], rtol=0, atol=1e-4)


def pairs():
    """Each with the next as its draft always; alone and with the others on request."""
    for i, j in itertools.product(range(4), repeat=2):
        draft = None if i == j else NAMES[j]
        yield pytest.param(NAMES[i], draft, marks=[] if j == (i + 1) % 4 else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "draft"), list(pairs()))
@pytest.mark.slow_after_first
def test_greedy_tokens(t5x_folders, name, draft):
    generator = speculative.load(t5x_folders / name, draft and t5x_folders / draft)
    stored = cases(t5x_folders / name)
    inputs = [case["encoder_input_tokens"] for case in stored]
    results = generator.generate(inputs, max_new_tokens=32, gamma=3)
    assert [result.tokens for result in results] == [case["greedy_tokens"] for case in stored]


@pytest.mark.parametrize(
    ("name", "kernels"), [*((name, "native") for name in NAMES), (NAMES[3], "xla")]
)
@pytest.mark.slow_after_first
def test_beams(t5x_folders, load, name, kernels):
    stored, generator = cases(t5x_folders / name), load(t5x_folders / name, "none", kernels=kernels)
    inputs = [case["encoder_input_tokens"] for case in stored]
    results = generator.generate(inputs, max_new_tokens=32, num_beams=4)
    for result, case in zip(results, stored, strict=True):
        assert [beam.tokens for beam in result.beams] == case["beam_tokens"]
        scores = [beam.score for beam in result.beams]
        np.testing.assert_allclose(scores, case["beam_scores"], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_t5x_and_hugging_face_draft_for_each_other(t5x_folders, folders, load):
    t5x, options = t5x_folders / NAMES[0], {"max_new_tokens": 8, "gamma": 2}
    for target, draft in itertools.permutations([t5x, folders.t5]):
        (plain,) = load(target, "none").generate([[5, 1]], **options)
        (result,) = speculative.load(target, draft).generate([[5, 1]], **options)
        assert result.tokens == plain.tokens and result.drafted


def test_text_needs_a_vocabulary(t5x_folders, folders, load):
    with pytest.raises(Error, match="name one with vocabulary"):
        load(t5x_folders / NAMES[0], "none").generate(["a fox"])
    vocabulary = f"{folders.t5}/spiece.model"
    generator = speculative.load(t5x_folders / NAMES[0], "none", vocabulary=vocabulary)
    text, ids = generator.generate(["a fox", [*generator.tokenizer.encode("a fox"), 1]])
    assert text.tokens == ids.tokens


@pytest.mark.parametrize("name", NAMES)
def test_a_bucket_gives_the_latest_step_and_not_the_optimizer(copy, bucket, tmp_path, name):
    step = copy(name)
    for other in ("checkpoint_999", "checkpoint_2000.tmp-1"):
        (step.parent / other).mkdir()
        (step.parent / other / "checkpoint").write_text("damaged")
    np.testing.assert_equal(read(f"{bucket.url}/{name}"), read(step))
    np.testing.assert_equal(read(step.parent), read(step))
    assert bucket.reads and not any("param_states" in path for path in bucket.reads)


def test_a_short_name_reads_the_public_bucket(copy, folders, bucket, tmp_path):
    step, public = copy(NAMES[0]), tmp_path / "public"
    shutil.copytree(step, public / "pretrained_models/t5x/t5_base/checkpoint_999900")
    (vocabulary := public / t5.T5_VOCABULARY.split("/", 3)[3]).parent.mkdir(parents=True)
    shutil.copy(f"{folders.t5}/spiece.model", vocabulary)
    bucket.buckets["t5-data"] = public
    np.testing.assert_equal(read("t5_base"), read(step))
    assert open_checkpoint("t5_base").tokenizer.size == tiny.PIECES + 100
    with pytest.raises(Error, match="did you mean t5_11B"):
        open_checkpoint("t5_11b")


@pytest.mark.parametrize(
    ("name", "millions"), [("t5_small", 60.5), ("t5_11B", 11307), ("flan_t5_xxl", 11135)]
)
def test_public_sizes(name, millions):
    config = t5.T5X_CHECKPOINTS[name].config
    tied = config.scale_output * config.embed * config.vocab_size
    size = config.sizes.total - tied
    assert size / 1e6 == pytest.approx(millions, rel=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_a_shard_is_that_part_of_the_whole(t5x_folders, name):
    for key, tensor in open_checkpoint(str(t5x_folders / name)).weights.tensors.items():
        index = (
            (slice(6, 18), slice(12, 24))
            if key.endswith("kernel")
            else (slice(1, 3), slice(None))[: len(tensor.shape)]
        )
        np.testing.assert_array_equal(tensor.read(index), tensor.read()[index])


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def largest_data_file(step):
    return max(step.glob("state/ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)


@pytest.mark.parametrize(
    ("name", "locate"),
    [
        (NAMES[0], lambda step: step / WO / "1.0"),
        (NAMES[0], lambda step: step / WO / ".zarray"),
        (NAMES[0], lambda step: step / "checkpoint"),
        (NAMES[2], largest_data_file),
        (NAMES[2], lambda step: step / "state/manifest.ocdbt"),
        (NAMES[2], lambda step: step / "state/_METADATA"),
        (NAMES[3], lambda step: step / "target.decoder.decoder.mlp.wo.kernel/0.0.0"),
    ],
)
@pytest.mark.parametrize("damage", [cut, lambda path: path.unlink()], ids=["cut", "missing"])
def test_a_half_copied_checkpoint_is_an_error_that_names_the_file(copy, name, locate, damage):
    path = locate(step := copy(name))
    damage(path)
    with pytest.raises(Error) as caught:
        read(step)
    assert path.name in str(caught.value) and "\n" not in str(caught.value)


def wo_spec(tree):
    return tree["optimizer"]["target"]["decoder"]["layers_1"]["mlp"]["wo"]["kernel"]


@pytest.mark.parametrize("path", ["../outside", "{outside}", "gs://bucket/x", "x/../../outside"])
def test_a_path_out_of_the_folder_is_refused(copy, path):
    step = copy(NAMES[0])
    outside = shutil.move(step / WO, step.parent / "outside")
    edit_index(step, lambda t: wo_spec(t)["kvstore"].update(path=path.format(outside=outside)))
    with pytest.raises(Error, match="outside its folder"):
        read(step)


def test_a_link_out_of_the_folder_is_refused(copy):
    step = copy(NAMES[0])
    (step / WO).symlink_to(shutil.move(step / WO, step.parent / "outside"))
    with pytest.raises(Error, match="links to outside"):
        read(step)


def test_older_indices(copy):
    step = copy(NAMES[0])
    expected, name = read(step), "decoder/layers_1/mlp/wo/kernel"
    rounded = expected[name].astype(jnp.bfloat16)
    spec = {"driver": "zarr", "kvstore": f"file://{step}/bits"}
    ts.open(spec, create=True, dtype=ts.uint16, shape=rounded.shape).result()[...] = rounded.view(
        "u2"
    )

    def to_old(tree):
        wo_spec(tree).update(path="bits", kvstore={"driver": "gcs", "bucket": "dummy"})
        return tree["optimizer"]

    edit_index(step, to_old)
    np.testing.assert_equal(read(step), expected | {name: rounded.astype(np.float32)})


def test_orbax_in_plain_folders(copy):
    step = copy(NAMES[2])
    expected, state = read(step), step / "state"
    store = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{state}/"}).result()
    for key in store.list().result():
        (path := state / key.decode()).parent.mkdir(exist_ok=True)
        path.write_bytes(store[key])
    (state / "manifest.ocdbt").unlink()
    metadata = json.loads((state / "_METADATA").read_text()) | {"use_ocdbt": False}
    (state / "_METADATA").write_text(json.dumps(metadata))
    np.testing.assert_equal(read(step), expected)
    for folder in state.glob("target.decoder.layers_1.*"):
        shutil.rmtree(folder)
    with pytest.raises(Error, match="layers_1"):
        read(step)


def test_another_architecture_is_refused(copy):
    step = copy(NAMES[0])
    edit_index(step, lambda tree: tree["optimizer"]["target"].update(router={"bias": np.ones(3)}))
    with pytest.raises(Error, match="T5 has no parameter router/bias"):
        read(step)


@pytest.mark.slow
def test_neither_t5x_nor_tensorflow_is_imported(t5x_folders):
    script = (
        f"import sys, speculative; speculative.load('{t5x_folders}/v1_1_orbax');"
        "print(*{'t5x', 'tensorflow', 'torch', 'orbax'} & sys.modules.keys())"
    )
    assert processes.run("-c", script)[0] == "\n"


def test_a_step_that_is_still_being_written_is_passed_over(t5x_folders, bucket, tmp_path):
    run = shutil.copytree(t5x_folders / "v1_1_orbax", tmp_path / "run")
    (run / "checkpoint_2000/state").mkdir(parents=True)
    (run / "checkpoint_2000/state/_METADATA").write_text("{}")
    assert pinned(f"{bucket.url}/run") == f"{bucket.url}/run/checkpoint_1000"
    assert (
        open_checkpoint(f"{bucket.url}/run").config
        == open_checkpoint(str(run / "checkpoint_1000")).config
    )


def test_the_distance_of_relative_positions_is_read_from_the_run_s_gin(copy):
    step, binding = copy("v1_1_legacy"), "biases.RelativePositionBiases.max_distance = "
    usual = open_checkpoint(str(step)).fingerprint()
    (step.parent / "config.gin").write_text(f"{binding}512")
    checkpoint = open_checkpoint(str(step))
    exported = json.loads(checkpoint.transformers_files()["config.json"])
    assert checkpoint.config.max_distance == exported["relative_attention_max_distance"] == 512
    assert checkpoint.fingerprint() != usual
    (step.parent / "config.gin").write_text(f"{binding}%UNBOUND")
    with pytest.raises(Error, match="its max_distance is '%UNBOUND'"):
        open_checkpoint(str(step)).fetch()
