"""What the bound on each class costs, and what it saves. Run it on one thread: OMP_NUM_THREADS=1."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from common import arguments, record
from mimir_labels import Figures, Rows, as_table, labels_of, rows_of, trained

from triptych.decisions.data.reading import Roles, read_labelled
from triptych.decisions.measuring.judging import judge
from triptych.decisions.measuring.metrics import breakdown
from triptych.decisions.measuring.task_calibration import calibrate_tasks
from triptych.decisions.serving import load_pipeline
from triptych.decisions.settings import Guarantee, Recipe
from triptych.mimir.pipeline_answers import Scores
from triptych.mimir.processing_mimir import Record
from triptych.options import FILE_DEFAULTS

GUARANTEES = {"overall bound alone": Guarantee(recall=("0",)), "default": Guarantee()}
RARE_INTENTS, RARE_TRAINING_ROWS, CALIBRATION_ROWS, DRAWS = 3, 400, 1000, 10


def compared(name: str, training: Rows, calibration: Rows, test: Rows) -> Figures:
    """Means over draws of the calibration rows. The model is that of `train --quick`."""
    recipe = Recipe(quick=True, reader="none", holdout=0)
    pipeline = load_pipeline(trained(name, as_table(name, training), recipe=recipe)[0], to_calibrate=True)
    pool, tested = (
        read_labelled(as_table(f"{name}-{part}", rows), pipeline.layout, Roles(None), FILE_DEFAULTS)
        for part, rows in (("calibration", calibration), ("test", test))
    )
    records = [row.record for row in (*pool, *tested)]
    scores = dict(zip(map(id, records), pipeline.score(records)))

    def remembered(records: Sequence[Record]) -> list[Scores]:
        return [scores[id(record)] for record in records]

    pipeline.score = remembered  # type: ignore[method-assign]
    figures: Figures = {}
    for title, guarantee in GUARANTEES.items():
        draws: list[dict[str, Any]] = []
        for seed in range(DRAWS):
            calibrate_tasks(pipeline, random.Random(seed).sample(pool, CALIBRATION_ROWS), guarantee, set())
            judged = judge(pipeline, tested)
            decided = [item.wrong for item in judged if item.result["status"] == "decided"]
            lost = {
                own["option"]: own["decided_wrongly"] / own["rows"]
                for own in breakdown(judged)["options"]
                if own["rows"]
            }
            draws.append({
                "accuracy": np.mean([not item.wrong for item in judged]),
                "decided": len(decided) / len(judged),
                "wrong_among_decided": sum(decided) / max(1, len(decided)),
                "worst_class_decided_wrongly": max(lost.values()),
                "classes_over_a_fifth": sum(share > 0.2 for share in lost.values()),
            })  # fmt: skip
        figures[title] = {key: np.mean([draw[key] for draw in draws]) for key in draws[0]}
    return figures


def _shuffled(data: Path, split: str) -> Rows:
    rows = rows_of(data, "banking77", split)
    return random.Random(0).sample(rows, len(rows))


def banking77(data: Path) -> Figures:
    rows, kept = _shuffled(data, "train"), 3 * CALIBRATION_ROWS // 2
    return compared("classes-banking77", rows[kept:], rows[:kept], _shuffled(data, "test"))


def rare_yes(data: Path) -> Figures:
    """Yes stands for three random intents of the 77, which is 4% of the rows."""
    intents = random.Random(0).sample(labels_of(rows_of(data, "banking77", "test")), RARE_INTENTS)
    rows, test = (
        [(text, "yes" if label in intents else "no") for text, label in _shuffled(data, split)]
        for split in ("train", "test")
    )
    calibration = rows[RARE_TRAINING_ROWS:][: 3 * CALIBRATION_ROWS // 2]
    return compared("classes-rare-yes", rows[:RARE_TRAINING_ROWS], calibration, test)


PARTS = {"banking77": banking77, "rare-yes": rare_yes}

if __name__ == "__main__":
    given = arguments(__doc__, list(PARTS))
    for part in given.only:
        record(f"mimir-classes-{part}", PARTS[part](given.data))
