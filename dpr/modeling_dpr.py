"""Dense Passage Retrieval on any built-in encoder: one or two towers whose vectors' dot product ranks passages."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput, logging

from .configuration_dpr import DPRConfig
from .loss import contrastive_loss, dot_products
from .precision import PrecisionMixin
from .text import Passage, Tokenized, batches_by_length, pad, tokenize
from .towers import build_tower, position_limit, run_tower

if TYPE_CHECKING:  # this makes save_pretrained copy the file, without the cost of importing sentence-transformers
    from .sentence_module import Towers  # noqa: F401

QUESTION_TOWER, PASSAGE_TOWER = "question_encoder.", "ctx_encoder."
BATCH_TOKENS = 2048  # larger batches fall out of a CPU's caches
GPU_BATCH_TOKENS = 32_768
SENTENCE_TRANSFORMERS_FILES = {
    "modules.json": [{"idx": 0, "name": "0", "path": "", "type": "sentence_module.Towers"}],
    "config_sentence_transformers.json": {"model_type": "SentenceTransformer", "similarity_fn_name": "dot"},
}

logger = logging.get_logger("transformers.dpr_dual")


@dataclass
class DPRModelOutput(ModelOutput):
    """B questions with C passages each, and vectors of H numbers."""

    loss: Tensor | None = None
    q2c_scores: Tensor | None = None  # B x B*C
    c2q_scores: Tensor | None = None  # B x B, positives against questions; only with mutual_information
    question_embeddings: Tensor | None = None  # B x H
    ctx_embeddings: Tensor | None = None  # B*C x H


class DPRModel(PrecisionMixin, PreTrainedModel):
    config_class = DPRConfig
    main_input_name = "questions_input_ids"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_flash_attn = True

    def __init__(self, config: DPRConfig) -> None:
        super().__init__(config)
        config.check()
        self.question_encoder = build_tower(config.encoder, config)
        self.ctx_encoder = build_tower(config.ctx_encoder or config.encoder, config) if config.use_biencoder else None
        self._passage_tower_copied = False
        self.post_init()

    def tower(self, side: str) -> Any:
        return self.ctx_encoder if side == "passage" and self.ctx_encoder is not None else self.question_encoder

    def embed(self, side: str, ids: Tensor, mask: Tensor | None = None, token_types: Tensor | None = None) -> Tensor:
        """`side` is "question" or "passage"."""
        with self._at_precision():
            return run_tower(self.tower(side), self.config, ids, mask, token_types)

    def forward(
        self,
        questions_input_ids: Tensor,
        questions_attention_mask: Tensor | None = None,
        questions_token_type_ids: Tensor | None = None,
        ctx_input_ids: Tensor | None = None,
        ctx_attention_mask: Tensor | None = None,
        ctx_token_type_ids: Tensor | None = None,
        *,
        return_loss: bool = False,
        false_negatives: Tensor | None = None,
        return_dict: bool | None = None,
    ) -> DPRModelOutput | tuple[Tensor | None, ...]:
        """Questions are B x Lq and passages B x C x Lc: each question's positive, then its hard negatives.

        false_negatives: B x B*C, true for the pairs that the loss should leave out.
        """
        if ctx_input_ids is None or ctx_input_ids.dim() != 3 or ctx_input_ids.shape[0] != questions_input_ids.shape[0]:
            raise ValueError("ctx_input_ids must be B x C x Lc, with the B of questions_input_ids")
        questions = self.embed("question", questions_input_ids, questions_attention_mask, questions_token_type_ids)
        mask, types = (
            None if part is None else part.flatten(0, 1) for part in (ctx_attention_mask, ctx_token_type_ids)
        )
        passages = self.embed("passage", ctx_input_ids.flatten(0, 1), mask, types)
        scores = dot_products(questions, passages)
        positives = torch.arange(scores.shape[0], device=scores.device) * ctx_input_ids.shape[1]
        outputs = (scores, scores[:, positives].T if self.config.mutual_information else None, questions, passages)
        loss = contrastive_loss(scores, positives, self.config, false_negatives) if return_loss else None
        if self.config.return_dict if return_dict is None else return_dict:
            return DPRModelOutput(loss, *outputs)
        return outputs if loss is None else (loss, *outputs)

    def length_limit(self, side: str) -> int:
        limit = position_limit(self.tower(side))
        return min(limit, getattr(self.config, f"max_{side}_length") or limit)

    def tokenize(self, texts: Sequence[Passage], tokenizer: Any, side: str, prefix: str | None = None) -> Tokenized:
        prefix = getattr(self.config, f"{side}_prefix") if prefix is None else prefix
        return tokenize(texts, tokenizer, self.config, prefix, self.length_limit(side))

    @torch.no_grad()
    def encode_tokens(self, rows: Sequence[Sequence[int]], side: str) -> Tensor:
        """One float32 vector a row, on the CPU."""
        if self.training:
            raise ValueError("the model is in training mode, where dropout makes vectors random; call model.eval()")
        vectors = torch.empty(len(rows), self.config.embedding_size)
        pad_id = self.tower(side).config.pad_token_id or 0
        for group in batches_by_length(rows, BATCH_TOKENS if self.device.type == "cpu" else GPU_BATCH_TOKENS):
            vectors[group] = self.embed(side, *pad([rows[index] for index in group], pad_id, self.device)).cpu()
        return vectors

    def _encode(self, texts: Passage | Sequence[Passage], tokenizer: Any, side: str) -> Tensor:
        rows, cut = self.tokenize([texts] if isinstance(texts, str | dict) else list(texts), tokenizer, side)
        if cut:
            logger.warning(f"{cut} of {len(rows)} {side}s were cut to {self.length_limit(side)} tokens.")
        return self.encode_tokens(rows, side)

    def encode_questions(self, texts: str | Sequence[str], tokenizer: Any) -> Tensor:
        """Texts x H, with the saved prefix and length limit."""
        return self._encode(texts, tokenizer, "question")

    def encode_passages(self, texts: Passage | Sequence[Passage], tokenizer: Any) -> Tensor:
        """Texts x H. A passage is a text, or `{"title": ..., "text": ...}`."""
        return self._encode(texts, tokenizer, "passage")

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        # torch hands each module a copy of the dict, and loads the children from it afterwards.
        *_, error_messages = args
        if self.ctx_encoder is not None:
            question, passage = prefix + QUESTION_TOWER, prefix + PASSAGE_TOWER
            if not any(name.startswith(passage) for name in state_dict):
                names = [name.removeprefix(question) for name in state_dict if name.startswith(question)]
                state_dict.update({passage + name: state_dict[question + name].clone() for name in names})
            elif missing := [name for name in self.ctx_encoder.state_dict(prefix=passage) if name not in state_dict]:
                error_messages.append(f"The passage tower is only partly there: {missing[0]} is missing.")
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _initialize_weights(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        # from_pretrained goes round the hook above. It ends here instead, also when we sit inside another model,
        # and by then it has flagged each tensor that it loaded.
        def loaded(tower: nn.Module) -> set[bool]:
            return {getattr(parameter, "_is_hf_initialized", False) for parameter in tower.parameters()}

        questions, passages = self.question_encoder, self.ctx_encoder
        if module is self and passages is not None and (loaded(questions), loaded(passages)) == ({True}, {False}):
            passages.load_state_dict(questions.state_dict())
            self._passage_tower_copied = True
        super()._initialize_weights(module, *args, **kwargs)

    def _adjust_missing_and_unexpected_keys(self, loading_info: Any) -> None:
        super()._adjust_missing_and_unexpected_keys(loading_info)
        if self._passage_tower_copied:
            loading_info.missing_keys = {
                name for name in loading_info.missing_keys if not name.startswith(PASSAGE_TOWER)
            }

    @classmethod
    def from_pretrained(cls, *args: Any, output_loading_info: bool = False, **kwargs: Any) -> Any:
        """As in transformers, but missing tensors are an error, and so are those that no override accounts for."""
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        if missing := sorted(info["missing_keys"]):
            raise ValueError(f"the checkpoint lacks {len(missing)} tensors: {', '.join(missing[:5])}")
        # Asking for one tower, or for another pooler, leaves tensors over on purpose. transformers lists them.
        spare = (PASSAGE_TOWER + ("" if model.ctx_encoder is None else "pooler."), QUESTION_TOWER + "pooler.")
        if unexpected := sorted(name for name in info["unexpected_keys"] if not name.startswith(spare)):
            raise ValueError(f"the config has no place for {len(unexpected)} tensors: {', '.join(unexpected[:5])}")
        return (model, info) if output_loading_info else model

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        super().save_pretrained(save_directory, *args, **kwargs)
        for name, content in SENTENCE_TRANSFORMERS_FILES.items():
            if not (path := Path(save_directory) / name).exists():
                path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


DPRModel.register_for_auto_class("AutoModel")
