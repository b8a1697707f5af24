"""Each family's reference config, at the smallest sizes that the CUDA kernels take."""

import json

from tests import tiny

NAMES = ["t5", "llama3", "gpt2", "bart", "t5gemma2", "gemma2", "qwen3", "qwen2", "umt5", "mbart",
         "marian", "m2m_100", "mistral", "gemma3_text", "t5gemma"]  # fmt: skip


def write(saved, root, name, embed=32, head_size=8, noise=0.0):
    """With random weights, and without a tokenizer."""
    sizes = (
        dict.fromkeys(("d_model", "hidden_size", "n_embd"), embed)
        | dict.fromkeys(("d_ff", "intermediate_size", "n_inner", "decoder_ffn_dim"), 48)
        | dict.fromkeys(("d_kv", "head_dim"), head_size)
        | dict.fromkeys(("n_head", "decoder_attention_heads"), embed // head_size)
        | dict.fromkeys(("num_heads", "encoder_attention_heads"), 4)
        | dict.fromkeys(("max_position_embeddings", "n_positions"), 400)
    )

    def resized(config):
        return {
            k: resized(v) if isinstance(v, dict) else sizes.get(k, v) for k, v in config.items()
        }

    stored = resized(json.loads((saved / name / "config.json").read_text()))
    if "num_attention_heads" in stored:
        stored["head_dim"] = head_size
    return tiny._write(root / f"{name}_{noise}", stored, noise)
