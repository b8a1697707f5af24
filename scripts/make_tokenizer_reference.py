"""Writes the tokenizer tests' data: small tokenizer folders, and what transformers gives for each.

Run it with an interpreter that has transformers and sentencepiece:
    python scripts/make_tokenizer_reference.py tests/data/tokenizers.tar.xz
The texts and the chat template are model-written.
"""

import argparse
import io
import json
import random
import shutil
import tarfile
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
import transformers
from tokenizers import AddedToken

PUBLIC = (
    "google-t5/t5-small", "google-t5/t5-base", "google/flan-t5-small", "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
)  # fmt: skip
CORPUS = (
    "The quick brown fox doesn't jump over 12 lazy dogs, and we've seen it do so 345 times.",
    "Yes. No! Isn't it odd? I'm sure they're here; it's the dose that makes the poison.",
    "Grüße aus Köln: Der Bär läuft über die Straße.", "Привет, мир. Это простой текст.",
    "日本語の文章です。", "def add(a, b):\n    return a + b\n\n\tprint(add(1, 2))",
)  # fmt: skip
WORDS = (
    *" ".join(CORPUS).split(), "مرحبا", "नमस्ते", "한국어", "ภาษาไทย", "🙂", "👩‍👩‍👧", "e\u0301",
    "ﬁn", "①", "ＡＢ", "İ", "'S", "▁", "Ġ", "\ufffd", "\x00", "\x1b", "1234567",
    "...", "<", "</s", "<0x41>",
)  # fmt: skip
SPACES = ("", "", " ", " ", " ", "  ", "    ", "\t", "\n", "\r\n", " \n ", "\n\n", "\xa0", "\u2009",
          "\u200b", "\u2028", "\u3000", "\ufeff")  # fmt: skip
SPECIAL = ("</s>", "<s>", "<pad>", "<unk>", "<mask>", "<extra_id_0>", "<extra_id_99>",
           "<extra_id_100>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<dose>", "<sep>",
           "[X]", "covid", "two words")  # fmt: skip
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'tool' %}{% continue %}{% endif %}
<|im_start|>{{ message.role }} {{ {'n': loop.index, 'b': '<ü>'} | tojson }}
{% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt and tools is none %}<|im_start|>assistant
{% endif %}"""
AS_TEXT = {"add_generation_prompt": True, "sanitize_control_tokens": True}
SENTINELS = [f"<extra_id_{i}>" for i in range(100)]


def random_text(rng: random.Random) -> str:
    parts = [rng.choice(SPACES)]
    for _ in range(rng.randrange(7)):
        parts += [rng.choice(SPECIAL if rng.random() < 0.3 else WORDS), rng.choice(SPACES)]
    return "".join(parts)


def spiece(size: int, **options: Any) -> bytes:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, vocab_size=size, minloglevel=2,
        hard_vocab_limit=False, **options,
    )  # fmt: skip
    return model.getvalue()


def with_sentinels(content: bytes) -> bytes:
    """As in mT5, whose sentinels are ordinary pieces that start with a space."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(content)  # type: ignore[attr-defined]
    for sentinel in reversed(SENTINELS):
        model.pieces.add(piece=f"▁{sentinel}")
    return model.SerializeToString()


def byte_pairs(*special: str) -> dict[str, Any]:
    """vocab.json and merges.txt."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(
        CORPUS, 420 + len(special), 1, show_progress=False, special_tokens=[*special]
    )
    model = json.loads(trained.to_str())["model"]
    merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
    return {"vocab.json": model["vocab"], "merges.txt": f"#version: 0.2\n{merges}".encode()}


def older_folders() -> dict[str, tuple[str, dict[str, Any], dict[str, Any]]]:
    """Laid out as transformers 4 saved them. Each has a model type, settings and files."""
    t5_ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    t5 = {"spiece.model": spiece(120, **t5_ids)}
    mt5 = {"spiece.model": with_sentinels(spiece(400, byte_fallback=True, **t5_ids))}
    llama = {"tokenizer.model": spiece(
        450, model_type="bpe", byte_fallback=True, normalization_rule_name="identity",
        remove_extra_whitespaces=False, split_digits=True,
    )}  # fmt: skip
    gpt2 = byte_pairs("<|endoftext|>")
    roberta = byte_pairs("<pad>", "<s>", "</s>", "<unk>", "<mask>", *SENTINELS)
    size = sentencepiece.SentencePieceProcessor(model_proto=t5["spiece.model"]).vocab_size() + 100

    def token(content: str, **flags: bool) -> dict[str, Any]:
        return AddedToken(content, **flags).__getstate__()

    declared = {size: token("<dose>"), size + 1: token("<sep>", special=True, rstrip=True)}
    chat = {len(gpt2["vocab.json"]) + i: token(text, special=True)
            for i, text in enumerate(("<|im_start|>", "<|im_end|>"))}  # fmt: skip
    qwen = {"added_tokens_decoder": chat, "eos_token": "<|im_end|>", "chat_template": TEMPLATE}
    gaps = {roberta["vocab.json"][text]: token(text, lstrip=True, special=True, normalized=True)
            for text in SENTINELS}  # fmt: skip
    return {
        "t5": ("t5", {}, t5),
        "t5_added_tokens_json": ("t5", {"tokenizer_class": "T5Tokenizer"}, t5 | {
            "added_tokens.json": {"<dose>": size, "<sep>": size + 1},
            "special_tokens_map.json": {"sep_token": "<sep>",
                                        "additional_special_tokens": SENTINELS},
        }),
        "t5_declared": ("t5", {"added_tokens_decoder": declared, "legacy": True,
                               "clean_up_tokenization_spaces": True}, t5),
        "mt5": ("mt5", {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}, mt5),
        "byt5": ("t5", {"tokenizer_class": "ByT5Tokenizer"}, {}),
        "codet5": ("t5", {"tokenizer_class": "RobertaTokenizer", "added_tokens_decoder": gaps},
                   roberta),
        "gpt2": ("gpt2", {}, gpt2),
        "gpt2_prefixed": ("gpt2", {"add_prefix_space": True, "add_bos_token": True}, gpt2),
        "llama": ("llama", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True,
                            "legacy": False, "chat_template": TEMPLATE}, llama),
        "llama_legacy": ("llama", {"tokenizer_class": "LlamaTokenizer", "legacy": True}, llama),
        "qwen2": ("qwen2", qwen, gpt2),
        "qwen3": ("qwen3", qwen | {"tokenizer_class": "Qwen2Tokenizer"}, gpt2),
    }  # fmt: skip


def write(folder: Path, model_type: str, settings: dict[str, Any], files: dict[str, Any]) -> None:
    folder.mkdir(exist_ok=True)
    files = files | {"config.json": {"model_type": model_type}}
    for name, content in (
        files | ({"tokenizer_config.json": settings} if settings else {})
    ).items():
        (folder / name).write_bytes(
            content if isinstance(content, bytes) else json.dumps(content).encode()
        )


def fine_tune(source: Path, folder: Path) -> None:
    """Adds tokens and saves over a copy, so that the older files stay beside the new ones."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    word = AddedToken("covid", single_word=source.name != "byt5")  # It needs spaces.
    tokenizer.add_tokens(["<dose>", "two words", word])
    extra = AddedToken("[X]", lstrip=True, rstrip=True, special=True)
    tokenizer.add_special_tokens({"sep_token": "<sep>", "mask_token": extra})
    shutil.copytree(source, folder)
    tokenizer.save_pretrained(folder)


def write_folders(root: Path) -> None:
    for name, description in older_folders().items():
        write(root / name, *description)
        fine_tune(root / name, root / f"{name}_tuned")

    # These two run their tokenizer.json as it is stored.
    stored = {"tokenizer.json": (root / "mt5_tuned/tokenizer.json").read_bytes()}
    write(root / "umt5", "umt5", {"tokenizer_class": "T5Tokenizer", "eos_token": "</s>"}, stored)
    llama3 = tokenizers.Tokenizer.from_file(str(root / "qwen2_tuned/tokenizer.json"))
    llama3.add_special_tokens(["<s>"])
    llama3.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", llama3.token_to_id("<s>"))]
    )
    llama3.enable_truncation(4)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>",
                "chat_template": [{"name": "default", "template": TEMPLATE}]}  # fmt: skip
    write(root / "llama3", "llama", settings, {"tokenizer.json": llama3.to_str().encode()})


def reference(name: str | Path, count: int) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rng = random.Random(0)
    added = tokenizer.added_tokens_decoder
    special = {i for i, token in added.items() if token.special} | set(tokenizer.all_special_ids)
    hidden = {i for i in special if "<extra_id_" not in tokenizer.convert_ids_to_tokens(i)}
    texts = [random_text(rng) for _ in range(count)]
    inputs = [tokenizer.encode(text) for text in texts]
    outputs = [*inputs, *(rng.choices(range(len(tokenizer)), k=8) for _ in range(count))]
    roles = ("system", "user", "tool", "assistant", "user")
    chats = [[{"role": r, "content": random_text(rng)} for r in roles[-n:]] for n in (1, 2, 5)]
    return {
        "size": len(tokenizer),
        "inputs": [
            [text, ids, tokenizer.encode(text, add_special_tokens=False)]
            for text, ids in zip(texts, inputs, strict=True)
        ],
        "outputs": [
            [ids, tokenizer.decode([i for i in ids if i not in hidden])] for ids in outputs
        ],
        "chats": [
            [chat, tokenizer.apply_chat_template(chat, **AS_TEXT)["input_ids"]]
            for chat in (chats if tokenizer.chat_template else ())
        ],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("archive", type=Path)
    parser.add_argument("--texts", type=int, default=150, help="for each tokenizer")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        write_folders(root)
        sources = {path.name: path for path in sorted(root.iterdir())} | {n: n for n in PUBLIC}
        found = {name: reference(source, arguments.texts) for name, source in sources.items()}
        content = {"transformers": transformers.__version__, "tokenizers": found}
        (root / "reference.json").write_text(json.dumps(content))
        with tarfile.open(arguments.archive, "w:xz") as archive:
            archive.add(root, ".")


if __name__ == "__main__":
    main()
