"""Trains MIMIR on a file, calibrates it on rows kept back, and saves a complete repository."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from transformers import set_seed

from triptych.decisions import settings
from triptych.decisions.calibration import store_calibrations
from triptych.decisions.data import holdout, reading, training_rows
from triptych.decisions.data.held_data import Data, as_file
from triptych.decisions.data.table_columns import TableColumns
from triptych.decisions.fitting.stages import Stages
from triptych.decisions.fitting.teaching import AGREEMENT_ROWS, labelled_by_model, report_agreement
from triptych.decisions.folder.readers import add_reader
from triptych.decisions.folder.task_card import purpose_of
from triptych.decisions.kind import MIMIR
from triptych.decisions.measuring.class_bounds import check_recalls
from triptych.decisions.measuring.guarantees import rows_wanted
from triptych.decisions.measuring.judging import judge
from triptych.decisions.measuring.metrics import Metrics, report
from triptych.decisions.measuring.task_calibration import calibrate_tasks, log_outcome
from triptych.decisions.presets import NO_READER, READER, build, build_for_table
from triptych.decisions.settings import Guarantee, Recipe, TableTask
from triptych.errors import UserError, checking
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.hub.cards import as_text, data_name
from triptych.hub.checkpoints import Checkpoint
from triptych.hub.config_fields import chosen_fields, configured
from triptych.hub.devices import find_device
from triptych.hub.encoders import chosen_encoder
from triptych.mimir.modeling_mimir import MimirModel
from triptych.mimir.pipeline_mimir import DecisionPipeline
from triptych.options import CONFIG_DEFAULTS, FILE_DEFAULTS, RUN_DEFAULTS, ConfigOptions, FileOptions, RunOptions
from triptych.trainer.batch_order import rank, world_size
from triptych.trainer.ending import Measurement, finish_run
from triptych.trainer.trained_rows import read_trained_rows, write_trained_rows
from triptych.trainer.workspace import Workspace

COMMAND = "mimir train"
# The card shows only figures that a later calibration hardly changes.
CARD_METRICS = ("rows", "accuracy", "macro_f1", "micro_f1", "mae", "spearman", "mrr", "ndcg")

logger = logging.getLogger(__name__)


def _starting_point(
    encoder: str | None, start: PathLike | None, recipe: Recipe, workspace: Workspace, /, **fields: Any
) -> Checkpoint[MimirModel]:
    encoder = chosen_encoder(encoder, recipe.multilingual)
    overrides = fields | ({} if recipe.typed_values else {"use_typed_values": False})
    if recipe.trained_layers:
        overrides["trained_layers"] = recipe.trained_layers
    if start is not None:
        if encoder is not None or recipe.preset is not None:
            raise UserError("--from continues a model as it is, so --encoder, --multilingual and --preset cannot apply")
        return checkpoints.load(MIMIR, start, to_train=True, **overrides)
    if begun := workspace.begun_config():  # the model must have the shape of the weights that it is about to be given
        overrides["crossing_options"] = begun.get("crossing_options")
    return build(recipe.preset or "small", encoder, match_path=bool(begun.get("match")) if begun else None, **overrides)


def _table_model(table: TableColumns, spec: TableTask, recipe: Recipe) -> Checkpoint[MimirModel] | None:
    """None if a flag or a column needs the encoder."""
    of_encoder = recipe.preset, recipe.multilingual, recipe.trained_layers, spec.text, spec.question_column
    if any(of_encoder) or recipe.reader not in (None, NO_READER) or not recipe.typed_values:
        return None
    return build_for_table(table.names) if table.needs_no_encoder([spec.label, recipe.group, *spec.ignore]) else None


def _reader_to_try(model: MimirModel, recipe: Recipe, is_new: bool) -> str | None:
    """The reader to fetch if one is needed. A saved model has its own, or none, unless the user names one."""
    if recipe.reader in (None, NO_READER):
        return READER if is_new and recipe.reader is None and recipe.preset in (None, "small") else None
    if model.match is None or model.reader is not None:
        raise UserError("--reader is for a model that has the match path, and no reader yet")
    return recipe.reader


def train(
    data: Data,
    out: PathLike,
    *,
    encoder: str | None = None,
    start: PathLike | None = None,
    eval_data: Data | None = None,
    task: str | None = None,
    table: TableTask = settings.TABLE_DEFAULTS,
    recipe: Recipe = settings.RECIPE_DEFAULTS,
    guarantee: Guarantee = settings.GUARANTEE_DEFAULTS,
    run: RunOptions = RUN_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
    config: ConfigOptions = CONFIG_DEFAULTS,
) -> Metrics:
    """Returns the metrics on `eval_data`, or else on the held-out rows. Under torchrun, only the first process does."""
    data, eval_data = as_file(data), None if eval_data is None else as_file(eval_data)
    with Workspace(out, COMMAND, run, source=start) as workspace:
        set_seed(run.seed)
        opened = training_rows.open_table(data, table, recipe, files)
        fields = chosen_fields(MIMIR, config)
        is_chosen = encoder or start or fields or run.epochs or run.max_steps or workspace.begun_config()
        checkpoint = None if is_chosen or not opened else _table_model(opened, table, recipe)
        make = partial(_starting_point, encoder, start, recipe, workspace)
        checkpoint = model, tokenizer, _ = checkpoint or configured(MIMIR, config, make)
        device = find_device(run.device if world_size() == 1 else "cpu")  # only Trainer knows each process's own
        with checking(start or encoder):
            pipeline = DecisionPipeline(model.to(device).set_precision("float32"), tokenizer, device=device)
        saved_tasks, trained_before = pipeline.tasks, (read_trained_rows(Path(start)) if start else None) or set()
        has_labels = bool(table.label or not table.is_asked or (model.match is None and saved_tasks))
        if (model.match is None and recipe.quick) or not (has_labels or (model.match and not model.match.has_trees)):
            what = "--quick" if recipe.quick else "training without --label"
            raise UserError(f"{what} needs a model with the match path and an encoder, such as the preset `small`")
        reader = _reader_to_try(model, recipe, is_new=start is None)

        # Read, check and split. Rows with no labels get the model's own, and those kept back show how well it learns.
        if has_labels:
            rows = training_rows.read_labelled(opened or data, pipeline.layout, task, table, recipe, files)
        else:
            if reader and model.reader is None:
                add_reader(model, reader)
            rows = training_rows.read_unlabelled(data, pipeline.layout, task, table, files)
        is_one_task = len({row.task for row in rows}) == 1
        roles = reading.Roles(rows[0].task if is_one_task else task)
        eval_rows = reading.read_labelled(eval_data, pipeline.layout, roles, files) if eval_data else []
        rows = rows if has_labels else labelled_by_model(pipeline, rows, run.seed)
        training_rows.check_labels(rows, pipeline.tasks, saved_tasks if model.match else {})
        check_recalls(guarantee, rows)
        fair, share = [row for row in rows if not row.is_hard], recipe.holdout
        share = share if has_labels or share is not None else min(0.1 * len(rows), AGREEMENT_ROWS) / len(fair)
        wanted = rows_wanted(guarantee.risk, guarantee.coverage)
        training, held_out = holdout.split(fair, share, wanted, run.seed, trained_before)
        training = training + [row for row in rows if row.is_hard]
        logger.info("Training on %d rows, with %d kept back.", len(training), len(held_out))

        # Fit.
        identity = [recipe, encoder, [(row.digest, row.label) for row in training], *filter(None, [fields])]
        trained = trained_before | {row.digest for row in training if has_labels}
        workspace.checkpoint_files += [tokenizer.save_pretrained, partial(write_trained_rows, digests=trained)]
        unseen = [row for row in eval_rows if row.digest not in trained]
        stages = Stages(pipeline, training, recipe, run, workspace, identity, unseen)
        if rank() == 0:
            workspace.open(identity)
        summary = stages.learn(reader, tries_reader=has_labels and recipe.reader != NO_READER)
        if rank() > 0:
            return Metrics()
        if not has_labels:
            report_agreement(pipeline, held_out)
            summary, held_out = f"{summary}, on labels that the model gave them", []
        if workspace.is_inherited and held_out:
            logger.warning("The run may have learned the rows kept back, so calibrate the model on new ones.")
            training, trained, held_out = training + held_out, trained | {row.digest for row in held_out}, []

        # Save, and only then calibrate and measure, so that nothing which goes wrong there can cost the training.
        def measure() -> Measurement[Metrics]:
            # Held-out rows are measured before they calibrate, since they cannot also test their own calibration.
            metrics = Metrics() if eval_rows else report(judge(pipeline, held_out), trained_before)
            fitted, refusals = calibrate_tasks(pipeline, held_out, guarantee, trained_before, stages.temperatures)
            log_outcome(fitted, refusals)
            store_calibrations(workspace.out, pipeline.tasks, fitted)
            if classes := {name: own["classes"] for name, own in fitted.items() if "classes" in own}:
                metrics["classes"] = classes
            if eval_rows:
                metrics = report(judge(pipeline, eval_rows), trained, by_option=True)
            measured_on = data_name(eval_data) if eval_data else f"held-out rows of {data_name(data)}"
            return Measurement(metrics, {name: metrics.get(name) for name in CARD_METRICS}, measured_on)

        description = f"Trained on {len(training):,} rows of {as_text(data_name(data))}: {summary}."
        add_files, purpose = partial(write_trained_rows, digests=trained), partial(purpose_of, model.config)
        return finish_run(workspace, MIMIR, checkpoint, description, measure, add_files, purpose=purpose) or Metrics()
