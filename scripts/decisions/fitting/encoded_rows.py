"""Gives a file's tasks, options and columns their rows in the match path's tables, and encodes its contexts once."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triptych.decisions.data.rows import Row
from triptych.errors import UserError
from triptych.mimir import extra_match
from triptych.mimir.configuration_mimir import DECISION_TYPES
from triptych.mimir.extra_match import FEWEST_VALUES, MatchPath, centred_names, context_vectors
from triptych.mimir.modeling_mimir import Inputs, MimirModel, gather_records
from triptych.mimir.pipeline_mimir import BATCH_TOKENS, NOT_FINITE
from triptych.mimir.pipeline_tasks import OPTION_FIELDS
from triptych.mimir.processing_mimir import MimirProcessor, Record, batches_by_length, collate_labels

BY_OPTION = ("options", "present", "cosines", "head_utilities")
MOST_COLUMNS, MOST_CATEGORIES = 512, 1024  # that one file may add; the commonest are taken

logger = logging.getLogger(__name__)


class Observed(NamedTuple):
    """All that fitting needs of R examples, on the CPU. K is the most options that any of them has."""

    tasks: Tensor  # R: rows of the table of tasks
    types: Tensor  # R: indices into DECISION_TYPES
    vectors: Tensor  # R x E
    columns: Tensor  # R x F, standardised
    options: Tensor  # R x K: rows of the table of options, or 0 for one that differs from row to row
    present: Tensor  # R x K
    cosines: Tensor  # R x K: between the context and each option's name
    head_utilities: Tensor  # R x K: what the head adds
    head_scores: Tensor  # R: what it adds to "none applies", or to a rating's shift
    chosen: Tensor  # R x K: the labels
    values: Tensor  # R: an estimate's label, from 0 to 1

    def take(self, index: Tensor) -> "Observed":
        return Observed(*(tensor[index] for tensor in self))

    def narrowed(self) -> "Observed":
        """Without the places of options that none of these rows has."""
        count = int(self.present.sum(1).max())
        return self._replace(**{name: getattr(self, name)[:, :count] for name in (*BY_OPTION, "chosen")})

    def by_task(self) -> Iterator[tuple[int, "Observed"]]:
        return ((task, self.take(self.tasks == task)) for task in self.tasks.unique().tolist())

    def members(self, options: Tensor) -> Tensor:
        """R x len(options): whether each example is labelled with each of these rows of the table of options."""
        labelled = self.options * self.chosen
        counts = torch.zeros(len(labelled), int(max(labelled.max(), options.max())) + 1)
        return counts.scatter_(1, labelled, 1.0)[:, options]


def path_of(model: MimirModel) -> MatchPath:
    if model.match is None:
        raise UserError("this needs a model with the match path, such as a new one of the preset `small`")
    return model.match


def _batches(records: Sequence[Record]) -> list[list[int]]:
    return batches_by_length([record.own_tokens for record in records], BATCH_TOKENS)


def _task_row(match: MatchPath, inputs: Inputs, varying: set[str]) -> int:
    """The row that the record's task has, or a new one if the record would only borrow another task's."""
    asked, any_question = extra_match.task_keys(inputs)
    key = any_question if varying & {"question", "claim"} else asked
    found = match.find(inputs)
    has_own_options = bool(inputs.candidate_present.any()) and not varying & set(OPTION_FIELDS)
    if match.task_keys[found.tasks] == key and bool(found.options.any()) == has_own_options:
        return int(found.tasks)
    return match.add_task(key)


def _add_columns(match: MatchPath, processor: MimirProcessor, records: Sequence[Record]) -> None:
    by_key: dict[int, list[float]] = defaultdict(list)
    typed = [record for record in records if record.values]
    for batch in _batches(typed):
        inputs = processor.collate([typed[index] for index in batch])
        keys, values = extra_match.typed_columns(inputs, match.sizes["line_feed"])
        for key, value in zip(keys[keys != 0].tolist(), values[keys != 0].tolist()):
            by_key[key].append(value)
    new = [key for key, seen in by_key.items() if len(seen) >= FEWEST_VALUES and len(set(seen)) > 1]
    new = sorted(set(new) - set(match.column_keys.tolist()), key=lambda key: (-len(by_key[key]), key))[:MOST_COLUMNS]
    match.add_columns({key: torch.tensor(by_key[key], dtype=torch.float64) for key in new})


def _add_categories(match: MatchPath, processor: MimirProcessor, records: Sequence[Record]) -> None:
    """A field's line that holds no number is a category if enough rows have it. So is `weight: null`."""
    fields = [segment for record in records for segment in record.segments if not segment.spans]
    counts = Counter(lines := [segment.text.lower().partition("\n")[0] for segment in fields])
    common = {line for line, count in counts.most_common(MOST_CATEGORIES) if count >= FEWEST_VALUES}
    unread = Counter(segment.source for segment, line in zip(fields, lines) if line not in common)
    for source in (source for source, count in unread.items() if count > len(records) / 2):
        logger.warning("Most values of %r are too rare to learn from. --text reads them.", source.partition(".")[2])
    if common:
        tokens = processor.tokenizer(sorted(common), add_special_tokens=False, split_special_tokens=True, padding=True)
        ids, mask = (match.column_keys.new_tensor(tokens[name]) for name in ("input_ids", "attention_mask"))
        match.add_categories(extra_match.text_keys(ids, mask))


@torch.no_grad()
def register(model: MimirModel, processor: MimirProcessor, rows: Sequence[Row]) -> None:
    """Adds the rows that the tables lack. Called again after tuning, it brings the options' names up to date."""
    match = path_of(model)
    for name, row in {str(row.task): row for row in rows}.items():
        varying = set(model.config.tasks[name]["varying"])
        inputs = processor.collate([row.record]).to(model.device)
        task = _task_row(match, inputs, varying)
        if row.record.candidates and not varying & set(OPTION_FIELDS):
            # The head has learned to read the stored names, so once it has been trained, only new options get one.
            names, renames = model.encode(inputs).options.float(), bool(model.head.readout.is_silent())
            match.add_options(task, extra_match.option_keys(inputs), names, renames)
    _add_columns(match, processor, [row.record for row in rows])
    if match.has_trees:
        _add_categories(match, processor, [row.record for row in rows])


def _observe_batch(model: MimirModel, inputs: Inputs) -> dict[str, Tensor]:
    match = path_of(model)
    encoded = model.encode(match.without_learned_options(inputs))
    found = match.find(inputs)
    utilities, scores = torch.zeros_like(found.options).float(), torch.zeros_like(found.tasks).float()
    if not model.head.readout.is_silent():
        both, alone = (model.reason(encoded, inputs, model.config.serving_step + 1, head) for head in (True, False))
        utilities, abstain, shift = ((both[key] - alone[key])[-1] for key in ("utilities", "abstain", "ordinal_score"))
        scores = torch.where(inputs.decision_type == DECISION_TYPES.index("ordinal"), shift, abstain)
    vectors, pair_cosine, is_pair = context_vectors(encoded, inputs)
    columns, is_given = match.raw_columns(inputs, pair_cosine, is_pair)
    options = match.with_learned_names(gather_records(encoded, inputs, 1)[2], found)
    return {
        "tasks": found.tasks,
        "types": inputs.decision_type,
        "vectors": vectors,
        "columns": columns,
        "is_given": is_given,
        "options": found.options,
        "present": inputs.candidate_present,
        "cosines": centred_names(vectors, options)[1],
        "head_utilities": utilities,
        "head_scores": scores,
    }


@torch.no_grad()
def observe(model: MimirModel, processor: MimirProcessor, rows: Sequence[Row]) -> Observed:
    """One pass of the encoder over examples that have been registered."""
    match, records = path_of(model), [row.record for row in rows]
    labels = collate_labels(records, [row.label for row in rows])
    batches = _batches(records)
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for batch in batches:
        inputs = processor.collate([records[index] for index in batch]).to(model.device)
        lacking = labels["option_labels"].shape[1] - inputs.candidate_present.shape[1]
        for name, tensor in _observe_batch(model, inputs).items():
            parts[name].append(F.pad(tensor, (0, lacking)) if name in BY_OPTION else tensor)
    order = torch.tensor([index for batch in batches for index in batch]).argsort()
    whole = {name: torch.cat(tensors)[order] for name, tensors in parts.items()}
    if not whole["vectors"].isfinite().all():
        raise UserError(NOT_FINITE)

    is_given = whole.pop("is_given")
    pair_cosines = whole["columns"][is_given[:, 0], 0]
    if not match.column_scales[0] and len(pair_cosines.unique()) >= FEWEST_VALUES:
        match.start_columns(torch.tensor([0]), [pair_cosines])
    whole["columns"] = match.standardised(whole["columns"], is_given)
    on_cpu = {name: tensor.cpu() for name, tensor in whole.items()}
    return Observed(**on_cpu, chosen=labels["option_labels"], values=labels["value_labels"])
