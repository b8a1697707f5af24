"""What the paper measured, and the models and sizes that stand in for it."""

import csv
import dataclasses
from pathlib import Path
from typing import NamedTuple

_HERE = Path(__file__).parent

LOG = "measurements.jsonl"

TASKS = {"EnDe": "wmt_ende", "CNNDM": "cnn_dailymail", "lm1b": "lm1b"}  # By the paper's names.
FILE_FLAGS = {"EnDe": "wmt", "CNNDM": "cnn", "lm1b": "lm1b"}
DIALOG = "dialog"  # LaMDA's task, whose data is not public.
DIALOG_TOKENS = 128  # The length limit of an answer.

# The paper's names for its drafts.
NGRAMS = ("unigram", "bigram")
DRAFTS = ("T5-small", "T5-base", "T5-large")
LM_DRAFTS = ("GPT-like-6M",)
CHAT_DRAFTS = ("LaMDA-100M", "LaMDA-2B", "LaMDA-8B")

TEMPERATURES = (0, 1)
LENIENCES = (1.0, 0.5, 0.3, 0.1)
TABLE_2_GAMMAS = (3, 5, 7)
FIGURE_5_GAMMAS = (0, 3, 7)
FIGURE_1_GAMMA, FIGURE_1_TOKENS = 7, 38


def published(table: str) -> list[dict[str, str]]:
    with (_HERE / "paper" / f"{table}.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def chat_prompts() -> list[str]:
    """The prompts for the dialog task, which a model wrote."""
    lines = (_HERE / "chat_prompts.txt").read_text("utf-8").splitlines()
    return [line for line in lines if not line.startswith("#")]


# Each measurement's rough share of the time at the laptop scale, to estimate the time left.
_WORK = {
    "alpha": {"EnDe": 15, "CNNDM": 60, "lm1b": 6, DIALOG: 25},
    "speed": {"EnDe": 5, "CNNDM": 6},
    "methods": {"EnDe": 7},
}
_DEFAULT_WORK = 2


class Measurement(NamedTuple):
    kind: str
    task: str
    temperature: int = 0  # "alpha" covers both temperatures, and is logged under 0.

    @property
    def work(self) -> float:
        return _WORK.get(self.kind, {}).get(self.task, _DEFAULT_WORK)


class Item(NamedTuple):
    title: str
    caption: str
    measurements: tuple[Measurement, ...] = ()


def _measurements(
    kind: str, *tasks: str, temperatures: tuple[int, ...] = (0,)
) -> tuple[Measurement, ...]:
    return tuple(
        Measurement(kind, task, temperature) for task in tasks for temperature in temperatures
    )


_TIMED = (
    *_measurements("alpha", "EnDe", "CNNDM"),
    *_measurements("speed", "EnDe", "CNNDM", temperatures=(0, 1)),
)

# Cheapest first. Each is made by the function of its name in `tables` or `figures`.
ITEMS = {
    "table1": Item("Table 1", "Operations and speed-up from the formulas, with c = ĉ = 0."),
    "figure2": Item("Figure 2", "Expected tokens for each call of the target."),
    "figure3": Item("Figure 3", "The best γ for several costs c of a draft step."),
    "figure4": Item("Figure 4", "Speed-up, and the growth in arithmetic."),
    "figure1": Item(
        "Figure 1",
        "A sample at temperature 1 from the decoder-only pair, with γ = 7.",
        _measurements("trace", "lm1b", temperatures=(1,)),
    ),
    "figure5": Item(
        "Figure 5",
        "One translation's timeline with the smallest draft, from measured costs.",
        _measurements("costs", "EnDe"),
    ),
    "table5": Item(
        "Table 5",
        "α by lenience l: English to German at temperature 1.",
        _measurements("alpha", "EnDe"),
    ),
    "table2": Item(
        "Table 2",
        "Speed-up over plain decoding at temperature T: Algorithm 1 at the paper's γ, batch size "
        "1, encoders included.",
        _TIMED,
    ),
    "table4": Item(
        "Table 4",
        "Expected against measured speed-up at temperature T. A draft step costs c steps of the "
        "target. Scoring γ + 1 tokens costs v, where the paper takes v = 1. Neither expectation "
        "counts the encoders.",
        _TIMED + _measurements("costs", "EnDe", "CNNDM"),
    ),
    "beyond": Item(
        "Beyond the paper",
        "Later methods beside Algorithm 1: English to German at temperature T, batch size 1, "
        "encoders included. Each gives exactly the target's distribution. τ is the number of "
        "tokens for each call of the target.",
        _measurements("methods", "EnDe", temperatures=(0, 1)),
    ),
    "table3": Item(
        "Table 3",
        "α for each task, draft and temperature T.",
        _measurements("alpha", "EnDe", "CNNDM", "lm1b", "dialog"),
    ),
}


class Method(NamedTuple):
    """A draft and its settings, to be timed against plain decoding."""

    draft: str  # As `--draft` would name it, with {draft} for the one under test.
    gamma: int | str
    verifier: str = "token"
    draft_nodes: int = 0
    temperatures: tuple[int, ...] = TEMPERATURES


# The rows of the table that goes beyond the paper.
METHODS = {
    "Algorithm 1": Method("{draft}", 7),
    # Greedy decoding has only one way to verify.
    "block verification": Method("{draft}", 7, "block", temperatures=(1,)),
    "adaptive γ": Method("{draft}", "auto"),
    "tree": Method("{draft}", 7, "coupled", draft_nodes=63),
    "cascade": Method("{draft},self", "auto"),
    "self-draft": Method("self", "auto"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale:
    target: str
    draft: tuple[str, ...]  # Stand-ins for DRAFTS, in order.
    own_drafts: tuple[str, ...] = ()  # The drafts that the user named, of any kind and number.
    lm_target: str = "openai-community/gpt2"
    lm_draft: str = "distilbert/distilgpt2"
    chat_target: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct"  # `none` leaves its rows out.
    chat_draft: tuple[str, ...] = (  # Stand-ins for CHAT_DRAFTS, in order.
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-360M-Instruct",
    )
    alpha_tokens: int = 10_000
    sentences: int  # Timed at batch size 1, for each row of Table 2.
    articles: int

    def target_of(self, task: str) -> str:
        return {"lm1b": self.lm_target, DIALOG: self.chat_target}.get(task, self.target)

    def drafts_of(self, task: str) -> dict[str, str]:
        """Our models, by the paper's names for the models that they replace."""
        if task == DIALOG:
            ours = () if self.chat_target == "none" else self.chat_draft
            return dict(zip(CHAT_DRAFTS, ours, strict=False))
        if task == "lm1b":
            return dict.fromkeys(LM_DRAFTS, self.lm_draft)
        return dict(zip(DRAFTS, self.draft, strict=False))

    def drafts_with_ngrams(self, task: str) -> dict[str, str]:
        """The n-gram tables come first. The paper did not try them on dialog."""
        return {name: name for name in NGRAMS if task != DIALOG} | self.drafts_of(task)

    @property
    def drafts_beyond(self) -> list[str]:
        """The drafts that METHODS are tried with."""
        return list(dict.fromkeys([*(self.own_drafts or self.draft[:1]), "self"]))

    def table_2_methods(self, task: str, temperature: int) -> dict[str, Method]:
        """Each draft at the paper's γ."""
        gammas = {
            row["draft"]: int(row["gamma"])
            for row in published("table2")
            if (row["task"], int(row["temperature"])) == (task, temperature)
        }
        return {name: Method(draft, gammas[name]) for name, draft in self.drafts_of(task).items()}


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
