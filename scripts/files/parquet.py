"""The rows of a Parquet file."""

import io
import logging
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from triptych.errors import UserError
from triptych.files.cells import Row, to_cell
from triptych.files.text import PathLike, open_bytes

ROWS_AT_ONCE = 1024
PANDAS_INDEX = "__index_level_"  # how pandas starts the name of an index that has none

logger = logging.getLogger(__name__)


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return _holds_bytes(kind.value_type)
    tests = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary, pa.types.is_binary_view)
    return any(test(kind) for test in tests) or any(_holds_bytes(kind.field(i).type) for i in range(kind.num_fields))


def _cells(column: pa.Array) -> list[str]:
    if pa.types.is_float32(column.type):
        column = column.cast(pa.string()).cast(pa.float64())  # widened directly, 0.1 would be 0.10000000149011612
    elif pa.types.is_timestamp(column.type):
        column = column.cast(pa.timestamp("us", column.type.tz), safe=False)  # Python's datetime has no nanoseconds
    return list(map(to_cell, column.to_pylist()))


def _rows(table: pq.ParquetFile, path: PathLike) -> Iterator[Row]:
    kept = []
    for index, field in enumerate(table.schema_arrow):
        if _holds_bytes(field.type):
            logger.warning("%s: the column %r holds raw bytes, not text, and is left out.", path, field.name)
        else:
            kept.append(index)
    names = table.schema_arrow.names
    yield 0, ["" if names[index].startswith(PANDAS_INDEX) else names[index] for index in kept]
    number = 0
    for batch in table.iter_batches(ROWS_AT_ONCE):
        for cells in zip(*(_cells(batch.column(index)) for index in kept)):
            number += 1
            if any(cells):
                yield number, list(cells)


def parquet_rows(path: PathLike) -> Iterator[Row]:
    """The column names as row 0, and then each row that is not empty, counted from 1."""
    with open_bytes(path) as file:
        # Parquet is read from its end, so the content of a pipe or a gzip file is first taken into memory.
        content = file if isinstance(file, io.BufferedReader) and file.seekable() else io.BytesIO(file.read())
        try:
            yield from _rows(pq.ParquetFile(content), path)
        except (pa.ArrowException, OSError, OverflowError, UnicodeError) as error:
            raise UserError(f"{path} is damaged, or not a Parquet file ({error})") from None
