"""Reads a sentence-transformers folder's settings, so that our model ranks passages as theirs does."""

import os
import re
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from triptych.dpr.configuration_dpr import SIMILARITIES
from triptych.errors import UserError
from triptych.files.text import Json, read_json

TEMPERATURE_FOR_UNIT_VECTORS = 0.05  # their scores, from -1 to 1, are too close for a softmax to learn from
# A cached copy must have those of these that its repository has, or the model would pool or score in another way.
SETTINGS_FILES = (
    "modules.json",
    "*Pooling/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
POOLING_FLAGS = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean"}
# The E5 family needs prefixes, but names them only in its cards' prose.
# A folder's name may start with the owner's, as in the Hub's cache (`models--intfloat--e5-small-v2/snapshots/HASH`).
E5_NAME = re.compile(
    r"(^|[/\\:_]|--|intfloat-)(multilingual-)?e5-(small|base|large)(-v2|-unsupervised)?"
    r"([/\\]+snapshots[/\\]+[^/\\]+)?[/\\]*$",
    re.IGNORECASE,
)

Fields = dict[str, object]  # for DPRConfig


def _optional_json(path: Path) -> dict[str, Json]:
    return read_json(path) if path.is_file() else {}


def _pooler_type(pooling: dict[str, Json], name: str, has_prompts: bool) -> str:
    flagged = [POOLING_FLAGS.get(key, key) for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    modes = pooling.get("pooling_mode", flagged)
    modes = [modes] if isinstance(modes, str) else modes
    if modes not in (["cls"], ["mean"]) or (has_prompts and not pooling.get("include_prompt", True)):
        raise UserError(
            f"{name} pools in a way that DPR cannot ({', '.join(modes)}); it has cls and mean over all tokens"
        )
    return modes[0]


def _scoring(settings: dict[str, Json], normalize: bool, width: int) -> Fields:
    """sentence-transformers normalises if it has a Normalize module, then truncates, and then takes the similarity."""
    stated = settings.get("similarity_fn_name")
    similarity = stated if stated in SIMILARITIES else "cosine"  # which is what they fall back on
    truncate_dim = settings.get("truncate_dim")
    if isinstance(truncate_dim, int) and truncate_dim >= width:
        truncate_dim = None
    # Among unit vectors, the cosine and the Euclidean distance rank as the dot product does, so that is enough.
    if truncate_dim is None and (similarity == "cosine" or (similarity == "euclidean" and normalize)):
        similarity, normalize = "dot", True
    temperature = TEMPERATURE_FOR_UNIT_VECTORS if normalize or similarity == "cosine" else 1.0
    return {
        "normalize": normalize,
        "truncate_dim": truncate_dim,
        "similarity": similarity,
        "softmax_temperature": temperature,
    }


def stated_fields(folder: Path, name: str, tokenizer: PreTrainedTokenizerBase, width: int) -> Fields:
    """Pooling, scoring, prefixes and the length limit. A plain transformers folder states none of them."""
    if not (folder / "modules.json").is_file():
        return {}
    pooling: Fields = {}
    normalize, settings = False, _optional_json(folder / "config_sentence_transformers.json")
    prompts = settings.get("prompts") or {}
    if not any(prompts.values()) and any(map(E5_NAME.search, (name, os.path.abspath(folder), str(folder.resolve())))):
        prompts = {"query": "query: ", "passage": "passage: "}
    for module in read_json(folder / "modules.json"):
        kind = module["type"].rpartition(".")[2]
        if kind == "Pooling":
            stated = read_json(folder / module["path"] / "config.json")
            pooling = {"pooler_type": _pooler_type(stated, name, any(prompts.values()))}
        elif kind == "Normalize":
            normalize = True
        elif kind != "Transformer":
            raise UserError(f"{name} has a {kind} module, which DPR has no place for")
    text = _optional_json(folder / "sentence_bert_config.json")
    limit = text.get("max_seq_length") or min(tokenizer.model_max_length, 2**20)
    return {
        **pooling,
        **_scoring(settings, normalize, width),
        "max_question_length": limit,
        "max_passage_length": limit,
        "lower_case": text.get("do_lower_case", False),
        "question_prefix": prompts.get("query") or "",
        "passage_prefix": prompts.get("document") or prompts.get("passage") or prompts.get("corpus") or "",
    }
