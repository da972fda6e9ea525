import threading

import pytest

from triptych.server.batching import BATCH_BYTES, Batcher
from triptych.server.refusals import Refusal
from triptych.server.work import questions_in


@pytest.fixture
def batcher():
    batcher = Batcher(most_waiting=100)
    yield batcher
    batcher.close()


def noting(batches):
    return lambda rows: batches.append(list(rows)) or [1 / row for row in rows]


def test_requests_take_turns_and_one_rows_fault_is_its_own(batcher):
    batches = []
    long, bad, gone, short = (batcher.submit(rows, 1) for rows in ([1, 2, 4], [0], [8], [5]))
    gone.cancel()
    batcher.use(noting(batches))
    assert (long.result(9), short.result(9)) == ([1, 0.5, 0.25], [0.2])
    assert isinstance(bad.result(9)[0], ZeroDivisionError)
    assert batches[:2] == [[1], [0, 5, 2, 4]]  # the first row shows how fast the model is


def test_the_rest_of_a_batch_that_fails_still_shares_passes(batcher):
    batches, future = [], batcher.submit([1, 0, *[1] * 31], 1)
    batcher.use(noting(batches))
    assert future.result(9)[2:] == [1] * 31
    assert [len(rows) for rows in batches[1:] if 0 not in rows] == [1, 2, 4, 8, 16]


def test_a_short_request_does_not_wait_for_long_ones(batcher):
    may_end = threading.Event()
    batcher.use(lambda rows: ["long" not in rows or may_end.wait(9)] * len(rows))
    many_questions = questions_in({"decision": {"type": "multi_choice", "options": list("abcdefgh")}})
    long = [batcher.submit(["long"], size) for size in [200_000] * 9 + [5000, 300 * many_questions]]
    try:
        assert batcher.submit(["short"], 300).result(5) and batcher.submit(["ticket"], 1500).result(5)
        assert not any(future.done() for future in long)
    finally:
        may_end.set()
    assert all(future.result(9) == [True] for future in long)


def test_large_rows_make_small_batches(batcher):
    batches, future = [], batcher.submit([1] * 5, BATCH_BYTES * 5 // 2)
    batcher.use(noting(batches))
    future.result(9)
    assert list(map(len, batches)) == [1, 2, 2]


def test_a_request_is_finished_by_the_model_that_began_it(batcher):
    first, second = batcher.submit("abc", 1), batcher.submit("de", 1)
    batcher.use(lambda rows: batcher.use(lambda rows: ["new"] * len(rows)) or ["old"] * len(rows))
    assert (first.result(9), second.result(9)) == (["old"] * 3, ["new"] * 2)


def test_one_long_list_does_not_fill_the_queue_but_two_do(batcher):
    batcher.submit([1] * 1000, 1)
    batcher.submit([1] * 1000, 1)
    with pytest.raises(Refusal) as refusal:
        batcher.submit([1], 1)
    assert refusal.value.status == 429
