"""Our addition behind `score_lines`: reads lines, many in each pass, and gives the surprise of each byte in bits.

In training, a line nearly always comes after a line feed, and BOS comes before any part of a line. So the model reads
a line feed before each line, which tells it that a line starts.

A line's end counts as one more byte, so that a line which stops too early is surprising. Its probability is that of
LF and CR together, which suits a model that was trained on either kind of line end.
"""

import copy
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from .configuration_byte_mamba import BYTE_OFFSET
from .generation_byte_mamba import ByteMambaCache

BOS = 1
LF, CR = ord("\n") + BYTE_OFFSET, ord("\r") + BYTE_OFFSET
DIGITS = slice(ord("0") + BYTE_OFFSET, ord("9") + 1 + BYTE_OFFSET)
PASS_BYTES = 4096  # the most that one forward pass reads, padding included
PASS_ROWS = 32  # each row has a state of its own, however short its line is


def line_ids(line: bytes) -> Tensor:
    """The ids of a line between two line feeds."""
    return torch.frombuffer(bytearray(b"\n" + line + b"\n"), dtype=torch.uint8).long() + BYTE_OFFSET


class LineReader:
    """Both ways to read give a tensor for each line, with one number for each byte and one for the line's end."""

    def __init__(self, model: PreTrainedModel, digits_alike: bool = False) -> None:
        self.model, self.digits_alike = model, digits_alike
        self.after_bos = self._after_bos()
        self.context = copy.copy(self.after_bos)

    @torch.inference_mode()
    def _after_bos(self) -> ByteMambaCache:
        return self.model(torch.tensor([[BOS]], device=self.model.device), use_cache=True).cache

    def follow_weights(self) -> None:
        """Call this when the model has learned something."""
        self.after_bos = self._after_bos()
        self.context.detach()

    def _read(self, texts: Sequence[bytes], cache: ByteMambaCache) -> list[Tensor]:
        """Each row of `cache` reads a line feed and then its text."""
        ids = pad_sequence(list(map(line_ids, texts)), batch_first=True).to(self.model.device)
        inputs, targets, pieces = ids[:, :-1], ids[:, 1:], []
        for piece, following in zip(inputs.split(PASS_BYTES, 1), targets.split(PASS_BYTES, 1)):
            log_probs = self.model(piece, following >= BYTE_OFFSET, cache=cache).logits.log_softmax(-1)
            log_probs[..., LF] = torch.logaddexp(log_probs[..., LF], log_probs[..., CR])
            if self.digits_alike:
                log_probs[..., DIGITS] = log_probs[..., DIGITS].logsumexp(-1, keepdim=True)
            nats = -log_probs.gather(-1, following[..., None])[..., 0]
            pieces.append(nats.clamp(min=0).cpu())  # rounding can take the sum of two probabilities above 1
        bits = torch.cat(pieces, dim=1).double() / math.log(2)
        return [row[: len(text) + 1] for row, text in zip(bits, texts)]

    @torch.inference_mode()
    def alone(self, lines: Sequence[bytes]) -> list[Tensor]:
        """Each line is read from a fresh state. Lines of like length share a pass."""
        bits: dict[bytes, Tensor] = {}
        distinct = sorted(dict.fromkeys(lines), key=len, reverse=True)
        while (done := len(bits)) < len(distinct):
            rows = max(1, min(PASS_ROWS, PASS_BYTES // (len(distinct[done]) + 1)))
            batch, cache = distinct[done : done + rows], copy.copy(self.after_bos)
            cache.batch_repeat_interleave(len(batch))
            bits.update(zip(batch, self._read(batch, cache)))
        return [bits[line] for line in lines]

    @torch.inference_mode()
    def in_context(self, lines: Sequence[bytes]) -> list[Tensor]:
        """Each line is read after those before it, in this call and in earlier ones."""
        (bits,) = self._read([b"\n".join(lines)], self.context)
        return list(bits.split([len(line) + 1 for line in lines]))
