"""What is known about public models."""

from typing import NamedTuple

from speculative.models.t5 import T5Config

T5X_VOCABULARY = "gs://t5-data/vocabs/cc_all.32000.100extra/sentencepiece.model"

# Step, embedding, heads, head size, MLP, layers in each stack.
_T5 = {
    "small": (1000000, 512, 8, 64, 2048, 6),
    "base": (999900, 768, 12, 64, 3072, 12),
    "large": (1000700, 1024, 16, 64, 4096, 24),
    "3B": (1000000, 1024, 32, 128, 16384, 24),
    "11B": (1000000, 1024, 128, 128, 65536, 24),
}
_FLAN = {
    "small": (1198000, 512, 6, 64, 1024, 8),
    "base": (1184000, 768, 12, 64, 2048, 12),
    "large": (1164000, 1024, 16, 64, 2816, 24),
    "xl": (1138000, 2048, 32, 64, 5120, 24),
    "xxl": (1114000, 4096, 64, 64, 10240, 24),
}
_T5_1_1 = {size: (1000000, *row[1:]) for size, row in _FLAN.items()}


class Public(NamedTuple):
    location: str
    config: T5Config


def _public(name: str, row: tuple[int, ...], original: bool) -> Public:
    step, embed, heads, head_size, mlp, layers = row
    config = T5Config(
        vocab_size=32128, embed=embed, heads=heads, head_size=head_size, mlp=mlp,
        encoder_layers=layers, decoder_layers=layers,
        activation="relu" if original else "gated_gelu", scale_output=original,
    )  # fmt: skip
    return Public(f"gs://t5-data/pretrained_models/t5x/{name}/checkpoint_{step}", config)


T5X_CHECKPOINTS = {
    f"{family}_{size}": _public(f"{family}_{size}", row, original=family == "t5")
    for family, sizes in {"t5": _T5, "t5_1_1": _T5_1_1, "flan_t5": _FLAN}.items()
    for size, row in sizes.items()
}

_DRAFTS = {
    "google-t5/t5-small": ("t5-base", "t5-large", "t5-3b", "t5-11b"),
    "google/flan-t5-small": ("flan-t5-base", "flan-t5-large", "flan-t5-xl", "flan-t5-xxl"),
    "distilbert/distilgpt2": ("gpt2-medium", "gpt2-large", "gpt2-xl"),
}
_PUBLISHERS = ("", "google", "google-t5", "openai-community")


def best_draft(target: str) -> str:
    """The draft for a user who names none. Copying needs nothing, so it suits any target."""
    if target in T5X_CHECKPOINTS and not target.endswith("_small"):
        return f"{target.rpartition('_')[0]}_small+copy"
    publisher, _, model = target.lower().rpartition("/")
    for draft, targets in _DRAFTS.items():
        if publisher in _PUBLISHERS and model in targets:
            return f"{draft}+copy"
    return "copy"
