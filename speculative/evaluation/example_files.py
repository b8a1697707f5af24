"""Reads a task's examples from local files."""

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from speculative.errors import Error, excerpt, logger
from speculative.evaluation.config import EvalConfig
from speculative.evaluation.tasks import Dataset, Example, Task
from speculative.io.inputs import Column, ReadOptions, has_fields, is_blank, read_rows
from speculative.options import Options

if TYPE_CHECKING:
    from speculative.engine.request import Prompt
    from speculative.processing.input_processor import InputProcessor


def grouped(examples: list[Example], config: EvalConfig) -> list[Example]:
    """Groups the examples by their field `group_by`. Values other than text are named in JSON."""
    if not (field := config.group_by):
        return examples
    lacking = [example.line for example in examples if field not in example.kept]
    if examples and len(lacking) == len(examples):
        raise Error(f"No row of {config.input} has a field {excerpt(field)}; correct group_by.")
    if lacking:
        message = "%d rows have no field %s, from line %d on. They form the group null."
        logger.warning(message, len(lacking), field, lacking[0])

    def in_group(example: Example) -> Example:
        value = json.loads(json.dumps(example.kept.get(field), default=str))  # Parquet has dates.
        name = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return example._replace(kept={**example.kept, field: value}, group=name)

    return [in_group(example) for example in examples]


@dataclasses.dataclass(frozen=True)
class ExampleReader:
    """Makes a task's prompts, and reads its examples from `config.input` and the references."""

    config: EvalConfig
    input_processor: "InputProcessor"
    options: Options

    def read(self) -> Dataset:
        config = self.config
        tokenizer = self.input_processor.tokenizer
        examples = []
        blank = []
        keep_spaces = tokenizer is not None and tokenizer.keeps_spaces
        read_options = ReadOptions(
            keep_spaces=keep_spaces,
            chat=self.options.chat,
            quoting=config.quoting,
            keep_fields=[config.group_by] if config.group_by else [],
            version=self.input_processor.version,
        )
        rows = read_rows(self._columns(config.spec), read_options)
        for row in itertools.islice(rows, config.limit):
            line, (content, *references), kept, *_ = row
            where = f"Line {line} of {config.input}"
            if row.settings and not config.ignore_row_settings:
                raise Error(
                    f"{where} sets {min(row.settings)}, and evaluate decodes every row alike; "
                    "give its settings as flags, and add --ignore_row_settings."
                )
            if self.skips(content):
                blank.append(line)
                continue
            texts = tuple(text for text in references if isinstance(text, str))
            if len(texts) < len(references):
                raise Error(f"{where} has a reference that is not text; check reference_field.")
            examples.append(Example(self.prompt(content, where), texts, line, kept))

        if blank:
            message = "Skipping %d rows of %s that have no input, from line %d on."
            logger.warning(message, len(blank), config.input, blank[0])
        self.log_losses(examples, str(config.input))
        return Dataset(grouped(examples, config))

    def log_losses(self, examples: Sequence[Example], source: str) -> None:
        """Says how many inputs lost text, to truncation or to the vocabulary."""
        tokenizer = self.input_processor.tokenizer
        among = f"of the {len(examples)} inputs in {source}"
        if cut := sum(example.prompt.truncated for example in examples):
            limit = self.input_processor.most_tokens(self.options)
            logger.info("%d %s were cut to %d tokens.", cut, among, limit)
        if unknown := tokenizer and sum(tokenizer.unknown in e.prompt.tokens for e in examples):
            message = "%d %s have characters that the vocabulary cannot represent."
            logger.warning(message, unknown, among)

    def skips(self, content: Any) -> bool:
        return is_blank(content)

    def truncate(self, prompt: "Prompt", content: object, where: str) -> "Prompt":
        """Token ids are truncated as text is, because seqio appends EOS to both."""
        content = content if self.options.chat else ""
        return self.input_processor.fitted(prompt, content, self.options, where)

    def _columns(self, task: Task) -> list[Column]:
        """The input's column, followed by a column for each reference."""
        config = self.config
        source = str(self.config.input)
        # A file that holds both inputs and references has fields, whatever its name.
        holds_both = task.field != task.reference_field and not config.references

        def column(path: str, given: str | None, default: str | None) -> Column:
            return Column(path, given or (default if holds_both or has_fields(path) else None))

        is_named = config.reference_field or task.reference_field
        paths = config.references or ([source] if is_named else [])
        references = [column(path, config.reference_field, task.reference_field) for path in paths]
        return [column(source, config.field, task.field), *references]

    def prompt(self, content: Any, where: str) -> "Prompt":
        """Unlike `InputProcessor.prompt`, truncates as seqio does, and logs nothing per input."""
        task = self.config.spec
        processor = self.input_processor
        options = self.options
        content = task.input_of(content, where)
        prompt = processor.read(0, content, options, where)
        limit = processor.most_tokens(options)
        keeps_start = task.tfds and not (processor.config.has_encoder or options.chat)
        if keeps_start and len(prompt.tokens) > limit:  # Other decoder-only prompts keep their end.
            content = prompt.tokens[:limit]
            prompt = prompt._replace(tokens=content, truncated=True)
        prompt = processor.with_output_prefix(prompt, content, options)
        return processor.with_limit(self.truncate(prompt, content, where), options, where)
