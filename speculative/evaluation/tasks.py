"""The built-in tasks, and what a task's examples are."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from speculative.errors import Error
from speculative.io.inputs import (
    with_prefix,
)

if TYPE_CHECKING:
    from speculative.engine.request import Prompt


@dataclasses.dataclass(frozen=True, kw_only=True)
class Task:
    """A task's data and settings. The fields' defaults are for a user's own files."""

    tfds: str = ""
    split: str = "validation"
    field: str | None = None
    reference_field: str | None = None
    prefix: str = ""
    words: int | None = None  # If set, the input is only the text's first words.
    max_input_tokens: int | None = None
    max_new_tokens: int | None = None
    metric: str | None = "bleu"

    @property
    def lengths(self) -> dict[str, Any]:
        return {"max_input_tokens": self.max_input_tokens, "max_new_tokens": self.max_new_tokens}

    def input_of(self, content: Any, where: str) -> Any:
        """Turns the content of the task's field into the model's input."""
        if self.words:
            if not isinstance(content, str):
                raise Error(f"{where} is not text, which the task needs; check field.")
            content = " ".join(content.split()[: self.words])
        return with_prefix(content, self.prefix, where)


SPEC_BENCH = "spec_bench"
TASKS = {
    "wmt_ende": Task(
        tfds="wmt_t2t_translate/de-en:1.0.0", field="en", reference_field="de",
        prefix="translate English to German: ", max_input_tokens=256, max_new_tokens=256,
    ),
    "cnn_dailymail": Task(
        tfds="cnn_dailymail:3.4.0", field="article", reference_field="highlights",
        prefix="summarize: ", max_input_tokens=512, max_new_tokens=512, metric="rouge",
    ),
    "lm1b": Task(
        tfds="lm1b:1.1.0", split="test", field="text", reference_field="text", words=4,
        max_input_tokens=64, max_new_tokens=64, metric=None,
    ),
    SPEC_BENCH: Task(metric=None),  # spec_bench.py reads it.
}  # fmt: skip


class Example(NamedTuple):
    prompt: "Prompt"
    references: tuple[str, ...] = ()
    line: int | None = None  # Its line in the input file, if there is a file.
    kept: Mapping[str, object] = {}  # Input fields that are copied into its prediction.
    group: str | None = None
    turns: tuple[str, ...] = ()  # The user's messages in a conversation. `prompt` holds the first.


class Dataset(NamedTuple):
    examples: list[Example]
    # A registered seqio task brings its own metrics of the predictions, and its own vocabulary.
    score: Callable[[Sequence[str]], dict[str, float]] | None = None
    decode: Callable[[list[int]], str] | None = None

    @property
    def prompts(self) -> list["Prompt"]:
        return [example.prompt._replace(index=i) for i, example in enumerate(self.examples)]

    @property
    def fingerprint(self) -> str:
        """Run folders store this, so the formula must not change."""
        rows = [[example.prompt.tokens, *example.references] for example in self.examples]
        rows += [[each.group, *each.turns] for each in self.examples if each.group is not None]
        return hashlib.sha256(json.dumps(rows).encode()).hexdigest()
