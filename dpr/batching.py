"""Puts rows of like length into one batch. MIMIR's folder and DPR's have this same file."""

from collections.abc import Sequence

LEAST_FILL = 0.8  # a row that is shorter than this share of its batch's width would be mostly padding


def batches_by_length(lengths: Sequence[int], budget: int) -> list[list[int]]:
    """The rows' indices, longest row first, in batches of one row or of at most `budget` tokens once padded."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        width = lengths[batches[-1][0]] if batches else 0
        padded = width * (len(batches[-1]) + 1) if batches else budget + 1
        # A much shorter row starts a new batch too, unless this one is still small.
        if padded > budget or (lengths[index] < LEAST_FILL * width and padded > budget / 4):
            batches.append([])
        batches[-1].append(index)
    return batches
