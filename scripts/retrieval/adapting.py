"""Fits a retriever to a corpus, with no labelled questions, and saves a complete repository."""

import copy
import logging
import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.sparse import vstack
from torch import Tensor, nn
from transformers import set_seed

from triptych.dpr.configuration_dpr import DPRConfig, Side
from triptych.dpr.modeling_dpr import DPRModel, joined, score_matrix
from triptych.dpr.processing_dpr import Text
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.hub.cards import as_text, data_name
from triptych.options import FILE_DEFAULTS, RUN_DEFAULTS, FileOptions, Placement, RunOptions
from triptych.retrieval.collection import open_collection
from triptych.retrieval.documents.passages import Passage
from triptych.retrieval.evaluation import DEPTH, Figures, Judge, depth_for_rows
from triptych.retrieval.index.encoders import Encoder
from triptych.retrieval.index.models import load_encoder
from triptych.retrieval.index.ranking import Hit, best_of_each_document
from triptych.retrieval.index.store import is_index
from triptych.retrieval.questions.datasets import Dataset, read_evaluation_set
from triptych.retrieval.questions.made_up import made_up_questions
from triptych.retrieval.saving import save_and_measure
from triptych.retrieval.settings import ADAPTING_DEFAULTS, SOURCE_DEFAULTS, Adapting, Sources
from triptych.retrieval.token_table import TableTrainer, Texts, TokenTable, bags_of, spread, token_weights
from triptych.trainer.batch_order import world_size
from triptych.trainer.trained_rows import read_trained_rows
from triptych.trainer.workspace import Workspace

COMMAND = "dpr adapt"
MOST_PASSAGES = 10_000  # each step scores all the passages, so a larger corpus is sampled
MOST_CHECK_QUESTIONS = 500  # or a fifth of the made-up questions, which are then not trained on
TEXTS_AT_ONCE = 1024

logger = logging.getLogger(__name__)


def _texts(encoder: Encoder, items: Sequence[Text], side: Side, pooled: Tensor | None = None) -> Texts:
    """Encodes the items, unless their vectors are given as `pooled`."""
    assert encoder.checkpoint is not None
    vectors, bags, vocabulary = [], [], encoder.checkpoint.model.config.tower_config("question").vocab_size
    for start in range(0, len(items), TEXTS_AT_ONCE):
        rows = encoder.tokenize(items[start : start + TEXTS_AT_ONCE], side).rows
        bags.append(bags_of(rows, vocabulary))
        vectors += [torch.from_numpy(encoder.encode(rows, side))] if pooled is None else []
    return Texts(torch.cat(vectors) if pooled is None else pooled, vstack(bags, format="csr"))


def _vectors(texts: Texts, table: Tensor | None, config: DPRConfig) -> Tensor:
    """What the model gives for the texts, with the table or without."""
    return texts.pooled if table is None else joined(texts.pooled, texts.sums(table), config)


def _reciprocal_rank(questions: Texts, sources: Tensor, tokens: TokenTable, table: Tensor | None) -> float:
    """The mean of 1 / the rank of the passage that a question was made from."""
    config = tokens.config
    scores = score_matrix(_vectors(questions, table, config), _vectors(tokens.passages, table, config), config.metric)
    return float((~(scores < scores.gather(1, sources[:, None]))).sum(1).float().reciprocal().mean())


@torch.no_grad()
def _checked_table(
    tokens: TokenTable, first: Tensor, first_loss: float, check: Texts, sources: Tensor
) -> Tensor | None:
    """The trained table, the `first` one or none, whichever the check questions allow."""
    loss = float(tokens(check))
    table = tokens.table() if loss < first_loss else first
    before, after = (_reciprocal_rank(check, sources, tokens, one) for one in (None, table))
    logger.info(
        "On %d check questions: loss %.4f before training and %.4f after; MRR %.3f without token vectors, %.3f with.",
        len(sources), first_loss, loss, before, after,
    )  # fmt: skip
    if after > before:
        return table
    logger.warning("Token vectors do not help this model here, so it is saved as it was.")
    return None


def _with_table(model: DPRModel, table: Tensor, config: DPRConfig) -> None:
    model.config.token_vector_size, model.config.token_vector_weight = table.shape[1], config.token_vector_weight
    for tower in {model.tower("question"), model.tower("passage")}:
        tower.token_vectors = nn.Embedding.from_pretrained(table.to(model.device, copy=True), freeze=False)


def _hits(questions: Tensor, vectors: Tensor, passages: Sequence[Passage], metric: str) -> Iterator[list[Hit]]:
    depth = depth_for_rows(passages, DEPTH)
    for question in questions:
        scores, places = score_matrix(question[None], vectors, metric)[0].topk(depth)
        yield best_of_each_document([Hit(score, passages[at]) for score, at in zip(scores.tolist(), places.tolist())])


def _measure(
    asked: Texts, passages: Sequence[Passage], corpus: Texts, table: Tensor | None, config: DPRConfig, judge: Judge
) -> Figures:
    """From the vectors that are known already, which spares embedding the corpus again."""
    before, after = (
        judge.judge(_hits(_vectors(asked, one, config), _vectors(corpus, one, config), passages, config.metric)).metrics
        for one in (None, table)
    )
    return {**judge.counts, **after, "before": before}


def _check_start(config: DPRConfig, model: PathLike) -> None:
    if config.token_vector_size:
        raise UserError(f"{model} has been adapted already; start from the model that it was made from")
    if config.tower_config("question").vocab_size != config.tower_config("passage").vocab_size:
        raise UserError(f"the towers of {model} differ in vocab_size, so they cannot share token vectors")


def _check_flags(sources: Sources, run: RunOptions) -> None:
    if world_size() > 1:
        raise UserError("adapt runs in one process; to share out the embedding, make an index first and pass that")
    if sources.corpus:
        raise UserError("adapt takes its corpus as CORPUS, and not as --corpus")
    if run.gradient_checkpointing:
        raise UserError("adapt does not train the encoder, so --gradient-checkpointing would save nothing")


def adapt(
    model: PathLike,
    corpus: PathLike,
    out: PathLike,
    *,
    eval_data: PathLike | None = None,
    adapting: Adapting = ADAPTING_DEFAULTS,
    sources: Sources = SOURCE_DEFAULTS,
    run: RunOptions = RUN_DEFAULTS,
    files: FileOptions = FILE_DEFAULTS,
) -> Figures:
    """Adds token vectors to `model`, and saves the result in `out`. `corpus` may be an index that `model` made.

    Returns the figures of the questions in `eval_data`, if that is given, with those from `before` adapting.
    """
    _check_flags(sources, run)
    index = corpus if is_index(corpus) else None
    with Workspace(out, COMMAND, run) as workspace, ExitStack() as stack:
        dataset, trained = Dataset(corpus, [], {}, corpus, inline=False), read_trained_rows(Path(model)) or set()
        if eval_data:
            dataset = replace(read_evaluation_set(eval_data, sources, files, must_have_named=False), corpus=corpus)
        # Token vectors are summed over what the encoder reads at once, so a passage gets just one vector here.
        collection = stack.enter_context(open_collection(dataset, index, replace(sources, truncate=True), files))
        judge = Judge(dataset, collection, trained=trained) if eval_data else None
        passages = list(collection.store.passages())
        sample = sorted(random.Random(run.seed).sample(range(len(passages)), min(len(passages), MOST_PASSAGES)))
        made_up = made_up_questions([passages[place] for place in sample], adapting.questions, run.seed)
        encoder = load_encoder(model, Placement(run.device), index)
        checkpoint = encoder.checkpoint
        assert checkpoint is not None
        checkpoints.detach_from_files(checkpoint.model)  # OUT may be its folder, which Windows cannot rename if mapped
        _check_start(checkpoint.model.config, model)

        with closing(collection.engine(encoder)) as engine, engine.reading() as store:
            if list(store.passages()) != passages:
                raise UserError(f"{corpus} was changed while it was being read; run this again")
            rows, vectors = store.live_vectors()
            # An index reads a long passage in windows. The model alone reads it as far as its limit, in one piece.
            if len(long := np.flatnonzero(np.isin(rows, store.windows()[0]))):
                vectors[long] = encoder.embed([passages[place].for_model() for place in long], "passage")
            pooled = torch.from_numpy(vectors)
        whole = _texts(encoder, [passage.for_model() for passage in passages], "passage", pooled)
        logger.info("Encoding %d questions, made up from %d of %d passages.", len(made_up), len(sample), len(passages))
        questions = _texts(encoder, list(made_up), "question")
        # Those of --eval are encoded now, while the model has no token vectors.
        asked = _texts(encoder, [question.text for question in judge.questions], "question") if judge else questions
        checks = min(MOST_CHECK_QUESTIONS, len(made_up) // 5)
        check, learned = questions.take(range(checks)), questions.take(range(checks, len(made_up)))

        set_seed(run.seed)
        config, sampled = copy.deepcopy(checkpoint.model.config), whole.take(sample)
        config.token_vector_size = adapting.size
        config.token_vector_weight = adapting.weight * spread(check.pooled, sampled.pooled, config.metric)
        tokens = TokenTable(config, sampled, token_weights(whole.bags))
        with torch.no_grad():
            first, first_loss = tokens.table(), float(tokens(check))
        identity = [encoder.facts.fingerprint, adapting, [passage.content_id() for passage in passages]]
        trainer = TableTrainer(tokens, learned, run, workspace, identity)
        trainer.fit()
        table = _checked_table(tokens.cpu(), first, first_loss, check, torch.tensor(list(made_up.values())[:checks]))

        checkpoint.model.set_precision("float32")
        outcome = "that did not help, so all of it is unchanged"
        if table is not None:
            _with_table(checkpoint.model, table, config)
            outcome = "its encoder is unchanged, and its token vectors show how common each token is in those passages"
        description = (
            f"Trained on {len(passages):,} passages of {as_text(data_name(corpus))}, with no labels; {outcome}."
        )
        measure = partial(_measure, asked, passages, whole, table, config)
        return save_and_measure(workspace, checkpoint, corpus, description, trained, judge, measure)
