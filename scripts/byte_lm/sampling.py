"""Generates bytes. Unlike transformers' `generate`, it keeps no record of them, so it can go on forever."""

import codecs
import io
from collections.abc import Callable, Iterable, Iterator
from itertools import count

import torch
from torch import Tensor
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from triptych.byte_lm.corpus import BOS, EOS, byte_ids
from triptych.byte_lm.reading import check_finite
from triptych.byte_lm.settings import SAMPLING_DEFAULTS, Sampling
from triptych.byte_lm.stepping import stepper
from triptych.byte_mamba.configuration_byte_mamba import BYTE_IDS, BYTE_OFFSET
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM

PENALISED_BYTES = 64  # over a longer span, nearly every letter would count as a repeat
LARGEST_SCORE = 1e300  # an extreme penalty is cut off here, so that a difference of two scores is still finite


def _chooser(sampling: Sampling) -> Callable[[Tensor, Tensor], Tensor]:
    """From the logits, 1 x vocabulary, and the ids that count as repeats, to the next id, 1 x 1."""
    never = [special for special in range(BYTE_OFFSET) if special != EOS or sampling.ignore_eos]
    penalise = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
    kinds = TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper
    values = float(sampling.temperature), sampling.top_k, sampling.top_p
    warpers = [kind(value) for kind, value in zip(kinds, values) if value]
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)

    def choose(logits: Tensor, recent: Tensor) -> Tensor:
        # In float64 and with the best score at 0, no temperature, however small or large, can make a NaN.
        scores = penalise(recent, logits.double()).clamp(-LARGEST_SCORE, LARGEST_SCORE)
        scores[:, never] = -torch.inf
        if not sampling.temperature:
            return scores.argmax(-1, keepdim=True)
        scores -= scores.max()
        for warp in warpers:
            scores = warp(recent, scores)
        return scores.softmax(-1).float().multinomial(1, generator=generator)

    return choose


@torch.inference_mode()
def generate_bytes(
    model: ByteMambaForCausalLM, prompt: bytes, sampling: Sampling = SAMPLING_DEFAULTS
) -> Iterator[bytes]:
    """Yields the bytes that follow `prompt`, one at a time. The model runs on the device that it is on."""
    choose, recent = _chooser(sampling), torch.tensor([[BOS, *byte_ids(prompt).tolist()]])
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
