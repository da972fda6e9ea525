"""MIMIR's encoder in ONNX Runtime or OpenVINO. The head and the match path are small, and stay in torch."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from triptych.mimir.modeling_mimir import Encoded, Inputs, MimirModel, pooled_tokens
from triptych.runtimes.encoder_graphs import converted
from triptych.runtimes.packed_encoder import BATCH_TOKENS, Row, starts_of

BATCHES_A_THREAD = 8  # in a batch of the pipeline's. With fewer, the threads would often wait for the slowest one


class EncoderRuntime(nn.Module):
    """It takes inputs as the processor lays them out: each row's real tokens come first."""

    def __init__(self, model: MimirModel, backend: str) -> None:
        super().__init__()
        self.backend, self.precision = backend, model.precision
        self.encode = converted(model.encoder, backend, model.precision, model.config.injection_layer)
        self.pooled_tokens, self.dtype = partial(pooled_tokens, model.encoder), model.dtype
        self.batch_tokens = BATCHES_A_THREAD * BATCH_TOKENS * torch.get_num_threads()

    def extra_repr(self) -> str:
        return f"backend={self.backend}, precision={self.precision}"

    @staticmethod
    def _chunks(inputs: Inputs, typed_vectors: Tensor) -> list[Row]:
        chunk, position = inputs.typed_chunk.numpy(), inputs.typed_position.numpy()
        vectors, with_values, rows = typed_vectors.float().numpy(), set(chunk.tolist()), []
        for number, (ids, mask) in enumerate(zip(inputs.chunk_ids.numpy(), inputs.chunk_mask.numpy())):
            added = (position[chunk == number], vectors[chunk == number]) if number in with_values else None
            rows.append(Row(ids[mask], added=added))
        return rows

    def _candidates(self, inputs: Inputs) -> dict[int, Row]:
        """By their number. A row with an empty text mask is not encoded."""
        ids, mask = inputs.candidate_ids.numpy(), inputs.candidate_mask.numpy()
        pooled = self.pooled_tokens(inputs.candidate_text_mask).numpy()
        return {n: Row(ids[n, mask[n]], pooled[n, mask[n]]) for n in np.flatnonzero(pooled.any(1)).tolist()}

    def forward(self, inputs: Inputs, typed_vectors: Tensor) -> Encoded:
        chunks, candidates = self._chunks(inputs, typed_vectors), self._candidates(inputs)
        states = self.encode([*chunks, *candidates.values()])
        options = np.zeros((len(inputs.candidate_ids), states[0].shape[1]), np.float32)
        for number, own in zip(candidates, states[len(chunks) :]):
            options[number] = own.mean(0)
        starts = torch.from_numpy(starts_of(np.array([len(row.ids) for row in chunks])))
        tokens = torch.from_numpy(np.concatenate(states[: len(chunks)]))
        return Encoded(tokens.to(self.dtype), starts, torch.from_numpy(options).to(self.dtype))
