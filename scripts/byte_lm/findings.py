"""Finds what went wrong in a log: `triptych logs`.

The model's code is imported only when a line has to be judged, so a log with no new kind of line needs no torch.
"""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from queue import Empty, Queue
from typing import TYPE_CHECKING, NamedTuple, cast

from triptych.byte_lm.line_reading import Line, lines_of_file
from triptych.byte_lm.logs.novelty import Judge, Novelty, learn_normal, rare_within, with_repeats
from triptych.byte_lm.logs.ranking import Finding, Subject, all_findings, count_findings, new_findings, value_findings
from triptych.byte_lm.logs.tally import FIRST_JOIN, Tally
from triptych.byte_lm.sources import check_exists, find_files, name_of
from triptych.errors import UserError
from triptych.files.text import STANDARD_INPUT, PathLike
from triptych.files.writing import check_output

if TYPE_CHECKING:
    from triptych.byte_lm.logs.line_model import LineModel

QUIET_SECONDS = 0.3  # in a stream, a record is taken as whole when no line has followed it for so long
WAITING_GROUPS = 16


class Report(NamedTuple):
    kinds: list[Finding]  # every kind of line, the oddest first
    lines: int
    normal_lines: int | None

    @property
    def findings(self) -> list[Finding]:
        return [kind for kind in self.kinds if kind.is_odd]


def _learn(names: Sequence[str]) -> "LineModel":
    from triptych.byte_lm.logs.line_model import learn_lines

    return learn_lines(names)


def count_lines(paths: Iterable[PathLike], normal: Tally | None = None) -> Tally:
    tally = Tally(normal)
    for path in paths:
        for group in lines_of_file(path):
            tally.add(group)
        tally.end_record()
    tally.join_variants()
    return tally


def _count_normal(normal: PathLike | Sequence[PathLike], log: PathLike | None, save: PathLike | None) -> Tally:
    paths = [normal] if isinstance(normal, str | os.PathLike) else normal
    streams = [path for path in paths if path == STANDARD_INPUT or Path(path).is_fifo()]
    files = find_files([path for path in paths if path not in streams], [Path(save)] if save else [])
    if log is not None:  # the folder of earlier logs often holds today's too, in which nothing would then be new
        files.pop(Path(log).resolve(), None)
        if log in streams:
            raise UserError(f"{name_of(log)} cannot be both the log and the normal log")
    if not (tally := count_lines([*files.values(), *streams])).kinds:
        raise UserError(f"--normal {' '.join(map(str, paths))} has no lines, apart from those of the log to examine")
    return tally


def _learn_and_save(normal: Tally, folder: PathLike, overwrite: bool) -> Judge:
    from triptych.byte_lm.logs import stored

    judge = learn_normal(normal, _learn)
    stored.save(folder, normal, cast("LineModel", judge.surprise), judge.bar, overwrite)
    return judge


def _load(model: PathLike) -> tuple[Tally, Judge]:
    from triptych.byte_lm.logs import stored

    return stored.load(model)


def learn(normal: PathLike | Sequence[PathLike], save: PathLike, *, overwrite: bool = False) -> None:
    """Learns from the files and folders `normal`, and keeps the result in the folder `save`."""
    check_output(save, overwrite)
    _learn_and_save(_count_normal(normal, None, save), save, overwrite)


def examine(
    log: PathLike,
    *,
    normal: PathLike | Sequence[PathLike] = (),
    model: PathLike | None = None,
    save: PathLike | None = None,
    overwrite: bool = False,
) -> Report:
    """Compares a log with the files and folders `normal`, or with what an earlier call kept in the folder `model`.

    With neither, it finds what is rare within the log. The log `-` is standard input.
    """
    if model is not None and (normal or save):
        raise UserError("--model has already learned a normal log, so it does not go with --normal or --save")
    if save is not None:
        if not normal:
            raise UserError("--save keeps what was learned from a normal log; name one with --normal")
        check_output(save, overwrite)
    check_exists(log)
    if model is None and not normal:
        tally = count_lines([log])
        return Report(all_findings(tally, rare_within(tally, _learn)), tally.lines, None)
    usual, judge = (_count_normal(normal, log, save), None) if model is None else _load(model)
    tally = count_lines([log], usual)
    new = {name: kind for name, kind in tally.kinds.items() if tally.is_new(name)}
    if save is not None:
        judge = _learn_and_save(usual, save, overwrite)
    novelties = (judge or learn_normal(usual, _learn))(new) if new else {}
    return Report(all_findings(tally, with_repeats(novelties, tally)), tally.lines, usual.lines)


def _with_pauses(log: PathLike) -> Iterator[list[Line]]:
    """The log's lines as they arrive, with an empty group at each pause and at the end."""
    arrived: Queue[list[Line] | Exception | None] = Queue(WAITING_GROUPS)

    def read() -> None:
        try:
            for group in lines_of_file(log):
                arrived.put(group)
            arrived.put(None)
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, daemon=True).start()
    item = arrived.get()
    while item is not None:
        if isinstance(item, Exception):
            raise item
        yield item
        try:
            item = arrived.get(timeout=QUIET_SECONDS if item else None)
        except Empty:
            item = []
    yield []


def watch(log: PathLike, model: PathLike) -> Iterator[Finding]:
    """Yields each new kind of line and each rare value once, as it arrives, whether or not it `is_odd`.

    Its counts are those so far. The kinds that have surged or stopped follow when the log ends.
    """
    check_exists(log)
    normal, judge = _load(model)
    tally, novelties = Tally(normal), dict[str, Novelty]()
    reported: set[Subject] = set()
    for group in _with_pauses(log):
        if group:
            tally.add(group)
        else:
            tally.end_record()
        if any(tally.is_new(name) and name not in novelties for name in tally.kinds) and len(novelties) < FIRST_JOIN:
            # Once the variants of a message have been joined, no more of them are reported.
            reported |= {(name,) for old, name in tally.join_variants().items() if (old,) in reported}
        novelties |= judge({n: kind for n, kind in tally.kinds.items() if tally.is_new(n) and n not in novelties})
        novelties = {name: own for name, own in novelties.items() if name in tally.kinds}
        fresh = [*new_findings(tally, novelties, reported), *value_findings(tally, reported)]
        reported.update(finding.subject for finding in fresh)
        yield from sorted(fresh, key=lambda finding: finding.first_line or 0)
    yield from (finding for finding in count_findings(tally, normal) if finding.is_odd)
