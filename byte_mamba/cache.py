"""All that the model remembers of the bytes so far. Its size does not depend on how many there were."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from .configuration_byte_mamba import ByteMambaConfig
from .decoder import Memo
from .levels import LevelState, OpenPool
from .mixer import MixerState

Tree = TypeVar("Tree")


class State(NamedTuple):
    """Every tensor in it has the batch as its first dimension."""

    position: Tensor  # B: how many real bytes the row has read
    embeddings: Tensor  # B x (context_conv_width - 1) x D: the local convolution's latest inputs
    levels: tuple[LevelState, ...]
    used_fine: Tensor  # B x D: the fine readout that the last byte read
    control: Tensor  # B x levels: what the controller adds to the close logits at the next byte
    memo: Memo | None  # the decoder's saved work; None if it has to be done again, as after the weights have changed
    ids: Tensor | None = None  # the latest ids, which the next bytes' n-grams begin with; None without n-grams
    byte_mixers: tuple[MixerState, ...] = ()  # one for each of the light decoder's blocks


def map_tensors(function: Callable[..., Tensor], tree: Tree, *others: Tree) -> Tree:
    """Applies `function` to each tensor of some nested tuples, together with the same tensor of each of `others`."""
    if isinstance(tree, Tensor):
        return cast(Tree, function(tree, *others))
    if not isinstance(tree, tuple):
        return tree
    branches = [map_tensors(function, *group) for group in zip(tree, *cast(tuple[tuple, ...], others))]
    return cast(Tree, type(tree)(*branches) if hasattr(tree, "_fields") else tuple(branches))


def state_layout(config: ByteMambaConfig) -> State:
    """A state whose tensors are all empty, to be filled in. Making it needs no model."""
    empty = torch.empty(0)
    pool, mixer = OpenPool(empty, empty, empty, empty), MixerState(empty, empty)
    levels = tuple(LevelState(pool, (mixer,) * blocks, empty, empty) for blocks in config.blocks)
    ids = empty if config.ngram_lengths else None
    return State(empty, empty, levels[: config.levels_used], empty, empty, None, ids, (mixer,) * config.byte_blocks)


class Columns(NamedTuple):
    """Some consecutive columns of the input."""

    embeddings: Tensor  # B x T x D
    mask: Tensor  # B x T: true at real bytes


class ByteMambaCache:
    """Holds the state from one call of `forward` to the next, and each call updates it in place.

    The tensors in it are replaced and never written to, so `copy.copy` gives an independent cache.

    Assisted decoding has to take back the drafted bytes that it rejects, and a recurrence cannot run backwards. So
    while the cache records, it keeps an earlier state, the *anchor*, and the input since then. `crop` returns to the
    anchor and leaves the input that still stands as `unread`, which the next `forward` reads before its own.
    """

    is_compileable = False

    def __init__(self, state: State | None = None) -> None:
        self.state = state
        self.length = 0  # the columns of input seen so far, with padding and `unread`
        self.unread: Columns | None = None
        self.is_recording = False
        self._anchor: State | None = None
        self._since_anchor: tuple[Columns, ...] = ()

    @property
    def rows(self) -> int:
        """The size of its batch, or 0 before it has seen any input."""
        if self.unread is not None:
            return len(self.unread.mask)
        return 0 if self.state is None else len(self.state.position)

    @property
    def is_croppable(self) -> bool:
        return self.is_recording

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def _map(self, function: Callable[[Tensor], Tensor]) -> None:
        held = (self.state, self.unread, self._anchor, self._since_anchor)
        self.state, self.unread, self._anchor, self._since_anchor = map_tensors(function, held)

    def reorder_cache(self, rows: Tensor) -> None:
        self._map(lambda tensor: tensor[rows.to(tensor.device)])

    batch_select_indices = reorder_cache

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def detach(self) -> None:
        """Call this to keep the cache past an optimiser step. It drops autograd's graph and the decoder's memo."""
        if self.state is not None:
            self.state = map_tensors(Tensor.detach, self.state._replace(memo=None))

    def activate_past_recording(self, recurrent_states_to_keep: int | None = None) -> None:
        """Makes `crop` possible. transformers says how far back it may go, but one anchor serves for any distance."""
        if not self.is_recording:
            self.is_recording, self._anchor = True, self.state

    def stop_recording(self) -> None:
        self.is_recording, self._anchor, self._since_anchor = False, None, ()

    def record(self, columns: Columns) -> None:
        self._since_anchor += (columns,)

    def catch_up(self, state: State) -> None:
        """`state` is the one after `unread`."""
        self.state, self.unread = state, None
        self._anchor = state if self.is_recording else None

    def crop(self, columns: int) -> None:
        """As in transformers, `-n` takes back the last n columns, and `n` above 0 keeps the first n.

        What stays is then final: a later call can take back only what is read after this one.
        """
        removed = max(0, self.length - int(columns)) if columns > 0 else -int(columns)
        recorded = sum(part.mask.shape[1] for part in self._since_anchor)
        if removed > recorded:
            raise ValueError(
                f"the byte model's cache cannot take back {removed} bytes. It can take back only those read since "
                f"activate_past_recording() or the last crop(), and there are {recorded}"
            )
        if removed:
            kept, joined = recorded - removed, (torch.cat(parts, dim=1) for parts in zip(*self._since_anchor))
            self.state, self.unread = self._anchor, Columns(*(part[:, :kept] for part in joined)) if kept else None
            self.length -= removed
        self._anchor, self._since_anchor = self.state if self.is_recording else None, ()


def as_byte_cache(cache: object) -> ByteMambaCache | None:
    """Refuses another model's cache. It goes by the class's name, because each loaded copy of this file has its own."""
    if cache is not None and all(kind.__name__ != ByteMambaCache.__name__ for kind in type(cache).__mro__):
        raise ValueError(
            f"the byte model cannot use a {type(cache).__name__}, since it has a recurrent state and no keys and "
            "values; pass the cache that it returned, or none"
        )
    return cast(ByteMambaCache | None, cache)
