"""Finds what went wrong in a log: `triptych logs`. It reads the files, and `triptych.logs` has the method."""

import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from queue import Queue
from typing import NamedTuple

from triptych.byte_lm.line_reading import arriving_blocks
from triptych.byte_lm.sources import find_files, name_of
from triptych.errors import UserError
from triptych.files.text import STANDARD_INPUT, PathLike
from triptych.files.writing import check_output
from triptych.logs import stored
from triptych.logs.changes import count_findings
from triptych.logs.folding import split_lines
from triptych.logs.incidents import Finding, Incident, incidents_of
from triptych.logs.novelty import Judge, new_findings
from triptych.logs.tally import Tally
from triptych.logs.values import value_findings

QUIET_SECONDS = 0.1  # in a stream, a record is taken as whole when no line has followed it for so long
BUSY_SECONDS = 1.0  # a stream that never pauses is looked at so often
WAITING_GROUPS = 16

Paths = PathLike | Sequence[PathLike]
Folder = PathLike | None


class Report(NamedTuple):
    kinds: list[Finding]  # every kind of line, the oddest first
    lines: int
    normal_lines: int | None

    @property
    def findings(self) -> list[Finding]:
        return [kind for kind in self.kinds if kind.is_odd]

    @property
    def incidents(self) -> list[Incident]:
        return incidents_of(self.kinds)


def count_lines(paths: Iterable[PathLike], tally: Tally) -> Tally:
    for path in paths:
        for group in split_lines(arriving_blocks(path)):
            tally.add(*group)
        tally.end_file()
    tally.join_variants()
    return tally


def _files(named: Paths, save: Folder) -> dict[PathLike, PathLike]:
    """The files, the files in the folders, and the pipes, each by its real path."""
    paths = [named] if isinstance(named, str | os.PathLike) else named
    streams = [path for path in paths if path == STANDARD_INPUT or Path(path).is_fifo() or Path(path).is_char_device()]
    files = find_files([path for path in paths if path not in streams], [Path(save)] if save else [])
    return dict([*files.items(), *zip(streams, streams)])


def _count_normal(normal: Paths, logs: Iterable[PathLike], save: Folder) -> Tally:
    files = _files(normal, save)
    for log in logs:  # the folder of earlier logs often holds today's too, in which nothing would then be new
        if files.pop(log, None) and not os.path.isfile(log):
            raise UserError(f"{name_of(log)} cannot be both the log and the normal log")
    if not (tally := count_lines(files.values(), Tally())).kinds:
        raise UserError("--normal has no lines, apart from those of the logs to examine")
    return tally


def learn(normal: Paths, save: PathLike, *, overwrite: bool = False) -> None:
    """Learns from the files and folders `normal`, and keeps the result in the folder `save`."""
    check_output(save, overwrite)
    stored.save(save, _count_normal(normal, (), save), overwrite)


def examine(
    log: Paths, *, normal: Paths = (), model: Folder = None, save: Folder = None, overwrite: bool = False
) -> Report:
    """Compares each log with the files and folders `normal`, or with what an earlier call kept in the folder `model`.

    With neither, it finds what is rare within each log. A folder stands for its files, and `-` is standard input.
    """
    if model is not None and (normal or save):
        raise UserError("--model has already learned a normal log, so it does not go with --normal or --save")
    if save is not None:
        if not normal:
            raise UserError("--save keeps what was learned from a normal log; name one with --normal")
        check_output(save, overwrite)
    if not (logs := _files(log, save or model)):
        raise UserError("there is no log to examine: the folder has no files")
    usual = _count_normal(normal, logs, save) if normal else None if model is None else stored.load(model)
    judge, kinds, lines = usual and Judge(usual), list[Finding](), 0
    for path in logs.values():
        lines += (tally := count_lines([path], Tally(name_of(path), usual))).lines
        kinds += (*new_findings(tally, judge or Judge(tally)), *value_findings(tally), *count_findings(tally))
    if usual and save is not None:
        stored.save(save, usual, overwrite)
    kinds.sort(key=lambda kind: (-kind.oddness, kind.first_line or 0))
    return Report(kinds, lines, usual.lines if usual else None)


def _counting(log: PathLike, tally: Tally) -> Iterator[None]:
    """Counts the log's lines as they arrive, and yields at each pause."""
    arrived: Queue[tuple[int, list[str]] | Exception | None] = Queue(WAITING_GROUPS)

    def read() -> None:
        try:
            for group in chain(split_lines(arriving_blocks(log)), [None]):
                arrived.put(group)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    looked = time.monotonic()
    while item := arrived.get():
        if isinstance(item, Exception):
            raise item
        tally.add(*item)
        time.sleep(QUIET_SECONDS * arrived.empty())
        if arrived.empty() or time.monotonic() > looked + BUSY_SECONDS:
            yield
            looked = time.monotonic()
    yield


def watch_groups(log: PathLike, model: PathLike) -> Iterator[list[Finding]]:
    """Like `watch`, with the findings that arrived together in one list."""
    tally, judge, reported = Tally(name_of(log), normal := stored.load(model)), Judge(normal), set[object]()
    for _ in _counting(log, tally):
        found = [finding for finding in value_findings(tally) if finding.is_odd]
        if any(tally.is_new(name) and name not in reported for name in tally.kinds):
            # Once the variants of a message have been joined, no more of them are reported.
            reported |= {name for old, name in tally.join_variants().items() if old in reported}
            found += new_findings(tally, judge)
        yield sorted((own for own in found if not reported.issuperset(own.subject)), key=lambda own: own.onset)
        reported.update(*(finding.subject for finding in found))
    yield [finding for finding in count_findings(tally) if finding.is_odd]


def watch(log: PathLike, model: PathLike) -> Iterator[Finding]:
    """Yields each new kind of line, whether or not it `is_odd`, and each unusual value once, as it arrives.

    Its counts are those so far. The kinds that have surged or stopped follow when the log ends.
    """
    return (finding for group in watch_groups(log, model) for finding in group)
