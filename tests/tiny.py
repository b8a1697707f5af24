"""Writes tiny random checkpoints, with tokenizers, as transformers would save them."""

import functools
import io
import json
import zlib

import jax
import numpy as np
import sentencepiece
from safetensors.numpy import load_file, save_file

from speculative.decoding.protocols import Inputs
from speculative.kernels import choose_backend
from speculative.loading.names import open_checkpoint
from speculative.models.registry import read_config

WORDS = "the quick brown fox jumps over a lazy dog while seven wizards vex my jolly sphinx".split()  # noqa: SIM905
TEXTS = ["the quick brown fox", "a", "", "seven wizards vex my jolly sphinx while a lazy dog jumps"]
USUAL_KERNELS = "native"  # On a CPU. See tests/accelerator.py.
PIECES = 36
T5_VOCAB = PIECES + 100 + 4  # Sentinels, and ids that no token has.


def sentencepiece_model(words=WORDS, **ids):
    model = io.BytesIO()
    sentences = [" ".join(words[i:] + words[:i]) for i in range(len(words))]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences), model_writer=model, model_type="bpe", minloglevel=2,
        vocab_size=PIECES, **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1} | ids,
    )  # fmt: skip
    return model.getvalue()


def _write(folder, stored, noise):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(stored))
    tensors = {}
    for name, parameter in read_config(stored).parameters.items():
        shape, names, transposed = parameter.shape, parameter.stored, parameter.transposed
        if parameter.tied or parameter.default:
            continue
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        array = rng.normal(size=shape) + noise * rng.normal(size=shape)
        if name.endswith("kernel"):
            array *= (0.4 if "query" in name else 2) / np.sqrt(shape[0])
        elif name.endswith(("scale", "bias")):
            array = name.endswith("scale") + 0.3 * array
        tensors[names[0]] = np.ascontiguousarray(array.T if transposed else array, np.float32)
    save_file(tensors, folder / "model.safetensors")
    return str(folder)


def write_t5(folder, flan=False, noise=0.0, **changes):
    stored = {
        "model_type": "t5", "vocab_size": T5_VOCAB, "d_model": 40, "num_heads": 3, "d_kv": 6,
        "d_ff": 56, "num_layers": 1, "num_decoder_layers": 2,
    }  # fmt: skip
    if flan:
        stored |= {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    name = _write(folder, stored | changes, noise)
    (folder / "spiece.model").write_bytes(sentencepiece_model())
    return name


def write_bart(folder, **changes):
    """Without a tokenizer."""
    stored = {
        "model_type": "bart", "vocab_size": 256, "d_model": 16, "max_position_embeddings": 64,
        "encoder_layers": 1, "encoder_attention_heads": 4, "encoder_ffn_dim": 24,
        "decoder_layers": 1, "decoder_attention_heads": 4, "decoder_ffn_dim": 24,
        "decoder_start_token_id": 2, "eos_token_id": 2,
    }  # fmt: skip
    return _write(folder, stored | changes, 0.0)


def write_gpt2(folder, noise=0.0, n_positions=48):
    stored = {
        "model_type": "gpt2", "vocab_size": 257, "n_embd": 24, "n_head": 2, "n_layer": 2,
        "n_positions": n_positions, "eos_token_id": 256, "bos_token_id": 256,
    }  # fmt: skip
    return _with_byte_tokenizer(folder, _write(folder, stored, noise))


def write_llama(folder, noise=0.0, **changes):
    """`model_type="qwen2"` adds biases, and "qwen3" norms on the heads."""
    stored = {
        "model_type": "llama", "vocab_size": 260, "hidden_size": 32, "num_attention_heads": 4,
        "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48, "num_hidden_layers": 2,
        "max_position_embeddings": 1024, "eos_token_id": 256, "bos_token_id": 256,
    }  # fmt: skip
    name = _write(folder, stored | changes, noise)
    (folder / "chat_template.jinja").write_text("{{ messages[-1].content[:20] }}{{ mood }}>")
    return _with_byte_tokenizer(folder, name)


def _with_byte_tokenizer(folder, name):
    """Its tokens are single bytes, so every character outside ASCII is split between several."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    vocab = {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": vocab | {"<|endoftext|>": 256}, "merges": []}
    tokenizer = {
        "version": "1.0", "added_tokens": [], "pre_tokenizer": level, "decoder": level,
        "normalizer": None, "post_processor": None, "model": model,
    }  # fmt: skip
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return name


def reconfigure(path, **changes):
    """Sets keys in a JSON file, which is made if need be."""
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@functools.cache
def network(name, kernels=None, dtype=None, bits=None):
    """A loaded model by itself."""
    kernels = kernels or USUAL_KERNELS
    return open_checkpoint(str(name)).load(choose_backend(kernels, dtype, jax.devices()[0]), bits)


def edit_tensors(folder, edit):
    path = f"{folder}/model.safetensors"
    tensors = {name: array.copy() for name, array in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)


def forced_logits(model, sources, outputs):
    """The logits after each token of each output. T5's outputs open with its start token."""

    def padded(rows):
        lengths = np.int32([len(row) for row in rows])
        return np.int32([row + [0] * (lengths.max() - len(row)) for row in rows]), lengths

    return np.asarray(_forced(model, *padded(sources), *padded(outputs)))


@jax.jit
def _forced(model, source, source_length, output, count):
    inputs = Inputs(source, source_length, output[:, :1], np.ones(len(source), np.int32))
    return model.score(model.prefill(inputs, output.shape[1]), output, 0 * count, count)[0]
