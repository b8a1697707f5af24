"""Reads the examples that an evaluation's settings name, from whichever source has them."""

from typing import TYPE_CHECKING

from speculative.errors import Error
from speculative.evaluation import spec_bench
from speculative.evaluation.config import EvalConfig
from speculative.evaluation.example_files import ExampleReader
from speculative.evaluation.tasks import TASKS, Dataset
from speculative.options import Options

if TYPE_CHECKING:
    from speculative.processing.input_processor import InputProcessor


def read_dataset(
    config: EvalConfig,
    processor: "InputProcessor",
    options: Options,
    reader: type[ExampleReader] = ExampleReader,
) -> Dataset:
    from speculative.evaluation import seqio_tasks

    seqio_tasks.configure(config.tfds_data_dir, config.module_import)
    if config.is_spec_bench:
        found = spec_bench.read(config, processor, options)
    elif config.input:
        found = reader(config, processor, options).read()
    elif config.task in TASKS:
        found = seqio_tasks.from_tfds(ExampleReader(config, processor, options))
    else:
        found = seqio_tasks.from_registry(config, processor, options)
    if not found.examples:
        raise Error(
            f"There are no examples in {config.input or config.task}; check input and split."
        )
    return found
