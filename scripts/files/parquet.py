"""The rows of a Parquet file."""

import logging
from collections.abc import Iterator
from itertools import accumulate

import pyarrow as pa
import pyarrow.parquet as pq

from triptych.errors import checking
from triptych.files.cells import BYTES_A_CELL
from triptych.files.text import PathLike, open_seekable, too_large, unpacked_limit

ROWS_AT_ONCE = 1024
PANDAS_INDEX = "__index_level_"  # how pandas starts the name of an index that has none

logger = logging.getLogger(__name__)


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return _holds_bytes(kind.value_type)
    tests = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary, pa.types.is_binary_view)
    return any(test(kind) for test in tests) or any(_holds_bytes(kind.field(i).type) for i in range(kind.num_fields))


def _plain(kind: pa.DataType) -> pa.DataType:
    """The nearest type that Python has. pyarrow needs pandas for nanoseconds, and a database for a named zone."""
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "+00:00")
    if pa.types.is_duration(kind):
        return pa.duration("us") if kind.unit == "ns" else kind
    if pa.types.is_time64(kind):
        return pa.time64("us")
    if pa.types.is_dictionary(kind):
        return _plain(kind.value_type)
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_plain(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_plain(kind.key_type), _plain(kind.item_type))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return pa.large_list(_plain(kind.value_type))
    return kind


def _values(column: pa.Array) -> list[object]:
    if pa.types.is_float32(column.type):
        column = column.cast(pa.string()).cast(pa.float64())  # widened directly, 0.1 would be 0.10000000149011612
    return column.to_pylist()


def _batches(table: pq.ParquetFile, kept: list[int], path: PathLike) -> Iterator[list[pa.Array]]:
    """Refuses a file past the limit before any row is used. A repeated text is stored once, but unpacks each time."""
    limit, stated, kinds = unpacked_limit(path), table.metadata, list(map(_plain, table.schema_arrow.types))
    groups = [stated.row_group(index).total_byte_size for index in range(stated.num_row_groups)]
    if max(sum(groups), BYTES_A_CELL * stated.num_rows * len(kept)) > limit:
        raise too_large(path, limit)

    def read() -> Iterator[list[pa.Array]]:
        for batch in table.iter_batches(min(ROWS_AT_ONCE, limit // max([1, *groups]))):  # a row may fill its group
            yield [batch.column(index).cast(kinds[index], safe=False) for index in kept]

    if any(size > limit for size in accumulate(sum(column.nbytes for column in columns) for columns in read())):
        raise too_large(path, limit)
    return read()


def parquet_values(path: PathLike) -> Iterator[tuple[int, list[object]]]:
    """The column names as row 0, and then each row, counted from 1."""
    damage = (pa.ArrowException, OSError, OverflowError, UnicodeError)
    with open_seekable(path) as file, checking(f"{path} is damaged, or not a Parquet file", damage):
        table, kept = pq.ParquetFile(file), {}
        for index, field in enumerate(table.schema_arrow):
            if _holds_bytes(field.type):
                logger.warning("%s: the column %r holds raw bytes, not text, and is left out.", path, field.name)
            else:
                kept[index] = "" if field.name.startswith(PANDAS_INDEX) else field.name
        yield 0, list(kept.values())
        rows = (list(row) for columns in _batches(table, list(kept), path) for row in zip(*map(_values, columns)))
        yield from enumerate(rows, 1)
