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
    "saved_modules_lora", "tokens_lora", "tied_tokens_lora", "t5_tokens_lora", "qwen2_yarn",
    "mistral", "ministral", "bart", "mbart", "marian", "marian_unshared", "pegasus", "m2m_100",
    "gemma2", "gemma3_text", "gemma3", "older_gemma3", "t5gemma", "t5gemma2", "m2m_100_lora",
    "gemma3_lora",
]  # fmt: skip
QUICK_ON_XLA = ("umt5", "gpt2", "llama3", "t5gemma2")
SLOW = ("marian_unshared", "gemma3_text", "older_gemma3", "m2m_100_lora", "gemma3_lora", "mistral")


def expected(folder):
    return json.loads((folder / "expected.json").read_text())


def cases():
    for name in NAMES:
        yield pytest.param(name, "native", marks=[pytest.mark.slow] if name in SLOW else [])
        if name not in SLOW:
            marks = [] if name in QUICK_ON_XLA else [pytest.mark.slow]
            yield pytest.param(name, "xla", marks=marks)


@pytest.mark.parametrize(("name", "kernels"), list(cases()))
def test_logits_match_transformers(saved, name, kernels):
    case = expected(saved / name)
    model = tiny.network(saved / name, kernels)
    (logits,) = tiny.forced_logits(model, [case["source"]], [case["forced"]])
    np.testing.assert_allclose(logits, case["logits"], rtol=0, atol=1e-4)


def test_every_model_type_has_a_reference(saved):
    stored = {json.loads(path.read_text())["model_type"] for path in saved.glob("*/config.json")}
    assert stored == {model_type for family in FAMILIES for model_type in family.model_types}


@pytest.mark.parametrize("name", ["flan", "gpt2", pytest.param("bart", marks=pytest.mark.slow)])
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
        ("t5", {"model_type": "led"}, "model_type is 'led', not one of t5, .*gemma3; see"),
        ("llama3", {"model_type": "mixtral", "num_local_experts": 8}, "experts are not supported"),
        ("bart", {"model_type": "whisper", "num_mel_bins": 80}, "audio .* not supported"),
        ("bart", {"architectures": ["BartForCausalLM"]}, "BartForCausalLM.*without its encoder"),
        ("bart", {"encoder_attention_heads": 5}, "encoder_attention_heads is 5"),
        ("marian_unshared", {"decoder_vocab_size": 40}, "decoder_vocab_size is 40"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ("gemma2", {"layer_types": ["full_attention"]}, "not one for each layer"),
        ("t5gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings is False"),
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
        ("llama3", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type is 'longrope'"),
        ("llama3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ("llama3", {"sliding_window": 16}, "sliding_window is 16"),
        ("llama3", {"num_key_value_heads": 4}, "num_key_value_heads is 4"),
        ("qwen3", {"layer_types": ["full_attention", "sliding_attention"]}, "sliding_attention"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(saved, tmp_path, name, changes, message):
    folder = shutil.copytree(saved / name, tmp_path / name)
    tiny.reconfigure(folder / "config.json", **changes)
    with pytest.raises(Error, match=message):
        open_checkpoint(str(folder))


def test_an_option_that_is_null_is_off_and_one_that_is_left_out_has_transformers_default(saved):
    for name, key, read, usual in [
        ("mistral", "sliding_window", lambda config: config.windows[0], (4095, 0)),
        ("gemma2", "final_logit_softcapping", lambda config: config.logit_cap, 30),
    ]:
        stored = json.loads((saved / name / "config.json").read_text())
        assert read(read_config(stored | {key: None})) is None
        del stored[key]
        assert read(read_config(stored)) == usual


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("gemma2", "int8"), ("t5gemma2", "float32")])
def test_drafts_trees_and_beams_change_no_token_far_past_the_window(saved, load, name, dtype):
    generator, case = load(str(saved / name), "self", dtype=dtype), expected(saved / name)
    inputs, length = [case["source"][:n] for n in (3, 12)], {"max_new_tokens": 26}
    length["min_new_tokens"] = 25
    for search, drafts in [
        ({"temperature": 1.0, "seed": 0}, [{"gamma": 4}, {"gamma": 3, "draft_nodes": 7}]),
        ({"num_beams": 2}, [{"gamma": 2, "draft_beams": 4}]),
    ]:
        plain = generator.generate(inputs, gamma=0, **search, **length)
        for draft in drafts:
            found = generator.generate(inputs, **draft, **search, **length)
            assert [r.tokens for r in found] == [r.tokens for r in plain]
            assert 0 < sum(r.accepted for r in found) < sum(r.drafted for r in found)


@pytest.mark.slow
def test_settings_like_marian_s_give_the_tokens_of_transformers(saved, load):
    case = json.loads((saved / "mbart/generated.json").read_text())
    for renormalize, tokens in case["tokens"].items():
        settings = case["settings"] | {"renormalize_logits": json.loads(renormalize)}
        (file := saved / "marian_settings.json").write_text(json.dumps(settings))
        results = load(str(saved / "mbart"), "none").generate(
            case["inputs"], generation_config=file
        )
        assert [result.tokens for result in results] == tokens
    assert case["tokens"]["true"] != case["tokens"]["false"]


def test_a_draft_keeps_all_of_a_large_vocabulary_that_ends_with_its_punctuation(tmp_path):
    sizes = {"vocab_size": 200_001, "d_model": 4}
    model = tiny.network(tiny.write_bart(tmp_path / "nllb", model_type="m2m_100", **sizes))
    assert model.truncate_vocab().vocab_size == 200_001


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
    assert open_checkpoint(str(folder)).config.special == SpecialTokens(*special)


def test_generation_settings_come_from_config_json_only_in_older_folders(saved, tmp_path):
    folder = shutil.copytree(saved / "t5", tmp_path / "t5")
    tiny.reconfigure(folder / "config.json", num_beams=4)
    tiny.reconfigure(folder / "generation_config.json", forced_eos_token_id=99)
    with pytest.raises(Error, match="forced_eos_token_id is 99, not one id of its vocabulary"):
        open_checkpoint(str(folder))
    (folder / "generation_config.json").write_text('{"top_k": 3}')
    assert open_checkpoint(str(folder)).generation_config == {"top_k": 3}
    (folder / "generation_config.json").unlink()
    assert open_checkpoint(str(folder)).generation_config["num_beams"] == 4


T5_BASE = {"d_model": 768, "num_heads": 12, "d_kv": 64, "d_ff": 3072, "num_decoder_layers": 12}
GPT2_MEDIUM = {"vocab_size": 50257, "n_embd": 1024, "n_inner": None, "n_layer": 24}
LARGE = {
    "hidden_size": 3072,
    "head_dim": 512,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "layer_types": None,
}
LARGER = LARGE | {"intermediate_size": 16384}
NLLB_3B = {"vocab_size": 256206, "d_model": 2046, "decoder_ffn_dim": 8192, "decoder_layers": 24}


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
        ("gemma2", LARGER | {"vocab_size": 256000}, "google/gemma-2-2b-it"),
        ("gemma3_text", LARGER | {"vocab_size": 262208}, "google/gemma-3-270m-it"),
        ("m2m_100", NLLB_3B, "facebook/nllb-200-distilled-600M"),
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
