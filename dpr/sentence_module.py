"""Lets sentence-transformers load this folder: `encode_query` takes the question tower, all else the passage tower."""

from typing import Any

from transformers import AutoModel, AutoTokenizer

from .text import pad

try:
    from sentence_transformers.base.modules import InputModule
except ImportError:  # transformers refuses a repository in which any file needs a package that is absent
    InputModule = object


def _side(task: str | None) -> str:
    return "question" if task == "query" else "passage"


class Towers(InputModule):
    save_in_root = True

    def __init__(self, model: Any, tokenizer: Any) -> None:
        super().__init__()
        self.model, self.tokenizer = model, tokenizer

    @classmethod
    def load(cls, model_name_or_path: str, **kwargs: Any) -> "Towers":
        hub: dict[str, Any] = {
            name: kwargs[name]
            for name in ("token", "revision", "local_files_only", "trust_remote_code")
            if name in kwargs
        }
        hub["cache_dir"] = kwargs.get("cache_folder")
        settings = hub | (kwargs.get("config_kwargs") or {}) | (kwargs.get("model_kwargs") or {})
        model = AutoModel.from_pretrained(model_name_or_path, **settings)
        return cls(model, AutoTokenizer.from_pretrained(model_name_or_path, **hub))

    def save(self, output_path: str, *_: Any, **__: Any) -> None:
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

    def preprocess(self, inputs: Any, prompt: str | None = None, task: str | None = None, **_: Any) -> dict[str, Any]:
        """A prompt takes the place of the saved prefix."""
        rows = self.model.tokenize(inputs, self.tokenizer, _side(task), prefix=prompt or None).rows
        ids, mask = pad(rows, self.tokenizer.pad_token_id or 0, self.model.device)
        return {"input_ids": ids, "attention_mask": mask, "side": _side(task)}

    def forward(self, features: dict[str, Any], **_: Any) -> dict[str, Any]:
        vectors = self.model.embed(features["side"], features["input_ids"], features["attention_mask"])
        return features | {"sentence_embedding": vectors}
