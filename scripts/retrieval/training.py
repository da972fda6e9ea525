"""Trains a retriever on questions and their passages, and saves a complete repository."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import set_seed

from triptych.dpr.configuration_dpr import DPRConfig, Side
from triptych.dpr.modeling_dpr import DPRModel
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.hub.cards import as_text, data_name
from triptych.hub.config_fields import chosen_fields, configured
from triptych.hub.encoders import chosen_encoder
from triptych.hub.kinds import Checkpoint
from triptych.options import CONFIG_DEFAULTS, FILE_DEFAULTS, RUN_DEFAULTS, ConfigOptions, FileOptions, RunOptions
from triptych.retrieval.blending import Check, keep_back, keep_best_blend, weights_of
from triptych.retrieval.collection import open_collection
from triptych.retrieval.contrastive import Batch, Triple, backpropagate, batch_loss, make_batch
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.evaluation import Figures, Judge
from triptych.retrieval.index.models import as_encoder
from triptych.retrieval.kind import DPR
from triptych.retrieval.presets import add_pooler, build
from triptych.retrieval.questions.datasets import Dataset, read_evaluation_set, read_training_set
from triptych.retrieval.questions.records import Question
from triptych.retrieval.saving import save_and_measure
from triptych.retrieval.settings import RECIPE_DEFAULTS, SOURCE_DEFAULTS, Recipe, Sources
from triptych.trainer.batch_order import planned_steps, rank, step_indices, world_size
from triptych.trainer.clocked_trainer import ClockedTrainer, adamw
from triptych.trainer.trained_rows import read_trained_rows, write_trained_rows
from triptych.trainer.workspace import Workspace

COMMAND = "dpr train"
BATCH_SIZE = 32
LEARNING_RATE = 5e-5
WEIGHT_DECAY = 0.01
EPOCHS = 3
EVAL_BATCHES = 3  # of the pairs in --eval, for the curve of their loss

logger = logging.getLogger(__name__)


def _negative_pool(question: Question, relevant: set[str], wanted: int) -> list[str]:
    """The question's hard negatives. If they are too few, the random ones of a DPR file are added."""
    hard = [name for name in question.grades if name not in relevant]
    easy = [name for name in question.easy_negatives if name not in relevant]
    return hard + easy[: max(0, wanted - len(hard))]


def _triples(dataset: Dataset, negatives: int) -> list[Triple]:
    """One for each question and positive. The same text under two ids counts as one question, or as one passage."""
    first_id: dict[str, str] = {}
    same = {name: first_id.setdefault(passage.content_id(), name) for name, passage in dataset.passages.items()}
    relevant: dict[str, set[str]] = defaultdict(set)
    for question in dataset.questions:
        relevant[question.text].update(same[name] for name in question.positives)
    triples = []
    for question in dataset.questions:
        pool = [same[name] for name in _negative_pool(question, relevant[question.text], negatives)]
        triples += [Triple(question.text, same[name], pool, relevant[question.text]) for name in question.targets]
    return triples


class RetrievalTrainer(ClockedTrainer):
    model: DPRModel

    def __init__(
        self,
        checkpoint: Checkpoint[DPRModel],
        dataset: Dataset,
        recipe: Recipe,
        run: RunOptions,
        workspace: Workspace,
        encoder: str | None,
    ) -> None:
        self.text_tokenizer, self.passages, self.recipe = checkpoint.tokenizer, dataset.passages, recipe
        self.triples, self.kept_back = _triples(dataset, recipe.negatives), list[Triple]()
        # Untrained weights have nothing to lose, and an inherited run has met every pair.
        if recipe.holdout and not checkpoint.provenance.untrained and not workspace.is_inherited:
            self.triples, self.kept_back = keep_back(self.triples, self.passages, recipe.holdout, run.seed)
        if len({name for triple in self.triples for name in (triple.positive, *triple.negatives)}) < 2:
            raise UserError("training needs at least two different passages, so that one can be a negative")
        if short := sum(len(triple.negatives) < recipe.negatives for triple in self.triples):
            logger.info("%d of %d pairs have fewer than %d hard negatives.", short, len(self.triples), recipe.negatives)
        self.batch_size = min(run.batch_size or BATCH_SIZE, max(1, len(self.triples) // world_size()))
        self.cut: dict[Side, int] = {"question": 0, "passage": 0}
        digests = [passage.content_id() for passage in dataset.passages.values()]
        identity = [recipe, encoder, digests, [(one.question, one.positive, one.negatives) for one in self.triples]]
        steps = planned_steps(run, len(self.triples), self.batch_size, EPOCHS)
        super().__init__(checkpoint.model, run, workspace, steps, identity)

    def create_optimizer(self, *_: object, **__: object) -> torch.optim.Optimizer:
        self.optimizer = adamw([(self.model.parameters(), self.run.learning_rate or LEARNING_RATE)], WEIGHT_DECAY)
        return self.optimizer

    def _batch(self, triples: Sequence[Triple], passages: Mapping[str, Passage]) -> Batch:
        def tokens(names: list[str], side: Side) -> list[list[int]]:
            texts = names if side == "question" else [passages[name].for_model() for name in names]
            rows, cut = self.model.tokenize(texts, self.text_tokenizer, side)
            self.cut[side] += cut
            return rows

        return make_batch(triples, tokens)

    def sample_eval_pairs(self, judge: Judge) -> None:
        """Each question that is not trained on gets one of its positives, as the searched collection has it."""
        found = {
            question.text: {place for name in question.positives for place in judge.places.get(name, ())}
            for question in judge.questions
            if question.id not in judge.seen
        }
        pairs = [Triple(text, min(places), (), places) for text, places in found.items() if places]
        pairs = random.Random(0).sample(pairs, min(len(pairs), EVAL_BATCHES * self.batch_size))
        wanted = {pair.positive for pair in pairs}
        passages = {one.ranked_id: one for one in judge.collection.store.passages() if one.ranked_id in wanted}
        count = math.ceil(len(pairs) / self.batch_size)
        self.eval_batches = [self._batch(pairs[first::count], passages) for first in range(count)]

    def eval_loss(self, batch: Batch) -> torch.Tensor:
        return batch_loss(self.model, batch, False, self.autocast)

    def next_batch(self) -> dict[str, int]:
        return {"step": self.clock.step}  # a stand-in: all processes share one batch, which `training_step` builds

    def training_step(self, *_: object, **__: object) -> torch.Tensor:
        step, wanted = self.clock.step, self.recipe.negatives
        draw = random.Random(f"{self.run.seed} {step}").sample
        chosen = [self.triples[i] for i in step_indices(len(self.triples), self.batch_size, self.run.seed, step)]
        drawn = [one._replace(negatives=draw(one.negatives, min(wanted, len(one.negatives)))) for one in chosen]
        model = self.model.train()
        loss = backpropagate(model, self._batch(drawn, self.passages), self.recipe.gradient_caching, self.autocast)
        if model.ctx_encoder is not None and self.clock.progress < (self.recipe.split_at or 0):
            # Equal towers that get equal gradients stay equal, so until the split they train as one.
            for one, other in zip(model.question_encoder.parameters(), model.ctx_encoder.parameters()):
                if one.grad is not None and other.grad is not None:
                    other.grad.copy_(one.grad.add_(other.grad))
        return loss


def _config_overrides(recipe: Recipe) -> dict[str, object]:
    overrides = {
        "max_question_length": recipe.max_question_length,
        "max_passage_length": recipe.max_passage_length,
        "question_prefix": recipe.question_prefix,
        "passage_prefix": recipe.passage_prefix,
        "softmax_temperature": recipe.temperature,
        "mutual_information": recipe.mutual or None,
        "use_biencoder": recipe.towers == 2 or bool(recipe.split_at) or None,
    }
    return {name: value for name, value in overrides.items() if value is not None}


def _starting_point(
    preset: str | None, encoder: str | None, start: PathLike | None, recipe: Recipe, /, **fields: object
) -> Checkpoint[DPRModel]:
    fields |= _config_overrides(recipe)
    if recipe.split_at and recipe.towers == 1:
        raise UserError("--split-at ends with two towers, so it does not go with --towers 1")
    if start is None:
        return build(preset or "small", encoder, **fields | ({"use_biencoder": False} if recipe.towers == 1 else {}))
    if encoder is not None or preset is not None:
        raise UserError("--from continues a model as it is, so it goes with no --preset, --encoder or --multilingual")
    pooler = fields.pop("pooler_type") if fields.get("pooler_type") == "ffn_pooler" else None
    checkpoint = checkpoints.load(DPR, start, to_train=True, **fields)
    if pooler and checkpoint.model.config.pooler_type != pooler:
        add_pooler(checkpoint.model)
    questions, passages = checkpoint.model.question_encoder, checkpoint.model.tower("passage")
    if recipe.towers == 1 and checkpoint.model.config.use_biencoder:
        raise UserError(f"{start} has two towers, and --towers 1 would lose one")
    if recipe.split_at and not all(map(torch.equal, questions.state_dict().values(), passages.state_dict().values())):
        raise UserError(f"{start} has two different towers already, so there is nothing for --split-at to split")
    return checkpoint


def _as_begun(
    checkpoint: Checkpoint[DPRModel], begun: dict[str, Any], recipe: Recipe, workspace: Workspace
) -> Checkpoint[DPRModel]:
    """The model of an unfinished run, whose weights the trainer loads. Only the tokenizer is the starting point's."""
    config = DPRConfig.from_dict(begun | _config_overrides(recipe))
    if config.tower_config("question").vocab_size != checkpoint.model.config.tower_config("question").vocab_size:
        raise UserError(f"{workspace.path} began with another encoder; name that, or pass --overwrite to start again")
    return checkpoint._replace(model=DPRModel(config))


def _fit(trainer: RetrievalTrainer) -> None:
    model, attention = trainer.model, trainer.model.config._attn_implementation
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = trainer.recipe.dropout
    if trainer.args.device.type == "cpu":
        model.set_attn_implementation("eager")  # the fused kernel's backward pass is several times slower there
    trainer.fit()
    model.set_attn_implementation(attention)
    for side, cut in trainer.cut.items():
        if cut:
            logger.warning("%ss were cut to %d tokens %d times.", side.title(), model.length_limit(side), cut)


def train(
    data: PathLike,
    out: PathLike,
    *,
    encoder: str | None = None,
    multilingual: bool = False,
    preset: str | None = None,
    config: ConfigOptions = CONFIG_DEFAULTS,
    start: PathLike | None = None,
    eval_data: PathLike | None = None,
    sources: Sources = SOURCE_DEFAULTS,
    recipe: Recipe = RECIPE_DEFAULTS,
    run: RunOptions = RUN_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> Figures:
    """Trains from a pretrained `encoder` or from the DPR model at `start`, and saves the result in `out`.

    `data` and `eval_data` may also be a `datasets.Dataset`. Every input is read and checked before the first step.
    What is saved is the blend of the old and the new weights that does best on some pairs that are kept back.

    Returns the figures of the vectors alone, on those questions of `eval_data` that the model was not trained on. Under
    torchrun, only the first process gets them.
    """
    encoder = chosen_encoder(encoder, multilingual)
    with Workspace(out, COMMAND, run, source=start) as workspace, ExitStack() as stack:
        workspace.design = chosen_fields(DPR, config) | ({"preset": preset} if preset else {})
        dataset, judge = read_training_set(data, sources, files), None
        earlier = read_trained_rows(Path(start)) if start else None
        trained = {question.digest for question in dataset.questions} | (earlier or set())
        if eval_data is not None:
            eval_sources = replace(sources, split=None, qrels=None)  # those two belong to the training data
            eval_set = read_evaluation_set(eval_data, eval_sources, files, must_have_named=False)
            # A card's figure is what the folder alone gives, which is one vector for a passage.
            whole = replace(sources, truncate=True)
            judge = Judge(eval_set, stack.enter_context(open_collection(eval_set, None, whole, files)), trained=trained)
        elif sources.corpus and dataset.inline:
            logger.warning("--corpus is not used: %s brings its own passages, and there is no --eval.", dataset.given)
        set_seed(run.seed)
        checkpoint = configured(DPR, config, partial(_starting_point, preset, encoder, start, recipe))
        old = weights_of(checkpoint.model) if recipe.holdout and rank() == 0 else {}
        if begun := workspace.begun_config():
            checkpoint = _as_begun(checkpoint, begun, recipe, workspace)
        trainer = RetrievalTrainer(checkpoint, dataset, recipe, run, workspace, encoder)
        add_digests = partial(write_trained_rows, digests=trained)
        workspace.checkpoint_files += [checkpoint.tokenizer.save_pretrained, add_digests]
        if judge:
            trainer.sample_eval_pairs(judge)
        _fit(trainer)
        if rank() > 0:
            return {}
        data = dataset.given
        description = f"Trained on {len(trainer.triples):,} pairs of {as_text(data_name(data))}: {trainer.summary()}."
        if trainer.kept_back:
            check = Check(trainer.triples, trainer.kept_back, dataset.passages, run.seed)
            description += " " + keep_best_blend(checkpoint, old, check)
        return save_and_measure(
            workspace, checkpoint, data, description, trained, judge, lambda own: own.measure(as_encoder(checkpoint))[0]
        )
