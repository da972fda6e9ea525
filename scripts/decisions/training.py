"""Trains MIMIR on a labelled file, calibrates it on rows kept back, and saves a complete repository."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from transformers import set_seed

from triptych.decisions import holdout
from triptych.decisions.calibration import calibrate_examples, describe
from triptych.decisions.evaluation import judge, report
from triptych.decisions.examples import Example, read_examples, read_training_examples
from triptych.decisions.guarantees import rows_needed
from triptych.decisions.kind import MIMIR
from triptych.decisions.option_memory import OptionMemory
from triptych.decisions.presets import build
from triptych.decisions.settings import (
    GUARANTEE_DEFAULTS,
    RECIPE_DEFAULTS,
    TABLE_DEFAULTS,
    Guarantee,
    Recipe,
    TableTask,
)
from triptych.errors import UserError
from triptych.files.tables import is_table
from triptych.files.text import PathLike
from triptych.files.writing import replacing_file
from triptych.hub import checkpoints
from triptych.hub.cards import as_text, data_name
from triptych.hub.checkpoints import Checkpoint
from triptych.mimir.pipeline_mimir import DecisionPipeline
from triptych.mimir.processing_mimir import MimirProcessor
from triptych.mimir.records import collate_labels, typed_columns
from triptych.mimir.typed_values import DATE, days_since_1970
from triptych.options import FILE_DEFAULTS, RUN_DEFAULTS, FileOptions, RunOptions
from triptych.trainer.batch_order import batch_indices, planned_steps, rank
from triptych.trainer.clocked_trainer import ClockedTrainer, adamw
from triptych.trainer.ending import Measurement, finish_run
from triptych.trainer.workspace import Workspace

COMMAND = "mimir train"
BATCH_SIZE = 32
SMALL_FILE = 4000  # rows; below this, batches are half the size
HEAD_LEARNING_RATE = 1e-3
WEIGHT_DECAY = 0.01
EPOCHS = 4
FEWEST_STEPS = 600  # a new head needs about this many,
STEPS_BY_ROOT_OF_ROWS = 15  # unless the file is so small that it would only be learned by heart
VALUE_SMOOTHING = 0.03  # of an estimate's range: neighbouring bins learn from each other's labels
GUIDANCE_WEIGHT = 3.0
CARD_METRICS = (
    "accuracy",
    "macro_f1",
    "micro_f1",
    "mae",
    "spearman",
    "mrr",
    "ndcg",
)  # no recalibration moves these far

logger = logging.getLogger(__name__)


class DecisionTrainer(ClockedTrainer):
    def __init__(
        self,
        model: Any,
        processor: MimirProcessor,
        examples: Sequence[Example],
        recipe: Recipe,
        run: RunOptions,
        workspace: Workspace,
    ) -> None:
        self.examples, self.recipe = examples, recipe
        self.options = OptionMemory(model, processor, [example.record for example in examples])
        self.batch_size = min(run.batch_size or BATCH_SIZE // (1 + (len(examples) < SMALL_FILE)), len(examples))
        fewest_steps = min(FEWEST_STEPS, STEPS_BY_ROOT_OF_ROWS * len(examples) ** 0.5)
        epochs = max(EPOCHS, fewest_steps * self.batch_size / len(examples))
        identity = [model.config.to_diff_dict(), asdict(recipe), [(e.digest, e.label) for e in examples]]
        super().__init__(model, run, workspace, planned_steps(run, len(examples), self.batch_size, epochs), identity)

    def create_optimizer(self, *_: Any, **__: Any) -> Any:
        head = (self.model.head.parameters(), self.run.learning_rate or HEAD_LEARNING_RATE)
        self.optimizer = adamw(
            [head, (self.model.encoder.parameters(), self.recipe.encoder_learning_rate)], WEIGHT_DECAY
        )
        return self.optimizer

    def next_batch(self) -> dict[str, Any]:
        chosen = [
            self.examples[i] for i in batch_indices(len(self.examples), self.batch_size, self.run.seed, self.clock.step)
        ]
        records = [example.record for example in chosen]
        labels = collate_labels(records, [example.label for example in chosen])
        with self.autocast():
            inputs = self.options.collate(records, self.clock.step)
        return inputs | labels | {"value_smoothing": VALUE_SMOOTHING, "guidance_weight": GUIDANCE_WEIGHT}

    def save_own_state(self, folder: Path) -> None:
        save_file({"vectors": self.options.vectors}, folder / f"options-{rank()}.safetensors")

    def load_own_state(self, folder: Path) -> None:
        self.options.vectors = load_file(folder / f"options-{rank()}.safetensors")["vectors"]


def _starting_point(encoder: str | None, start: PathLike | None, recipe: Recipe) -> Checkpoint:
    overrides: dict[str, Any] = {} if recipe.typed_values else {"use_typed_values": False}
    if recipe.trained_layers:
        overrides["trained_layers"] = recipe.trained_layers
    if start is None:
        return build(recipe.preset or "small", encoder, **overrides)
    if encoder is not None or recipe.preset is not None:
        raise UserError("--from continues a model as it is, so it goes with neither --encoder nor --preset")
    return checkpoints.load(MIMIR, start, to_train=True, **overrides)


def _fit_edges(model: Any, examples: Sequence[Example]) -> None:
    typed_values = model.head.typed_values
    if typed_values.output.weight.any():  # trained weights depend on the edges that they were trained with
        return
    kind, number, year, month, day, _ = typed_columns([placed.value for e in examples for placed in e.record.values])
    typed_values.fit_edges(number[kind != DATE], days_since_1970(year, month, day)[kind == DATE])


def train(
    data: PathLike,
    out: PathLike,
    *,
    encoder: str | None = None,
    start: PathLike | None = None,
    eval_data: PathLike | None = None,
    task: str | None = None,
    table: TableTask = TABLE_DEFAULTS,
    recipe: Recipe = RECIPE_DEFAULTS,
    guarantee: Guarantee = GUARANTEE_DEFAULTS,
    run: RunOptions = RUN_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> dict[str, Any]:
    """Returns the metrics on `eval_data`, or else on the held-out rows; under torchrun, in the first process only."""
    with Workspace(out, COMMAND, run) as workspace:
        set_seed(run.seed)
        model, tokenizer, provenance = _starting_point(encoder, start, recipe)
        processor = MimirProcessor(tokenizer, model.config)
        examples, tasks = read_training_examples(data, processor, task, table, files, recipe.group, recipe.time)
        model.config.tasks = {
            name: {k: v for k, v in saved.items() if k != "calibration"} for name, saved in tasks.items()
        }
        eval_task = task or (examples[0].task if is_table(data) else None)
        eval_examples = read_examples(eval_data, processor, eval_task, files) if eval_data else []

        trained_rows = (holdout.read_trained_rows(Path(start)) if start else None) or set()
        needed = rows_needed(guarantee.risk, guarantee.coverage)
        training, held_out = holdout.split(examples, recipe.holdout, needed, run.seed, trained_rows)
        logger.info("Training on %d rows, with %d kept back for calibration.", len(training), len(held_out))
        if nulls := sum(example.label is None for example in examples):
            logger.info('%d rows have no label, and teach "none applies".', nulls)
        if cut := sum(bool(example.record.question_tokens_cut) for example in examples):
            logger.warning("%d questions are cut to question_cap, %d tokens.", cut, processor.question_cap)

        _fit_edges(model, training)
        model.freeze_lower_layers()
        trainer = DecisionTrainer(model, processor, training, recipe, run, workspace)
        trainer.fit()
        if rank() > 0:
            return {}

        trained_rows |= {example.digest for example in training}

        def calibrate_and_measure() -> Measurement[dict[str, Any]]:
            pipeline = DecisionPipeline(model, tokenizer, device=model.device)
            metrics = report(judge(pipeline, held_out)) if held_out and not eval_examples else {}
            fitted, refusals = calibrate_examples(
                pipeline, [e for e in held_out if e.digest not in trained_rows], guarantee
            )
            with replacing_file(workspace.out / "config.json") as draft:
                model.config.to_json_file(draft)
            for line in (*(describe(*item) for item in fitted.items()), *(f"Note: {refusal}." for refusal in refusals)):
                logger.info("%s", line)
            if eval_examples:
                metrics = report(judge(pipeline, eval_examples))
            measured_on = data_name(eval_data) if eval_data else f"held-out rows of {data_name(data)}"
            return Measurement(metrics, {name: metrics.get(name) for name in CARD_METRICS}, measured_on)

        description = (
            f"Trained on {len(training):,} rows of {as_text(data_name(data))}: {trainer.summary()}. "
            f"Saved tasks: {as_text(', '.join(tasks))}."
        )
        checkpoint = Checkpoint(model, tokenizer, provenance)
        add_files = partial(holdout.write_trained_rows, digests=trained_rows)
        return finish_run(workspace, MIMIR, checkpoint, description, calibrate_and_measure, add_files) or {}
