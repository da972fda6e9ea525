"""Converts one of transformers' encoders to a `PackedEncoder`."""

from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel

from triptych.runtimes.encoder_graphs import MODERNBERT, Rounding, design_of, encoder_graph
from triptych.runtimes.packed_encoder import BATCH_TOKENS, Layout, PackedEncoder, Row
from triptych.runtimes.packing import FULL, SLIDING
from triptych.runtimes.sessions import SESSIONS

__all__ = ["BATCH_TOKENS", "Row", "RuntimeEncoder", "as_array", "layout_and_tables"]


def as_array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().float().cpu().numpy()


def layout_and_tables(encoder: PreTrainedModel) -> tuple[Layout, dict[str, np.ndarray]]:
    design, tables = design_of(encoder), {"words": as_array(encoder.get_input_embeddings().weight)}
    if design == MODERNBERT:
        window = encoder.config.local_attention // 2
        return Layout({kind: window if kind == SLIDING else None for kind in encoder.config.layer_types}), tables
    positions = encoder.embeddings.position_embeddings
    tables["positions"] = as_array(positions.weight)
    if hasattr(encoder.embeddings, "token_type_embeddings"):  # every token is of the first type
        tables["positions"] = tables["positions"] + as_array(encoder.embeddings.token_type_embeddings.weight)[0]
    if design == "mpnet":  # a negative distance indexes the table from its end
        longest_text = torch.empty(1, len(positions.weight), 0, device=encoder.device)
        bias = as_array(encoder.encoder.compute_position_bias(longest_text))[0]
        tables["distances"] = np.concatenate([bias[:, 0], bias[:, -1, :-1]], axis=1)
    return Layout({FULL: None}, positions.padding_idx), tables


class RuntimeEncoder(PackedEncoder):
    """It computes with the weights that `encoder` had when it was made."""

    def __init__(
        self, encoder: PreTrainedModel, backend: str, precision: str, injection_layer: int | None = None
    ) -> None:
        (layout, tables), threads = layout_and_tables(encoder), torch.get_num_threads()
        graph = encoder_graph(encoder, Rounding(precision == "int8"), injection_layer)
        open_session = partial(SESSIONS[backend], graph, precision, threads=threads)
        super().__init__(layout._replace(has_injection=injection_layer is not None), tables, open_session, threads)
