"""Saves training most of the cost of a long list of options, which can exceed that of a batch's contexts.

The options go through the encoder, with gradients, at every fourth step. The step after it encodes them once more,
without gradients, and the three steps until the next use those vectors. The head still weighs every option each time.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from triptych.mimir.modeling_mimir import MimirModel
from triptych.mimir.processing_mimir import MimirProcessor, Record, distinct_candidates

PERIOD = 4
FEWEST_OPTIONS = 16
SMALLEST_SHARE = 0.125  # of the rows; a rarer decision is missing from too many batches to repay a refresh


class OptionMemory:
    """Remembers the option vectors of one decision: the commonest one with many uncrossed options, if there is one."""

    def __init__(self, model: MimirModel, processor: MimirProcessor, records: Sequence[Record]) -> None:
        self.model, self.processor = model, processor
        many = [record for record in records if not record.crossed and len(record.candidates) >= FEWEST_OPTIONS]
        many = [] if model.match else many  # a match path stores the vectors of a task's options itself
        uses = Counter(record.decision for record in many)
        common = [record for record in many if uses[record.decision] >= SMALLEST_SHARE * len(records)]
        # The shortest record of that decision, or none. Encoding it yields all the options' vectors.
        self.sample = sorted(common, key=lambda record: (-uses[record.decision], record.own_tokens))[:1]
        self.rows = distinct_candidates(self.sample)
        self.vectors = torch.zeros(len(self.rows), model.config.hidden_size)

    def collate(self, records: Sequence[Record], step: int) -> dict[str, Tensor]:
        """The model's inputs at a step of training."""
        inputs = self.processor.collate(records)._asdict()
        if not self.rows or step % PERIOD == 0:
            return inputs
        if step % PERIOD == 1:
            with torch.no_grad():
                sample = self.processor.collate(self.sample).to(self.model.device)
                self.vectors = self.model.encode(sample).options.float().cpu()
        known = {index: self.rows[row] for row, index in distinct_candidates(records).items() if row in self.rows}
        inputs["candidate_text_mask"][list(known)] = False  # which makes the encoder skip those rows
        inputs["option_vectors"] = self.vectors.new_zeros(len(inputs["candidate_ids"]), self.vectors.shape[1])
        inputs["option_vectors"][list(known)] = self.vectors[list(known.values())]
        return inputs
