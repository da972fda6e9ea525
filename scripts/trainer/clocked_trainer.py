"""What the three trainers share, on top of transformers' Trainer: the clock, the schedule and resuming."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, IterableDataset
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from triptych.errors import UserError
from triptych.files.text import read_json
from triptych.mimir.precision import has_bfloat16
from triptych.options import RunOptions
from triptych.trainer.batch_order import rank, world_size
from triptych.trainer.workspace import CLOCK_FILE, Workspace

LOG_SECONDS = 15
UNLIMITED_STEPS = 10**9

logger = logging.getLogger(__name__)


def adamw(groups: list[tuple[Iterator[torch.nn.Parameter], float]], weight_decay: float, **settings: Any) -> Any:
    """Each group is some parameters and their rate. Only matrices decay."""
    split = []
    for parameters, rate in groups:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        split.append({"params": [p for p in trained if p.dim() > 1], "lr": rate, "weight_decay": weight_decay})
        split.append({"params": [p for p in trained if p.dim() <= 1], "lr": rate, "weight_decay": 0.0})
    return torch.optim.AdamW([group for group in split if group["params"]], fused=True, **settings)


@dataclass
class Clock:
    """A run is as far along as its steps or its time say, whichever is further."""

    steps: int
    seconds: float
    step: int = 0
    elapsed: float = 0.0

    @property
    def progress(self) -> float:
        return min(1.0, max(self.step / self.steps, self.elapsed / self.seconds))


class _Steps(IterableDataset):
    def __init__(self, batch: Callable[[], Any]) -> None:
        self.batch = batch

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield self.batch()


class _Pacer(TrainerCallback):
    """Sets the rate, and decides when to log, save and stop, all by the first process's clock."""

    def __init__(self, trainer: "ClockedTrainer") -> None:
        self.trainer, self.clock = trainer, trainer.clock

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.monotonic() - self.clock.elapsed
        self.logged = self.saved = self.clock.elapsed

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        for group in self.trainer.optimizer.param_groups:
            group["lr"] = group["initial_lr"] * self.trainer.rate_factor()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        now = torch.tensor(time.monotonic() - self.started, device=args.device)
        if dist.is_initialized():
            dist.broadcast(now, 0)
        clock = self.clock
        clock.step, clock.elapsed = state.global_step, now.item()
        out_of_time = clock.elapsed * (1 + 1 / clock.step) > clock.seconds  # the next step would overrun
        done = control.should_training_stop = clock.step >= clock.steps or out_of_time
        control.should_log = done or clock.elapsed - self.logged >= LOG_SECONDS
        control.should_save = not done and clock.elapsed - self.saved >= 60 * self.trainer.run.checkpoint_minutes

    def on_save(self, *_: Any, **__: Any) -> None:
        self.saved = self.clock.elapsed
        self.trainer.save_own_state(self.trainer.workspace.checkpoint(self.clock.step))
        self.trainer.accelerator.wait_for_everyone()
        if rank() == 0:
            self.trainer.workspace.seal(self.clock.step, self.clock.elapsed)

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        clock = self.clock
        self.logged = clock.elapsed
        if "loss" not in logs:
            return
        if not math.isfinite(logs["loss"]):
            raise UserError(f"the loss is no longer finite at step {clock.step}; try a lower --learning-rate")
        left = min(clock.seconds - clock.elapsed, clock.elapsed / clock.step * (clock.steps - clock.step))
        minutes, seconds = divmod(max(0, round(left)), 60)
        details = f"loss {logs['loss']:.4f}{self.trainer.log_details()}"
        if rank() == 0:
            logger.info(
                "step %d  %3.0f%%  %s  %d:%02d left", clock.step, 100 * clock.progress, details, minutes, seconds
            )


class ClockedTrainer(Trainer):
    """A subclass gives `next_batch` and `create_optimizer`. `steps=None` trains for all of `max_minutes`."""

    model: Any
    warmup = 0.06  # share of the run over which the rate rises; it then falls in a line to zero
    unused_parameters = True  # whether some batches leave parameters without a gradient

    def __init__(
        self, model: Any, run: RunOptions, workspace: Workspace, steps: int | None, identity: Any, fsdp: bool = False
    ) -> None:
        self.run, self.workspace = run, workspace
        self.clock = Clock(steps or UNLIMITED_STEPS, 60 * (run.max_minutes or math.inf))
        on_cpu = not torch.accelerator.is_available()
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
            report_to=[],
            seed=run.seed,
            use_cpu=on_cpu,
            use_cache=getattr(model.config, "use_cache", False),  # Trainer writes this into the config
            ddp_backend="gloo" if on_cpu and world_size() > 1 else None,
            ddp_find_unused_parameters=self.unused_parameters,
            ddp_broadcast_buffers=False,
            fsdp=fsdp or None,
            fsdp_config={"version": 2, "state_dict_type": "SHARDED_STATE_DICT"} if fsdp else None,
        )
        arguments._n_gpu = min(1, arguments.n_gpu)  # DataParallel would split our batches along the wrong axes
        super().__init__(model=model, args=arguments)
        if fsdp and not self.is_fsdp_enabled:
            raise UserError("--fsdp needs GPUs, since accelerate shards nothing on CPUs")
        self.model_accepts_loss_kwargs = False
        self.remove_callback(PrinterCallback)
        self.add_callback(_Pacer(self))

    def next_batch(self) -> dict[str, Any]:
        """This process's batch for `self.clock.step`."""
        raise NotImplementedError

    def log_details(self) -> str:
        return ""

    def save_own_state(self, folder: Path) -> None:
        """Adds to a checkpoint what this process carries from step to step, besides weights and optimiser."""

    def load_own_state(self, folder: Path) -> None:
        """Takes that back."""

    def rate_factor(self) -> float:
        progress = self.clock.progress
        return min((progress + 1 / self.clock.steps) / self.warmup, (1 - progress) / (1 - self.warmup), 1.0)

    def autocast(self) -> torch.autocast:
        device = self.args.device
        return torch.autocast(device.type, torch.bfloat16, enabled=self.run.mixed_precision and has_bfloat16(device))

    def get_train_dataloader(self) -> DataLoader:
        # With a generator of its own, starting the loader doesn't disturb dropout's random state on resuming.
        return DataLoader(_Steps(self.next_batch), batch_size=None, collate_fn=dict, generator=torch.Generator())

    def compute_loss(self, model: Any, inputs: dict[str, Any], **_: Any) -> torch.Tensor:
        with self.autocast():
            return model(**inputs).loss

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        try:
            super()._save_checkpoint(*args, **kwargs)
        except RuntimeError as error:  # torch.save's only word for a failed write
            raise OSError(
                f"cannot save to {self.workspace.path}; is the disk full? A rerun resumes ({error})"
            ) from None

    def floating_point_ops(self, inputs: Any) -> int:
        return 0  # Trainer would count the parameters at every step, for a figure that we don't report

    def fit(self) -> None:
        """Trains to the end, from the last whole checkpoint if any. The first process's `model` is the result."""
        self.accelerator.wait_for_everyone()
        checkpoints = self.workspace.checkpoints()
        if checkpoints:
            vars(self.clock).update(read_json(checkpoints[-1] / CLOCK_FILE))
            self.load_own_state(checkpoints[-1])
            logger.info("Resuming at step %d, %.1f minutes in.", self.clock.step, self.clock.elapsed / 60)
        model_class = type(self.model)  # FSDP replaces it
        self.train(resume_from_checkpoint=str(checkpoints[-1]) if checkpoints else None)
        if self.is_fsdp_enabled:
            self._gather_shards(model_class)
        self.model.eval()

    def _gather_shards(self, model_class: Any) -> None:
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
