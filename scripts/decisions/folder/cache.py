"""What MIMIR's commands keep in the user's cache: the default model, and the vectors of long lists of options."""

import hashlib
import json
import logging
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from triptych.decisions import presets
from triptych.decisions.kind import MIMIR
from triptych.errors import UserError
from triptych.files.writing import MANIFEST, replacing_file, replacing_folder
from triptych.hub import checkpoints
from triptych.mimir.configuration_mimir import FORMAT_VERSION
from triptych.mimir.extra_open_questions import Texts, TextVectors
from triptych.mimir.pipeline_tasks import weights_digest

CACHE_VERSION = 1

logger = logging.getLogger(__name__)


def _place(kind: str, *identity: object) -> Path:
    digest = hashlib.sha256(json.dumps([CACHE_VERSION, *identity]).encode()).hexdigest()[:24]
    return Path(constants.HF_ASSETS_CACHE, "triptych", kind, digest)


def default_model() -> Path:
    """The folder of a new model with the default encoder and reader. The first call builds it."""
    folder = _place("ask", FORMAT_VERSION, presets.ASKING_ENCODER, presets.READER)
    if not (folder / MANIFEST).is_file():
        logger.info("Building the default model, once, in %s. It takes 1.4 GB.", folder)
        checkpoint = MIMIR.build("small", None)
        with replacing_folder(folder, "ask", overwrite=True) as draft:
            checkpoints.save(MIMIR, checkpoint, draft, "mimir")
    return folder


def kept_on_disk(vectors: TextVectors, texts: Texts, as_classes: bool) -> Tensor:
    """As `vectors.encode`, but a long list is encoded only by the first command that meets it."""
    if as_classes:  # so few are encoded in some seconds
        return vectors.encode(texts, as_classes)
    model = vectors.model
    layout = model.config.chunk_tokens, model.arithmetic
    path = _place("options", weights_digest(model.encoder), layout, texts).with_suffix(".safetensors")
    with suppress(OSError, SafetensorError):
        return load_file(path)["vectors"]
    logger.info("Encoding %d options, once. Their vectors are kept in %s.", len(texts), path)
    encoded = vectors.encode(texts, as_classes)
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)  # a vector says much about its text
        with replacing_file(path) as draft:
            save_file({"vectors": encoded}, draft)
    except (OSError, SafetensorError, UserError) as error:  # such as a full disk, or another process that is writing
        logger.warning("The options' vectors could not be kept for later commands: %s", error)
    return encoded
