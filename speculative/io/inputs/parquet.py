"""Parquet, a few rows at a time, and only the columns that are wanted."""

import io
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from speculative.errors import Error, first_line, require_extra
from speculative.io.inputs import values
from speculative.io.inputs.records import MAX_LENGTH, Fields, ReadOptions, Row, too_long
from speculative.io.inputs.text import BLOCK_BYTES
from speculative.options import request_settings

if TYPE_CHECKING:
    from pyarrow.parquet import FileMetaData

_BATCH_ROWS = 64
_MAX_VALUE_BYTES = 4 * MAX_LENGTH  # In UTF-8.


def read(file: io.BufferedReader, name: str, fields: Fields, options: ReadOptions) -> Iterator[Row]:
    require_extra("parquet", f"Reading {name}", "pyarrow")
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=BLOCK_BYTES, pre_buffer=False)
        optional = [*options.keep_fields, *["tools"] * options.chat]
        if (fields[0] or "").strip().casefold() in values.REQUEST_INPUTS:
            optional += [*request_settings.NAMES, *request_settings.FOR_PROMPT]
        names = table.schema_arrow.names
        columns = _columns(names, fields, optional)
        _require_short_values(table.metadata, columns, name)
        batches = table.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, value in enumerate(rows, 1):
            row = values.to_row(number, value, fields, options, f"Row {number} of {name}")
            if any(len(content) > MAX_LENGTH for content in row.contents):
                row = options.bad_row(number, too_long(number, name), row.kept)
            # A column that is not read may hold data.
            yield row._replace(has_data=row.has_data or len(columns) < len(names))
    except (pyarrow.ArrowException, ValueError, OverflowError, OSError) as error:
        raise Error(
            f"{name} is not a whole Parquet file ({first_line(error)}); save or download it again."
        ) from error


def _columns(names: list[str], fields: Fields, optional: list[str]) -> list[str]:
    """The columns to read. If a field is missing, all are read, so that the error can list them."""

    def holding(field: str | None) -> list[str]:
        path = f"{(field or '').strip().casefold()}."
        return [name for name in names if path.startswith(f"{name.strip().casefold()}.")]

    found = [holding(field) for field in fields]
    wanted = {name for some in (*found, *map(holding, optional)) for name in some}
    return [name for name in names if not all(found) or name in wanted]


def _require_short_values(metadata: "FileMetaData", columns: Sequence[str], name: str) -> None:
    """Checks the sizes in the footer, before a small file can decompress to something huge."""
    first_row = 1
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        most_bytes = _MAX_VALUE_BYTES * (group.num_rows or 1)
        # Column metadata is read only when needed: PyArrow aborts the process if it is damaged.
        if group.total_byte_size > most_bytes:
            for chunk in map(group.column, range(group.num_columns)):
                is_wanted = any(f"{chunk.path_in_schema}.".startswith(f"{c}.") for c in columns)
                if is_wanted and chunk.total_uncompressed_size > most_bytes:
                    raise too_long(first_row, name)
        first_row += group.num_rows
