"""Every family with every option on, against what transformers and PEFT computed."""

import json
import shutil

import jax
import numpy as np
import pytest

from speculative import Error
from speculative.decoding.protocols import Inputs
from speculative.loading.names import open_checkpoint
from speculative.models.config import SpecialTokens
from speculative.models.registry import FAMILIES, read_config
from speculative.models.t5 import T5X_CHECKPOINTS
from tests import tiny

NAMES = [
    "t5", "flan", "early_flan", "mt5", "umt5", "byt5", "ul2", "codet5", "gpt2", "gpt2_untied",
    "llama3", "older_llama", "qwen2", "qwen3", "t5_lora", "gpt2_lora", "llama_lora",
    "saved_modules_lora", "tokens_lora", "tied_tokens_lora", "t5_tokens_lora",
]  # fmt: skip
QUICK_ON_XLA = ("umt5", "gpt2", "llama3")


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def cases():
    for name in NAMES:
        yield name, "native"
        yield pytest.param(name, "xla", marks=[] if name in QUICK_ON_XLA else [pytest.mark.slow])


@pytest.mark.parametrize(("name", "kernels"), list(cases()))
def test_logits_match_transformers(saved, name, kernels):
    case = expected(saved / name)
    model = tiny.network(saved / name, kernels)
    (logits,) = tiny.forced_logits(model, [case["source"]], [case["forced"]])
    np.testing.assert_allclose(logits, case["logits"], rtol=0, atol=1e-4)


def test_every_model_type_has_a_reference(saved):
    stored = {json.loads(path.read_text())["model_type"] for path in saved.glob("*/config.json")}
    assert stored == {model_type for family in FAMILIES for model_type in family.model_types}


@pytest.mark.parametrize("name", ["flan", "gpt2"])
def test_a_prefix_is_read_and_the_states_are_those_of_transformers(saved, name):
    case, model = expected(saved / name), tiny.network(saved / name).keeping_states()
    source, prefix = np.int32([case["source"]]), np.int32([case["forced"]])
    length, one = np.int32([prefix.size]), np.int32([1])

    @jax.jit
    def read(model):
        state = model.prefill(Inputs(source, length, prefix, length), prefix.size + 1)
        logits, state = model.score(state, prefix[:, -1:], length - 1, one)
        return logits, model.keep(state, length[None] - 1, 0 * one, one)

    logits, state = read(model)
    np.testing.assert_allclose(logits[0, 0], case["logits"][-1], atol=1e-4)
    first, *_, last, unwritten = model.hidden_states(state)[0]
    np.testing.assert_allclose([first, last], [case["hidden"]] * 2, atol=1e-4)
    assert not unwritten.any()
    if model.has_encoder:
        np.testing.assert_allclose(model.encoder_output(state)[0, -1], case["encoded"], atol=1e-4)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("t5", {"model_type": "bart"}, "model_type is 'bart', not one of t5, .*qwen3"),
        ("t5", {"architectures": ["T5EncoderModel"]}, "it is a T5EncoderModel"),
        ("t5", {"dense_act_fn": "mish"}, "dense_act_fn is 'mish'"),
        ("t5", {"num_layers": 10**9}, "num_layers is 1000000000, not from 1 to"),
        ("t5", {"relative_attention_max_distance": 3}, "relative_attention_max_distance is 3"),
        ("t5", {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        ("t5", {"d_model": None}, "lacks d_model"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama3", {"architectures": ["LlamaForSequenceClassification"]}, "SequenceClassif"),
        ("llama3", {"quantization_config": {"quant_method": "awq"}}, "quantization_config.*awq"),
        ("llama3", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_type is 'dynamic'"),
        ("llama3", {"rope_parameters": {"rope_type": "yarn"}}, "rope_type is 'yarn'"),
        ("llama3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama3", {"sliding_window": 16}, "sliding_window is 16"),
        ("llama3", {"num_key_value_heads": 4}, "num_key_value_heads is 4"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
        (
            "qwen2",
            {"layer_types": None, "use_sliding_window": True, "max_window_layers": 1},
            "use_sliding_window is True",
        ),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(saved, tmp_path, name, changes, message):
    folder = shutil.copytree(saved / name, tmp_path / name)
    tiny.reconfigure(folder / "config.json", **changes)
    with pytest.raises(Error, match=message):
        open_checkpoint(str(folder))


def test_a_window_that_no_layer_uses_is_no_obstacle(saved):
    stored = json.loads((saved / "qwen2/config.json").read_text())
    unused = {"layer_types": None, "sliding_window": 16, "max_window_layers": 1}
    assert read_config(stored | unused) == read_config(stored)


@pytest.mark.parametrize(
    ("name", "config", "generation", "special"),
    [
        ("t5", {}, {"eos_token_id": [1, 5]}, ((1, 5), 0)),
        ("t5", {"eos_token_id": [5, 1], "forced_eos_token_id": 5}, None, ((5, 1), 0, None, 5)),
        ("t5", {"forced_eos_token_id": 5}, {"forced_bos_token_id": 7}, ((1,), 0, 7, None)),
        ("t5", {}, {"decoder_start_token_id": 3}, ((1,), 3)),
        ("codet5", {}, {}, ((2,), 0)),
        ("gpt2", {}, {}, ((1,), 1)),  # It has no bos_token_id.
        ("llama3", {"eos_token_id": None}, None, ((), 1)),
    ],
)
def test_special_tokens(saved, tmp_path, name, config, generation, special):
    folder = shutil.copytree(saved / name, tmp_path / name)
    tiny.reconfigure(folder / "config.json", **config)
    (folder / "generation_config.json").unlink()
    if generation is not None:
        tiny.reconfigure(folder / "generation_config.json", **generation)
    assert open_checkpoint(str(folder)).special == SpecialTokens(*special)


def test_generation_settings_come_from_config_json_only_in_older_folders(saved, tmp_path):
    folder = shutil.copytree(saved / "t5", tmp_path / "t5")
    tiny.reconfigure(folder / "config.json", num_beams=4)
    tiny.reconfigure(folder / "generation_config.json", forced_eos_token_id=99)
    with pytest.raises(Error, match="forced_eos_token_id is 99, not one id of its vocabulary"):
        open_checkpoint(str(folder))
    (folder / "generation_config.json").write_text('{"top_k": 3}')
    assert open_checkpoint(str(folder)).generation_config == {"top_k": 3}
    (folder / "generation_config.json").unlink()
    assert open_checkpoint(str(folder)).generation_config == {"num_beams": 4}


T5_BASE = {"d_model": 768, "num_heads": 12, "d_kv": 64, "d_ff": 3072, "num_decoder_layers": 12}
GPT2_MEDIUM = {"vocab_size": 50257, "n_embd": 1024, "n_inner": None, "n_layer": 24}
LARGE = {"hidden_size": 3072, "head_dim": 512, "intermediate_size": 8192, "num_hidden_layers": 32}


@pytest.mark.parametrize(
    ("name", "changes", "sibling"),
    [
        ("t5", T5_BASE | {"vocab_size": 32101}, "google-t5/t5-small"),
        ("flan", T5_BASE | {"vocab_size": 32128}, "google/flan-t5-small"),
        ("codet5", T5_BASE | {"vocab_size": 32100}, "Salesforce/codet5-small"),
        ("mt5", T5_BASE | {"vocab_size": 250112}, None),
        ("t5", {"vocab_size": 32128}, None),  # It is smaller than t5-small.
        ("gpt2", GPT2_MEDIUM, "distilbert/distilgpt2"),
        ("llama3", LARGE | {"vocab_size": 49152}, "HuggingFaceTB/SmolLM2-135M-Instruct"),
        ("qwen2", LARGE | {"vocab_size": 152064}, "Qwen/Qwen2.5-0.5B-Instruct"),
        ("qwen3", LARGE | {"vocab_size": 151936}, "Qwen/Qwen3-0.6B"),
    ],
)
def test_a_sibling_is_told_from_the_shapes(saved, tmp_path, name, changes, sibling):
    shutil.copy(saved / name / "config.json", tmp_path)
    tiny.reconfigure(tmp_path / "config.json", **changes)
    assert open_checkpoint(str(tmp_path)).sibling == sibling


def test_a_t5x_checkpoints_sibling_is_t5xs():
    siblings = [open_checkpoint(name).sibling for name in ("t5_11B", "flan_t5_xxl", "t5_small")]
    assert siblings == ["t5_small", "flan_t5_small", None]


@pytest.mark.parametrize(
    ("name", "millions"),
    [
        ("t5_small", 60.5), ("t5_11B", 11307), ("flan_t5_xxl", 11135), ("mt5_small", 300.2),
        ("byt5_small", 299.6),
    ],
)  # fmt: skip
def test_public_sizes(name, millions):
    config = T5X_CHECKPOINTS[name].config
    size = config.sizes
    assert (size.total - config.tied * size.output) / 1e6 == pytest.approx(millions, rel=1e-3)
