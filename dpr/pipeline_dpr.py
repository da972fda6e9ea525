"""`pipeline("feature-extraction", ...)` for this model. transformers' own would look for a single encoder."""

from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor
from transformers import Pipeline
from transformers.utils import logging

from .configuration_dpr import DPRError, Side, custom_pipelines
from .inputs import Text, Texts, each_text, is_single
from .tokenizing import pad

Vector = list[list[float]] | Tensor  # 1 x H, as transformers' pipeline also keeps a batch axis for each text
Settings = dict[str, object]

logger = logging.get_logger("transformers.dpr_dual")


class VectorPipeline(Pipeline):
    """Gives each text's vector. Texts are passages unless `side="question"`; `return_tensors=True` gives tensors."""

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # `pipeline` has replaced the class names in this field with classes, which could not be saved as JSON.
        self.model.config.custom_pipelines = custom_pipelines()

    def _sanitize_parameters(
        self, side: Side | None = None, return_tensors: bool | None = None, truncation: bool = True, **others: object
    ) -> tuple[Settings, Settings, Settings]:
        if side not in (None, "question", "passage"):
            raise DPRError(f"side must be 'question' or 'passage', not {side!r}")
        others.pop("local_files_only", None)  # `pipeline` uses it, and then passes it on
        if others or not truncation:
            raise DPRError(
                f"this pipeline takes side and return_tensors, but not {', '.join(others) or 'truncation=False'}; "
                "the model's config says how a text is tokenised"
            )
        sides: Settings = {} if side is None else {"side": side}
        return sides, sides, {} if return_tensors is None else {"return_tensors": return_tensors}

    def __call__(self, inputs: Texts, **kwargs: Any) -> Vector | list[Vector]:
        """One text gives its vector, and a list or a table gives a list. A generator or a torch Dataset streams."""
        self._sanitize_parameters(side=kwargs.get("side"))
        side = kwargs.get("side") or self._preprocess_params.get("side", "passage")
        if isinstance(inputs, Generator | torch.utils.data.Dataset) and not hasattr(inputs, "column_names"):
            return super().__call__(inputs, **kwargs)
        texts = list(each_text(inputs, side))
        vectors = super().__call__(texts, **kwargs) if texts else []
        return vectors[0] if is_single(inputs, side) else vectors

    def preprocess(self, text: Text, side: Side = "passage") -> dict[str, Tensor]:
        rows, cut = self.model.tokenize([text], self.tokenizer, side)
        if cut:
            logger.warning_once(f"Some {side}s are cut to {self.model.length_limit(side)} tokens.")
        ids, mask = pad(rows, 0, torch.device("cpu"))
        return {"input_ids": ids, "attention_mask": mask}

    def _forward(self, batch: dict[str, Tensor], side: Side = "passage") -> dict[str, Tensor]:
        # The batch was padded on the tokenizer's side. If that is the left, the first token would be padding.
        rows = [ids[mask.bool()].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]
        return {"vectors": self.model.encode_tokens(rows, side)}

    def postprocess(self, output: dict[str, Tensor], return_tensors: bool = False) -> Vector:
        return output["vectors"] if return_tensors else output["vectors"].tolist()
