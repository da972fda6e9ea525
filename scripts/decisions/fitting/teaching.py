"""Labels rows with the model's own answers, so that its small, quick part can learn what its reader knows."""

import logging
import random
from collections import Counter
from collections.abc import Sequence

from triptych.decisions.data.rows import Row
from triptych.decisions.measuring.judging import judge
from triptych.errors import UserError
from triptych.mimir.pipeline_mimir import REQUESTS_AT_ONCE, DecisionPipeline

MOST_ROWS = 5000  # the reader takes a quarter of an hour or more for so many, on two cores
AGREEMENT_ROWS = 200
LOW_AGREEMENT = 0.75

logger = logging.getLogger(__name__)


def labelled_by_model(pipeline: DecisionPipeline, rows: Sequence[Row], seed: int) -> list[Row]:
    """Each row's label becomes the model's answer. The classes are then as common as it finds them."""
    if pipeline.learned_row(rows[0].record):
        raise UserError("the model has learned this question already, and rows without labels would undo that")
    if len(rows) > MOST_ROWS and pipeline.model.reader is not None:
        logger.warning("Of the %d rows, %d random ones are read and learned; more add little.", len(rows), MOST_ROWS)
        rows = random.Random(seed).sample(rows, MOST_ROWS)
    for first in range(0, len(rows), REQUESTS_AT_ONCE):
        logger.info("Labelling the rows: %d of %d done.", first, len(rows))
        some = rows[first : first + REQUESTS_AT_ONCE]
        for row, result in zip(some, pipeline.answer([row.prepared for row in some], max_evidence=0)):
            if "error" in result:
                raise UserError(f"{row.where}: {result.get('error')}")
            answer = result["answer"]
            row.label = answer[0] if row.decision["type"] == "rank" and isinstance(answer, list) else answer
    counts = Counter(label for row in rows for label in (row.label if isinstance(row.label, list) else [row.label]))
    logger.info("The commonest labels: %s.", ", ".join(f"{label} {count}" for label, count in counts.most_common(10)))
    return list(rows)


def report_agreement(pipeline: DecisionPipeline, held_out: Sequence[Row]) -> None:
    """Says how often the trained model gives the label that it gave before, on rows that it did not learn."""
    if not held_out:
        return
    share = sum(not item.wrong for item in judge(pipeline, held_out)) / len(held_out)
    logger.info("On %d rows kept back, the trained model repeats %.0f%% of those labels.", len(held_out), 100 * share)
    if share < LOW_AGREEMENT:
        logger.warning("That is low. Either the labels were unsure, or this question needs the reader: `triptych ask`.")
