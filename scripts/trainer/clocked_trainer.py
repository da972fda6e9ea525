"""What the three trainers share, on top of transformers' Trainer: the clock, the schedule and resuming."""

import atexit
import gc
import logging
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from triptych.errors import UserError, checking
from triptych.hub.devices import find_device
from triptych.mimir.extra_precision import has_bfloat16
from triptych.options import RunOptions
from triptych.trainer.batch_order import rank, world_size
from triptych.trainer.clock import Clock
from triptych.trainer.curves import EVAL, Point, points_of, write_history
from triptych.trainer.workspace import Workspace

LOG_SECONDS = 15
UNLIMITED_STEPS = 10**9
MEASURING_SHARE = 0.09  # of the time in training steps, at the most, goes into the curves
MOST_MEASUREMENTS = 25

Batch = dict[str, Any]  # keyword arguments of the model's `forward`

logger = logging.getLogger(__name__)


def adamw(groups: Sequence[tuple[Iterable[nn.Parameter], float]], weight_decay: float) -> torch.optim.AdamW:
    """Each group is some parameters and their learning rate. Matrices decay; biases and norms' weights do not."""
    split = []
    for parameters, rate in groups:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        split.append({"params": [p for p in trained if p.dim() > 1], "lr": rate, "weight_decay": weight_decay})
        split.append({"params": [p for p in trained if p.dim() <= 1], "lr": rate, "weight_decay": 0.0})
    return torch.optim.AdamW([group for group in split if group["params"]], fused=True)


@atexit.register
def _leave_process_group() -> None:
    """Ends gloo's threads while Python is still whole. One that frees a tensor any later aborts the process.

    They end only with the last reference to the group, and a finished Trainer holds one until it is collected.
    """
    if dist.is_initialized() and dist.get_backend() == "gloo":
        gc.collect()
        dist.destroy_process_group()


class _Pacer(TrainerCallback):
    """Sets the learning rate, and decides when to measure, log, save and stop.

    Every process follows the first one's clock, so that they all save and stop at the same step.
    """

    def __init__(self, trainer: "ClockedTrainer") -> None:
        self.trainer, self.clock = trainer, trainer.clock

    def on_train_begin(self, *_: object, **__: object) -> None:
        self.started = time.monotonic() - self.clock.elapsed
        self.logged = self.saved = self.resumed = self.clock.elapsed
        self.measured, self.measuring, self.last_measurement = self.clock.progress, 0.0, 0.0

    def _now(self) -> float:
        """The seconds spent in training steps."""
        now = torch.tensor(time.monotonic() - self.started, device=self.trainer.args.device)
        if dist.is_initialized():
            dist.broadcast(now, 0)
        return now.item()

    def _is_time_to_measure(self) -> bool:
        """Time is also put by for the measurement at the end. The first is guessed to take as long as a step."""
        clock = self.clock
        needed = (self.last_measurement or clock.elapsed / clock.step) * (1 + clock.progress)
        is_affordable = self.measuring + needed <= MEASURING_SHARE * (clock.elapsed - self.resumed)
        return clock.is_done or (is_affordable and clock.progress - self.measured >= 1 / MOST_MEASUREMENTS)

    def _measure(self) -> None:
        trainer = self.trainer
        trainer.model.eval()
        with torch.no_grad():
            trainer.unlogged = {EVAL + name: value for name, value in trainer.eval_figures().items()}
        trainer.model.train()
        self.measured, self.last_measurement = self.clock.progress, self._now() - self.clock.elapsed
        self.measuring += self.last_measurement
        self.started += self.last_measurement  # the clock stands still, so that --eval costs a run no steps

    def on_step_begin(self, *_: object, **__: object) -> None:
        for group in self.trainer.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * self.clock.rate_factor(self.trainer.warmup)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        clock = self.clock
        clock.step, clock.elapsed = state.global_step, self._now()
        if is_measured := bool(self.trainer.eval_batches) and self._is_time_to_measure():
            self._measure()
        done = control.should_training_stop = clock.is_done
        control.should_log = done or is_measured or clock.elapsed - self.logged >= LOG_SECONDS
        control.should_save = not done and clock.elapsed - self.saved >= 60 * self.trainer.run.checkpoint_minutes
        self.logged = clock.elapsed if control.should_log else self.logged
        self.saved = clock.elapsed if control.should_save else self.saved


class ClockedTrainer(Trainer):
    """A Trainer that ends by steps or by minutes, and resumes by itself.

    A subclass gives `next_batch` and `create_optimizer`. With `steps=None` it trains for all of `max_minutes`.
    `identity` stands for the run's data and settings, as `Workspace.open` describes. If `eval_batches` is set
    before `fit`, they are measured at intervals. They are the same in every process, and should cost about one step.
    """

    model: PreTrainedModel
    warmup = 0.06  # share of the run over which the rate rises; it then falls in a line to zero
    unused_parameters = True  # whether some batches leave parameters without a gradient
    eval_batches: Sequence[Any] = ()
    # The figures in a progress line, which has to fit a terminal, and their wording. The history keeps all of them.
    shown: Mapping[str, str] = {"loss": "  loss {:.4g}", "eval_loss": " (eval {:.4g})"}

    def __init__(
        self,
        model: PreTrainedModel,
        run: RunOptions,
        workspace: Workspace,
        steps: int | None,
        identity: object,
        fsdp: bool = False,
    ) -> None:
        self.run, self.workspace, self.resumes_state = run, workspace, False
        self.unlogged: Point = {}  # the latest measurement, until it is in the log
        self.clock = Clock(steps or UNLIMITED_STEPS, 60 * (run.max_minutes or math.inf))
        if (device := find_device(run.device)).index:
            raise UserError(f"Trainer takes the first GPU; in place of --device {run.device}, set CUDA_VISIBLE_DEVICES")
        if rank() == 0:
            workspace.open(identity)
        if run.gradient_checkpointing:
            renamed = getattr(model, "activation_checkpointing_enable", None)  # transformers 5.17 lacks the name
            (renamed or model.gradient_checkpointing_enable)({"use_reentrant": False})
        arguments = TrainingArguments(
            output_dir=str(workspace.path),
            max_steps=self.clock.steps,
            per_device_train_batch_size=1,  # batches come ready-made
            lr_scheduler_type="constant",
            logging_strategy="no",
            logging_nan_inf_filter=False,
            save_strategy="no",
            ignore_data_skip=True,
            disable_tqdm=True,
            report_to=list(run.report_to),
            run_name=workspace.name,
            seed=run.seed,
            use_cpu=device.type == "cpu",
            use_cache=getattr(model.config, "use_cache", False),  # Trainer writes this into the config
            ddp_backend="gloo" if device.type == "cpu" and world_size() > 1 else None,
            ddp_find_unused_parameters=self.unused_parameters,
            ddp_broadcast_buffers=False,
            fsdp=fsdp or None,
            fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"} if fsdp else None,
        )
        arguments._n_gpu = min(1, arguments.n_gpu)  # DataParallel would split our batches along the wrong axes
        with checking("--report-to", (ValueError, RuntimeError, ImportError) if run.report_to else ()):
            super().__init__(model=model, args=arguments)
        for callback in self.callback_handler.callbacks:
            if getattr(callback, "logging_dir", "") is None:  # TensorBoard's would be in the folder that is deleted
                callback.logging_dir = str(workspace.path.with_name("runs") / workspace.name)
        if fsdp and not self.is_fsdp_enabled:
            raise UserError("--fsdp needs GPUs, since accelerate shards nothing on CPUs")
        self.model_accepts_loss_kwargs = False
        self.remove_callback(PrinterCallback)
        self.add_callback(_Pacer(self))

    def next_batch(self) -> Batch:
        """This process's batch for `self.clock.step`."""
        raise NotImplementedError

    def eval_loss(self, batch: Any) -> torch.Tensor:
        """Of one of `eval_batches`. The model is in eval mode."""
        return self.compute_loss(self.model, self._prepare_inputs(batch))

    def eval_figures(self) -> Point:
        return {"loss": torch.stack([self.eval_loss(batch) for batch in self.eval_batches]).mean().item()}

    def training_figures(self) -> Point:
        """What this model has to say about the steps since the last line of the log, besides their loss."""
        return {}

    def log(self, logs: Point, *args: object, **kwargs: object) -> None:
        clock = self.clock
        if "loss" not in logs:  # Trainer's own summary of the run
            return super().log(logs, *args, **kwargs)
        if not math.isfinite(logs["loss"]):
            raise UserError(f"the loss is no longer finite at step {clock.step}; try a lower --learning-rate")
        logs, self.unlogged = logs | {"minutes": clock.elapsed / 60} | self.training_figures() | self.unlogged, {}
        if rank() == 0:
            figures = "".join(wording.format(logs[name]) for name, wording in self.shown.items() if name in logs)
            left = divmod(round(clock.seconds_left), 60)
            logger.info("step %d  %3.0f%%%s  %d:%02d left", clock.step, 100 * clock.progress, figures, *left)
        return super().log(logs, *args, **kwargs)

    def save_own_state(self, folder: Path) -> None:
        """Adds to a checkpoint what this process carries from step to step, besides weights and optimiser."""

    def load_own_state(self, folder: Path) -> None:
        """Restores what `save_own_state` saved."""

    def autocast(self) -> torch.autocast:
        device = self.args.device
        return torch.autocast(device.type, torch.bfloat16, enabled=self.run.mixed_precision and has_bfloat16(device))

    def get_train_dataloader(self) -> Iterator[Batch]:
        """It is endless. Each batch is made when it is needed, for the step that the clock is at."""
        while True:
            yield dict(self.next_batch())

    def compute_loss(self, model: nn.Module, inputs: Batch, **_: object) -> torch.Tensor:
        with self.autocast():
            return model(**inputs).loss

    def _save_checkpoint(self, *args: object, **kwargs: object) -> None:
        folder = self.workspace.checkpoint(self.clock.step)
        with self.workspace.saving():
            super()._save_checkpoint(*args, **kwargs)
            self.save_own_state(folder)
            if self.is_fsdp_enabled and self.args.should_save:  # Trainer leaves the config out of a sharded checkpoint
                self.model.config.to_json_file(folder / "config.json")
        self.accelerator.wait_for_everyone()
        if rank() == 0:
            write_history(folder, points_of(self.state.log_history))
            self.workspace.seal(self.clock.step, self.clock.elapsed)

    def _load_from_checkpoint(self, checkpoint: str, model: nn.Module | None = None) -> None:
        try:
            super()._load_from_checkpoint(checkpoint, model)
        except (RuntimeError, SafetensorError, ValueError) as error:
            raise UserError(
                f"the weights in {checkpoint} are damaged, or are those of another model ({str(error)[:300]}); "
                f"repeat the command that began that run, or delete {self.workspace.path} to start again"
            ) from None

    def _issue_warnings_after_load(self, loaded: Any) -> None:
        if loaded.unexpected_keys:  # Trainer would drop them with a warning
            raise ValueError(f"this model has no {loaded.unexpected_keys[0]}")

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint if self.resumes_state else None)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint if self.resumes_state else None)

    def floating_point_ops(self, inputs: Batch) -> int:
        return 0  # Trainer would count the parameters at every step, for a figure that we don't report

    def fit(self) -> None:
        """Trains to the end, from the last whole checkpoint if any. The first process's `model` is the result."""
        self.accelerator.wait_for_everyone()
        if progress := self.workspace.resume():
            self.clock.step, self.clock.elapsed = progress.step, progress.elapsed
            self.resumes_state = progress.has_state
            if progress.has_state:
                self.load_own_state(progress.checkpoint)
            logger.info("Resuming at step %d, %.1f minutes in.", progress.step, progress.elapsed / 60)
        model_class = type(self.model)  # FSDP replaces it
        self.train(resume_from_checkpoint=str(progress.checkpoint) if progress else None)
        if self.is_fsdp_enabled:
            self._gather_shards(model_class)
        self.model.eval()
        self.workspace.history = points_of(self.state.log_history)

    def _gather_shards(self, model_class: type[PreTrainedModel]) -> None:
        """FSDP leaves each process a part of every tensor. This gives the first process a whole, plain model."""
        whole = {}
        for name, shard in self.model.state_dict().items():
            tensor = shard.full_tensor() if isinstance(shard, DTensor) else shard  # all processes must take part
            if rank() == 0:
                whole[name] = tensor.cpu()
        if rank() == 0:
            self.model = model_class.from_pretrained(None, config=self.model.config, state_dict=whole)
            self.model.to(self.args.device)

    def summary(self) -> str:
        return f"{self.clock.step:,} steps in {self.clock.elapsed / 60:.1f} minutes"
