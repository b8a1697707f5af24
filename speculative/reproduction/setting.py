"""What the paper measured, and the models and sizes that stand in for it."""

import csv
import dataclasses
from pathlib import Path

TASKS = {"EnDe": "wmt_ende", "CNNDM": "cnn_dailymail", "lm1b": "lm1b"}  # The paper's names.
DRAFTS = ("T5-small", "T5-base", "T5-large")
LENIENCES = (1.0, 0.5, 0.3, 0.1)


def published(table: str) -> list[dict[str, str]]:
    path = Path(__file__).parent / "paper" / f"{table}.csv"
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale:
    target: str
    draft: tuple[str, ...]  # In the places of DRAFTS.
    lm_target: str = "openai-community/gpt2"
    lm_draft: str = "distilbert/distilgpt2"
    alpha_tokens: int = 10_000
    sentences: int  # Timed at batch size 1, for each row of Table 2.
    articles: int


SCALES = {
    # Flan-T5 has the shapes of the paper's T5 1.1, whose fine-tuned checkpoints are not public.
    "paper": Scale(
        target="flan_t5_xxl", draft=("flan_t5_small", "flan_t5_base", "flan_t5_large"),
        sentences=200, articles=100,
    ),
    "laptop": Scale(
        target="google-t5/t5-large", draft=("google-t5/t5-small", "google-t5/t5-base"),
        sentences=24, articles=8,
    ),
}  # fmt: skip
