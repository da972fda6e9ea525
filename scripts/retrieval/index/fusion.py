"""Joins the vectors' scores and the keywords' into the score of a hybrid search.

The constants were chosen on SciFact's train queries, CoSQA's dev queries and XQuAD. No fixed weight suits all three:
keywords add 0.03 to SciFact at a weight of 0.3, and at every weight they take from CoSQA, whose questions are a few
common words.
"""

import numpy as np

from triptych.retrieval.index.encoders import Scale
from triptych.retrieval.index.keywords import Matches

FUSION_DEPTH = 100  # how many passages the vectors propose, and how many the keywords do
RIVAL = 10  # the best keyword match is compared with the one at this rank
KEYWORD_ODDS = 2.0  # on full evidence, keywords count this many times as much as the vectors
CENTRING = 0.4  # with no evidence, this share of a passage's score for the index's mean vector is taken off its score
# No passage has most of a long question's words, so it gives little evidence, though its keywords are worth much. These
# odds are added as a question grows from the first number of terms to the second.
LONG_ODDS, LONG_QUESTION = 0.75, (5, 7)
WEAK = 0.95  # a hit of less strength is marked


def evidence(matches: Matches) -> float:
    """From 0 to 1: how far the best keyword match stands out, and how much of the question it has."""
    if not matches.scores.any():
        return 0.0
    rival = np.sort(matches.scores)[-RIVAL] if len(matches.scores) >= RIVAL else 0.0
    best = matches.scores.argmax()
    return float((1 - rival / matches.scores[best]) ** 2 * matches.coverage[best])


def by_keywords(matches: Matches, weight: float) -> np.ndarray:
    """A passage that has all of the question in whole identifiers gains 1, which no other can make up for."""
    return weight * matches.scores / (matches.scores.max(initial=0) or 1) + matches.identifiers**2


def fuse(vector_scores: np.ndarray, vector_rows: np.ndarray, matches: Matches, weight: float) -> np.ndarray:
    """A score for each of `matches`, whose rows include `vector_rows`. `weight` is the keywords' share.

    Each side's scores are scaled so that its best passage has 1, since neither has a scale that holds across models and
    questions.
    """
    best, last = vector_scores.max(), vector_scores[:FUSION_DEPTH].min()
    by_vector = np.zeros(len(matches.rows), np.float32)
    scaled = ((vector_scores - last) / (best - last)).clip(0) if best > last else vector_scores == best
    by_vector[np.searchsorted(matches.rows, vector_rows)] = scaled
    return (1 - weight) * by_vector + by_keywords(matches, weight)


def fuse_by_evidence(
    vector_scores: np.ndarray, vector_rows: np.ndarray, matches: Matches, typicality: np.ndarray | float, terms: int
) -> np.ndarray:
    """`typicality` is each of `vector_rows`' score for the mean vector.

    A vague question lies near that mean, and would find the passages that are a little like everything.
    """
    found = evidence(matches)
    odds = KEYWORD_ODDS * found + float(np.interp(terms, LONG_QUESTION, (0, LONG_ODDS)))
    return fuse(vector_scores - CENTRING * (1 - found) * typicality, vector_rows, matches, odds / (1 + odds))


def strengths(vector_scores: np.ndarray, scale: Scale, coverage: np.ndarray) -> np.ndarray:
    """How much each passage has to do with the question. `coverage` is its share of the question's words.

    It is 1 for a score as high as an answer's usually is, or for having all the words. A few words count for little.
    """
    closeness = (vector_scores - scale.unrelated) / max(scale.related - scale.unrelated, 1e-6)
    return closeness.clip(0) + coverage**2
