"""Dense Passage Retrieval: one tower makes a vector of a question, one of a passage, and their dot product is a score.

A tower is any encoder that is built into transformers, and one tower may do both jobs. Names with `ctx` (for context)
are about passages, as in the published model. In shapes, B is the number of questions, C the number of passages for
each, Lq and Lc their lengths in tokens, and H the size of a vector.
"""

import inspect
import json
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MODEL_MAPPING, AutoModel, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.activations import ACT2FN
from transformers.utils import ModelOutput, logging

from .configuration_dpr import DPRConfig, DPRError, Side, require_filled
from .processing_dpr import Texts, Tokenized, batches_by_length, tokenize

# Every file is named here, and none is run by it. transformers copies the files that an entry file names, and after a
# download was interrupted, it looks no further than those.
if TYPE_CHECKING:
    from transformers.utils.loading_report import LoadStateDictInfo

    from .extra_precision import FastLinear  # noqa: F401
    from .pipeline_dpr import VectorPipeline  # noqa: F401
    from .sentence_module import Towers  # noqa: F401

QUESTION_TOWER, PASSAGE_TOWER = "question_encoder.", "ctx_encoder."
BATCH_TOKENS = 2048  # larger batches fall out of a CPU's caches
GPU_BATCH_TOKENS = 32_768

logger = logging.get_logger("transformers.dpr_dual")


# ---- A tower ----
# The pooler and the projection are set on the encoder itself, and not on a wrapper around it, because the published
# checkpoints name their tensors that way (`question_encoder.pooler.dense.weight`).


class Pooler(nn.Module):
    """The "ffn_pooler": a dense layer and an activation on the first token's state."""

    def __init__(self, width: int, activation: str) -> None:
        super().__init__()
        self.dense = nn.Linear(width, width)
        self.activation = ACT2FN[activation]

    def forward(self, states: Tensor) -> Tensor:
        return self.activation(self.dense(states[:, 0]))


def build_tower(encoder: PreTrainedConfig, config: DPRConfig) -> PreTrainedModel:
    has_pooler = "add_pooling_layer" in inspect.signature(MODEL_MAPPING[type(encoder)]).parameters
    without_own_pooler = {"add_pooling_layer": False} if has_pooler else {}
    tower = AutoModel.from_config(encoder, dtype=torch.get_default_dtype(), **without_own_pooler)
    if config.pooler_type == "ffn_pooler":
        tower.pooler = Pooler(encoder.hidden_size, config.pooler_activation)
    if config.projection_dim:
        tower.encode_proj = nn.Linear(encoder.hidden_size, config.projection_dim)
    if config.token_vector_size:
        tower.token_vectors = nn.Embedding(encoder.vocab_size, config.token_vector_size)
    return tower


def position_limit(tower: PreTrainedModel) -> int:
    """The most tokens that the tower can read."""
    # RoBERTa's family numbers its positions from just past the padding index, so it never uses the table's first rows.
    position_table = getattr(getattr(tower, "embeddings", None), "position_embeddings", None)
    padding = getattr(position_table, "padding_idx", None)
    return tower.config.max_position_embeddings - (0 if padding is None else padding + 1)


def pad(rows: Sequence[Sequence[int]], pad_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The token ids and the attention mask, each rows x the longest row's length."""
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad_id, dtype=np.int64)
    ids[mask] = np.concatenate(rows)
    return torch.from_numpy(ids).to(device), torch.from_numpy(mask).to(device, torch.long)


def pool(tower: PreTrainedModel, config: DPRConfig, states: Tensor, mask: Tensor) -> Tensor:
    """The tokens' states (texts x tokens x width) to one finished float32 vector for each text."""
    if config.pooler_type == "mean":
        mask = mask.to(states.device)  # a device_map may put the last layer on another device than the first
        vectors = (states.float() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
    else:
        vectors = tower.pooler(states) if config.pooler_type == "ffn_pooler" else states[:, 0]
    if config.projection_dim:
        vectors = tower.encode_proj(vectors.to(states.dtype))
    vectors = F.normalize(vectors.float(), dim=-1) if config.normalize else vectors.float()
    if config.truncate_dim:
        vectors = vectors[:, : config.truncate_dim]
    return F.normalize(vectors, dim=-1) if config.similarity == "cosine" else vectors


def sum_of_tokens(table: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    """Texts x the table's width, at length 1. A token that occurs n times counts as much as the square root of n."""
    is_real = mask.to(ids.device).bool()
    occurrences = ((ids[:, :, None] == ids[:, None]) & is_real[:, None]).sum(2).clamp(min=1)
    vectors = table(ids).float()
    return F.normalize((vectors * (is_real / occurrences.sqrt()).to(vectors.device)[..., None]).sum(1), dim=-1)


def joined(pooled: Tensor, summed: Tensor, config: DPRConfig) -> Tensor:
    """The vectors of a model with token vectors. If the pooled ones have length 1, so do these."""
    weight = config.token_vector_weight
    vectors = torch.cat([pooled, summed.to(pooled.device) * weight**0.5], dim=-1)
    return vectors / (1 + weight) ** 0.5 if config.normalize or config.similarity == "cosine" else vectors


class TowerOutput(NamedTuple):
    vectors: Tensor
    hidden_states: tuple[Tensor, ...] | None
    attentions: tuple[Tensor, ...] | None


def run_tower(
    tower: PreTrainedModel,
    config: DPRConfig,
    tokens: Tensor,
    mask: Tensor | None,
    token_types: Tensor | None,
    hidden_states: bool = False,
    attentions: bool = False,
) -> TowerOutput:
    """`tokens` is either token ids (texts x tokens) or their embeddings (texts x tokens x width)."""
    mask = torch.ones_like(tokens[..., 0] if tokens.dim() == 3 else tokens, dtype=torch.long) if mask is None else mask
    inputs = {"inputs_embeds" if tokens.dim() == 3 else "input_ids": tokens, "attention_mask": mask}
    if token_types is not None and getattr(tower.config, "type_vocab_size", 0) > 0:
        inputs["token_type_ids"] = token_types
    output = tower(**inputs, output_hidden_states=hidden_states, output_attentions=attentions, return_dict=True)
    vectors = pool(tower, config, output.last_hidden_state, mask)
    if config.token_vector_size:
        if tokens.dim() == 3:
            raise DPRError("a model with token vectors looks them up by id, so it cannot take inputs_embeds")
        vectors = joined(vectors, sum_of_tokens(tower.token_vectors, tokens, mask), config)
    return TowerOutput(vectors, output.hidden_states, output.attentions)


# ---- The model ----


@dataclass
class DPRModelOutput(ModelOutput):
    """Passages are numbered row by row, so question i's positive is passage i * C."""

    loss: Tensor | None = None
    q2c_scores: Tensor | None = None  # B x B*C, each question against every passage of the batch
    c2q_scores: Tensor | None = None  # B x B, positives against questions; only with mutual_information
    question_embeddings: Tensor | None = None  # B x H
    ctx_embeddings: Tensor | None = None  # B*C x H
    # The towers' own outputs, one tensor for each layer, if they were asked for. The passages' have B*C rows.
    question_hidden_states: tuple[Tensor, ...] | None = None
    ctx_hidden_states: tuple[Tensor, ...] | None = None
    question_attentions: tuple[Tensor, ...] | None = None
    ctx_attentions: tuple[Tensor, ...] | None = None


def score_matrix(questions: Tensor, passages: Tensor, metric: str) -> Tensor:
    """Questions x passages. A higher score is always better, so a distance is negated."""
    # Autocast would multiply in bfloat16, which keeps under three digits. A small temperature magnifies that error.
    with torch.autocast(questions.device.type, enabled=False):
        if metric == "dot":
            return questions @ passages.T
        return -torch.cdist(questions, passages, p=2 if metric == "euclidean" else 1)


def contrastive_loss(scores: Tensor, positives: Tensor, config: DPRConfig, excluded: Tensor | None = None) -> Tensor:
    """The cross-entropy of each question picking its positive passage out of all the passages.

    scores: questions x passages. positives: the column of each question's positive.
    excluded: questions x passages, true where a passage must not count as a negative, because it is relevant too.
    """
    questions, passages = scores.shape
    logits = scores / config.softmax_temperature
    if excluded is not None:
        is_own_positive = F.one_hot(positives, passages).bool()
        logits = logits.masked_fill(excluded.to(scores.device, torch.bool) & ~is_own_positive, -torch.inf)
    loss = F.cross_entropy(logits, positives)
    if not config.mutual_information:
        return loss
    # Each positive picks its question, too. With C passages a question, the two directions weigh C to 1.
    reverse = F.cross_entropy(logits[:, positives].T, torch.arange(questions, device=scores.device))
    return (passages * loss + questions * reverse) / (passages + questions)


def _ids_or_embeddings(ids: Tensor | None, embeddings: Tensor | None, name: str, shape: str, axes: int) -> Tensor:
    if ids is not None and embeddings is None and ids.dim() == axes:
        return ids
    if ids is None and embeddings is not None and embeddings.dim() == axes + 1:
        return embeddings
    raise DPRError(f"give either {name}_input_ids, as {shape}, or {name}_inputs_embeds, as {shape} x width")


class DPRModel(PreTrainedModel):
    config_class = DPRConfig
    main_input_name = "questions_input_ids"
    supports_gradient_checkpointing = True
    accepts_loss_kwargs = False  # tells Trainer not to pass num_items_in_batch, and to average the loss itself
    _supports_sdpa = True
    _supports_flash_attn = True
    _exact_layers = ()  # the beginnings of the names of layers that set_precision leaves alone
    _lower_precision: str | None = None

    def __init__(self, config: DPRConfig) -> None:
        super().__init__(config)
        config.check()
        self.question_encoder = build_tower(config.tower_config("question"), config)
        self.ctx_encoder = build_tower(config.tower_config("passage"), config) if config.use_biencoder else None
        self._passage_tower_copied = False
        self.post_init()

    @property
    def precision(self) -> str:
        """The number format in use: the one that was set, or else the weights' own."""
        return self._lower_precision or str(self.dtype).removeprefix("torch.")

    def set_precision(self, precision: str) -> Self:
        """`float32`, `bfloat16`, `int8`, or `auto` to pick by the hardware. It acts in eval mode, without gradients."""
        from .extra_precision import set_precision

        set_precision(self, precision)
        return self

    def _at_precision(self) -> AbstractContextManager[object]:
        """In bfloat16, the products that are not a layer's are narrowed inside this block too."""
        if self._lower_precision != "bfloat16":
            return nullcontext()
        from .extra_precision import is_inferring

        return torch.autocast(self.device.type, torch.bfloat16) if is_inferring(self) else nullcontext()

    def tower(self, side: Side) -> PreTrainedModel:
        return self.ctx_encoder if side == "passage" and self.ctx_encoder is not None else self.question_encoder

    def embed(self, side: Side, ids: Tensor, mask: Tensor | None = None, token_types: Tensor | None = None) -> Tensor:
        """Texts x tokens in, texts x H out, in float32. Unlike the `encode` methods, it records gradients."""
        with self._at_precision():
            return run_tower(self.tower(side), self.config, ids, mask, token_types).vectors

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compiles the towers, and not `forward`, which `embed` and the `encode` methods never call."""
        for tower in {self.question_encoder, self.tower("passage")}:
            tower.compile(*args, **kwargs)

    def similarity(self, questions: Tensor, passages: Tensor) -> Tensor:
        """Each question's score for each passage: `questions @ passages.T`, unless the config names a distance."""
        return score_matrix(questions, passages, self.config.metric)

    def forward(
        self,
        questions_input_ids: Tensor | None = None,
        questions_attention_mask: Tensor | None = None,
        questions_token_type_ids: Tensor | None = None,
        ctx_input_ids: Tensor | None = None,
        ctx_attention_mask: Tensor | None = None,
        ctx_token_type_ids: Tensor | None = None,
        *,
        questions_inputs_embeds: Tensor | None = None,
        ctx_inputs_embeds: Tensor | None = None,
        return_loss: bool = False,
        false_negatives: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **others: object,
    ) -> DPRModelOutput | tuple[object, ...]:
        """Questions are B x Lq, and passages B x C x Lc: each question's positive, and then its hard negatives.

        questions_inputs_embeds, ctx_inputs_embeds: in place of the ids, with one more axis for the tower's width.
        false_negatives: B x B*C, true where a passage is relevant to a question, and so must not be its negative.
        """
        # PEFT passes a single encoder's arguments to every model, as None.
        if given := [name for name, value in others.items() if value is not None]:
            raise TypeError(
                f"DPRModel takes questions_input_ids and ctx_input_ids together, and has no {given[0]}; "
                "for one side alone, call encode_questions, encode_passages or embed"
            )
        asked = _ids_or_embeddings(questions_input_ids, questions_inputs_embeds, "questions", "B x Lq", 2)
        offered = _ids_or_embeddings(ctx_input_ids, ctx_inputs_embeds, "ctx", "B x C x Lc", 3)
        if offered.shape[0] != asked.shape[0]:
            raise DPRError("ctx_input_ids must be B x C x Lc, with the B of questions_input_ids")
        config = self.config
        states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        attentions = config.output_attentions if output_attentions is None else output_attentions
        of_questions = (asked, questions_attention_mask, questions_token_type_ids)
        mask, types = (None if own is None else own.flatten(0, 1) for own in (ctx_attention_mask, ctx_token_type_ids))
        with self._at_precision():
            questions = run_tower(self.question_encoder, config, *of_questions, states, attentions)
            passages = run_tower(self.tower("passage"), config, offered.flatten(0, 1), mask, types, states, attentions)

        scores = self.similarity(questions.vectors, passages.vectors.to(questions.vectors.device))
        positives = torch.arange(scores.shape[0], device=scores.device) * offered.shape[1]
        reverse_scores = scores[:, positives].T if config.mutual_information else None
        loss = contrastive_loss(scores, positives, config, false_negatives) if return_loss else None
        outputs = (scores, reverse_scores, questions.vectors, passages.vectors)
        insides = (questions.hidden_states, passages.hidden_states, questions.attentions, passages.attentions)
        if config.return_dict if return_dict is None else return_dict:
            return DPRModelOutput(loss, *outputs, *insides)
        as_tuple = (*outputs, *(part for part in insides if part is not None))
        return as_tuple if loss is None else (loss, *as_tuple)

    def length_limit(self, side: Side) -> int:
        limit = position_limit(self.tower(side))
        return min(limit, self.config.max_length_for(side) or limit)

    def tokenize(
        self, texts: Texts, tokenizer: PreTrainedTokenizerBase, side: Side, prefix: str | None = None
    ) -> Tokenized:
        prefix = self.config.prefix_for(side) if prefix is None else prefix
        return tokenize(texts, tokenizer, self.config, side, prefix, self.length_limit(side))

    @torch.no_grad()
    def encode_tokens(self, rows: Sequence[Sequence[int]], side: Side) -> Tensor:
        """Rows of token ids, of any lengths, to one float32 vector each, on the CPU."""
        if self.training:
            raise DPRError("the model is in training mode, where dropout makes vectors random; call model.eval()")
        vectors = torch.empty(len(rows), self.config.embedding_size)
        pad_id = self.tower(side).config.pad_token_id or 0
        budget = BATCH_TOKENS if self.device.type == "cpu" else GPU_BATCH_TOKENS
        for group in batches_by_length(list(map(len, rows)), budget):
            vectors[group] = self.embed(side, *pad([rows[index] for index in group], pad_id, self.device)).cpu()
        if not vectors.isfinite().all():
            raise DPRError(
                f"the model's vector for a {side} is not finite; its weights are damaged, or its training diverged, "
                f"or {self.precision} overflows"
            )
        return vectors

    def _encode(self, texts: Texts, tokenizer: PreTrainedTokenizerBase, side: Side) -> Tensor:
        rows, cut = self.tokenize(texts, tokenizer, side)
        if cut:
            logger.warning(f"{cut} of {len(rows)} {side}s were cut to {self.length_limit(side)} tokens.")
        return self.encode_tokens(rows, side)

    def encode_questions(self, texts: Texts, tokenizer: PreTrainedTokenizerBase) -> Tensor:
        """Texts x H, on the CPU. The config's prefix and length limit are applied.

        `texts` is one text, a list of them, or a DataFrame or Dataset with a `query`, `question` or `text` column.
        """
        return self._encode(texts, tokenizer, "question")

    def encode_passages(self, texts: Texts, tokenizer: PreTrainedTokenizerBase) -> Tensor:
        """Texts x H, on the CPU. A passage is a text, or a dict or a table's row with `text` and perhaps `title`."""
        return self._encode(texts, tokenizer, "passage")

    def get_input_embeddings(self) -> nn.Module:
        """The question tower's. `model.tower("passage").get_input_embeddings()` gives the other's."""
        return self.question_encoder.get_input_embeddings()

    def set_input_embeddings(self, embeddings: nn.Module) -> None:
        if self.ctx_encoder is not None:
            raise DPRError("each tower has its own embeddings; call set_input_embeddings on model.tower(side)")
        self.question_encoder.set_input_embeddings(embeddings)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> nn.Module:
        """Resizes both towers' embeddings, since they share a tokenizer. Returns the question tower's."""
        for side in ("passage", "question") if self.ctx_encoder is not None else ("question",):
            embeddings = self.tower(side).resize_token_embeddings(*args, **kwargs)
            size = self.config.tower_config(side).vocab_size = self.tower(side).config.vocab_size
            if self.config.token_vector_size:  # a new token adds nothing to the sum, until it is trained
                old = self.tower(side).token_vectors.weight.detach()
                table = nn.Embedding.from_pretrained(F.pad(old, (0, 0, 0, size - len(old))), freeze=False)
                self.tower(side).token_vectors = table
        return embeddings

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
            loading_info.missing_keys = {key for key in loading_info.missing_keys if not key.startswith(PASSAGE_TOWER)}

    @classmethod
    def from_pretrained(
        cls, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Self | tuple[Self, dict[str, set[str]]]:
        """As in transformers, except that a missing tensor, or one that the model has no place for, is an error."""
        require_filled(args[0] if args and "state_dict" not in kwargs else None)
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        if missing := sorted(info["missing_keys"]):
            raise DPRError(f"the checkpoint lacks {len(missing)} tensors: {', '.join(missing[:5])}")
        # A caller who asks for one tower of two, or for another pooler, means to leave those tensors unused.
        spare = (PASSAGE_TOWER + ("" if model.ctx_encoder is None else "pooler."), QUESTION_TOWER + "pooler.")
        if unexpected := sorted(name for name in info["unexpected_keys"] if not name.startswith(spare)):
            raise DPRError(f"the config has no place for {len(unexpected)} tensors: {', '.join(unexpected[:5])}")
        return (model, info) if output_loading_info else model

    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """Also writes the two files that let sentence-transformers load the folder."""
        super().save_pretrained(save_directory, *args, **kwargs)
        modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_module.Towers"}]
        settings = {"model_type": "SentenceTransformer", "similarity_fn_name": self.config.metric}
        for name, content in (("modules.json", modules), ("config_sentence_transformers.json", settings)):
            if not (path := Path(save_directory) / name).exists():
                path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


DPRModel.register_for_auto_class("AutoModel")
