"""Data sets as the Hub and the `datasets` library keep them: shards of JSON Lines, Parquet or Arrow, named by split."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from triptych.errors import UserError, checking
from triptych.files.tables import Table, is_table
from triptych.files.text import Json, format_suffix, open_bytes, open_seekable, read_json, read_json_lines, some_of

SHARD_SUFFIXES = (".jsonl", ".ndjson", ".parquet", ".arrow")
TRAINING_SPLITS = ("train",)
EVALUATION_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")  # the first that a folder has is used
ROWS_AT_ONCE = 64  # a row may be a whole book
MOST_NAMED = 5  # a warning names this many files, and counts the rest
# What lies beside a data set's shards, and holds none of its rows.
_ABOUT_THE_DATA = re.compile(
    r"README\.md|LICEN[CS]E.*|dataset_(infos?|dict)\.json|state\.json|cache-\w+\.arrow|_SUCCESS|_(common_)?metadata"
)

logger = logging.getLogger(__name__)


def report(what: str, paths: Sequence[Path]) -> None:
    """Warns about these files in one line, if there are any."""
    if paths:
        logger.warning("%s: %s", what, some_of(paths, MOST_NAMED))


def _is_shard(path: Path) -> bool:
    """JSON Lines is often named .json, so that counts where it is numbered or named after a split."""
    names = {*TRAINING_SPLITS, *EVALUATION_SPLITS}
    is_named_so = re.search(r"\d", path.name) or names & set(re.findall("[a-z]+", path.name))
    return format_suffix(path) in SHARD_SUFFIXES or (format_suffix(path) == ".json" and bool(is_named_so))


def _is_data_set(files: Sequence[Path]) -> bool:
    return any(map(_is_shard, files)) and all(_is_shard(path) or _ABOUT_THE_DATA.fullmatch(path.name) for path in files)


def of_split(folder: Path, files: Sequence[Path], splits: Sequence[str]) -> list[Path]:
    """The folder's `files`, less a data set's metadata and all its splits but the first of `splits` that it has."""
    if not _is_data_set(files) and not any(format_suffix(path) in SHARD_SUFFIXES for path in files):
        return list(files)
    words = {path: re.findall("[a-z]+", str(path.relative_to(folder)).lower()) for path in files if _is_shard(path)}
    known = {*splits, *TRAINING_SPLITS, *EVALUATION_SPLITS}
    split_of = {path: next((word for word in own if word in known), None) for path, own in words.items()}
    chosen = next((split for split in splits if split in split_of.values()), None)
    others = {path: None for path, split in split_of.items() if chosen and split not in (None, chosen)}
    metadata = [path for path in files if path not in others and _ABOUT_THE_DATA.fullmatch(path.name)]
    report(f"Left out, as not of the split {chosen}", list(others))
    report("Left out, as the data set's metadata", metadata)
    return [path for path in files if path not in others and path not in metadata]


def shards_in(folder: Path, splits: Sequence[str]) -> list[Path]:
    """The shards of one split, if the folder holds nothing but a data set. Otherwise the list is empty."""
    below = (path for path in sorted(folder.rglob("*")) if path.is_file())
    files = [path for path in below if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    return of_split(folder, files, splits) if _is_data_set(files) else []


def _arrow_rows(path: Path, column: str | None) -> Iterator[dict[str, Json]]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with open_seekable(path) as file, checking(f"{path} is damaged", (pa.ArrowException, OSError, UnicodeError)):
        if format_suffix(path) == ".arrow":
            batches = (batch.select([column]) if column else batch for batch in pa.ipc.open_stream(file))
        else:  # with a buffer, a group of rows is not read whole
            table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(ROWS_AT_ONCE, columns=[column] if column else None, use_threads=False)
        for batch in batches:
            yield from batch.to_pylist()


def read_rows(path: Path, column: str | None = None) -> Iterator[tuple[int, dict[str, Json]]]:
    """Each row's number and fields, a few at a time. With a `column` that the file has, the others may be missing."""
    if format_suffix(path) in (".parquet", ".arrow"):
        return enumerate(_arrow_rows(path, column), 1)
    if is_table(path):
        return Table(path).rows()
    with open_bytes(path) as file:
        is_array = format_suffix(path) == ".json" and file.read(64).lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"[")
    if not is_array:
        return read_json_lines(path)
    rows = read_json(path)
    if not all(isinstance(row, dict) for row in rows):
        raise UserError(f"{path} is an array, but not of objects")
    return enumerate(rows, 1)


@contextmanager
def as_path(data: Any, splits: Sequence[str]) -> Iterator[Any]:
    """A `datasets.Dataset`, or one split of a `DatasetDict`, becomes a temporary file. Anything else stays as it is."""
    if not hasattr(data, "with_format"):
        yield data
        return
    import pyarrow as pa

    if isinstance(data, dict):
        if not (present := [split for split in splits if split in data]):
            raise UserError(f"the DatasetDict has no split {splits[0]!r}; pass one of its splits: {', '.join(data)}")
        data = data[present[0]]
    with TemporaryDirectory() as folder:
        path, writer = Path(folder, "Dataset.arrow"), None
        for table in data.with_format("arrow").iter(ROWS_AT_ONCE):
            writer = writer or pa.ipc.new_stream(str(path), table.schema)
            writer.write_table(table)
        if writer is None:
            raise UserError("the Dataset has no rows")
        writer.close()
        yield path
