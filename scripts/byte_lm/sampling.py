"""Generates bytes. Unlike transformers' `generate`, it keeps no record of them, so it can go on forever."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import count

import torch
from transformers import (
    LogitsProcessorList,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from triptych.byte_lm.corpus import BOS, EOS, byte_ids
from triptych.byte_lm.settings import SAMPLING_DEFAULTS, Sampling
from triptych.byte_mamba.configuration_byte_mamba import BYTE_OFFSET
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM

PENALISED_BYTES = 64  # over a longer span, nearly every letter would count as a repeat


@torch.inference_mode()
def generate_bytes(
    model: ByteMambaForCausalLM, prompt: bytes, sampling: Sampling = SAMPLING_DEFAULTS
) -> Iterator[bytes]:
    """Yields the bytes that follow `prompt`, one at a time."""
    steps = [
        (RepetitionPenaltyLogitsProcessor, float(sampling.repetition_penalty)),
        (TemperatureLogitsWarper, float(sampling.temperature)),
        (TopKLogitsWarper, sampling.top_k),
        (TopPLogitsWarper, sampling.top_p),
    ]
    shape = LogitsProcessorList(step(value) for step, value in steps if value)
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if sampling.seed is None else sampling.seed)
    never = [special for special in range(BYTE_OFFSET) if special != EOS or sampling.ignore_eos]
    ids = recent = torch.tensor([[BOS, *byte_ids(prompt).tolist()]])
    cache = None
    for _ in range(sampling.max_bytes) if sampling.max_bytes else count():
        output = model(ids.to(model.device), cache=cache, use_cache=True)
        cache, logits, recent = output.cache, output.logits[:, -1].cpu(), recent[:, -PENALISED_BYTES:]
        logits[:, never] = -torch.inf
        scores = shape(recent, logits)
        ids = (
            scores.softmax(-1).multinomial(1, generator=generator) if sampling.temperature else scores.argmax(-1, True)
        )
        if ids.item() == EOS:
            return
        recent = torch.cat([recent, ids], dim=1)
        yield bytes([int(ids) - BYTE_OFFSET])


def as_characters(pieces: Iterable[bytes]) -> Iterator[str]:
    """Decodes UTF-8 as it comes, and holds each character back until all its bytes are there.

    Bytes that form no character become U+FFFD. A last character that is cut short is dropped.
    """
    return filter(None, map(codecs.getincrementaldecoder("utf-8")("replace").decode, pieces))
