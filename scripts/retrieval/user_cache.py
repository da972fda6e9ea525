"""What search keeps in the user's cache: the default models, and the index of each folder that was searched."""

import hashlib
import logging
import os
from pathlib import Path

from triptych.files.cache import cache_part, cached_folder

logger = logging.getLogger(__name__)


def index_of(folder: Path) -> Path:
    return cache_part("indexes") / hashlib.sha256(os.fsencode(folder.resolve())).hexdigest()[:24]


def default_model_folder(multilingual: bool) -> Path:
    return cache_part("models") / ("multilingual" if multilingual else "english")


def default_model(multilingual: bool = False) -> Path:
    """What `triptych init dpr` writes. It is downloaded on first use, and later changes on the Hub do not reach it."""
    folder = default_model_folder(multilingual)

    def fill(draft: Path) -> None:
        logger.info("Preparing the model in %s. This happens once.", folder)
        from triptych.hub import checkpoints
        from triptych.hub.encoders import chosen_encoder
        from triptych.retrieval.kind import DPR
        from triptych.retrieval.presets import build

        checkpoints.save(DPR, build("small", chosen_encoder(None, multilingual)), draft, folder.name)

    return cached_folder(folder, "search", fill)
