"""Which rows to label next, from how unsure the model is of each and how alike they are.

The least sure rows alone make a poor batch, because they crowd around the same few boundaries, and one label would have
done for many of them. So a chosen row is taken to *stand for* the rows that are similar to it. The batch is grown one
row at a time, always by the row that stands for the most uncertainty that no earlier one does. This is the greedy
solution of the facility location problem. It also passes over odd rows, which stand for nothing but themselves.
"""

import heapq

import numpy as np

from triptych.mimir.pipeline_answers import Result
from triptych.mimir.processing_requests import Decision

SHORTLIST_FACTOR = 10  # the batch comes from the least sure rows: this many for each one that is wanted
SHORTEST_SHORTLIST = 1000
LEAST_WEIGHT = 1e-6  # so that a model which is sure of everything still gets a varied batch


def uncertainty(decision: Decision, result: Result) -> float:
    """From 0 to 1, where 1 is a tie between the two likeliest answers."""
    if decision.type == "estimate":
        chances = np.array(result["histogram"])
        places = np.linspace(0, 1, len(chances))
        spread = np.sqrt(chances @ (places - chances @ places) ** 2)  # at most a half, for a tie between the two ends
        return float(2 * spread)
    chances = np.array(list(result["probabilities"].values()))
    if decision.type == "multi_choice":
        return float(1 - np.abs(2 * chances - 1).min())
    second, first = np.sort([*chances, result.get("none_probability", 0.0)])[-2:]
    return float(1 - (first - second))


def choose(vectors: np.ndarray, uncertainties: np.ndarray, count: int, copies: np.ndarray | int = 1) -> list[int]:
    """The indices of `count` rows, the most useful first. `vectors` is rows x E, and each row has so many `copies`."""
    # Choosing takes time in the square of the number of rows.
    shortlist = np.argsort(-uncertainties, kind="stable")[: max(SHORTEST_SHORTLIST, SHORTLIST_FACTOR * count)]
    vectors, weights = vectors[shortlist], (uncertainties * copies)[shortlist].clip(min=LEAST_WEIGHT)
    centred = vectors - vectors.mean(0)  # what all rows share says nothing about which are alike
    units = (centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(min=1e-12)).astype(np.float32)
    stood_for = np.zeros(len(units), dtype=np.float32)  # each row's similarity to the nearest chosen one

    def gain(index: int) -> float:
        return float((units @ units[index] - stood_for).clip(min=0) @ weights)

    # A row's gain can only fall as the batch grows. So an old figure is an upper bound, and only the row at the top of
    # the heap needs a fresh one.
    heap = [(-gain(index), index) for index in range(len(units))]
    heapq.heapify(heap)
    chosen: list[int] = []
    while heap and len(chosen) < count:
        _, index = heapq.heappop(heap)
        fresh = (-gain(index), index)
        if heap and fresh > heap[0]:
            heapq.heappush(heap, fresh)
            continue
        chosen.append(index)
        stood_for = np.maximum(stood_for, units @ units[index])
    return shortlist[chosen].tolist()
