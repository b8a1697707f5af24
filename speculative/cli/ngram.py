"""usage: speculative ngram --target MODEL --input FILE --output FILE [flags]

Builds an n-gram drafter from text like the target's output. The target's weights are
not loaded. For example:

  speculative ngram --target google-t5/t5-large --input german.txt --output de.npz
  speculative generate --target google-t5/t5-large --draft de.npz "..."
"""

from collections.abc import Iterator

from speculative.cli import flags, settings
from speculative.cli.inputs import open_inputs
from speculative.errors import Error, logger
from speculative.io import progress
from speculative.options.validation import require

FLAGS = (
    *flags.TARGET,
    *flags.INPUT,
    flags.whole("order", "1 for unigrams, 2 (default) for bigrams."),
    flags.text("output", "The file to write."),
    *flags.GIN,
)


def run(arguments: flags.Arguments) -> None:
    load = settings.read(arguments)["load"]
    order = arguments.flags.get("order", 2)
    require("order", order, order in (1, 2), "1 (unigram) or 2 (bigram)")
    output = flags.output_path(arguments, default=None)
    source = open_inputs(arguments)

    from speculative.drafters.ngram_table import NgramTable
    from speculative.processing.input_processor import InputProcessor

    model, tokenizer = target = settings.open_target(load)
    if tokenizer is None:
        raise Error(f"{model.name} has no tokenizer; name one with vocabulary.")
    config = model.config
    with progress.bar("Counting", source.total) as advance:

        def texts() -> Iterator[list[int]]:
            for line, (content,), *_ in source.rows(tokenizer):
                yield InputProcessor.of(target).output_tokens(content, f"Line {line}")
                advance()

        start = (config.special.start,) if config.has_encoder else ()
        table = NgramTable.count(texts(), order, config.vocab_size, tokenizer.fingerprint, start)
    table.save(output)
    counted = f"{table.unigrams.sum()} tokens and {len(table.pairs)} different pairs"
    logger.info("Counted %s into %s.", counted, output)
