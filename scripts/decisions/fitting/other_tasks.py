"""Keeps the calibrations of the tasks that a training run leaves as they were."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from triptych.decisions.data.rows import Row, by_task
from triptych.decisions.data.stand_ins import stand_in_request
from triptych.mimir.pipeline_answers import READOUTS
from triptych.mimir.pipeline_mimir import DecisionPipeline
from triptych.mimir.processing_requests import resolve_request

logger = logging.getLogger(__name__)


def _probed(pipeline: DecisionPipeline, name: str, rows: Sequence[Row]) -> Tensor:
    """The task's scores for a stand-in request. A fit to its weights, or a tuned encoder, changes them.

    So does a new column that the task's own requests fill. Only a table's task says which those are. Any other is
    therefore also asked about the new row with the most numbers.
    """
    request = resolve_request(stand_in_request(pipeline.tasks[name]), pipeline.tasks, name)
    contexts = [request.context]
    if "columns" not in pipeline.tasks[name]:
        contexts.append(max(rows, key=lambda row: len(row.record.values)).context)
    scores = pipeline.score([pipeline.layout.record(context, request.decision, name) for context in contexts])
    return torch.cat([getattr(own, readout).flatten() for own in scores for readout in READOUTS])


@contextmanager
def keeping_unchanged_calibrations(pipeline: DecisionPipeline, rows: Sequence[Row]) -> Iterator[None]:
    """The block trains on `rows`. A calibration names the weights that it holds for, so a kept one gets the new."""
    calibrations = {name: task.pop("calibration") for name, task in pipeline.tasks.items() if "calibration" in task}
    before = {name: _probed(pipeline, name, rows) for name in calibrations.keys() - by_task(rows).keys()}
    old_weights = pipeline.conditions()["weights"] if before else None
    yield
    for name, scores in before.items():
        fitted_on = calibrations[name]["fitted_on"]
        if fitted_on["weights"] == old_weights and torch.allclose(_probed(pipeline, name, rows), scores, 1e-4, 1e-4):
            fitted_on["weights"] = pipeline.conditions()["weights"]
            pipeline.tasks[name]["calibration"] = calibrations[name]
        else:
            logger.warning("The task %r may now answer differently, so it must be calibrated again.", name)
