"""Stores what transformers and PEFT compute, so that the tests need neither.

tests/data/transformers.json has logits and tokens of small public models. families.tar.xz has tiny
random models as those libraries save them, each with its own. Run this in the peers' environment,
which scripts/benchmark.sh makes; name `public` or `random` to write only that file.
"""

import contextlib
import json
import sys
import tarfile
import tempfile
import zlib
from pathlib import Path
from typing import Any, TypeAlias

import peft
import torch
import transformers

Json: TypeAlias = dict[str, Any]
Model: TypeAlias = Any  # transformers' and PEFT's models share no class that has `generate`.

DATA = Path(__file__).resolve().parents[1] / "tests/data"

# Long enough to reach the last bucket of T5's relative positions, in both stacks.
LONG = " ".join(
    f"On day {day} the ship sailed {day * 7} miles further north, and the crew grew colder."
    for day in range(1, 10)
)
T5_TEXTS = ["translate English to German: The house is wonderful.", f"summarize: {LONG}"]
GPT2_TEXTS = ["The", "My favourite thing about the city of Paris is", LONG]
MODELS = {
    "google-t5/t5-small": T5_TEXTS,
    "google/flan-t5-small": T5_TEXTS,
    "openai-community/gpt2": GPT2_TEXTS,
    "HuggingFaceTB/SmolLM2-135M-Instruct": GPT2_TEXTS,
}
COLUMNS = list(range(0, 32000, 1999))
NEW_TOKENS = 32


@torch.no_grad()
def public_case(model: Model, tokenizer: transformers.PreTrainedTokenizerBase, text: str) -> Json:
    ids = torch.tensor([tokenizer.encode(text)])
    output = model.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False, num_beams=1)[0]
    if model.config.is_encoder_decoder:
        forced = [0, *ids[0].tolist()]
        greedy = output[1:]
        logits = model(ids, decoder_input_ids=torch.tensor([forced])).logits[0]
    else:
        forced = ids[0].tolist()
        greedy = output[ids.shape[1] :]
        logits = model(ids).logits[0]
    positions = list(range(len(forced)))[:: -max(1, len(forced) // 10)]
    return {
        "text": text,
        "ids": ids[0].tolist(),
        "greedy": greedy.tolist(),
        "forced": forced,
        "positions": positions,
        "logits": logits[positions][:, COLUMNS].double().round(decimals=5).tolist(),
    }


def load(name: str) -> Model:
    has_encoder = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    # The default attention leaves Gemma 2's soft cap out.
    return kind.from_pretrained(name, dtype=torch.float32, attn_implementation="eager")


def write_public() -> None:
    cases = {}
    for name, texts in MODELS.items():
        model = load(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        cases[name] = [public_case(model, tokenizer, text) for text in texts]
    stored = {"version": transformers.__version__, "columns": COLUMNS, "new_tokens": NEW_TOKENS}
    (DATA / "transformers.json").write_text(json.dumps(stored | {"cases": cases}) + "\n")


VOCAB, LENGTH = 48, 40  # Longer than the distances and contexts below.
T5 = {
    "vocab_size": VOCAB, "d_model": 16, "num_heads": 3, "d_kv": 4, "d_ff": 24, "num_layers": 2,
    "relative_attention_num_buckets": 12, "relative_attention_max_distance": 20,
    "layer_norm_epsilon": 0.01, "decoder_start_token_id": 0,
}  # fmt: skip
T5_1_1 = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
GPT2 = {
    "vocab_size": VOCAB, "n_embd": 16, "n_head": 2, "n_layer": 2, "n_inner": 24, "n_positions": 64,
    "layer_norm_epsilon": 0.01, "eos_token_id": 1, "bos_token_id": None,
}  # fmt: skip
LLAMA = {
    "vocab_size": VOCAB, "hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 2,
    "intermediate_size": 20, "num_hidden_layers": 2, "max_position_embeddings": 64,
    "rms_norm_eps": 0.01, "eos_token_id": 1,
}  # fmt: skip
LLAMA3_ROPE = {
    "rope_type": "llama3", "rope_theta": 50.0, "factor": 8.0, "low_freq_factor": 0.5,
    "high_freq_factor": 3.0, "original_max_position_embeddings": 24,
}  # fmt: skip
QWEN_ROPE = {"rope_type": "default", "rope_theta": 500.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
TUNED_YARN = YARN | {
    "rope_theta": 20.0, "beta_fast": 3, "beta_slow": 0.5, "truncate": False, "mscale": 2.0,
    "mscale_all_dim": 0.5,
}  # fmt: skip
ALTERNATING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
BART = {
    "vocab_size": VOCAB, "d_model": 12, "max_position_embeddings": LENGTH, "encoder_layers": 1,
    "decoder_layers": 2, "encoder_attention_heads": 3, "decoder_attention_heads": 2,
    "encoder_ffn_dim": 10, "decoder_ffn_dim": 14, "scale_embedding": True,
}  # fmt: skip
MARIAN = BART | {
    "activation_function": "swish", "pad_token_id": VOCAB - 1, "decoder_start_token_id": VOCAB - 1,
}  # fmt: skip
GEMMA = LLAMA | ALTERNATING | {
    "hidden_size": 12, "num_attention_heads": 4, "head_dim": 4, "intermediate_size": 10,
    "query_pre_attn_scalar": 3, "attention_bias": True, "attn_logit_softcapping": 1.5,
    "final_logit_softcapping": 3.0,
}  # fmt: skip
GEMMA3 = GEMMA | {
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "rope_theta": 90.0, "factor": 2.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
    },
}
NARROWER = {"hidden_size": 8, "num_attention_heads": 2, "head_dim": 6, "sliding_window": 4}
VISION = {
    "hidden_size": 2, "intermediate_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1,
    "image_size": 2, "patch_size": 1, "vision_use_head": False,
}  # fmt: skip
IMAGES = {"vision_config": VISION, "mm_tokens_per_image": 4, "eoi_token_index": 5}

# Each folder's model_type, and its settings.
RANDOM: dict[str, tuple[str, Json]] = {
    "t5": ("t5", T5),
    "flan": ("t5", T5_1_1),
    "early_flan": ("t5", T5_1_1),
    "mt5": ("mt5", T5_1_1),
    "umt5": ("umt5", T5_1_1),
    "byt5": ("t5", T5_1_1 | {"num_layers": 3, "num_decoder_layers": 1}),
    "ul2": ("t5", T5_1_1 | {"feed_forward_proj": "gated-silu"}),
    "codet5": ("t5", T5 | {"bos_token_id": 1, "eos_token_id": 2, "feed_forward_proj": "gelu"}),
    "gpt2": ("gpt2", GPT2),
    "gpt2_untied": ("gpt2", GPT2 | {"tie_word_embeddings": False, "activation_function": "gelu"}),
    "llama3": (
        "llama",
        LLAMA
        | {"head_dim": 8, "attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    ),
    "older_llama": ("llama", LLAMA | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", LLAMA | {"rope_parameters": QWEN_ROPE}),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 8, "attention_bias": True}),
    "qwen2_yarn": (
        "qwen2",
        LLAMA | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    ),
    "mistral": ("mistral", LLAMA | {"sliding_window": 7, "head_dim": 2}),
    "ministral": (
        "ministral",
        LLAMA | ALTERNATING | {"head_dim": 8, "rope_parameters": TUNED_YARN},
    ),
    "bart": ("bart", BART | {"scale_embedding": False}),
    "mbart": ("mbart", BART | {"tie_word_embeddings": False}),
    "marian": ("marian", MARIAN),
    "marian_unshared": ("marian", MARIAN | {"share_encoder_decoder_embeddings": False}),
    "pegasus": ("pegasus", BART),
    "m2m_100": ("m2m_100", BART),
    "gemma2": ("gemma2", GEMMA),
    "gemma3_text": ("gemma3_text", GEMMA3),
    "gemma3": ("gemma3", IMAGES | {"text_config": GEMMA3}),
    "older_gemma3": ("gemma3_text", GEMMA3),
    "t5gemma": ("t5gemma", {"encoder": GEMMA | NARROWER, "decoder": GEMMA, "vocab_size": VOCAB}),
    "t5gemma2": (
        "t5gemma2",
        {"encoder": IMAGES | {"text_config": GEMMA3 | {"sliding_window": 6}}, "decoder": GEMMA3},
    ),
}
# Changes that turn a saved config.json into what earlier versions wrote. None removes a key.
OLDER = {
    "early_flan": {
        "feed_forward_proj": "gelu", "is_gated_act": True, "dense_act_fn": "gelu",
        "scale_decoder_outputs": None, "tie_word_embeddings": False,
    },
    "older_llama": {
        "rope_parameters": None, "head_dim": None, "rope_theta": 100.0,
        "rope_scaling": {"type": "linear", "factor": 2.0},
    },
    "qwen2_yarn": {
        "rope_parameters": None, "layer_types": None, "rope_scaling": YARN, "rope_theta": 100.0,
        "max_position_embeddings": 24,
    },
    "older_gemma3": {
        "rope_parameters": None, "layer_types": None, "sliding_window_pattern": 2,
        "rope_theta": 70.0, "rope_local_base_freq": 20.0, "rope_scaling": YARN,
    },
}  # fmt: skip
# Each adapter's base, the tokens that it adds, and its settings.
ADAPTERS: dict[str, tuple[str, int, Json]] = {
    "t5_lora": (
        "t5",
        4,
        {"target_modules": ["q", "v", "wo"], "use_rslora": True, "rank_pattern": {"v": 5}},
    ),
    "gpt2_lora": (
        "gpt2",
        0,
        {"target_modules": ["c_attn", "c_proj", "wte"], "fan_in_fan_out": True, "bias": "all"},
    ),
    "llama_lora": (
        "older_llama",
        0,
        {
            "target_modules": "all-linear",
            "alpha_pattern": {"^model.layers.1.mlp.up_proj": 9, "k_proj": 2},
            "modules_to_save": ["lm_head", "input_layernorm"],
        },
    ),
    "saved_modules_lora": (
        "llama3",
        4,
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ),
    "tokens_lora": ("qwen2", 4, {"target_modules": ["q_proj"], "trainable_token_indices": [49, 3]}),
    "tied_tokens_lora": (
        "older_llama",
        0,
        {
            "target_modules": ["q_proj"],
            "trainable_token_indices": {"embed_tokens": [*range(9, 40)]},
        },
    ),
    "t5_tokens_lora": ("t5", 4, {"target_modules": ["q"], "trainable_token_indices": [7, 3, 50]}),
    "m2m_100_lora": ("m2m_100", 0, {"target_modules": ["q_proj", "fc2"]}),
    "gemma3_lora": (
        "gemma3_text",
        0,
        {"target_modules": ["v_proj"], "modules_to_save": ["input_layernorm"]},
    ),
}


def randomise(parameters: list[torch.nn.Parameter]) -> None:
    """Biases and norms too, so that none can be skipped unnoticed. Bfloat16s compress well."""
    for parameter in parameters:
        noise = torch.randn(parameter.shape)
        values = 1 + 0.3 * noise if parameter.ndim == 1 else noise / parameter.shape[-1] ** 0.5
        parameter.data = values.bfloat16().float()


def save_random(name: str, model_type: str, settings: Json) -> None:
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(settings)))
    has_encoder = config.is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if has_encoder else transformers.AutoModelForCausalLM
    model = kind.from_config(config)
    if not settings.get("tie_word_embeddings", True):  # transformers ties every new T5.
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    randomise([*model.parameters(), *(b for n, b in model.named_buffers() if "logits_bias" in n)])
    model.save_pretrained(name)
    if changes := OLDER.get(name):
        path = Path(name, "config.json")
        stored = json.loads(path.read_text()) | changes
        path.write_text(json.dumps({k: v for k, v in stored.items() if v is not None}))


def save_adapter(name: str, base: str, added: int, settings: Json) -> Model:
    """Gives the model as PEFT loads it again."""

    def enlarged() -> Model:
        model = load(base)
        model.resize_token_embeddings(VOCAB + added, mean_resizing=False)
        return model

    model = peft.get_peft_model(enlarged(), peft.LoraConfig(r=3, lora_alpha=4, **settings))
    randomise([parameter for parameter in model.parameters() if parameter.requires_grad])
    model.save_pretrained(name, save_embedding_layers=bool(added))
    Path(name, "README.md").unlink()
    return peft.PeftModel.from_pretrained(enlarged(), name)


@torch.no_grad()
def save_outputs(name: str, model: Model) -> None:
    source, forced = torch.randint(model.config.get_text_config(True).vocab_size, (2, 1, LENGTH))
    has_encoder = model.config.is_encoder_decoder
    whole = torch.ones_like(source)
    if model.config.model_type == "m2m_100":
        # Padding shifts its later positions, but in the decoder only when read in one pass.
        forced[forced == model.config.pad_token_id] += 1
        source[0, 9] = forced[0, -1] = model.config.pad_token_id
    if model.config.model_type == "t5gemma2":
        source[0, 9] = forced[0, 9] = model.config.eoi_token_index
    inputs = {"input_ids": source if has_encoder else forced, "attention_mask": whole}
    if has_encoder:
        inputs |= {"decoder_input_ids": forced, "decoder_attention_mask": whole}
    output = model.eval()(**inputs, output_hidden_states=True)
    hidden = output.decoder_hidden_states if has_encoder else output.hidden_states
    arrays = {"logits": output.logits[0], "hidden": hidden[-1][0, -1]}
    if has_encoder:
        arrays["encoded"] = output.encoder_last_hidden_state[0, -1]
    expected = {key: array.double().round(decimals=5).tolist() for key, array in arrays.items()}
    ids = {"source": source[0].tolist(), "forced": forced[0].tolist()}
    Path(name, "expected.json").write_text(json.dumps(ids | expected))


def save_generated(name: str) -> None:
    """With settings like Marian's published ones. The bans give renormalizing something to do."""
    model = load(name)
    inputs = torch.randint(VOCAB - 1, (8, 1, 12))
    banned = [[token] for token in range(VOCAB // 2, VOCAB)]
    settings = {"num_beams": 4, "max_length": 12, "bad_words_ids": banned}
    tokens = {
        json.dumps(on): [
            model.generate(ids, renormalize_logits=on, **settings)[0, 1:].tolist() for ids in inputs
        ]
        for on in (True, False)
    }
    case = {"settings": settings, "inputs": inputs[:, 0].tolist(), "tokens": tokens}
    Path(name, "generated.json").write_text(json.dumps(case))


def write_random() -> None:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, (model_type, settings) in RANDOM.items():
            torch.manual_seed(zlib.crc32(name.encode()))  # A new folder changes no other.
            save_random(name, model_type, settings)
            save_outputs(name, load(name))
        for name, adapter in ADAPTERS.items():
            torch.manual_seed(zlib.crc32(name.encode()))
            save_outputs(name, save_adapter(name, *adapter))
        save_generated("mbart")
        with tarfile.open(DATA / "families.tar.xz", "w:xz") as archive:
            for name in (*RANDOM, *ADAPTERS):
                archive.add(name)


if __name__ == "__main__":
    writers = {"public": write_public, "random": write_random}
    for chosen in sys.argv[1:] or writers:
        writers[chosen]()
