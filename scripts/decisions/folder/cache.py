"""What MIMIR's commands keep in the user's cache: the default model, and the vectors of long lists of options."""

import logging
from functools import cache
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from triptych.decisions import presets
from triptych.decisions.kind import MIMIR
from triptych.errors import UserError
from triptych.files.cache import cache_part, cached_folder
from triptych.files.journals import key_of
from triptych.hub import checkpoints
from triptych.mimir.configuration_mimir import FORMAT_VERSION
from triptych.mimir.extra_open_questions import Texts, TextVectors
from triptych.mimir.pipeline_tasks import weights_digest

CACHE_VERSION = 2
VECTORS = "vectors.safetensors"

logger = logging.getLogger(__name__)


def default_model() -> Path:
    """The folder of a new model with the default encoder and reader. It is built if it is missing or damaged."""
    key = key_of(CACHE_VERSION, FORMAT_VERSION, presets.ASKING_ENCODER, presets.READER)
    folder = cache_part("models") / f"ask-{key}"

    def build(draft: Path) -> None:
        logger.info("Building the default model, once, in %s. It takes 2.1 GB.", folder)
        checkpoints.save(MIMIR, MIMIR.build("small", None), draft, "mimir")

    return cached_folder(folder, "ask", build)


def kept_on_disk(vectors: TextVectors, texts: Texts, as_classes: bool) -> Tensor:
    """As `vectors.encode`, but a long list is encoded only by the first command that meets it."""
    if as_classes:  # so few are encoded in some seconds
        return vectors.encode(texts, as_classes)
    model = vectors.model
    layout = model.config.chunk_tokens, model.arithmetic
    folder = cache_part("options") / key_of(CACHE_VERSION, weights_digest(model.encoder), layout, texts)

    @cache
    def encoded() -> Tensor:
        logger.info("Encoding %d options, once. Their vectors are kept in %s.", len(texts), folder)
        return vectors.encode(texts, as_classes)

    try:
        cached_folder(folder, "ask", lambda draft: save_file({"vectors": encoded()}, draft / VECTORS))
        return load_file(folder / VECTORS)["vectors"]
    except (OSError, SafetensorError, UserError) as error:  # such as a full disk
        logger.warning("The options' vectors could not be kept for later commands: %s", error)
        return encoded()
