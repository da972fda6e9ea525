"""A tower in ONNX Runtime or OpenVINO. numpy computes the little that follows the encoder, as `run_tower` does."""

import math
from collections.abc import Callable

import numpy as np

from triptych.retrieval.index.encoders import Facts, Rows
from triptych.runtimes.packed_encoder import PackedEncoder, Parts, Row

POOLER_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "tanh": np.tanh,
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "relu": lambda x: x.clip(min=0),
}


def _mean(states: np.ndarray) -> np.ndarray:
    return states.sum(0) / max(1, len(states))


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


class GraphTower:
    """Beside the encoder's tables, its `parts` have the tensors of what follows it, under their own names."""

    def __init__(self, parts: Parts, facts: Facts, backend: str, precision: str, threads: int) -> None:
        self.tables, self.config = parts.tables, facts.config
        self.encoder = PackedEncoder(parts, backend, precision, threads)

    def _linear(self, name: str, x: np.ndarray) -> np.ndarray:
        return x @ self.tables[f"{name}.weight"].T + self.tables[f"{name}.bias"]

    def _sum_of_tokens(self, row: np.ndarray) -> np.ndarray:
        ids, counts = np.unique(row, return_counts=True)
        return np.sqrt(counts) @ self.tables["token_vectors.weight"][ids]

    def __call__(self, rows: Rows) -> np.ndarray:
        config, is_cosine = self.config, self.config.similarity == "cosine"
        wanted = slice(None) if config.pooler_type == "mean" else slice(1)
        vectors = np.stack(self.encoder([Row(ids, wanted) for ids in rows], _mean))
        if config.pooler_type == "ffn_pooler":
            vectors = POOLER_ACTIVATIONS[config.pooler_activation](self._linear("pooler.dense", vectors))
        if "encode_proj.weight" in self.tables:
            vectors = self._linear("encode_proj", vectors)
        vectors = (_unit(vectors) if config.normalize else vectors)[:, : config.truncate_dim]
        vectors = _unit(vectors) if is_cosine else vectors
        if config.token_vector_size:
            weight = config.token_vector_weight
            sums = _unit(np.stack([self._sum_of_tokens(np.array(row, np.int64)) for row in rows]))
            vectors = np.concatenate([vectors, sums * weight**0.5], axis=1)
            vectors = vectors / (1 + weight) ** 0.5 if config.normalize or is_cosine else vectors
        return vectors.astype(np.float32)
