"""`pipeline("feature-extraction", ...)` for this model. transformers' own would look for a single encoder."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers import Pipeline
from transformers.utils import logging

from .configuration_dpr import DPRError, Side, custom_pipelines
from .modeling_dpr import pad
from .processing_dpr import Text, Texts, each_text, is_single, tokenize

# Every file is named here, and none is run by it. transformers copies the files that an entry file names, and after a
# download was interrupted, it looks no further than those.
if TYPE_CHECKING:
    from .extra_precision import FastLinear  # noqa: F401
    from .sentence_module import Towers  # noqa: F401

Vector = list[list[float]] | Tensor  # 1 x H, as transformers' pipeline also keeps a batch axis for each text
Settings = dict[str, object]

PREPROCESSING = ("side", "truncation", "max_length")
WITHOUT_EFFECT = ("padding", "local_files_only")  # padding changes no vector, and `pipeline` has used the second

logger = logging.get_logger("transformers.dpr_dual")


class VectorPipeline(Pipeline):
    """Gives each text's vector. Texts are passages unless `side="question"`; `return_tensors=True` gives tensors.

    `max_length` lowers the model's limit of tokens. With `truncation=False`, a longer text is refused, and not cut.
    """

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # `pipeline` has replaced the class names in this field with classes, which could not be saved as JSON.
        self.model.config.custom_pipelines = custom_pipelines()

    def _sanitize_parameters(
        self, tokenize_kwargs: Settings | None = None, **given: object
    ) -> tuple[Settings, Settings, Settings]:
        settings = {name: value for name, value in ((tokenize_kwargs or {}) | given).items() if value is not None}
        if settings.get("side", "passage") not in ("question", "passage"):
            raise DPRError(f"side must be 'question' or 'passage', not {settings['side']!r}")
        if settings.get("add_special_tokens"):
            del settings["add_special_tokens"]
        if unknown := sorted(settings.keys() - {*PREPROCESSING, "return_tensors", *WITHOUT_EFFECT}):
            raise DPRError(
                f"this pipeline takes {', '.join(PREPROCESSING)} and return_tensors, but not {', '.join(unknown)}; "
                "the model's config says how a text is tokenised"
            )

        def only(*names: str) -> Settings:
            return {name: settings[name] for name in names if name in settings}

        return only(*PREPROCESSING), only("side"), only("return_tensors")

    def __call__(self, inputs: Texts, **kwargs: Any) -> Vector | list[Vector]:
        """One text gives its vector, and a list or a table gives a list. A generator or a torch Dataset streams."""
        self._sanitize_parameters(side=kwargs.get("side"))
        side = kwargs.get("side") or self._preprocess_params.get("side", "passage")
        if isinstance(inputs, Generator | torch.utils.data.Dataset) and not hasattr(inputs, "column_names"):
            return super().__call__(inputs, **kwargs)
        texts = list(each_text(inputs, side))
        vectors = super().__call__(texts, **kwargs) if texts else []
        return vectors[0] if is_single(inputs, side) else vectors

    def preprocess(
        self, text: Text, side: Side = "passage", truncation: bool | str = True, max_length: int | None = None
    ) -> dict[str, Tensor]:
        config, limit = self.model.config, self.model.length_limit(side)
        limit = min(limit, max_length or limit)
        rows, cut = tokenize([text], self.tokenizer, config, side, config.prefix_for(side), limit)
        if cut and truncation in (False, "do_not_truncate"):
            raise DPRError(f"a {side} is longer than {limit} tokens, and truncation is off")
        if cut:
            logger.warning_once(f"Some {side}s are cut to {limit} tokens.")
        ids, mask = pad(rows, 0, torch.device("cpu"))
        return {"input_ids": ids, "attention_mask": mask}

    def _forward(self, batch: dict[str, Tensor], side: Side = "passage") -> dict[str, Tensor]:
        # The batch was padded on the tokenizer's side. If that is the left, the first token would be padding.
        rows = [ids[mask.bool()].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]
        return {"vectors": self.model.encode_tokens(rows, side)}

    def postprocess(self, output: dict[str, Tensor], return_tensors: bool = False) -> Vector:
        return output["vectors"] if return_tensors else output["vectors"].tolist()
