"""A bounded queue in front of one model, and the thread that works it off in batches."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from triptych.server.refusals import overloaded

BATCH_ROWS = 64
BATCH_SECONDS = 1.0  # a slow model takes fewer rows, so that it soon sees who has come and who has gone
BATCH_BYTES = 2**18
LONGEST_RETRY = 10
REGROUPING_SHARE = 0.05  # of a batch's time: how long its clients have to send their next requests

# Gives each row's result, or the exception that refuses it.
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


def _results(work: Work, rows: Sequence[object]) -> Sequence[object]:
    """If a batch fails, each row is tried alone, so that only the row at fault gets the error."""
    try:
        return work(rows)
    except Exception as error:
        return [error] if len(rows) == 1 else [_results(work, [row])[0] for row in rows]


class Batcher:
    """A batch is whatever has come while the last one ran, so a lone request never waits for company.

    Requests take turns, row by row, so a long list does not hold up a short one. `work` may be replaced at any time.
    Until it is first set, requests wait.
    """

    def __init__(self, most_waiting: int) -> None:
        self.most_waiting = most_waiting
        self.batches = self.rows = 0  # done so far
        self._work: Work | None = None
        self._jobs: deque[_Job] = deque()
        self._row_seconds = 0.0
        self._changed, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def use(self, work: Work) -> None:
        with self._changed:
            self._work = work
            self._changed.notify()

    def waiting(self) -> int:
        """A long list counts as one batch of rows, since that is about as long as it keeps others waiting."""
        with self._changed:
            return sum(min(len(job.rows) - job.taken, BATCH_ROWS) for job in self._jobs)

    def submit(self, rows: Sequence[object], size: int) -> Future[list[Any]]:
        """`size` is that of the rows together, in bytes. Cancelling the future drops the rows that are not begun."""
        job = _Job(rows, size / max(len(rows), 1))
        if not rows:
            job.future.set_result([])
            return job.future
        with self._changed:
            if (waiting := self.waiting()) >= self.most_waiting:
                raise overloaded(min(math.floor(waiting * self._row_seconds) + 1, LONGEST_RETRY))
            self._jobs.append(job)
            self._changed.notify()
        job.future.add_done_callback(lambda _: self._drop(job))
        return job.future

    def _drop(self, job: _Job) -> None:
        with self._changed:
            if job.taken < len(job.rows):
                self._jobs.remove(job)
            job.work = None  # a job and its future refer to each other, and would keep a replaced model in memory

    def _take(self, latest: Work) -> tuple[Work, list[tuple[_Job, object]]]:
        work, batch, size = self._jobs[0].work or latest, list[tuple[_Job, object]](), 0.0
        most = min(BATCH_ROWS, BATCH_SECONDS / self._row_seconds) if self._row_seconds else 1
        while self._jobs and ((job := self._jobs[0]).work or latest) is work:
            if batch and (len(batch) >= most or size + job.row_bytes > BATCH_BYTES):
                break
            batch.append((job, job.rows[job.taken]))
            job.work, job.taken, size = work, job.taken + 1, size + job.row_bytes
            self._jobs.popleft()
            if job.taken < len(job.rows):
                self._jobs.append(job)
        return work, batch

    def _run_batch(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or (self._jobs and self._work))
            if self._is_closed or self._work is None:
                return False
            work, batch = self._take(self._work)
        start = time.perf_counter()
        results = _results(work, [row for _, row in batch])
        self._row_seconds = (time.perf_counter() - start) / len(batch)
        self.batches, self.rows = self.batches + 1, self.rows + len(batch)
        still_waiting = len(self._jobs)
        for (job, _), result in zip(batch, results, strict=True):
            job.results.append(result)
            if len(job.results) == len(job.rows):
                with suppress(InvalidStateError):  # its client has gone
                    job.future.set_result(job.results)
        if (answered := sum(job.future.done() for job in {job for job, _ in batch})) > 1:
            self._regroup(still_waiting + answered, REGROUPING_SHARE * self._row_seconds * len(batch))
        return True

    def _regroup(self, clients: int, seconds: float) -> None:
        """Busy clients ask again at once. Without a pause they would form two groups, which each pay for a pass."""
        with self._changed:
            self._changed.wait_for(lambda: len(self._jobs) >= clients or self.waiting() >= BATCH_ROWS, seconds)

    def _run(self) -> None:
        while self._run_batch():  # a call for each batch, so that no variable keeps a replaced model in memory
            pass

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()
