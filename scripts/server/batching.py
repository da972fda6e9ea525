"""A bounded queue in front of one model, and the threads that work it off in batches."""

import math
import threading
import time
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from triptych.errors import UserError
from triptych.server.refusals import overloaded

BATCH_ROWS = 64
BATCH_SECONDS = 1.0  # a slow model takes fewer rows, so that it soon sees who has come and who has gone
BATCH_BYTES = 2**18
LANE_BYTES = (2**9, 2**11, 2**13, 2**15)  # the largest request of each lane but the last
LONGEST_RETRY = 10
REGROUPING_SHARE = 0.05  # of a batch's time: how long its clients have to send their next requests

# Gives each row's result, or the exception that refuses it. Several threads may call it at once.
Work = Callable[[Sequence[Any]], Sequence[object]]


@dataclass(eq=False)
class _Job:
    """The rows of one request."""

    rows: Sequence[object]
    row_bytes: float
    future: Future[list[Any]] = field(default_factory=Future)
    results: list[object] = field(default_factory=list)
    taken: int = 0
    work: Work | None = None  # the model that began it also ends it


@dataclass
class _Lane:
    """The requests of about one size."""

    jobs: deque[_Job] = field(default_factory=deque)
    row_seconds: float = 0.0  # in its last batch

    def waiting(self) -> int:
        """A long list counts as one batch of rows, since that is about as long as it keeps others waiting."""
        return sum(min(len(job.rows) - job.taken, BATCH_ROWS) for job in self.jobs)

    def take(self, latest: Work) -> tuple[Work, list[tuple[_Job, object]]]:
        """Requests take turns, row by row."""
        work, batch, size = self.jobs[0].work or latest, list[tuple[_Job, object]](), 0.0
        most = min(BATCH_ROWS, BATCH_SECONDS / self.row_seconds) if self.row_seconds else 1
        while self.jobs and ((job := self.jobs[0]).work or latest) is work:
            if batch and (len(batch) >= most or size + job.row_bytes > BATCH_BYTES):
                break
            batch.append((job, job.rows[job.taken]))
            job.work, job.taken, size = work, job.taken + 1, size + job.row_bytes
            self.jobs.popleft()
            if job.taken < len(job.rows):
                self.jobs.append(job)
        return work, batch


def _results(work: Work, rows: Sequence[object]) -> Sequence[object]:
    """If a batch fails, each half is tried alone, until only the row at fault gets the error."""
    try:
        return work(rows)
    except Exception as error:
        if len(rows) == 1:  # a refusal needs no traceback, which would keep the batch and the model in memory
            return [UserError(str(error)) if isinstance(error, UserError) else error]
    return [*_results(work, rows[: len(rows) // 2]), *_results(work, rows[len(rows) // 2 :])]


class Batcher:
    """A batch is whatever has come while the last one ran, so a lone request never waits for company.

    One row can take a model a minute, and cannot be interrupted. So requests are sorted by size into lanes, each with a
    thread of its own, and wait only behind others of about their size. `work` may be replaced at any time. Until it is
    first set, requests wait.
    """

    def __init__(self, most_waiting: int) -> None:
        self.most_waiting = most_waiting
        self.batches = self.rows = 0  # done so far
        self._work: Work | None = None
        self._changed, self._is_closed = threading.Condition(), False
        self._lanes = [_Lane() for _ in range(len(LANE_BYTES) + 1)]
        self._threads = [threading.Thread(target=self._run, args=(lane,), daemon=True) for lane in self._lanes]
        for thread in self._threads:
            thread.start()

    def use(self, work: Work) -> None:
        with self._changed:
            self._work = work
            self._changed.notify_all()

    def waiting(self) -> int:
        with self._changed:
            return sum(lane.waiting() for lane in self._lanes)

    def submit(self, rows: Sequence[object], size: int) -> Future[list[Any]]:
        """`size` is how many bytes the model must read. Cancelling the future drops the rows that are not begun."""
        job, lane = _Job(rows, size / max(len(rows), 1)), self._lanes[bisect_left(LANE_BYTES, size)]
        if not rows:
            job.future.set_result([])
            return job.future
        with self._changed:
            if (waiting := self.waiting()) >= self.most_waiting:
                raise overloaded(min(math.floor(waiting * lane.row_seconds) + 1, LONGEST_RETRY))
            lane.jobs.append(job)
            self._changed.notify_all()
        job.future.add_done_callback(lambda _: self._drop(job, lane))
        return job.future

    def _drop(self, job: _Job, lane: _Lane) -> None:
        with self._changed:
            if job.taken < len(job.rows):
                lane.jobs.remove(job)
            job.work = None  # a job and its future refer to each other, and would keep a replaced model in memory

    def _run_batch(self, lane: _Lane) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or (lane.jobs and self._work))
            if self._is_closed or self._work is None:
                return False
            work, batch = lane.take(self._work)
        start = time.perf_counter()
        results = _results(work, [row for _, row in batch])
        seconds = time.perf_counter() - start
        with self._changed:
            lane.row_seconds, clients = seconds / len(batch), len(lane.jobs)
            self.batches, self.rows = self.batches + 1, self.rows + len(batch)
            for (job, _), result in zip(batch, results, strict=True):
                job.results.append(result)
                if len(job.results) == len(job.rows):
                    with suppress(InvalidStateError):  # its client has gone
                        job.future.set_result(job.results)
            # Busy clients ask again at once. Without a pause they would form two groups, which each pay for a pass.
            if (answered := sum(job.future.done() for job in {job for job, _ in batch})) > 1:
                self._changed.wait_for(
                    lambda: len(lane.jobs) >= clients + answered or lane.waiting() >= BATCH_ROWS,
                    REGROUPING_SHARE * seconds,
                )
        return True

    def _run(self, lane: _Lane) -> None:
        while self._run_batch(lane):  # a call for each batch, so that no variable keeps a replaced model in memory
            pass

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()
