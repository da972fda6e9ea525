"""Tunes the network by gradient: the head, and the encoder's top layers."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from triptych.decisions.data.labels import unknown_names
from triptych.decisions.data.rows import Row
from triptych.decisions.measuring.temperature import label_in_range
from triptych.decisions.settings import Recipe
from triptych.hub.checkpoints import load_strictly, read_tensors
from triptych.mimir.modeling_mimir import MimirModel
from triptych.mimir.processing_mimir import MimirProcessor, Record, collate_labels
from triptych.options import RunOptions
from triptych.trainer.batch_order import batch_indices, planned_steps, rank
from triptych.trainer.clocked_trainer import Batch, ClockedTrainer, adamw
from triptych.trainer.workspace import Workspace

BATCH_SIZE = 32
SMALL_FILE = 4000  # rows; below this, batches are half the size
HEAD_LEARNING_RATE = 1e-3
WEIGHT_DECAY = 0.01
EPOCHS = 4
# A small file gets more epochs, up to the steps that a new head needs. A very small one would only be learned by heart,
# so the steps are also limited to a multiple of the square root of its rows.
FEWEST_STEPS = 600
STEPS_BY_ROOT_OF_ROWS = 15
# A model with the match path starts from a fit, and needs fewer epochs. Without its head, a small file gets more of
# them, up to the most, until this many rows have been seen.
MATCH_EPOCHS, MOST_MATCH_EPOCHS, MATCH_ROWS_SEEN = 3, 8, 6400
TOKEN_DROPOUT = 0.12  # without the head, each context loses this share of its tokens, so that no one word decides
VALUE_SMOOTHING = 0.03  # of an estimate's range: neighbouring bins learn from each other's labels
GUIDANCE_WEIGHT = 3.0
EVAL_BATCHES = 3


def _with_tokens_dropped(record: Record, random: np.random.Generator) -> Record:
    """For a record with one chunk and no typed values. The question and the special tokens stay."""
    chunk, start = record.chunks[0], record.question_length + 2
    kept = [token for token in chunk[start:-1] if random.random() >= TOKEN_DROPOUT]
    return replace(record, chunks=[(*chunk[:start], *kept, chunk[-1])]) if kept else record


class DecisionTrainer(ClockedTrainer):
    def __init__(
        self,
        model: MimirModel,
        processor: MimirProcessor,
        rows: Sequence[Row],
        recipe: Recipe,
        run: RunOptions,
        workspace: Workspace,
        identity: object,
        with_head: bool,
    ) -> None:
        model.freeze_lower_layers()
        self.processor, self.rows, self.recipe, self.with_head = processor, rows, recipe, with_head
        default_batch_size = BATCH_SIZE // 2 if len(rows) < SMALL_FILE else BATCH_SIZE
        self.batch_size = min(run.batch_size or default_batch_size, len(rows))
        fewest_steps = min(FEWEST_STEPS, STEPS_BY_ROOT_OF_ROWS * len(rows) ** 0.5)
        epochs = max(EPOCHS if model.match is None else MATCH_EPOCHS, fewest_steps * self.batch_size / len(rows))
        if not with_head:
            epochs = min(MOST_MATCH_EPOCHS, max(MATCH_EPOCHS, MATCH_ROWS_SEEN / len(rows)))
        steps = planned_steps(run, len(rows), self.batch_size, epochs)
        super().__init__(model, run, workspace, steps, identity)

    def measure_on(self, rows: Sequence[Row]) -> None:
        """A sample of these rows gives the curve its eval loss."""
        rows = [row for row in rows if not unknown_names(row.record.decision, row.label)]
        order = np.random.default_rng(self.run.seed).permutation(len(rows))[: EVAL_BATCHES * self.batch_size]
        batches = (order[first : first + self.batch_size] for first in range(0, len(order), self.batch_size))
        self.eval_batches = [self._batch([rows[index] for index in batch]) for batch in batches]

    def _batch(self, rows: Sequence[Row], dropout: np.random.Generator | None = None) -> Batch:
        records = [_with_tokens_dropped(row.record, dropout) if dropout else row.record for row in rows]
        labels = collate_labels(records, list(map(label_in_range, rows)))
        return self.processor.collate(records)._asdict() | labels | {"with_head": self.with_head}

    def create_optimizer(self, *_: object, **__: object) -> torch.optim.Optimizer:
        head = (self.model.head.parameters(), self.run.learning_rate or HEAD_LEARNING_RATE)
        encoder = (self.model.encoder.parameters(), self.recipe.encoder_learning_rate)
        self.optimizer = adamw([head, encoder], WEIGHT_DECAY)
        return self.optimizer

    def next_batch(self) -> Batch:
        chosen = [self.rows[i] for i in batch_indices(len(self.rows), self.batch_size, self.run.seed, self.clock.step)]
        dropout = None if self.with_head else np.random.default_rng([self.run.seed, self.clock.step, rank()])
        return self._batch(chosen, dropout) | {"value_smoothing": VALUE_SMOOTHING, "guidance_weight": GUIDANCE_WEIGHT}

    def _load_from_checkpoint(self, checkpoint: str, model: torch.nn.Module | None = None) -> None:
        """Tuning never changes the match path's tables, so an inherited run keeps today's. Their sizes may differ."""
        if self.resumes_state or self.model.match is None:
            return super()._load_from_checkpoint(checkpoint, model)
        stored = read_tensors(Path(checkpoint, "model.safetensors"))
        return load_strictly(self.model, stored | self.model.match.state_dict(prefix="match."), checkpoint)
