"""Generates bytes. Unlike transformers' `generate`, it keeps no record of them, so it can go on forever."""

import codecs
import io
from collections.abc import Iterable, Iterator
from itertools import count

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from triptych.byte_lm.corpus import BOS, EOS, byte_ids
from triptych.byte_lm.reading import check_finite
from triptych.byte_lm.settings import SAMPLING_DEFAULTS, Sampling
from triptych.byte_lm.stepping import stepper
from triptych.byte_mamba.configuration_byte_mamba import BYTE_IDS, BYTE_OFFSET
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM

PENALISED_BYTES = 64  # over a longer span, nearly every letter would count as a repeat
LARGEST_SCORE = 1e300  # an extreme penalty is cut off here, so that a difference of two scores is still finite


class _Chooser:
    """Picks the next id from its logits, as the settings say."""

    def __init__(self, sampling: Sampling) -> None:
        self.is_greedy = not sampling.temperature
        self.never = [special for special in range(BYTE_OFFSET) if special != EOS or sampling.ignore_eos]
        self.penalty = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
        steps = [
            (TemperatureLogitsWarper, float(sampling.temperature)),
            (TopKLogitsWarper, sampling.top_k),
            (TopPLogitsWarper, sampling.top_p),
        ]
        self.reshape = LogitsProcessorList(step(value) for step, value in steps if value)
        self.generator = torch.Generator()
        self.generator.manual_seed(self.generator.seed() if sampling.seed is None else sampling.seed)

    def __call__(self, logits: Tensor, recent: Tensor) -> Tensor:
        """`logits` is 1 x vocabulary, and `recent` holds the ids that count as repeats. The result is 1 x 1."""
        # In float64 and with the best score at 0, no temperature, however small or large, can make a NaN.
        scores = self.penalty(recent, logits.double()).clamp(-LARGEST_SCORE, LARGEST_SCORE)
        scores[:, self.never] = -torch.inf
        if self.is_greedy:
            return scores.argmax(-1, keepdim=True)
        scores = self.reshape(recent, scores - scores.max())
        return scores.softmax(-1).float().multinomial(1, generator=self.generator)


@torch.inference_mode()
def generate_bytes(
    model: ByteMambaForCausalLM, prompt: bytes, sampling: Sampling = SAMPLING_DEFAULTS
) -> Iterator[bytes]:
    """Yields the bytes that follow `prompt`, one at a time. The model runs on the device that it is on."""
    choose, recent = _Chooser(sampling), torch.tensor([[BOS, *byte_ids(prompt).tolist()]])
    output = model(recent.to(model.device), use_cache=True)
    logits, step = output.logits[0, -1], stepper(model, output.cache)
    for written in count(1):
        logits = logits[None, :BYTE_IDS].cpu()  # ids that were added to the vocabulary stand for no byte
        check_finite(logits)
        recent = recent[:, -PENALISED_BYTES:]
        ids = choose(logits, recent)
        if (chosen := int(ids)) == EOS:
            return
        yield bytes([chosen - BYTE_OFFSET])
        if written == sampling.max_bytes:
            return
        recent = torch.cat([recent, ids], dim=1)
        logits = step(chosen) if step else model(ids.to(model.device), cache=output.cache).logits[0, -1]


def as_characters(pieces: Iterable[bytes]) -> Iterator[str]:
    """Decodes UTF-8 as it comes, and holds each character back until all its bytes are there.

    Bytes that form no character become U+FFFD, and any line end becomes a line feed. A last character that is cut
    short is dropped.
    """
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")("replace"), translate=True)
    return filter(None, map(decoder.decode, pieces))
