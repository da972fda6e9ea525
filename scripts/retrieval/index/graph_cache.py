"""Keeps a model's towers on disk as ONNX graphs, so that a search starts without torch.

The cache is made from the model whenever it is missing, damaged or out of date, so it may be deleted at any time.
"""

import json
import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from tokenizers import Tokenizer

from triptych.dpr.processing_dpr import Side
from triptych.errors import UserError
from triptych.files.cache import SEAL, is_intact, seal
from triptych.files.text import Json, PathLike
from triptych.files.writing import replacing_folder, stamp
from triptych.options import Placement
from triptych.retrieval.index.encoders import Encoder, Facts, Scale
from triptych.retrieval.index.graph_towers import GraphTower
from triptych.runtimes.packed_encoder import Layout, Parts

GRAPHS = ".graphs"  # hidden, so that an index which lies in its own corpus does not read these files
CACHE_VERSION = 2
CONTENTS, TOKENIZER = "contents.json", "tokenizer.json"

logger = logging.getLogger(__name__)


def _source(model: PathLike) -> Json:
    """Changes when a model's folder does. A repo id is not looked up: an index keeps the model that made it."""
    if not Path(model).is_dir():
        return str(model)
    return [str(Path(model).resolve()), {name: own for name, own in stamp(Path(model)).items() if name != SEAL}]


def _threads() -> int:
    """As many as torch would take, but for counting a core's two hardware threads apart."""
    named = os.environ.get("OMP_NUM_THREADS", "")
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return (int(named) if named.isdecimal() else 0) or min(cores or 1, 16)


def _write_tower(parts: Parts, name: str, owner: str, is_int8: bool, folder: Path) -> Json:
    """Where one tower serves both sides, they have the same `owner`, and share its tables."""
    assert isinstance(parts.graph, bytes)
    (folder / f"{name}.onnx").write_bytes(parts.graph)
    tables = {table: f"{owner}.{table}.npy" for table in parts.tables}
    for table, values in parts.tables.items():
        is_halved = is_int8 and table == "words" and np.abs(values).max() < np.finfo(np.float16).max
        np.save(folder / tables[table], values.astype(np.float16) if is_halved else values)
    return {"graph": f"{name}.onnx", "layout": parts.layout, "tables": tables, "singly": parts.singly}


def save_graphs(encoder: Encoder, model: PathLike, folder: Path, sides: Sequence[Side]) -> None:
    """Does nothing for a model that has no graph, or where the folder cannot be written."""
    from triptych.retrieval.index.models import obstacle_to_graphs, tower_parts

    assert encoder.checkpoint is not None
    network, precision = encoder.checkpoint.model, "int8" if encoder.placement.precision == "int8" else "float32"
    if obstacle_to_graphs(network, precision):
        return
    try:
        with replacing_folder(folder, "search", overwrite=True) as draft:
            towers = {}
            for side in sides:
                owner = side if network.config.use_biencoder else "both"
                parts = tower_parts(network, side, "onnx", precision)
                towers[side] = _write_tower(parts, side, owner, precision == "int8", draft)
            encoder.tokenizer.backend_tokenizer.save(str(draft / TOKENIZER), pretty=False)
            contents = {
                "version": CACHE_VERSION,
                "source": _source(model),
                "facts": encoder.facts,
                "scale": encoder.scale,
                "placement": encoder.placement,
                "precision": precision,
                "truncation_side": encoder.tokenizer.truncation_side,
                "towers": towers,
            }
            (draft / CONTENTS).write_text(json.dumps(contents), encoding="utf-8")
            seal(draft)
    except (UserError, OSError) as error:
        logger.debug("The graphs were not kept: %s", error)


def read_graphs(folder: Path, model: PathLike, sides: Sequence[Side]) -> Encoder | None:
    """None if they are missing, damaged or out of date."""
    if not is_intact(folder := folder.absolute()):
        return None
    with suppress(Exception):  # another command may just be replacing them, and each library has its own error
        saved = json.loads((folder / CONTENTS).read_text(encoding="utf-8"))
        if (saved["version"], saved["source"]) != (CACHE_VERSION, _source(model)) or set(sides) - set(saved["towers"]):
            return None
        facts, towers = Facts(*saved["facts"]), dict[Side, GraphTower]()
        for side, own in saved["towers"].items():
            tables = {table: np.load(folder / name, mmap_mode="r") for table, name in own["tables"].items()}
            parts = Parts(str(folder / own["graph"]), Layout(*own["layout"]), tables, own["singly"])
            towers[side] = GraphTower(parts, facts, "onnx", saved["precision"], _threads())
        towers["question"].encoder.session(1)
        backend = Tokenizer.from_file(str(folder / TOKENIZER))
        tokenizer = SimpleNamespace(backend_tokenizer=backend, truncation_side=saved["truncation_side"])
        return Encoder(facts, tokenizer, towers, Placement(*saved["placement"]), known_scale=Scale(*saved["scale"]))
    return None


def open_encoder(
    model: PathLike, wanted: Placement, folder: Path, sides: Sequence[Side], index: Path | None = None
) -> Encoder:
    """From the graphs in `folder`. The model is loaded if they cannot do what is `wanted`.

    What is left open is then as it was for `index`.
    """
    model = Path(model).resolve() if Path(model).is_dir() else model
    index = index and index.absolute()

    @cache
    def load() -> Encoder:
        from triptych.retrieval.index.models import load_encoder

        return load_encoder(model, wanted, index)

    if wanted.backend not in (None, "onnx") or wanted.device not in (None, "auto", "cpu"):
        return load()
    encoder = read_graphs(folder, model, sides)
    if encoder is None and wanted.precision in (None, "auto") and wanted.backend is None:
        save_graphs(load(), model, folder, sides)
        encoder = read_graphs(folder, model, sides)
    if encoder is None or wanted.precision not in (None, "auto", encoder.placement.precision):
        return load()
    return replace(encoder, load=load)
