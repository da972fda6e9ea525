"""MIMIR: a stock ModernBERT encoder and a decision head, under the tensor names of the published MIMIR-1.

The network keeps nothing between calls. `forward` checks its inputs, and spends no work on their padding. Both
depend on the tensors' values, so under `torch.export` it takes a plain path instead, `forward_padded`.
inputs.py describes the 21 inputs, and the letters that the shapes are written in.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import ModernBertModel, PreTrainedModel
from transformers import initialization as init
from transformers.utils import ModelOutput, logging

from .configuration_mimir import DECISION_TYPES, MimirConfig
from .distributions import answer_log_probs
from .encoding import Encoded, encode_packed, encode_padded, gather_records, has_layer_hooks
from .head import DecisionHead, Reasoner, Rows, StateMemory
from .inputs import INPUTS, Inputs, check_inputs
from .layers import RMSNorm, ZeroLinear
from .losses import alignment_loss, checked_labels, distance_loss, negative_log_likelihood
from .match import MatchPath, level_thresholds
from .pipeline_mimir import DecisionPipeline
from .precision import PrecisionMixin
from .reader import Prompt, Reader
from .typed_values import TypedValues
from .zero_shot import ZeroShotPipeline

# The pipelines are imported because save_pretrained copies only the files that this one imports.
__all__ = [
    "DECISION_TYPES",
    "INPUTS",
    "DecisionPipeline",
    "MimirConfig",
    "MimirModel",
    "MimirModelOutput",
    "ZeroShotPipeline",
]

logger = logging.get_logger("transformers.mimir")


@dataclass
class MimirModelOutput(ModelOutput):
    """I steps, R records, K options, S keys. Always float32; entries for absent options mean nothing."""

    loss: Tensor | None = None
    utilities: Tensor | None = None  # I x R x K: each option's score
    thresholds: Tensor | None = None  # I x R x (K - 1): the rising cuts between a rating's levels
    abstain: Tensor | None = None  # I x R: the score of "none applies"
    ordinal_score: Tensor | None = None  # I x R: where a rating falls among the thresholds
    histogram_logits: Tensor | None = None  # I x R x histogram_bins: an estimate's distribution over its range
    evidence: Tensor | None = None  # I x R x S: the share of attention that each key got
    workspace: Tensor | None = None  # R x W: the mean of the slots after the last step
    logits: Tensor | None = None  # R x N: the answers' log-probabilities at the serving step; see `output_logits`
    hidden_states: tuple[Tensor, ...] | None = None  # C x L x E each, in the model's dtype; see `output_hidden_states`
    match_vector: Tensor | None = None  # R x E: the context's unit vector; only with the match path
    scope_margin: Tensor | None = None  # R: below 0 for a context that is out of scope; only with the match path


class MimirModel(PrecisionMixin, PreTrainedModel):
    config_class = MimirConfig
    base_model_prefix = "encoder"
    main_input_name = "chunk_ids"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _exact_layers = ("head.typed_values.",)
    _no_split_modules = ["ModernBertEncoderLayer", "DecisionHead", "Reader"]
    # The match path's tables of whole numbers must not be listed, since transformers would make floats of them.
    _keep_in_fp32_modules_strict = [
        "number_edges", "day_edges", "task_centres", "task_gains", "task_weights", "task_scales", "option_names",
        "option_weights", "option_counts", "option_means", "option_columns", "option_radii", "column_means",
        "column_scales", "column_frequencies",
    ]  # fmt: skip

    def __init__(self, config: MimirConfig) -> None:
        super().__init__(config)
        config.check()
        self.encoder = ModernBertModel(config)
        self.head = DecisionHead(config)
        self.match = MatchPath(config) if config.match else None
        # Only the pipelines call the reader, since it takes texts. `forward` does not.
        self.reader = Reader(config.reader) if config.reader else None
        self.runtime: nn.Module | None = None  # `--backend` puts one here, and `encode` then computes with it
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, ZeroLinear):
            for parameter in module.parameters():
                init.zeros_(parameter)
        elif isinstance(module, MatchPath | Reader):
            for table in module.buffers(recurse=False):
                init.zeros_(table)
        elif isinstance(module, nn.Linear):
            init.uniform_(module.weight, -(module.in_features**-0.5), module.in_features**-0.5)
            if module.bias is not None:
                init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            init.normal_(module.weight, std=self.config.initializer_range)
        elif isinstance(module, RMSNorm):
            init.ones_(module.weight)
        elif isinstance(module, StateMemory | Reasoner):
            rows = module.latents if isinstance(module, StateMemory) else module.slots
            init.copy_(rows, nn.init.orthogonal_(torch.empty_like(rows, dtype=torch.float32)))
        elif isinstance(module, TypedValues):
            number_edges, day_edges = module.unfitted_edges(self.config.value_bins)
            init.copy_(module.number_edges, number_edges)
            init.copy_(module.day_edges, day_edges)

    @classmethod
    def from_pretrained(
        cls, *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> "MimirModel | tuple[MimirModel, dict[str, object]]":
        """As in transformers, but weights that don't match the config are an error, unless the whole head is absent."""
        model, info = super().from_pretrained(*args, output_loading_info=True, **kwargs)
        missing = set(info["missing_keys"])
        if missing == {name for name in model.state_dict() if name.startswith(("head.", "match."))}:
            logger.warning("The checkpoint has no decision head. The new head is untrained: train it before use.")
        elif missing:
            raise ValueError(f"the checkpoint lacks {len(missing)} tensors: {', '.join(sorted(missing)[:5])}")
        if unexpected := sorted(info["unexpected_keys"]):
            raise ValueError(f"the config has no place for {len(unexpected)} tensors: {', '.join(unexpected[:5])}")
        return (model, info) if output_loading_info else model

    def set_reader(self, reader: Reader | None) -> None:
        self.reader = reader and reader.to(self.device).eval()
        self.config.reader = reader and reader.settings

    def read(self, prompts: Sequence[Prompt]) -> list[Tensor]:
        """The reader's log-probability of each prompt's answers, at the model's precision."""
        if self.reader is None:
            raise ValueError("this model has no reader")
        with self._at_precision():
            return self.reader(prompts)

    def freeze_lower_layers(self) -> None:
        """Leaves the head, the final norm and the top `trained_layers` to be trained."""
        self.encoder.embeddings.requires_grad_(False)
        self.encoder.layers[: self.config.injection_layer].requires_grad_(False)

    def encode(self, inputs: Inputs, keep_states: bool = False) -> Encoded:
        """The encoder's half of `forward`. The pipeline calls the halves itself, to cache options between them."""
        typed_vectors = self.head.typed_values(inputs)
        if self.runtime is not None and not keep_states:
            return self.runtime(inputs, typed_vectors)
        with self._at_precision():
            if keep_states or has_layer_hooks(self.encoder):
                return encode_padded(self.encoder, inputs, typed_vectors, keep_states)
            return encode_packed(self.encoder, inputs, typed_vectors)

    def reason(self, encoded: Encoded, inputs: Inputs, steps: int, with_head: bool = True) -> MimirModelOutput:
        """The head's half of `forward`, for the first `steps` reasoning steps."""
        question_positions = max(1, min(self.config.question_cap, int(inputs.question_length.max())))
        with self._at_precision():
            return self._score(encoded, inputs, gather_records(encoded, inputs, question_positions), steps, with_head)

    def _score(
        self, encoded: Encoded, inputs: Inputs, rows: tuple[Rows, Rows, Rows], steps: int, with_head: bool = True
    ) -> MimirModelOutput:
        if self.match is None:
            return MimirModelOutput(None, *self.head(*rows, inputs.decision_type, steps))
        tokens, question, options = rows
        found = self.match.find(inputs)
        options = self.match.with_learned_names(options, found)
        with torch.autocast(found.tasks.device.type, enabled=False):
            matched = self.match(encoded, inputs, tokens, options, found)
        *scores, evidence = (part.expand(steps, *part.shape) for part in matched[:5])
        if with_head:
            utilities, _, *others, attention, workspace = self.head(
                tokens, question, options, inputs.decision_type, steps
            )
            scores = [ours + heads for ours, heads in zip(scores, (utilities, *others))]
            evidence = torch.where(self.head.readout.is_silent(), evidence, attention)
        else:
            workspace = matched.vector.new_zeros(len(matched.vector), self.config.width)
        utilities, abstain, ordinal_score, histogram_logits = scores
        return MimirModelOutput(
            utilities=utilities,
            thresholds=level_thresholds(utilities, options.mask),
            abstain=abstain,
            ordinal_score=ordinal_score,
            histogram_logits=histogram_logits,
            evidence=evidence,
            workspace=workspace,
            match_vector=matched.vector,
            scope_margin=matched.scope_margin,
        )

    def without_learned_options(self, inputs: Inputs) -> Inputs:
        """Makes `encode` skip the candidate rows whose vectors the match path has stored."""
        if self.match is None:
            return inputs
        needed = torch.zeros_like(inputs.candidate_text_mask[:, :1])
        needed[inputs.candidate_index[inputs.candidate_present & (self.match.find(inputs).options == 0)]] = True
        return inputs._replace(candidate_text_mask=inputs.candidate_text_mask & needed)

    def forward_padded(self, inputs: Inputs) -> MimirModelOutput:
        encoded = encode_padded(self.encoder, inputs, self.head.typed_values(inputs))
        rows = gather_records(encoded, inputs, self.config.question_cap)
        return self._score(encoded, inputs, rows, self.config.iterations)

    def forward(
        self,
        chunk_ids: Tensor,
        chunk_mask: Tensor,
        chunk_record: Tensor,
        question_length: Tensor,
        key_chunk: Tensor,
        key_position: Tensor,
        key_mask: Tensor,
        candidate_ids: Tensor,
        candidate_mask: Tensor,
        candidate_text_mask: Tensor,
        candidate_index: Tensor,
        candidate_present: Tensor,
        decision_type: Tensor,
        typed_kind: Tensor,
        typed_number: Tensor,
        typed_year: Tensor,
        typed_month: Tensor,
        typed_day: Tensor,
        typed_second: Tensor,
        typed_chunk: Tensor,
        typed_position: Tensor,
        *,
        option_labels: Tensor | None = None,
        value_labels: Tensor | None = None,
        value_smoothing: float = 0.0,
        guidance_weight: float = 0.0,
        option_vectors: Tensor | None = None,
        with_head: bool = True,
        output_logits: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        inputs_embeds: None = None,
        return_dict: bool | None = None,
    ) -> MimirModelOutput | tuple[Tensor, ...]:
        """With labels, the output starts with the negative log-likelihood, averaged over records and steps.

        option_labels: R x K, true at the right options; a row with none means "none applies".
        value_labels: R, where a continuous record's label lies between low (0) and high (1).
        value_smoothing: spreads that label over the bins as a Gaussian of this width, on the same scale.
        guidance_weight: adds this much of the two guidance losses in losses.py.
        option_vectors: U x E, vectors from an earlier pass. A candidate row whose text mask is all false is not
            encoded, and takes its vector from here.
        with_head: if false, a model with the match path scores by that path alone, and `workspace` is zero.
        output_logits: adds `logits`, laid out as `answer_log_probs` says. By default a ModelOutput has them when there
            are labels in eval mode, which is how Trainer.evaluate and Trainer.predict get their predictions.
        output_hidden_states: adds the chunks' states before each encoder layer, and after the final norm.
        """
        if output_attentions or self.config.output_attentions:
            raise ValueError("MIMIR has no output_attentions; `evidence` is the head's attention over the context")
        if inputs_embeds is not None:
            raise ValueError("MIMIR takes no inputs_embeds, since it reads two sets of rows; hook its input embeddings")
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        return_dict = self.config.return_dict if return_dict is None else return_dict
        inputs = Inputs(
            chunk_ids, chunk_mask, chunk_record, question_length, key_chunk, key_position, key_mask,
            candidate_ids, candidate_mask, candidate_text_mask, candidate_index, candidate_present, decision_type,
            typed_kind, typed_number, typed_year, typed_month, typed_day, typed_second, typed_chunk, typed_position,
        ).with_bool_masks()  # fmt: skip
        if torch.compiler.is_exporting():
            output = self.forward_padded(inputs)
            return output if return_dict else output.to_tuple()

        check_inputs(inputs, self.config.vocab_size)
        encoded = self.encode(self.without_learned_options(inputs), output_hidden_states)
        if option_vectors is not None:
            has_text = inputs.candidate_text_mask.any(1, keepdim=True)
            encoded = encoded._replace(options=encoded.options.where(has_text, option_vectors.to(encoded.options)))
        output = self.reason(encoded, inputs, self.config.iterations, with_head)

        loss, logits, present = None, None, inputs.candidate_present
        if option_labels is not None or value_labels is not None:
            options, values = checked_labels(decision_type, present, option_labels, value_labels)
            loss = negative_log_likelihood(output, decision_type, present, options, values, value_smoothing).mean()
            if guidance_weight:
                distance = distance_loss(output["histogram_logits"], decision_type, values)
                # The match path already scores by similarity, so the likelihood itself aligns the vectors.
                alignment = 0.0 if self.match else alignment_loss(encoded, inputs, options)
                loss = loss + guidance_weight * (alignment + distance)
        if output_logits is None:
            output_logits = loss is not None and return_dict and not self.training
        if output_logits:
            logits = answer_log_probs(output, self.config.serving_step, decision_type, present)
        output = MimirModelOutput(loss=loss, **output, logits=logits, hidden_states=encoded.hidden_states)
        return output if return_dict else output.to_tuple()


MimirModel.register_for_auto_class("AutoModel")
