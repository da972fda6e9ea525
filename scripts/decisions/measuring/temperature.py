"""Fits the one number that makes a model's probabilities honest: its logits are divided by it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch.nn.utils.rnn import pad_sequence

from triptych.decisions.data.rows import Row
from triptych.decisions.measuring.judging import as_number
from triptych.mimir.configuration_mimir import DECISION_TYPES
from triptych.mimir.modeling_mimir import negative_log_likelihood
from triptych.mimir.pipeline_answers import Scores, tempered
from triptych.mimir.processing_mimir import collate_labels

LOG_TEMPERATURE_BOUNDS = (math.log(0.25), math.log(20))  # without a floor, faultless rows would drive it to zero
BIAS_BOUNDS = (-10, 10)


class Temperature(NamedTuple):
    value: float
    bias: float  # only a multi_choice has one
    loss: float  # the labels' mean negative log-likelihood under the two


def label_in_range(row: Row) -> object:
    decision = row.record.decision
    return min(max(as_number(row.label), decision.low), decision.high) if decision.type == "estimate" else row.label


def fit_temperature(rows: Sequence[Row], scores: Sequence[Scores]) -> Temperature:
    """That under which the labels of one task's rows are most likely."""
    records = [row.record for row in rows]
    decision = records[0].decision
    labels = collate_labels(records, list(map(label_in_range, rows)))
    options = labels["option_labels"].shape[1]
    present = torch.arange(options) < torch.tensor([len(record.candidates) for record in records])[:, None]
    types = torch.tensor([DECISION_TYPES.index(record.decision.network_type) for record in records])
    columns = dict(zip(Scores._fields, zip(*scores)))
    outputs = {name: torch.stack(columns[name]) for name in ("abstain", "ordinal_score", "histogram_logits")}
    outputs |= {name: pad_sequence(list(columns[name]), batch_first=True) for name in ("utilities", "thresholds")}
    if decision.type == "estimate":
        outputs["utilities"] = torch.zeros(len(records), 1)
    one_step = {name: tensor[None] for name, tensor in outputs.items()}
    targets = labels["option_labels"], labels["value_labels"]

    def loss(parameters: np.ndarray) -> float:
        scaled = tempered(one_step, math.exp(parameters[0]), parameters[1])
        return negative_log_likelihood(scaled, types, present, *targets).mean().item()

    bounds = [LOG_TEMPERATURE_BOUNDS, BIAS_BOUNDS if decision.type == "multi_choice" else (0, 0)]
    best = minimize(loss, np.zeros(2), bounds=bounds)
    return Temperature(math.exp(best.x[0]), float(best.x[1]), float(best.fun))
