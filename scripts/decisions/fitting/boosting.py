"""Gradient boosting for a table: trees that correct the linear fit, for as long as that helps on rows left out.

Each fold grows trees of its own, from a linear fit that leaves its rows out, and the model keeps the mean of them all.
The gradients come from the linear fit's own loss, so every type of decision is boosted in the same way.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from sklearn.tree import DecisionTreeRegressor

from triptych.decisions.fitting.linear_fit import Problem, Setting
from triptych.mimir.extra_match import TREE_DEPTH

FOLDS = 5
MOST_ROUNDS, PATIENCE = 400, 20
STEP = 0.12
LEAST_CURVATURE = 0.01  # keeps a leaf of sure rows from taking a huge step
MOST_ROWS_A_TREE = 4000
TREE = {"max_depth": TREE_DEPTH, "max_leaf_nodes": 6, "min_samples_leaf": 15}


def add_trees(problem: Problem, setting: Setting) -> float:
    """Stores the trees in the match path, and returns the loss on rows left out."""
    features, rows, random = problem.features(setting), problem.rows, np.random.RandomState(0)
    columns, fold_of = rows.columns.numpy(), random.permutation(len(features)) % FOLDS
    fitted = [np.flatnonzero(fold_of != fold) for fold in range(FOLDS)]
    starts = [problem.solve(features[part], rows.take(torch.from_numpy(part)), setting.penalty) for part in fitted]
    # FOLDS x R x (1 + K): the task's score and the options' utilities. The folds take each step together.
    scores = torch.stack([problem.scores(start, features, rows) for start in starts]).requires_grad_()
    every_fold, trees, history = rows.take(torch.arange(len(features)).repeat(FOLDS)), [], list[float]()
    while len(history) < min(MOST_ROUNDS, int(np.argmin([*history, np.inf])) + PATIENCE):
        with torch.enable_grad():
            losses = problem.losses(scores.flatten(0, 1), every_fold).view(FOLDS, -1)
            descent = -torch.autograd.grad(losses.sum(), scores)[0].numpy()
        history.append(float(losses[fold_of, np.arange(len(features))].mean()))
        descent[..., 0] *= problem.kind not in ("multilabel", "ordinal")  # there it only repeats the options' scores
        # A logistic loss has the curvature p (1 - p), and the size of its gradient is one of the two.
        curvature = (abs(descent) * (1 - abs(descent))).max(-1) * 2 + LEAST_CURVATURE
        curvature[:] = 2 if problem.kind == "continuous" else curvature
        for fold, part in enumerate(fitted):
            part = random.permutation(part)[: min(MOST_ROWS_A_TREE, int(0.8 * len(part)))]
            steps, tree = STEP * descent[fold, part] / curvature[fold, part, None], DecisionTreeRegressor(**TREE)
            tree.set_params(random_state=random).fit(columns[part], steps, curvature[fold, part], check_input=False)
            scores[fold] += torch.from_numpy(tree.predict(columns, check_input=False))
            trees.append(tree.tree_)

    if kept := trees[: FOLDS * np.argmin(history)]:
        _store(problem, kept)
    return min(history)


def _store(problem: Problem, trees: Sequence[Any]) -> None:
    """In scikit-learn's trees, a leaf has a negative feature and children."""
    roots, links = np.cumsum([0, *(tree.node_count for tree in trees)]), []
    for root, tree in zip(roots, trees):
        children = np.where(tree.feature < 0, np.arange(tree.node_count), [tree.children_left, tree.children_right])
        links.append(np.column_stack([tree.feature.clip(min=0), root + children.T]))
    cuts, values = (np.concatenate([getattr(tree, name) for tree in trees]) for name in ("threshold", "value"))
    scores = np.zeros((len(cuts), len(problem.match.option_keys)), np.float32)
    scores[:, problem.options[problem.rows.options[0]].numpy()] = values[:, 1:, 0] / FOLDS
    scores[:, 0] = values[:, 0, 0] / FOLDS
    tables = roots[:-1], np.concatenate(links), cuts.astype(np.float32), scores
    problem.match.add_trees(problem.task, *map(torch.from_numpy, tables))
