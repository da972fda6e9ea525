"""Dense Passage Retrieval: one tower makes a vector of a question, one of a passage, and their dot product is a score.

A tower is any encoder that is built into transformers, and one tower may do both jobs. Names with `ctx` (for context)
are about passages, as in the published model. In shapes, B is the number of questions, C the number of passages for
each, Lq and Lc their lengths in tokens, and H the size of a vector.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ModelOutput, logging

from .configuration_dpr import DPRConfig, Side
from .precision import PrecisionMixin
from .tokenizing import Passage, Tokenized, batches_by_length, pad, tokenize
from .towers import build_tower, position_limit, run_tower

if TYPE_CHECKING:
    from transformers.utils.loading_report import LoadStateDictInfo

    # save_pretrained copies the files that this one names. Naming one here spares us the time to import it.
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
    """Passages are numbered row by row, so question i's positive is passage i * C."""

    loss: Tensor | None = None
    q2c_scores: Tensor | None = None  # B x B*C, each question against every passage of the batch
    c2q_scores: Tensor | None = None  # B x B, positives against questions; only with mutual_information
    question_embeddings: Tensor | None = None  # B x H
    ctx_embeddings: Tensor | None = None  # B*C x H


def dot_products(questions: Tensor, passages: Tensor) -> Tensor:
    # Autocast would multiply in bfloat16, which keeps under three digits. A small temperature magnifies that error.
    with torch.autocast(questions.device.type, enabled=False):
        return questions @ passages.T


def contrastive_loss(scores: Tensor, positives: Tensor, config: DPRConfig, excluded: Tensor | None = None) -> Tensor:
    """The cross-entropy of each question picking its positive passage out of all the passages.

    scores: questions x passages. positives: the column of each question's positive.
    excluded: questions x passages, true where a passage must not count as a negative, because it is relevant too.
    """
    questions, passages = scores.shape
    logits = scores / config.softmax_temperature
    if excluded is not None:
        is_own_positive = F.one_hot(positives, passages).bool()
        logits = logits.masked_fill(excluded.bool() & ~is_own_positive, -torch.inf)
    loss = F.cross_entropy(logits, positives)
    if not config.mutual_information:
        return loss
    # Each positive picks its question, too. With C passages a question, the two directions weigh C to 1.
    reverse = F.cross_entropy(logits[:, positives].T, torch.arange(questions, device=scores.device))
    return (passages * loss + questions * reverse) / (passages + questions)


class DPRModel(PrecisionMixin, PreTrainedModel):
    config_class = DPRConfig
    main_input_name = "questions_input_ids"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _supports_flash_attn = True

    def __init__(self, config: DPRConfig) -> None:
        super().__init__(config)
        config.check()
        self.question_encoder = build_tower(config.tower_config("question"), config)
        self.ctx_encoder = build_tower(config.tower_config("passage"), config) if config.use_biencoder else None
        self._passage_tower_copied = False
        self.post_init()

    def tower(self, side: Side) -> PreTrainedModel:
        return self.ctx_encoder if side == "passage" and self.ctx_encoder is not None else self.question_encoder

    def embed(self, side: Side, ids: Tensor, mask: Tensor | None = None, token_types: Tensor | None = None) -> Tensor:
        """Texts x tokens in, texts x H out, in float32. Unlike the `encode` methods, it records gradients."""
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

    def length_limit(self, side: Side) -> int:
        limit = position_limit(self.tower(side))
        return min(limit, self.config.max_length_for(side) or limit)

    def tokenize(
        self, texts: Sequence[Passage], tokenizer: PreTrainedTokenizerBase, side: Side, prefix: str | None = None
    ) -> Tokenized:
        prefix = self.config.prefix_for(side) if prefix is None else prefix
        return tokenize(texts, tokenizer, self.config, prefix, self.length_limit(side))

    @torch.no_grad()
    def encode_tokens(self, rows: Sequence[Sequence[int]], side: Side) -> Tensor:
        """Rows of token ids, of any lengths, to one float32 vector each, on the CPU."""
        if self.training:
            raise ValueError("the model is in training mode, where dropout makes vectors random; call model.eval()")
        vectors = torch.empty(len(rows), self.config.embedding_size)
        pad_id = self.tower(side).config.pad_token_id or 0
        for group in batches_by_length(rows, BATCH_TOKENS if self.device.type == "cpu" else GPU_BATCH_TOKENS):
            vectors[group] = self.embed(side, *pad([rows[index] for index in group], pad_id, self.device)).cpu()
        return vectors

    def _encode(self, texts: Passage | Sequence[Passage], tokenizer: PreTrainedTokenizerBase, side: Side) -> Tensor:
        rows, cut = self.tokenize([texts] if isinstance(texts, str | dict) else list(texts), tokenizer, side)
        if cut:
            logger.warning(f"{cut} of {len(rows)} {side}s were cut to {self.length_limit(side)} tokens.")
        return self.encode_tokens(rows, side)

    def encode_questions(self, texts: str | Sequence[str], tokenizer: PreTrainedTokenizerBase) -> Tensor:
        """Texts x H, with the saved prefix and length limit."""
        return self._encode(texts, tokenizer, "question")

    def encode_passages(self, texts: Passage | Sequence[Passage], tokenizer: PreTrainedTokenizerBase) -> Tensor:
        """Texts x H. A passage is a text, or `{"title": ..., "text": ...}`."""
        return self._encode(texts, tokenizer, "passage")

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any) -> None:
        """If a state dict has only the question tower, copies it into the passage tower. Refuses part of a tower."""
        # torch loads the towers from this dict after we return. It is a copy, so the caller's dict stays as it was.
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
        """Makes the same copy for `from_pretrained`, which never calls `_load_from_state_dict`.

        It does call this method, even when the model is part of a larger one, after marking each tensor that it loaded.
        """

        def loaded(tower: nn.Module) -> set[bool]:
            return {getattr(parameter, "_is_hf_initialized", False) for parameter in tower.parameters()}

        questions, passages = self.question_encoder, self.ctx_encoder
        if module is self and passages is not None and (loaded(questions), loaded(passages)) == ({True}, {False}):
            passages.load_state_dict(questions.state_dict())
            self._passage_tower_copied = True
        super()._initialize_weights(module, *args, **kwargs)

    def _adjust_missing_and_unexpected_keys(self, loading_info: "LoadStateDictInfo") -> None:
        """A passage tower that was copied is not reported as missing."""
        super()._adjust_missing_and_unexpected_keys(loading_info)
        if self._passage_tower_copied:
            loading_info.missing_keys = {
                name for name in loading_info.missing_keys if not name.startswith(PASSAGE_TOWER)
            }

    @classmethod
    def from_pretrained(
        cls, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Self | tuple[Self, dict[str, set[str]]]:
        """As in transformers, except that a missing tensor, or one that the model has no place for, is an error."""
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        if missing := sorted(info["missing_keys"]):
            raise ValueError(f"the checkpoint lacks {len(missing)} tensors: {', '.join(missing[:5])}")
        # A caller who asks for one tower of two, or for another pooler, means to leave those tensors unused.
        spare = (PASSAGE_TOWER + ("" if model.ctx_encoder is None else "pooler."), QUESTION_TOWER + "pooler.")
        if unexpected := sorted(name for name in info["unexpected_keys"] if not name.startswith(spare)):
            raise ValueError(f"the config has no place for {len(unexpected)} tensors: {', '.join(unexpected[:5])}")
        return (model, info) if output_loading_info else model

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """Also writes the two files that let sentence-transformers load the folder."""
        super().save_pretrained(save_directory, *args, **kwargs)
        for name, content in SENTENCE_TRANSFORMERS_FILES.items():
            if not (path := Path(save_directory) / name).exists():
                path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


DPRModel.register_for_auto_class("AutoModel")
