"""Trains MIMIR on a labelled file, calibrates it on rows kept back, and saves a complete repository."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import set_seed

from triptych.decisions import holdout
from triptych.decisions.calibration import calibrate_examples, describe
from triptych.decisions.evaluation import Metrics, judge, report
from triptych.decisions.examples import Example, answerable, read_examples
from triptych.decisions.guarantees import rows_needed
from triptych.decisions.kind import MIMIR
from triptych.decisions.match_training import MatchTraining
from triptych.decisions.option_memory import OptionMemory
from triptych.decisions.presets import build
from triptych.decisions.saved_folder import store_tasks
from triptych.decisions.settings import (
    GUARANTEE_DEFAULTS,
    RECIPE_DEFAULTS,
    TABLE_DEFAULTS,
    Guarantee,
    Recipe,
    TableTask,
)
from triptych.decisions.task_card import purpose_of
from triptych.decisions.training_data import TrainingFile, read_unlabelled, warn_of_oddities, warn_of_unused_options
from triptych.errors import UserError, checking
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.hub.cards import as_text, data_name
from triptych.hub.checkpoints import Checkpoint
from triptych.mimir.modeling_mimir import MimirModel
from triptych.mimir.pipeline_mimir import DEPENDENT_ROWS, DecisionPipeline
from triptych.mimir.processing_mimir import MimirProcessor
from triptych.mimir.records import Record, collate_labels, typed_columns
from triptych.mimir.typed_values import DATE, days_since_1970
from triptych.options import FILE_DEFAULTS, RUN_DEFAULTS, FileOptions, RunOptions
from triptych.trainer.batch_order import batch_indices, planned_steps, rank
from triptych.trainer.clocked_trainer import Batch, ClockedTrainer, adamw
from triptych.trainer.ending import Measurement, finish_run
from triptych.trainer.workspace import Workspace

COMMAND = "mimir train"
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
# The card shows only figures that a later calibration hardly changes.
CARD_METRICS = ("rows", "accuracy", "macro_f1", "micro_f1", "mae", "spearman", "mrr", "ndcg")

logger = logging.getLogger(__name__)


def _identity(model: MimirModel, recipe: Recipe, examples: Sequence[Example]) -> list[object]:
    """What a rerun must have in common with an unfinished run to resume it."""
    settings = {name: value for name, value in asdict(recipe).items() if name != "quick" or value}  # it is newer
    return [model.config.to_diff_dict(), settings, [(example.digest, example.label) for example in examples]]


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
        examples: Sequence[Example],
        recipe: Recipe,
        run: RunOptions,
        workspace: Workspace,
        with_head: bool = True,
    ) -> None:
        self.examples, self.recipe, self.with_head = examples, recipe, with_head
        self.options = OptionMemory(model, processor, [example.record for example in examples])
        default_batch_size = BATCH_SIZE // 2 if len(examples) < SMALL_FILE else BATCH_SIZE
        self.batch_size = min(run.batch_size or default_batch_size, len(examples))
        fewest_steps = min(FEWEST_STEPS, STEPS_BY_ROOT_OF_ROWS * len(examples) ** 0.5)
        epochs = max(EPOCHS if model.match is None else MATCH_EPOCHS, fewest_steps * self.batch_size / len(examples))
        if not with_head:
            epochs = min(MOST_MATCH_EPOCHS, max(MATCH_EPOCHS, MATCH_ROWS_SEEN / len(examples)))
        steps = planned_steps(run, len(examples), self.batch_size, epochs)
        super().__init__(model, run, workspace, steps, _identity(model, recipe, examples))

    def create_optimizer(self, *_: object, **__: object) -> torch.optim.Optimizer:
        head = (self.model.head.parameters(), self.run.learning_rate or HEAD_LEARNING_RATE)
        self.optimizer = adamw(
            [head, (self.model.encoder.parameters(), self.recipe.encoder_learning_rate)], WEIGHT_DECAY
        )
        return self.optimizer

    def next_batch(self) -> Batch:
        chosen = [
            self.examples[i] for i in batch_indices(len(self.examples), self.batch_size, self.run.seed, self.clock.step)
        ]
        records = [example.record for example in chosen]
        labels = collate_labels(records, [example.label for example in chosen])
        if not self.with_head:
            random = np.random.default_rng([self.run.seed, self.clock.step, rank()])
            records = [_with_tokens_dropped(record, random) for record in records]
        with self.autocast():
            inputs = self.options.collate(records, self.clock.step)
        settings = {"value_smoothing": VALUE_SMOOTHING, "guidance_weight": GUIDANCE_WEIGHT, "with_head": self.with_head}
        return inputs | labels | settings

    def save_own_state(self, folder: Path) -> None:
        save_file({"vectors": self.options.vectors}, folder / f"options-{rank()}.safetensors")

    def load_own_state(self, folder: Path) -> None:
        self.options.vectors = load_file(folder / f"options-{rank()}.safetensors")["vectors"]


def _starting_point(
    encoder: str | None, start: PathLike | None, recipe: Recipe, workspace: Workspace
) -> Checkpoint[MimirModel]:
    overrides: dict[str, int | None] = {} if recipe.typed_values else {"use_typed_values": False}
    if recipe.trained_layers:
        overrides["trained_layers"] = recipe.trained_layers
    if start is None:
        # A run that the first release began goes on without the match path, and with its own text layout.
        if (begun := workspace.begun_config()) and "match" not in begun:
            overrides["crossing_options"] = begun.get("crossing_options")
            return build(recipe.preset or "small", encoder, match_path=False, **overrides)
        return build(recipe.preset or "small", encoder, match_path=None, **overrides)
    if encoder is not None or recipe.preset is not None:
        raise UserError("--from continues a model as it is, so it goes with neither --encoder nor --preset")
    return checkpoints.load(MIMIR, start, to_train=True, **overrides)


def _fit_edges(model: MimirModel, examples: Sequence[Example]) -> None:
    """Sets the bins of numbers and dates to the quantiles of those in the examples."""
    typed_values = model.head.typed_values
    if typed_values.output.weight.any():  # trained weights depend on the edges that they were trained with
        return
    kind, number, year, month, day, _ = typed_columns([placed.value for e in examples for placed in e.record.values])
    typed_values.fit_edges(number[kind != DATE], days_since_1970(year, month, day)[kind == DATE])


def _read_and_split(
    file: TrainingFile,
    model: MimirModel,
    processor: MimirProcessor,
    needed: int,
    seed: int,
    trained: set[str],
    workspace: Workspace,
) -> holdout.Split:
    """Also saves the file's tasks in the model's config."""
    share = file.recipe.holdout
    if workspace.checkpoints() and model.match is None:
        # The first release read dates and split rows in other ways. A run that it began goes on in those ways.
        with suppress(UserError):
            examples, model.config.tasks = file.read(processor, as_first_release=True)
            parts = holdout.split_as_first_release(examples, share, needed, seed, trained)
            if workspace.holds(_identity(model, file.recipe, parts.training)):
                return parts
    learned = (model.config.tasks or {}) if file.grows else {}
    examples, model.config.tasks = file.read(processor)
    warn_of_unused_options(examples, model.config.tasks, learned)
    warn_of_oddities(examples, model.config.tasks, processor.question_cap)
    split = holdout.split if model.match is None else holdout.split_sparing_rare_classes
    return split(examples, share, needed, seed, trained)


def _calibrate_and_measure(
    pipeline: DecisionPipeline,
    parts: holdout.Split,
    eval_examples: Sequence[Example],
    guarantee: Guarantee,
    trained: set[str],
    out: Path,
) -> Metrics:
    """`trained` are the digests of the rows that the model had learned before this run."""
    held_out = answerable(parts.held_out, pipeline.tasks)
    new = [example for example in held_out if example.digest not in trained]
    # Held-out rows are measured before they calibrate, since they cannot also test their own calibration.
    metrics = report(judge(pipeline, new)) if new and not eval_examples else Metrics()
    fitted, refusals = calibrate_examples(pipeline, held_out, guarantee, trained)
    for task, calibration in fitted.items():
        calibration["independent_rows"] = parts.is_fair_sample
        logger.info("%s", describe(task, calibration))
        if not parts.is_fair_sample:
            logger.warning("%s", DEPENDENT_ROWS.format(task))
    for refusal in refusals:
        logger.info("Note: %s.", refusal)
    store_tasks(out, pipeline.tasks)
    return report(judge(pipeline, eval_examples)) if eval_examples else metrics


def _learn(
    model: MimirModel,
    processor: MimirProcessor,
    examples: Sequence[Example],
    is_labelled: bool,
    recipe: Recipe,
    run: RunOptions,
    workspace: Workspace,
) -> str:
    """Returns what was done, in words for the card."""
    was_tuned = False

    def tune(rows: Sequence[Example], with_head: bool) -> str:
        nonlocal was_tuned
        was_tuned = True
        model.freeze_lower_layers()
        trainer = DecisionTrainer(model, processor, rows, recipe, run, workspace, with_head)
        trainer.fit()
        return trainer.summary()

    _fit_edges(model, examples)
    if model.match is None:
        return tune(examples, with_head=True)
    training = MatchTraining(model, processor, examples, run)
    if is_labelled and not recipe.quick:
        summary = training.fit_and_tune(tune)
    else:
        summary = training.fit() if is_labelled else training.fit_without_labels()
    if not was_tuned and rank() == 0:
        workspace.open(_identity(model, recipe, examples))  # saving would delete another run's checkpoints unasked
    return summary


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
) -> Metrics:
    """Returns the metrics on `eval_data`, or else on the held-out rows. Under torchrun, only the first process does."""
    with Workspace(out, COMMAND, run) as workspace:
        set_seed(run.seed)
        checkpoint = _starting_point(encoder, start, recipe, workspace)
        model, tokenizer, _ = checkpoint
        model.set_precision("float32")  # for the passes that only encode, which it makes quicker on some CPUs
        with checking(start or encoder):
            processor = MimirProcessor(tokenizer, model.config)
        is_labelled = bool(table.label or not table.options)
        if model.match is None and (recipe.quick or (not is_labelled and not model.config.tasks)):
            what = "--quick" if recipe.quick else "training without --label"
            raise UserError(f"{what} needs a model with the match path, such as a new one of the preset `small`")
        is_labelled = is_labelled or model.match is None
        trained_before = (holdout.read_trained_rows(Path(start)) if start else None) or set()
        if is_labelled:
            file = TrainingFile(data, model.config.tasks or {}, task, table, recipe, files, model.match is not None)
            needed = rows_needed(guarantee.risk, guarantee.coverage)
            parts = _read_and_split(file, model, processor, needed, run.seed, trained_before, workspace)
            task = file.task
        else:
            task = task or "choice"
            parts = holdout.Split(read_unlabelled(data, processor, task, table, files), [])
        eval_examples = read_examples(eval_data, processor, task, files) if eval_data else []
        logger.info("Training on %d rows, with %d kept back for calibration.", len(parts.training), len(parts.held_out))

        summary = _learn(model, processor, parts.training, is_labelled, recipe, run, workspace)
        if rank() > 0:
            return Metrics()

        def measure() -> Measurement[Metrics]:
            pipeline = DecisionPipeline(model, tokenizer, device=model.device)
            metrics = _calibrate_and_measure(pipeline, parts, eval_examples, guarantee, trained_before, workspace.out)
            measured_on = data_name(eval_data) if eval_data else f"held-out rows of {data_name(data)}"
            return Measurement(metrics, {name: metrics.get(name) for name in CARD_METRICS}, measured_on)

        description = f"Trained on {len(parts.training):,} rows of {as_text(data_name(data))}: {summary}."
        trained = trained_before | {example.digest for example in parts.training if is_labelled}
        add_files = partial(holdout.write_trained_rows, digests=trained)
        purpose = partial(purpose_of, model.config)
        return finish_run(workspace, MIMIR, checkpoint, description, measure, add_files, purpose=purpose) or Metrics()
