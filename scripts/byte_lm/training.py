"""Trains the byte model on files or a data set, and saves a complete repository.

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
from typing import cast

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import set_seed

from triptych.byte_lm.corpus import BOS, ByteCorpus
from triptych.byte_lm.kind import BYTE_MAMBA
from triptych.byte_lm.optimizer import Muon, optimizer_for
from triptych.byte_lm.presets import build, release_tokenizer
from triptych.byte_lm.scoring import BLOCK_BYTES, LEVEL_NAMES, Score, check_vocabulary, score_blocks
from triptych.byte_lm.settings import CORPUS_DEFAULTS, RECIPE_DEFAULTS, CorpusOptions, Recipe
from triptych.byte_lm.trained_bytes import TrainedBytes
from triptych.byte_mamba.configuration_byte_mamba import BYTE_IDS, BYTE_OFFSET
from triptych.byte_mamba.extra_precision import has_bfloat16
from triptych.byte_mamba.generation_byte_mamba import ByteMambaCache, map_tensors
from triptych.byte_mamba.modeling_byte_mamba import ByteMambaForCausalLM, ByteMambaOutput
from triptych.errors import UserError
from triptych.files.shards import EVALUATION_SPLITS, TRAINING_SPLITS, as_path
from triptych.files.text import PathLike
from triptych.hub import checkpoints
from triptych.hub.cards import Purpose, as_text, data_name
from triptych.hub.checkpoints import Checkpoint
from triptych.hub.config_fields import chosen_fields, configured
from triptych.options import CONFIG_DEFAULTS, RUN_DEFAULTS, ConfigOptions, RunOptions
from triptych.trainer.batch_order import batch_indices, planned_steps, rank, world_size
from triptych.trainer.clocked_trainer import Batch, ClockedTrainer
from triptych.trainer.curves import Point
from triptych.trainer.ending import Measurement, finish_run
from triptych.trainer.workspace import Workspace

COMMAND = "byte-mamba train"
BATCH_SIZE = 16
STRETCH_WINDOWS = 8
STRETCHES_A_STATE = 16  # after so many stretches a row starts afresh from BOS, as a prompt does
EVAL_ROWS, EVAL_ROW_BYTES = 12, 1024  # the sample of --eval that the curves are measured on
SHOWN = {"bits_per_byte": "  bits/byte {:.3f}", "eval_bits_per_byte": " (eval {:.3f})"}
SHOWN |= {"fine_pool": "  pools {:.1f}", "second_pool": "/{:.1f}", "third_pool": "/{:.1f}"}
SUMMARY = (  # for the card. That is published, so it quotes none of the data
    "This one was last trained on {}, so it continues and scores data of that kind. The first example below gives it "
    "no prompt, to show what it has learned. A prompt should look like that data."
)

ROWS_FILE = "rows-{rank}.safetensors"  # in a checkpoint: the state of one process's rows
# Migration: a sharded run of 0.1 saved no config. Only its `small` differs from today's preset of the same name.
SMALL_OF_0_1 = {
    "hidden_size": 192, "blocks": (2, 1, 1), "headdim": 64, "d_state": 32, "context_conv_width": 8,
    "close_rates": (0.16, 0.22, 0.3),
}  # fmt: skip

logger = logging.getLogger(__name__)


def _totals(output: ByteMambaOutput) -> list[float]:
    """The loss, and then how many ids there were, and how many pools of each level."""
    closes = cast(Tensor, output.closes).flatten(0, 1)
    return [cast(Tensor, output.lm_loss).item(), len(closes), *closes.sum(0).tolist()]


def _figures(totals: Sequence[list[float]]) -> Point:
    nats, *counts = np.mean(totals, axis=0).tolist()
    # Each ratio of neighbouring counts is a level's mean pool length.
    pools = {f"{name}_pool": below / own for name, (below, own) in zip(LEVEL_NAMES, pairwise(counts)) if own}
    return {"bits_per_byte": nats / math.log(2), **pools}


def _eval_batch(ids: np.ndarray) -> Batch:
    """Evenly spread pieces of the test data, each of which is read from BOS. As in `score`, only bytes count."""
    length = min(len(ids), EVAL_ROW_BYTES)
    starts = np.linspace(0, len(ids) - length, min(EVAL_ROWS, len(ids) // length)).astype(int)
    rows = torch.from_numpy(np.stack([ids[start : start + length] for start in starts])).long()
    inputs = torch.cat([torch.full_like(rows[:, :1], BOS), rows[:, :-1]], dim=1)
    return {"input_ids": inputs, "shift_labels": rows.masked_fill(rows < BYTE_OFFSET, -100)}


class ByteTrainer(ClockedTrainer):
    warmup, shown = 0.03, SHOWN

    def __init__(
        self, model: ByteMambaForCausalLM, corpus: ByteCorpus, recipe: Recipe, run: RunOptions, workspace: Workspace
    ) -> None:
        self.corpus, self.recipe, self.rows = corpus, recipe, run.batch_size or BATCH_SIZE
        self.cache = ByteMambaCache()
        self.totals: list[list[float]] = []  # of each step since the last line of the log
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
        batch = {"input_ids": ids[:, :-1], "shift_labels": ids[:, 1:].contiguous()}
        # Most steps restart no row, and are spared making the first state.
        return batch | {"restart": torch.tensor(restart)} if any(restart) else batch

    def compute_loss(self, model: nn.Module, inputs: Batch, **_: object) -> Tensor:
        with self.autocast():
            output = model(**inputs, cache=self.cache)
        self.cache = output.cache
        self.cache.detach()
        self.totals.append(_totals(output))
        return output.loss

    def training_figures(self) -> Point:
        totals, self.totals = self.totals, []
        return _figures(totals)

    def eval_figures(self) -> Point:
        """As in a training step, one pass finds the pools. Settling the controller's effect would take many."""
        (batch,) = self.eval_batches
        with self.autocast():
            output = self.model.train()(**self._prepare_inputs(batch))
        return {"loss": output.lm_loss.item(), **_figures([_totals(output)])}

    def save_own_state(self, folder: Path) -> None:
        """The state's tensors are numbered in the order in which `map_tensors` meets them."""
        tensors: dict[str, Tensor] = {}
        map_tensors(lambda tensor: tensors.setdefault(str(len(tensors)), tensor.contiguous().clone()), self.cache.state)
        save_file(tensors, folder / ROWS_FILE.format(rank=rank()))

    def load_own_state(self, folder: Path) -> None:
        # This must not run the model. Under FSDP it is still on the CPU here, since Trainer moves and shards it later.
        with torch.device("meta"):
            layout = ByteMambaForCausalLM(self.model.config)._first_state(1)
        stored = load_file(folder / ROWS_FILE.format(rank=rank()))
        tensors = (stored[str(number)].to(self.args.device) for number in range(len(stored)))
        self.cache.state = map_tensors(lambda _: next(tensors), layout)


def _new_model(preset: str, workspace: Workspace, **fields: object) -> Checkpoint[ByteMambaForCausalLM]:
    """A run that has begun keeps its model's design, whatever the preset is today."""
    begun = workspace.begun_config()
    if begun == {} and preset == "small":
        begun = SMALL_OF_0_1
    return build("release" if begun else preset, None, **(begun or fields) | {"dtype": torch.float32})


def _saved_model(start: PathLike, **fields: object) -> Checkpoint[ByteMambaForCausalLM]:
    checkpoint = checkpoints.load(BYTE_MAMBA, start, to_train=True, **fields)
    # Migration: before 0.4, the tokenizer read its own `eos_token` as bytes. Today's has the same ids.
    if checkpoint.tokenizer.split_special_tokens and len(checkpoint.tokenizer) == BYTE_IDS:
        return checkpoint._replace(tokenizer=release_tokenizer())
    return checkpoint


def _test_ids(path: PathLike, trained: TrainedBytes, options: CorpusOptions) -> tuple[np.ndarray, int]:
    """The ids of the test data that the model is not trained on, and how many of its bytes that leaves out."""
    test = ByteCorpus([path], (), options, EVALUATION_SPLITS)
    unseen = trained.unseen_ids(test)
    if (left_out := test.bytes - np.count_nonzero(unseen >= BYTE_OFFSET)) == test.bytes:
        raise UserError(
            f"--eval {path} is among the files to train on, or repeats what the model is trained on, "
            "so its score would mean nothing"
        )
    if left_out:
        logger.warning("The figures leave out %d bytes of %s, which lie in or beside trained text.", left_out, path)
    return unseen, int(left_out)


def _measure(model: ByteMambaForCausalLM, name: str, ids: np.ndarray, left_out: int) -> Measurement[Score]:
    figures = score_blocks(model, (ids[start : start + BLOCK_BYTES] for start in range(0, len(ids), BLOCK_BYTES)))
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
    corpus: CorpusOptions = CORPUS_DEFAULTS,
    recipe: Recipe = RECIPE_DEFAULTS,
    config: ConfigOptions = CONFIG_DEFAULTS,
    run: RunOptions = RUN_DEFAULTS,
) -> Score:
    """Trains a new model, or the one in `start`, on the files and folders `data`, and saves it in `out`.

    `data` and `eval_data` may also be a `datasets.Dataset`. By default it makes one pass over the data, or uses all of
    `run.max_minutes` if that is set. It returns the score of `eval_data`, less what the model was trained on, or an
    empty dict without any.
    """
    with (
        Workspace(out, COMMAND, run, start) as workspace,
        as_path(data, TRAINING_SPLITS) as data,
        as_path(eval_data, EVALUATION_SPLITS) as eval_data,
    ):
        if start is not None and recipe.preset is not None:
            raise UserError("--from continues a model as it is, so it does not go with --preset")
        if recipe.fsdp and world_size() == 1:
            raise UserError("--fsdp shards across processes; start two or more with torchrun")
        text = ByteCorpus([data] if isinstance(data, str | Path) else data, [workspace.out, workspace.path], corpus)
        set_seed(run.seed)
        make = partial(_saved_model, start) if start else partial(_new_model, recipe.preset or "small", workspace)
        checkpoint = configured(BYTE_MAMBA, config, make)
        check_vocabulary(checkpoint.model, start or "the model")
        digests = TrainedBytes(text, None if start is None else Path(checkpoint.model.name_or_path))
        test = None if eval_data is None else (data_name(eval_data), *_test_ids(eval_data, digests, corpus))
        logger.info("Training %.1fM parameters on %.1f MB.", checkpoint.model.num_parameters() / 1e6, text.bytes / 1e6)
        workspace.design = chosen_fields(BYTE_MAMBA, config)
        workspace.checkpoint_files += [checkpoint.tokenizer.save_pretrained, digests.save]
        trainer = ByteTrainer(checkpoint.model, text, recipe, run, workspace)
        trainer.eval_batches = [] if test is None else [_eval_batch(test[1])]
        trainer.fit()
        if rank() > 0:
            return {}
        trained = checkpoint._replace(model=trainer.model)
        measure = None if test is None else partial(_measure, trained.model, *test)
        name = as_text(text.files[0].path.name) + (f" and {len(text.files) - 1} more" if len(text.files) > 1 else "")
        description = f"Trained on {text.bytes:,} bytes of {name}: {trainer.summary()}."
        purpose = Purpose(f"Nested byte Mamba-2 for {name}", SUMMARY.format(name))
        return finish_run(workspace, BYTE_MAMBA, trained, description, measure, digests.save, lambda: purpose) or {}
