"""Loads a model as an `Encoder`, on the fastest backend here, and converts its towers to graphs. This needs torch."""

import hashlib
import json
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec

import torch

from triptych.dpr.extra_precision import has_bfloat16
from triptych.dpr.modeling_dpr import DPRModel
from triptych.dpr.processing_dpr import Side
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.hub.devices import BACKEND_PRECISIONS, find_device, place_model
from triptych.hub.kinds import Checkpoint
from triptych.mimir.pipeline_tasks import weights_digest
from triptych.options import OPEN_PLACEMENT, TORCH, Placement
from triptych.retrieval.index.encoders import OPTIONAL_FIELDS, SIDES, Encoder, Facts, Fingerprint, Tower
from triptych.retrieval.index.graph_towers import POOLER_ACTIVATIONS, GraphTower
from triptych.retrieval.index.store import reading
from triptych.retrieval.kind import DPR
from triptych.runtimes.encoder_graphs import Rounding, as_array, encoder_parts, obstacle
from triptych.runtimes.packed_encoder import Parts

VECTOR_FIELDS = (
    "pooler_type", "pooler_activation", "normalize", "question_prefix", "passage_prefix", "max_question_length",
    "max_passage_length", "title_format", "lower_case",
)  # fmt: skip
AFTER_THE_ENCODER = ("pooler.dense.", "encode_proj.", "token_vectors.")


def fingerprint(checkpoint: Checkpoint[DPRModel]) -> Fingerprint:
    """It reads every weight, which takes about a second a gigabyte. Indexes store it, so its form must not change."""
    model, tokenizer, _ = checkpoint
    vocabulary = json.dumps(sorted(tokenizer.get_vocab().items()))
    return {
        "weights": weights_digest(model),
        "vocabulary": hashlib.sha256(vocabulary.encode()).hexdigest(),
        **{name: getattr(model.config, name) for name in VECTOR_FIELDS},
        **{name: value for name, usual in OPTIONAL_FIELDS.items() if (value := getattr(model.config, name)) != usual},
    }


def obstacle_to_graphs(model: DPRModel, precision: str | None) -> str | None:
    """Why its towers cannot be converted, if they cannot."""
    if model.config.pooler_type == "ffn_pooler" and model.config.pooler_activation not in POOLER_ACTIVATIONS:
        return f"--backend knows a pooler with {', '.join(POOLER_ACTIVATIONS)}, and this model's has another"
    return next(filter(None, (obstacle(model.tower(side), precision == "int8") for side in SIDES)), None)


def tower_parts(model: DPRModel, side: Side, backend: str, precision: str) -> Parts:
    """Questions come one at a time, so in ONNX Runtime theirs is the graph that is quicker for a single text."""
    tower, is_int8 = model.tower(side), precision == "int8"
    singly = is_int8 and side == "question" and backend == "onnx"
    parts = encoder_parts(tower, Rounding(is_int8, is_portable=backend == "onnx", one_scale=singly))
    after = {name: as_array(own) for name, own in tower.named_parameters() if name.startswith(AFTER_THE_ENCODER)}
    return parts._replace(tables={**parts.tables, **after})


def _tower(model: DPRModel, side: Side, facts: Facts, backend: str) -> Tower:
    """Another backend's is converted on its first use."""
    if backend == TORCH:
        return lambda rows: model.encode_tokens(rows, side).numpy()
    parts = partial(tower_parts, model, side, backend, precision := model.precision)
    tower = cache(lambda: GraphTower(parts(), facts, backend, precision, torch.get_num_threads()))
    return lambda rows: tower()(rows)


def as_encoder(checkpoint: Checkpoint[DPRModel], backend: str = TORCH, for_questions: str | None = None) -> Encoder:
    """The model stays on its device, in its precision. `for_questions` is their backend, if they have their own."""
    model, made_by = checkpoint.model, fingerprint(checkpoint)
    facts = Facts(made_by, {side: model.length_limit(side) for side in SIDES}, model.config.embedding_size)
    towers = {side: _tower(model, side, facts, own) for side, own in zip(SIDES, (for_questions or backend, backend))}
    placement = Placement(str(model.device), model.precision, backend)
    return Encoder(facts, checkpoint.tokenizer, towers, placement, checkpoint)


def _settled(model: DPRModel, wanted: Placement, made: Placement) -> Placement:
    """Fills in what is not `wanted`: as the index was `made` where that works here, and otherwise the fastest."""
    named = None if wanted.precision == "auto" else wanted.precision
    names_accelerator = wanted.device not in (None, "auto", "cpu")
    precision = named or (None if names_accelerator and made.precision == "int8" else made.precision)

    def can_run(backend: str | None) -> bool:
        if backend not in BACKEND_PRECISIONS:
            return backend == TORCH
        is_here = not names_accelerator and (backend == "onnx" or find_spec(backend) is not None)
        has_precision = precision in (None, *BACKEND_PRECISIONS[backend])
        return is_here and has_precision and not obstacle_to_graphs(model, precision or "int8")

    fastest = [TORCH]
    if wanted.backend or precision == "int8" or find_device(wanted.device).type == "cpu":
        # OpenVINO's lead comes from attention in bfloat16. On a CPU without that, it is the slower of the two.
        fastest = [*["openvino"] * has_bfloat16(torch.device("cpu")), "onnx", TORCH]
    backend = wanted.backend or next(filter(can_run, [made.backend, *fastest]))
    if backend in BACKEND_PRECISIONS and not named and precision not in BACKEND_PRECISIONS[backend]:
        precision = "int8"
    return Placement(wanted.device, precision or wanted.precision, backend)


def placed_encoder(checkpoint: Checkpoint[DPRModel], wanted: Placement, index: PathLike | None = None) -> Encoder:
    """Moves the model, and sets its precision."""
    made = OPEN_PLACEMENT
    if index is not None:
        with suppress(UserError), reading(index) as store:  # the caller opens it next, and reports what is wrong then
            made = Placement(None, store.settings["precision"], store.settings["backend"])
    placed = place_model(checkpoint.model, _settled(checkpoint.model, wanted, made))
    if placed.backend == TORCH:
        return as_encoder(checkpoint)
    if why := obstacle_to_graphs(checkpoint.model, placed.precision):
        raise UserError(why)
    is_open = wanted.backend is None and placed.precision in BACKEND_PRECISIONS["onnx"]
    return as_encoder(checkpoint, str(placed.backend), "onnx" if is_open else None)


def load_encoder(name: PathLike, wanted: Placement = OPEN_PLACEMENT, index: PathLike | None = None) -> Encoder:
    return placed_encoder(checkpoints.load(DPR, name), wanted, index)
