import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import speculative
from speculative import Error
from speculative.loading.names import open_checkpoint, pinned
from speculative.loading.target import Target
from tests import tiny

OUTPUT = "decoder/logits_dense/kernel"


def read(folder):
    config, tensors = open_checkpoint(str(folder)).weights
    return config, {name: np.float32(tensor.read()) for name, tensor in tensors.items()}


@pytest.fixture
def folder(tmp_path):
    return Path(tiny.write_t5(tmp_path / "model"))


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    weight_map = {name: f"part-{i % 3}.safetensors" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({n: t for n, t in tensors.items() if weight_map[n] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_sharded_weights(folder, folders):
    shard(folder)
    np.testing.assert_equal(read(folder)[1], read(folders.t5)[1])
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(Error, match="lacks the shard part-1"):
        read(folder)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_narrow_files_are_widened(folder, folders, dtype):
    tiny.edit_tensors(folder, lambda t: t.update({n: a.astype(dtype) for n, a in t.items()}))
    found = read(folder)[1][OUTPUT]
    assert found.dtype == np.float32
    np.testing.assert_array_equal(found, read(folders.t5)[1][OUTPUT].astype(dtype))


@pytest.mark.parametrize(
    ("stored", "head", "scaled"),
    [
        ({}, None, True),
        ({}, 1, True),
        ({}, 2, False),
        ({"tie_word_embeddings": False}, 2, False),
        ({"tie_word_embeddings": True, "scale_decoder_outputs": False}, 2, False),
        ({"tie_word_embeddings": True, "scale_decoder_outputs": True}, 2, True),
    ],
)
def test_tied_and_separate_output_matrices(tmp_path, stored, head, scaled):
    folder = tiny.write_t5(tmp_path / "model", **stored)
    if head:
        tiny.edit_tensors(folder, lambda t: t.update({"lm_head.weight": head * t["shared.weight"]}))
    config, params = read(folder)
    assert config.scale_output == scaled
    np.testing.assert_array_equal(
        params[OUTPUT], (head or 1) * params["token_embedder/embedding"].T
    )


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def reconfigure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "model.safetensors").unlink(), "has no weights"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: cut_short(f / "model.safetensors"), "Cannot read .*model.safetensors"),
        (lambda f: cut_short(f / "config.json"), "Cannot read .*config.json"),
        (lambda f: (f / "spiece.model").write_text("x"), "Cannot read .*spiece.model"),
        (lambda f: tiny.edit_tensors(f, lambda t: t.pop("shared.weight")), "lacks the tensor"),
        (lambda f: reconfigure(f, tie_word_embeddings=False), "lacks the tensor lm_head"),
        (lambda f: reconfigure(f, d_ff=57), "but config.json calls for"),
        (lambda f: reconfigure(f, num_heads="many"), "heads is 'many'"),
        (lambda f: reconfigure(f, model_type="bert"), "model_type is 'bert'"),
    ],
)
def test_a_damaged_folder_is_named(folder, damage, message):
    damage(folder)
    with pytest.raises(Error, match=message):
        speculative.load(folder)


@pytest.mark.parametrize("kernels", ["native", "xla"])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_nan_weights_are_an_error_and_never_output(folder, kernels, dtype):
    name = "encoder.block.0.layer.0.SelfAttention.k.weight"
    tiny.edit_tensors(folder, lambda tensors: tensors[name].put(3, np.nan))
    with pytest.raises(Error, match="not numbers"):
        speculative.load(folder, kernels=kernels, dtype=dtype).generate(["a fox"])


def test_nan_weights_in_an_int8_draft_are_blamed_on_the_draft(folder, folders):
    name = "encoder.block.0.layer.0.SelfAttention.k.weight"
    tiny.edit_tensors(folder, lambda tensors: tensors[name].put(3, np.nan))
    with pytest.raises(Error, match="not numbers, in encoder/layers_0/attention/key") as raised:
        speculative.load(folders.t5, folder, kernels="native", dtype="int8")
    assert str(folder) in str(raised.value)


@pytest.mark.parametrize("kernels", ["native", "xla"])
def test_a_loaded_model_outlives_its_file(folder, folders, load, kernels):
    generator = speculative.load(folder, "none", kernels=kernels)
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    found, expected = (
        g.generate(["a fox"], max_new_tokens=9)[0].tokens
        for g in (generator, load(folders.t5, "none"))
    )
    assert found == expected


def test_a_tied_model_may_hold_only_its_output_matrix(folder, folders):
    tiny.edit_tensors(folder, lambda t: t.update({"lm_head.weight": t.pop("shared.weight")}))
    np.testing.assert_equal(read(folder), read(folders.t5))


def test_a_config_may_name_only_its_class(saved, tmp_path):
    folder = shutil.copytree(saved / "umt5", tmp_path / "umt5")
    reconfigure(folder, model_type=None)
    assert read(folder)[0] == read(saved / "umt5")[0]


def test_a_trainer_s_folder_gives_its_latest_finished_step(folders, tmp_path, caplog):
    caplog.set_level("INFO", "speculative")
    for step, source in ((9, folders.t5), (10, folders.t5_draft), (11, folders.t5)):
        copy = shutil.copytree(source, tmp_path / f"checkpoint-{step}")
        if step < 11:
            (copy / "trainer_state.json").write_text("{}")
    np.testing.assert_equal(read(tmp_path)[1], read(folders.t5_draft)[1])
    assert "checkpoint-10" in caplog.text and pinned(str(tmp_path)).endswith("checkpoint-10")


def test_an_adapter_on_a_quantized_copy_is_told_to_name_the_original(saved, tmp_path):
    base = shutil.copytree(saved / "t5", tmp_path / "t5-bnb-4bit")
    reconfigure(base, quantization_config={"load_in_4bit": True})
    adapter = shutil.copytree(saved / "t5_lora", tmp_path / "adapter")
    tiny.reconfigure(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    with pytest.raises(Error, match="t5-bnb-4bit, is a quantized copy; name the unquantized"):
        read(adapter)


FORCES_BOS = {"force_bos_token_to_be_generated": True, "bos_token_id": 0}


@pytest.mark.parametrize(
    ("stored", "generation", "forced"),
    [
        (FORCES_BOS, None, 0),
        (FORCES_BOS | {"force_bos_token_to_be_generated": False}, None, None),
        (FORCES_BOS, {"num_beams": 2}, None),
        ({}, FORCES_BOS | {"_from_model_config": True}, 0),
        ({}, FORCES_BOS, None),
    ],
)
def test_an_old_bart_forces_its_bos_where_transformers_does(tmp_path, stored, generation, forced):
    folder = tiny.write_bart(tmp_path / "model", **stored)
    if generation:
        tiny.reconfigure(tmp_path / "model/generation_config.json", **generation)
    assert open_checkpoint(folder).config.special.forced_first == forced


def test_any_generation_setting_in_an_old_config_is_followed_or_refused(folder):
    reconfigure(folder, max_new_tokens=7, min_new_tokens=3)
    options = Target.open(folder).options({})
    assert (options.max_new_tokens, options.min_new_tokens) == (7, 3)
    reconfigure(folder, encoder_repetition_penalty=1.2)
    with pytest.raises(Error, match="sets encoder_repetition_penalty"):
        Target.open(folder).options({})


def test_tensors_that_the_config_leaves_out_get_one_warning(folder, caplog):
    unread = "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"
    more = dict.fromkeys([unread, "v_head.weight"], np.ones(2, np.float32))
    tiny.edit_tensors(folder, lambda tensors: tensors.update(more))
    reconfigure(folder, num_decoder_layers=1)
    speculative.load(folder, "self").drafter  # noqa: B018
    (warning,) = caplog.messages
    assert "without them: 'decoder.block.1.*', 'v_head.weight';" in warning


def test_what_transformers_saved_has_no_unused_tensors(saved, caplog):
    for path in saved.glob("*/config.json"):
        open_checkpoint(str(path.parent)).fetch()
    assert caplog.messages == []


@pytest.mark.parametrize("version", ["2.6.0", "2.9.1+cpu", "2.10.0a0"])
def test_a_torch_that_could_run_a_file_s_code_is_never_given_one(folder, monkeypatch, version):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    (folder / "torch.py").touch()
    (folder / "torch.dist-info").mkdir()
    (folder / "torch.dist-info/METADATA").write_text(f"Name: torch\nVersion: {version}\n")
    checkpoint = open_checkpoint(str(folder))
    monkeypatch.syspath_prepend(folder)
    with pytest.raises(Error, match="needs torch 2.10 or later"):
        checkpoint.fetch()
