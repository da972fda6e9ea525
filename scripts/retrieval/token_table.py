"""Learns a vector for each token, so that vectors alone can match keywords.

An encoder blurs the words that it has seldom met, and a collection's own terms are such words. The *keyword score* of
two texts, which is the cosine of their tf-idf weights, keeps those apart. But it needs one number for each token of
the vocabulary. Sums of random token vectors give the same cosine in few numbers, with some error. Training moves that
error away from where it matters: the passages that a question's fused score ranks highest.

The encoder stays as it is. So each text goes through it only once, and a step costs little.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from scipy.sparse.linalg import norm
from torch import Tensor, nn

from triptych.dpr.configuration_dpr import DPRConfig
from triptych.dpr.modeling_dpr import score_matrix
from triptych.options import RunOptions
from triptych.trainer.batch_order import batch_indices, planned_steps
from triptych.trainer.clocked_trainer import Batch, ClockedTrainer
from triptych.trainer.workspace import Workspace

BATCH_SIZE = 512
EPOCHS = 8
LEARNING_RATE = 0.1
RARITY_POWER = 0.75  # a token's weight is this power of its inverse document frequency
CANDIDATES = 50  # how many of a question's passages the loss looks at
# Models' scores have different scales. Their *spread* is how far a question's best score lies above its hundredth.
SPREAD_DEPTH = 100
LOSS_SCALE = 100.0  # only to make the log readable


class Texts(NamedTuple):
    pooled: Tensor  # the encoder's vectors
    bags: csr_array  # texts x vocabulary

    def take(self, places: Sequence[int]) -> "Texts":
        return Texts(self.pooled[list(places)], self.bags[list(places)])

    def sums(self, table: Tensor) -> Tensor:
        """What the model's `sum_of_tokens` gives for these texts, but with each distinct token looked up once."""
        parts = (self.bags.indices, self.bags.indptr[:-1], self.bags.data)
        tokens, starts, weights = (torch.from_numpy(part).to(table.device) for part in parts)
        summed = F.embedding_bag(tokens.long(), table, starts.long(), mode="sum", per_sample_weights=weights)
        return F.normalize(summed, dim=1)


def bags_of(rows: Sequence[Sequence[int]], vocabulary: int) -> csr_array:
    """The square root of how often each token occurs in each row."""
    tokens, starts = np.fromiter(chain.from_iterable(rows), np.int64), np.cumsum([0, *map(len, rows)])
    counts = csr_array((np.ones(len(tokens), np.float32), tokens, starts), shape=(len(rows), vocabulary))
    counts.sum_duplicates()
    return counts.sqrt()


def token_weights(passages: csr_array) -> np.ndarray:
    texts, vocabulary = passages.shape
    having = np.bincount(passages.indices, minlength=vocabulary)
    return (np.log1p((texts - having + 0.5) / (having + 0.5)) ** RARITY_POWER).astype(np.float32)


def spread(questions: Tensor, passages: Tensor, metric: str) -> float:
    """It is rounded, so that a resumed run gets the same one."""
    best = score_matrix(questions, passages, metric).topk(min(SPREAD_DEPTH, len(passages))).values
    return float(f"{max(float((best[:, 0] - best[:, -1]).mean()), 1e-6):.3g}")


class TokenTable(nn.Module):
    def __init__(self, config: DPRConfig, passages: Texts, weights: np.ndarray) -> None:
        super().__init__()
        self.config, self.passages, self.weights = config, passages, weights
        self.directions = nn.Parameter(torch.randn(len(weights), config.token_vector_size or 0))
        self._by_token = self._tf_idf(passages).T.tocsr()

    def _tf_idf(self, texts: Texts) -> csr_array:
        weighted = csr_array(texts.bags * self.weights)
        return csr_array(weighted * (1 / norm(weighted, axis=1).clip(min=1e-12))[:, None])

    def table(self) -> Tensor:
        return self.directions * torch.from_numpy(self.weights).to(self.directions.device)[:, None]

    def forward(self, questions: Texts) -> Tensor:
        """The loss. An error that all of a question's candidates share changes no ranking, so it is their variance."""
        table = self.table()
        keyword_scores = torch.from_numpy((self._tf_idf(questions) @ self._by_token).toarray())
        pooled_scores = score_matrix(questions.pooled, self.passages.pooled, self.config.metric)
        fused = pooled_scores + self.config.token_vector_weight * keyword_scores
        candidates = fused.topk(min(CANDIDATES, fused.shape[1])).indices.to(table.device)
        errors = questions.sums(table) @ self.passages.sums(table).T - keyword_scores.to(table.device)
        return LOSS_SCALE * errors.gather(1, candidates).var(1).mean()


class TableTrainer(ClockedTrainer):
    def __init__(
        self, table: TokenTable, questions: Texts, run: RunOptions, workspace: Workspace, identity: object
    ) -> None:
        self.questions, count = questions, len(questions.pooled)
        self.batch_size = min(run.batch_size or BATCH_SIZE, count)
        super().__init__(table, run, workspace, planned_steps(run, count, self.batch_size, EPOCHS), identity)

    def create_optimizer(self, *_: object, **__: object) -> torch.optim.Optimizer:
        self.optimizer = torch.optim.Adam(self.model.parameters(), self.run.learning_rate or LEARNING_RATE, fused=True)
        return self.optimizer

    def next_batch(self) -> Batch:
        return {"rows": batch_indices(len(self.questions.pooled), self.batch_size, self.run.seed, self.clock.step)}

    def compute_loss(self, model: nn.Module, inputs: Batch, **_: object) -> Tensor:
        return model(self.questions.take(inputs["rows"]))
