"""Lets sentence-transformers load this folder, whose modules.json names the class `Towers`.

`encode_query` uses the question tower. `encode_document` and plain `encode` use the passage tower.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from transformers import AutoModel, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from .configuration_dpr import Side
from .modeling_dpr import pad
from .processing_dpr import Text

# Every file is named here, and none is run by it. transformers copies the files that an entry file names, and after a
# download was interrupted, it looks no further than those.
if TYPE_CHECKING:
    from .extra_precision import FastLinear  # noqa: F401
    from .pipeline_dpr import VectorPipeline  # noqa: F401

try:
    from sentence_transformers.base.modules import InputModule
except ImportError:  # transformers refuses a repository in which any file needs a package that is absent
    InputModule = object

Features = dict[str, Any]  # what sentence-transformers hands from `preprocess` to `forward`, and reads the vectors from


def _side(task: str | None) -> Side:
    return "question" if task == "query" else "passage"


class Towers(InputModule):
    save_in_root = True

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer

    @classmethod
    def load(cls, model_name_or_path: str, **kwargs: Any) -> "Towers":
        names = kwargs.keys() & {"token", "revision", "local_files_only", "trust_remote_code"}
        hub = {name: kwargs[name] for name in names} | {"cache_dir": kwargs.get("cache_folder")}
        settings = hub | (kwargs.get("config_kwargs") or {}) | (kwargs.get("model_kwargs") or {})
        model = AutoModel.from_pretrained(model_name_or_path, **settings)
        return cls(model, AutoTokenizer.from_pretrained(model_name_or_path, **hub))

    def save(self, output_path: str, *_: object, **__: object) -> None:
        self.model.save_pretrained(output_path)
        self.tokenizer.save_pretrained(output_path)

    @property
    def max_seq_length(self) -> int:
        return self.model.length_limit("passage")

    @max_seq_length.setter
    def max_seq_length(self, tokens: int) -> None:
        self.model.config.max_question_length = self.model.config.max_passage_length = tokens

    def get_embedding_dimension(self) -> int:
        return self.model.config.embedding_size

    def preprocess(
        self, inputs: Sequence[Text], prompt: str | None = None, task: str | None = None, **_: object
    ) -> Features:
        """A prompt takes the place of the saved prefix."""
        rows = self.model.tokenize(inputs, self.tokenizer, _side(task), prefix=prompt or None).rows
        ids, mask = pad(rows, self.tokenizer.pad_token_id or 0, self.model.device)
        config = self.model.config
        sides_differ = config.use_biencoder or (config.question_prefix != config.passage_prefix and not prompt)
        is_guessed = sides_differ and task not in ("query", "document")
        return {"input_ids": ids, "attention_mask": mask, "side": _side(task), "is_guessed": is_guessed}

    def forward(self, features: Features, **_: object) -> Features:
        if self.model.training and features.get("is_guessed"):
            raise ValueError(
                "this model reads questions and passages differently, so the training arguments must say which each "
                "column holds, as in router_mapping={'anchor': 'query', 'positive': 'document', 'negative': 'document'}"
            )
        vectors = self.model.embed(features["side"], features["input_ids"], features["attention_mask"])
        return features | {"sentence_embedding": vectors}
