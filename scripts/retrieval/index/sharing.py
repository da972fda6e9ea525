"""Shares the embedding among the processes that torchrun started.

The first process does all the reading and writing. It deals out rows of token ids, and the others send back vectors.
So the others need only the model, and may be on machines that cannot see the corpus or the index.
"""

import atexit
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import distributed

from triptych.dpr.processing_dpr import Side
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.options import Placement
from triptych.retrieval.index.encoders import SIDES, Encoder, Fingerprint, Rows, Tower
from triptych.retrieval.index.models import load_encoder
from triptych.trainer.batch_order import rank, world_size

PATIENCE = timedelta(days=7)  # the others wait while the first reads a corpus. If it dies, torchrun ends them

ResultT = TypeVar("ResultT")
Sharing = Callable[[Encoder], Encoder]  # gives the same encoder, with all the processes working for it


class _Share(NamedTuple):
    made_by: Fingerprint
    placement: Placement  # without a device: each process has its own
    rows: Rows
    side: Side


def _or_refusal(work: Callable[..., ResultT], *arguments: object) -> ResultT | UserError:
    """A refusal is sent like a result, or the other processes would wait for that for ever."""
    try:
        return work(*arguments)
    except UserError as error:
        return error


class _Processes:
    def __init__(self, model: PathLike, device: str | None) -> None:
        if not distributed.is_initialized():
            distributed.init_process_group()
            atexit.register(distributed.destroy_process_group)
        self.group = distributed.new_group(backend="gloo", timeout=PATIENCE)  # all that is sent is on the CPU
        self.size, self.model, self.device = world_size(), model, device
        self.encoder: Encoder | None = None

    def deal(self, messages: Sequence[object] | None) -> Any:
        """The first process gives one message for each process, and each gets its own."""
        received: list[Any] = [None]
        distributed.scatter_object_list(received, None if messages is None else list(messages), 0, self.group)
        return received[0]

    def share(self, encoder: Encoder) -> Encoder:
        towers: dict[Side, Tower] = {side: partial(self._encode, encoder, side) for side in SIDES}
        return replace(encoder, towers=towers, processes=self.size)

    def _encode(self, encoder: Encoder, side: Side, rows: Rows) -> np.ndarray:
        made_by, placement = encoder.facts.fingerprint, encoder.placement._replace(device=None)
        shares = [_Share(made_by, placement, rows[number :: self.size], side) for number in range(self.size)]
        self.deal(shares)
        answers: list[Any] = [None] * self.size
        distributed.gather_object(_or_refusal(encoder.encode, shares[0].rows, side), answers, 0, self.group)
        vectors = np.empty((len(rows), encoder.facts.size), np.float32)
        for number, answer in enumerate(answers):
            if isinstance(answer, UserError):
                raise answer
            vectors[number :: self.size] = answer
        return vectors

    def _encode_share(self, share: _Share) -> np.ndarray:
        if self.encoder is None:
            self.encoder = load_encoder(self.model, share.placement._replace(device=self.device))
            if self.encoder.facts.fingerprint != share.made_by:
                raise UserError(f"process {rank()} finds another model at {self.model} than the first process does")
        return self.encoder.encode(share.rows, share.side)

    def serve(self) -> Any:
        """The last message is the result of the work, or the UserError that stopped it."""
        while isinstance(message := self.deal(None), _Share):
            distributed.gather_object(_or_refusal(self._encode_share, message), None, 0, self.group)
        return message


def run_shared(work: Callable[[Sharing], ResultT], model: PathLike, device: str | None, share: bool) -> ResultT:
    """Runs `work` in the first process, while the others embed for it. All of them return its result."""
    if not share or world_size() == 1:
        return work(lambda encoder: encoder)
    if (accelerators := torch.accelerator.device_count()) > 1 and device != "cpu":
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", 0)) % accelerators)
    team = _Processes(model, device)
    outcome = team.deal([_or_refusal(work, team.share)] * team.size) if rank() == 0 else team.serve()
    if isinstance(outcome, UserError):
        raise outcome
    return outcome
