"""Turns DPR checkpoints of transformers, of Facebook and of Cerebras into our folders."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import BertConfig, DPRContextEncoder, DPRQuestionEncoder

from triptych.dpr.configuration_dpr import DPRConfig, DPRError
from triptych.dpr.modeling_dpr import DPRModel
from triptych.errors import UserError, checking
from triptych.files.text import PathLike, read_json
from triptych.files.writing import check_output, replacing_folder
from triptych.hub import checkpoints
from triptych.hub.cards import Provenance, as_text, part_credit, read_provenance
from triptych.hub.downloads import local_folder
from triptych.hub.encoders import encoder_fields, load_pretrained
from triptych.hub.kinds import Checkpoint
from triptych.hub.licences import combined
from triptych.retrieval import cerebras
from triptych.retrieval.cerebras import Converted
from triptych.retrieval.kind import DPR
from triptych.retrieval.presets import RELEASE_TOKENIZER

COMMAND = "dpr import"


def _bert_config(folder: Path) -> dict[str, Any]:
    stated = read_json(folder / "config.json")
    kept = {name: value for name, value in stated.items() if name not in ("model_type", "projection_dim")}
    return encoder_fields(BertConfig(**kept))


def _as_published(fields: dict[str, Any], tensors: Mapping[str, Tensor]) -> Converted:
    """Adds what transformers' and Facebook's layouts share.

    Both put [SEP] between title and text. Both use the [CLS] state as it is, so a stored pooler is left out.
    """
    used = {name: t for name, t in tensors.items() if ".pooler." not in name and not name.endswith(".position_ids")}
    projection = used.get("question_encoder.encode_proj.weight")
    projection_dim = None if projection is None else len(projection)
    return fields | {"projection_dim": projection_dim, "title_format": "separator"}, used


def _from_transformers(questions: Path, passages: Path) -> Converted:
    tensors: dict[str, Tensor] = {}
    for tower, folder in ((DPRQuestionEncoder, questions), (DPRContextEncoder, passages)):
        with checking(f"no {tower.__name__} could be read; are the two folders swapped?", UserError):
            stored = load_pretrained(tower, folder, folder).state_dict()
        tensors |= {name.replace(".bert_model.", ".", 1): tensor for name, tensor in stored.items()}
    first, second = _bert_config(questions), _bert_config(passages)
    return _as_published({"encoder": first, "ctx_encoder": None if second == first else second}, tensors)


def _from_file(path: PathLike, encoder: Path, params: PathLike | None) -> Converted:
    stored = checkpoints.read_tensors(path)
    if "model_dict" in stored:  # Facebook's towers are `question_model` and `ctx_model`
        tensors, settings = checkpoints.as_state_dict(stored["model_dict"], path), stored.get("encoder_params")
        length = settings.get("sequence_length") if isinstance(settings, Mapping) else None
        fields = {"encoder": _bert_config(encoder), "max_question_length": length, "max_passage_length": length}
        return _as_published(fields, {name.replace("_model.", "_encoder.", 1): own for name, own in tensors.items()})
    if "model" not in stored:
        raise UserError(f"{path} has neither Facebook's `model_dict` nor Cerebras's `model`")
    if params is None:
        raise UserError(f"{path} is a Cerebras checkpoint, which lacks its sizes; name the run's YAML with --params")
    return cerebras.convert(checkpoints.as_state_dict(stored["model"], path), params)


def import_checkpoint(
    source: PathLike,
    out: PathLike,
    *,
    context: PathLike | None = None,
    encoder: str | None = None,
    params: PathLike | None = None,
    overwrite: bool = False,
) -> Path:
    """Writes a model folder at `out`, and returns its path.

    `source` is Facebook's or Cerebras's torch file, or the folder of transformers' question encoder. That folder needs
    the context encoder's as `context`, and a Cerebras file needs its run's YAML as `params`. A torch file has no
    tokenizer, so `encoder` names the BERT to take one from.
    """
    check_output(out, overwrite)
    if Path(source).suffix == ".mdl":
        raise UserError(f"{source} is Cerebras's HDF5; load it with their tools, and save it again with torch.save")
    if Path(source).is_file():
        vocabulary = local_folder(encoder or RELEASE_TOKENIZER, weights=False)
        fields, tensors = _from_file(source, vocabulary, params)
        provenance = Provenance(licence={"license": "unknown"})
    elif context is None:
        raise UserError(f"{source} is not a file; if it is transformers' question encoder, name the other as --context")
    else:
        questions, passages = (local_folder(name, torch_files=True) for name in (source, context))
        vocabulary = local_folder(encoder, weights=False) if encoder else questions
        fields, tensors = _from_transformers(questions, passages)
        first, second = read_provenance(questions, source), part_credit(passages, str(context))
        bases = (*first.base_models, *second["base_models"])
        provenance = replace(first, base_models=bases, licence=combined(first.licence, [second]))
    with checking(source, DPRError):
        model = DPRModel(DPRConfig(**fields))
    if model.config.use_biencoder and not any(name.startswith("ctx_encoder.") for name in tensors):
        raise UserError(f"{source} has no passage tower")
    checkpoints.load_strictly(model, tensors, source)
    tokenizer = checkpoints.load_tokenizer(vocabulary, model.config.encoder)
    if len(tokenizer) > model.config.encoder.vocab_size:
        raise UserError(f"the tokenizer has more tokens than {source} has vectors for; name its own with --encoder")
    provenance = replace(provenance, description=f"Imported from {as_text(Path(source).name)}, unchanged.")
    with replacing_folder(out, COMMAND, overwrite) as draft:
        checkpoints.save(DPR, Checkpoint(model, tokenizer, provenance), draft, Path(out).resolve().name)
    return Path(out)
