"""Trains a retriever on questions and their passages, and saves a complete repository."""

import logging
import random
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.hub.cards import as_text, data_name
from triptych.hub.checkpoints import Checkpoint
from triptych.options import FILE_DEFAULTS, RUN_DEFAULTS, FileOptions, RunOptions
from triptych.retrieval.contrastive import Triple, backpropagate, make_batch
from triptych.retrieval.data.pairs import Dataset, Question, read_training_set
from triptych.retrieval.evaluation import measure, read_evaluation_set
from triptych.retrieval.kind import DPR
from triptych.retrieval.presets import build
from triptych.retrieval.settings import RECIPE_DEFAULTS, SOURCE_DEFAULTS, Recipe, Sources
from triptych.trainer.batch_order import planned_steps, rank, step_indices, world_size
from triptych.trainer.clocked_trainer import ClockedTrainer, adamw
from triptych.trainer.ending import Measurement, finish_run
from triptych.trainer.workspace import Workspace

COMMAND = "dpr train"
BATCH_SIZE = 32
LEARNING_RATE = 5e-5
WEIGHT_DECAY = 0.01
EPOCHS = 3
SAVED_SETTINGS = ("max_question_length", "max_passage_length", "question_prefix", "passage_prefix")

logger = logging.getLogger(__name__)


def _negative_pool(question: Question, relevant: set[str], wanted: int) -> list[str]:
    """The hard negatives, topped up with a DPR file's random ones where they are too few."""
    hard = [name for name in question.grades if name not in relevant]
    easy = [name for name in question.easy_negatives if name not in relevant]
    return hard + easy[: max(0, wanted - len(hard))]


class RetrievalTrainer(ClockedTrainer):
    def __init__(
        self, checkpoint: Checkpoint, dataset: Dataset, recipe: Recipe, run: RunOptions, workspace: Workspace
    ) -> None:
        self.text_tokenizer, self.passages, self.recipe = checkpoint.tokenizer, dataset.passages, recipe
        # Relevance goes by what the towers read: the same text under two ids is one question, or one passage.
        by_content: dict[str, str] = {}
        same = {name: by_content.setdefault(passage.content_id(), name) for name, passage in self.passages.items()}
        relevant: dict[str, set[str]] = defaultdict(set)
        for question in dataset.questions:
            relevant[question.text].update(same[name] for name in question.positives)
        self.triples = [
            Triple(
                q.text,
                same[name],
                [same[n] for n in _negative_pool(q, relevant[q.text], recipe.negatives)],
                relevant[q.text],
            )
            for q in dataset.questions
            for name in q.targets
        ]
        if len({name for triple in self.triples for name in (triple.positive, *triple.negatives)}) < 2:
            raise UserError("training needs at least two different passages, so that one can be a negative")
        if short := sum(len(triple.negatives) < recipe.negatives for triple in self.triples):
            logger.info("%d of %d pairs have fewer than %d hard negatives.", short, len(self.triples), recipe.negatives)
        self.batch_size = min(run.batch_size or BATCH_SIZE, max(1, len(self.triples) // world_size()))
        self.cut = {"question": 0, "passage": 0}
        identity = [
            checkpoint.model.config.to_diff_dict(),
            asdict(recipe),
            list(by_content),
            [t[:3] for t in self.triples],
        ]
        steps = planned_steps(run, len(self.triples), self.batch_size, EPOCHS)
        super().__init__(checkpoint.model, run, workspace, steps, identity)

    def create_optimizer(self, *_: Any, **__: Any) -> Any:
        self.optimizer = adamw([(self.model.parameters(), self.run.learning_rate or LEARNING_RATE)], WEIGHT_DECAY)
        return self.optimizer

    def _tokens(self, names: list[str], side: str) -> list[list[int]]:
        texts = names if side == "question" else [self.passages[name].for_model() for name in names]
        rows, cut = self.model.tokenize(texts, self.text_tokenizer, side)
        self.cut[side] += cut
        return rows

    def next_batch(self) -> dict[str, Any]:
        return {"step": self.clock.step}  # the batch is shared by all processes, and built in `training_step`

    def training_step(self, *_: Any, **__: Any) -> torch.Tensor:
        step, wanted = self.clock.step, self.recipe.negatives
        draw = random.Random(f"{self.run.seed} {step}").sample
        chosen = [self.triples[i] for i in step_indices(len(self.triples), self.batch_size, self.run.seed, step)]
        drawn = [
            triple._replace(negatives=draw(triple.negatives, min(wanted, len(triple.negatives)))) for triple in chosen
        ]
        model = self.model.train()
        loss = backpropagate(model, make_batch(drawn, self._tokens), self.recipe.gradient_caching, self.autocast)
        if self.clock.progress < (self.recipe.split_at or 0):
            # Equal towers that get equal gradients stay equal, so until the split they train as one.
            for one, other in zip(model.question_encoder.parameters(), model.ctx_encoder.parameters()):
                if one.grad is not None:
                    other.grad.copy_(one.grad.add_(other.grad))
        return loss


def _starting_point(encoder: str | None, start: PathLike | None, recipe: Recipe) -> Checkpoint:
    overrides = {name: getattr(recipe, name) for name in SAVED_SETTINGS if getattr(recipe, name) is not None}
    overrides |= {"softmax_temperature": recipe.temperature} if recipe.temperature else {}
    overrides |= {"mutual_information": True} if recipe.mutual else {}
    overrides |= {"use_biencoder": True} if recipe.towers == 2 or recipe.split_at else {}
    if recipe.split_at and recipe.towers == 1:
        raise UserError("--split-at ends with two towers, so it does not go with --towers 1")
    if start is None:
        return build("small", encoder, **overrides)
    if encoder is not None:
        raise UserError("--from continues a model as it is, so it does not go with --encoder")
    checkpoint = checkpoints.load(DPR, start, to_train=True, **overrides)
    towers = [checkpoint.model.tower(side).state_dict().values() for side in ("question", "passage")]
    if recipe.towers == 1 and checkpoint.model.config.use_biencoder:
        raise UserError(f"{start} has two towers, and --towers 1 would lose one")
    if recipe.split_at and not all(map(torch.equal, *towers)):
        raise UserError(f"{start} has two different towers already, so there is nothing for --split-at to split")
    return checkpoint


def _set_dropout(model: Any, share: float) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = share


def train(
    data: PathLike,
    out: PathLike,
    *,
    encoder: str | None = None,
    start: PathLike | None = None,
    eval_data: PathLike | None = None,
    sources: Sources = SOURCE_DEFAULTS,
    recipe: Recipe = RECIPE_DEFAULTS,
    run: RunOptions = RUN_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> dict[str, Any]:
    """Returns the metrics on `eval_data`, if that is given; under torchrun, in the first process only."""
    with Workspace(out, COMMAND, run) as workspace:
        dataset = read_training_set(data, sources, files)
        eval_set = read_evaluation_set(eval_data, Sources(corpus=sources.corpus), files) if eval_data else None
        if eval_set is not None:
            eval_set.documents(files)  # refuses questions without passages now, and not after the training
        set_seed(run.seed)
        checkpoint = _starting_point(encoder, start, recipe)
        model = checkpoint.model
        _set_dropout(model, recipe.dropout)
        trainer = RetrievalTrainer(checkpoint, dataset, recipe, run, workspace)
        if trainer.args.device.type == "cpu":
            model.set_attn_implementation("eager")  # the fused kernel's backward pass is several times slower there
        trainer.fit()
        if rank() > 0:
            return {}
        for side, cut in trainer.cut.items():
            if cut:
                logger.warning("%ss were cut to %d tokens %d times.", side.title(), model.length_limit(side), cut)

        model.set_attn_implementation("sdpa")
        description = f"Trained on {len(trainer.triples):,} pairs of {as_text(Path(data).name)}: {trainer.summary()}."

        def evaluate() -> Measurement[dict[str, Any]]:
            assert eval_set is not None and eval_data is not None
            figures = measure(checkpoint, eval_set, files)[0]
            return Measurement(figures, figures, data_name(eval_data))

        return finish_run(workspace, DPR, checkpoint, description, evaluate if eval_set else None) or {}
