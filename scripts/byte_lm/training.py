"""Trains the byte model on raw files, and saves a complete repository.

A step gives each row of the batch one *window* of bytes, and gradients flow only within it. A row reads a *stretch* of
consecutive windows, and then jumps to another place in the corpus. It keeps its state from step to step, also across
jumps. Short windows are cheap, but on their own they would never show the model a high position, a state that has
built up over many bytes, or a used-up quota. The kept state does.
"""

import logging
import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import set_seed

from triptych.byte_lm.corpus import BOS, ByteCorpus
from triptych.byte_lm.kind import BYTE_MAMBA
from triptych.byte_lm.muon import Muon
from triptych.byte_lm.optimizer import optimizer_for
from triptych.byte_lm.presets import build
from triptych.byte_lm.scoring import BLOCK_BYTES, Score, check_vocabulary, score_blocks
from triptych.byte_lm.settings import RECIPE_DEFAULTS, Recipe
from triptych.byte_lm.sources import blocks_of
from triptych.byte_lm.trained_bytes import save_digests, trained_digests, unseen_bytes
from triptych.byte_lm.trained_card import purpose_of
from triptych.byte_mamba.cache import ByteMambaCache, map_tensors, state_layout
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM
from triptych.byte_mamba.products import has_bfloat16
from triptych.errors import UserError
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.hub.cards import as_text, data_name
from triptych.hub.checkpoints import Checkpoint
from triptych.options import RUN_DEFAULTS, RunOptions
from triptych.trainer.batch_order import batch_indices, planned_steps, rank, world_size
from triptych.trainer.clocked_trainer import Batch, ClockedTrainer
from triptych.trainer.ending import Measurement, finish_run
from triptych.trainer.workspace import Workspace

COMMAND = "byte-mamba train"
BATCH_SIZE = 16
STRETCH_WINDOWS = 8
STRETCHES_A_STATE = 16  # after so many stretches a row starts afresh from BOS, as a prompt does

ROWS_FILE = "rows-{rank}.safetensors"  # in a checkpoint: the state of one process's rows
# Migration: a sharded run of 0.1 saved no config. Only its `small` differs from today's preset of the same name.
SMALL_OF_0_1 = {
    "hidden_size": 192, "blocks": (2, 1, 1), "headdim": 64, "d_state": 32, "context_conv_width": 8,
    "close_rates": (0.16, 0.22, 0.3),
}  # fmt: skip

logger = logging.getLogger(__name__)


class ByteTrainer(ClockedTrainer):
    warmup = 0.03

    def __init__(
        self, model: ByteMambaForCausalLM, corpus: ByteCorpus, recipe: Recipe, run: RunOptions, workspace: Workspace
    ) -> None:
        self.corpus, self.recipe, self.rows = corpus, recipe, run.batch_size or BATCH_SIZE
        self.cache = ByteMambaCache()
        self.totals = torch.zeros(5, dtype=torch.float64)  # since the last log: nats, bytes, and each level's pools
        by_clock = run.max_minutes and not (run.epochs or run.max_steps)
        steps = None if by_clock else planned_steps(run, math.ceil(len(corpus) / recipe.window), self.rows, 1)
        super().__init__(model, run, workspace, steps, [recipe, corpus.identity()], recipe.fsdp)

    def create_optimizer(self, *_: object, **__: object) -> Muon:
        dtype = torch.bfloat16 if self.run.mixed_precision and has_bfloat16(self.args.device) else torch.float32
        self.optimizer = optimizer_for(self.model, self.run.learning_rate, self.recipe.optimizer == "muon", dtype)
        return self.optimizer

    def next_batch(self) -> Batch:
        window, rows, restart = self.recipe.window, [], []
        stretches = math.ceil(len(self.corpus) / (STRETCH_WINDOWS * window))
        for row in range(self.rows):
            turn, offset = divmod(self.clock.step + row, STRETCH_WINDOWS)  # so that the rows jump at different steps
            stretch = batch_indices(stretches, self.rows, self.run.seed, turn)[row]
            rows.append(self.corpus.read((stretch * STRETCH_WINDOWS + offset) * window, window + 1))
            restart.append(self.cache.state is None or (offset == 0 and (turn + row) % STRETCHES_A_STATE == 0))
        ids = torch.from_numpy(np.stack(rows))
        ids[torch.tensor(restart), 0] = BOS
        return {"input_ids": ids[:, :-1], "shift_labels": ids[:, 1:].contiguous(), "restart": torch.tensor(restart)}

    def compute_loss(self, model: nn.Module, inputs: Batch, **_: object) -> Tensor:
        with self.autocast():
            output = model(**inputs, cache=self.cache)
        self.cache = output.cache
        self.cache.detach()
        count = inputs["input_ids"].numel()
        self.totals += torch.tensor([output.lm_loss.item() * count, count, *output.closes.sum((0, 1)).tolist()])
        return output.loss

    def log_details(self) -> str:
        (nats, *items), self.totals = self.totals.tolist(), torch.zeros_like(self.totals)
        # The counts are of bytes and then of each level's pools, so each ratio of neighbours is a mean pool length.
        lengths = " / ".join(f"{below / pools:.1f}" if pools else "-" for below, pools in pairwise(items))
        return f"  {nats / max(1, items[0]) / math.log(2):.3f} bits per byte  pools of {lengths}"

    def save_own_state(self, folder: Path) -> None:
        """The state's tensors are numbered in the order in which `map_tensors` meets them."""
        tensors: dict[str, Tensor] = {}
        map_tensors(lambda tensor: tensors.setdefault(str(len(tensors)), tensor.contiguous().clone()), self.cache.state)
        save_file(tensors, folder / ROWS_FILE.format(rank=rank()))

    def load_own_state(self, folder: Path) -> None:
        # This must not run the model. Under FSDP it is still on the CPU here, since Trainer moves and shards it later.
        stored = load_file(folder / ROWS_FILE.format(rank=rank()))
        tensors = (stored[str(number)].to(self.args.device) for number in range(len(stored)))
        self.cache.state = map_tensors(lambda _: next(tensors), state_layout(self.model.config))


def _new_model(preset: str, workspace: Workspace) -> Checkpoint[ByteMambaForCausalLM]:
    """A run that has begun keeps its model's design, whatever the preset is today."""
    begun = workspace.begun_config()
    if begun == {} and preset == "small":
        begun = SMALL_OF_0_1
    return build("release" if begun else preset, None, **(begun or {}) | {"dtype": torch.float32})


def _test_bytes(path: PathLike, trained: np.ndarray) -> tuple[bytes, int]:
    """The bytes of the file that the model is not trained on, and how many others there are."""
    if not Path(path).is_file():
        raise UserError(f"--eval {path} is not a file")
    if not (text := b"".join(blocks_of(Path(path), BLOCK_BYTES))):
        raise UserError(f"--eval {path} is empty")
    if not (unseen := unseen_bytes(text, trained)):
        raise UserError(
            f"--eval {path} is among the files to train on, or repeats what the model is trained on, "
            "so its score would mean nothing"
        )
    if left_out := len(text) - len(unseen):
        logger.warning("The figures leave out %d bytes of %s, which lie in or beside trained text.", left_out, path)
    return unseen, left_out


def _check_flags(start: PathLike | None, recipe: Recipe) -> None:
    if start is not None and recipe.preset is not None:
        raise UserError("--from continues a model as it is, so it does not go with --preset")
    if recipe.fsdp and world_size() == 1:
        raise UserError("--fsdp shards across processes; start two or more with torchrun")


def _description(corpus: ByteCorpus, trainer: ByteTrainer) -> str:
    """What the card says about the training."""
    others = f" and {len(corpus.files) - 1} more" if len(corpus.files) > 1 else ""
    return f"Trained on {corpus.bytes:,} bytes of {as_text(corpus.files[0].path.name)}{others}: {trainer.summary()}."


def _measure(model: ByteMambaForCausalLM, name: str, text: bytes, left_out: int) -> Measurement[Score]:
    figures = score_blocks(model, (text[start : start + BLOCK_BYTES] for start in range(0, len(text), BLOCK_BYTES)))
    for_card = {"bytes": figures["bytes"], "bits_per_byte": figures["bits_per_byte"]}
    if left_out:
        figures["trained_bytes"], name = left_out, f"{name}, less {left_out:,} bytes in or beside trained text"
    return Measurement(figures, for_card, name)


def train(
    data: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    start: PathLike | None = None,
    eval_data: PathLike | None = None,
    recipe: Recipe = RECIPE_DEFAULTS,
    run: RunOptions = RUN_DEFAULTS,
) -> Score:
    """Trains a new model, or the one in `start`, on the files and folders `data`, and saves it in `out`.

    By default it makes one pass over the files, or uses all of `run.max_minutes` if that is set. It returns the score
    of the file `eval_data`, less what the model was trained on, or an empty dict without one.
    """
    with Workspace(out, COMMAND, run, start) as workspace:
        _check_flags(start, recipe)
        corpus = ByteCorpus([data] if isinstance(data, str | Path) else data, [workspace.out, workspace.path])
        set_seed(run.seed)
        if start is None:
            checkpoint = _new_model(recipe.preset or "small", workspace)
        else:
            checkpoint = checkpoints.load(BYTE_MAMBA, start, to_train=True)
            check_vocabulary(checkpoint.model, start)
        digests = trained_digests(corpus, None if start is None else Path(checkpoint.model.name_or_path))
        test = None if eval_data is None else (data_name(eval_data), *_test_bytes(eval_data, digests))
        parameters = checkpoint.model.num_parameters()
        logger.info("Training %.1fM parameters on %.1f MB.", parameters / 1e6, corpus.bytes / 1e6)
        trainer = ByteTrainer(checkpoint.model, corpus, recipe, run, workspace)
        trainer.fit()
        if rank() > 0:
            return {}
        trained = checkpoint._replace(model=trainer.model)
        measure = None if test is None else partial(_measure, trained.model, *test)
        description, purpose = _description(corpus, trainer), partial(purpose_of, corpus)
        add_files = partial(save_digests, digests)
        return finish_run(workspace, BYTE_MAMBA, trained, description, measure, add_files, purpose=purpose) or {}
