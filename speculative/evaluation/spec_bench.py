"""Spec-Bench (Xia et al., 2024): its questions, their turns and their subtasks."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from speculative.errors import Error
from speculative.evaluation.config import EvalConfig
from speculative.evaluation.example_files import grouped
from speculative.evaluation.tasks import Dataset, Example
from speculative.io.inputs import Column, ReadOptions, Row, read_rows
from speculative.options import Options
from speculative.options.validation import is_text

if TYPE_CHECKING:
    from speculative.engine.request import Prompt
    from speculative.processing.input_processor import InputProcessor

# These categories form the subtask mt_bench. Every other category is a subtask.
_MT_BENCH = (
    "writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities",
)  # fmt: skip


def read(config: EvalConfig, processor: "InputProcessor", options: Options) -> Dataset:
    if not options.chat:
        raise Error("spec_bench always uses the chat template; leave nochat out.")
    if not (processor.tokenizer and processor.tokenizer.has_chat_template):
        raise Error("spec_bench needs a chat template, and the target has none; use a chat model.")
    examples = []
    for row in _limited(_questions(config), config.limit):
        kept: dict[str, Any] = dict(row.kept)
        turns = tuple(kept.pop("turns"))
        prompt = processor.prompt(0, turns[0], options, f"Line {row.line} of {config.input}")
        examples.append(Example(prompt, (), row.line, kept, _subtask(row), turns))
    return Dataset(grouped(examples, config))


def next_prompt(
    example: Example,
    index: int,
    answers: Sequence[str],
    processor: "InputProcessor",
    options: Options,
) -> "Prompt":
    """The prompt of the turn that follows these answers."""
    messages = [{"role": "user", "content": example.turns[0]}]
    for answer, question in zip(answers, example.turns[1:], strict=False):
        messages.append({"role": "assistant", "content": answer.strip()})
        messages.append({"role": "user", "content": question})
    # A conversation that outgrows the model is cut, since a refusal would strand the run.
    limit = options.max_input_tokens or processor.config.max_positions
    options = dataclasses.replace(options, max_input_tokens=limit)
    label = f"Turn {len(answers) + 1} of line {example.line}"
    return processor.prompt(index, messages, options, label)


def _questions(config: EvalConfig) -> list[Row]:
    fields = ["question_id", "category", "turns", *filter(None, [config.group_by])]
    read_options = ReadOptions(keep_fields=fields, keep_bad_rows=True, keep_blank_lines=True)
    rows = read_rows([Column(str(config.input), "turns.0")], read_options)
    questions = [row for row in rows if row.kept or row.error or any(row.contents)]
    for row in questions:
        turns = row.kept.get("turns")
        has_turns = isinstance(turns, list) and turns and all(map(is_text, turns))
        if not (has_turns and is_text(row.kept.get("category"))):
            raise Error(
                f"Line {row.line} of {config.input} is not a Spec-Bench question; give JSON like "
                '{"category": "qa", "turns": ["Why?"]} on each line.'
            )
    return questions


def _subtask(row: Row) -> str:
    return "mt_bench" if row.kept["category"] in _MT_BENCH else str(row.kept["category"])


def _limited(rows: list[Row], limit: int | None) -> list[Row]:
    """Keeps `limit` questions of each subtask, in the file's order.

    MT-Bench's questions are drawn from its categories in rotation.
    """
    seen: collections.Counter[object] = collections.Counter()
    ranked = collections.defaultdict(list)
    for number, row in enumerate(rows):
        seen[row.kept["category"]] += 1
        ranked[_subtask(row)].append((seen[row.kept["category"]], number))
    chosen = [number for each in ranked.values() for _, number in sorted(each)[:limit]]
    return [rows[number] for number in sorted(chosen)]
