"""The folder of an unfinished run: whose it is, and which of its checkpoints are whole."""

import hashlib
import json
import logging
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from safetensors import SafetensorError

from triptych.errors import UserError
from triptych.files.locks import only_writer
from triptych.files.permissions import copy_permissions, follow_umask
from triptych.files.text import PathLike, read_json
from triptych.files.writing import check_output, is_untouched, needs_overwrite, stamp, write_json
from triptych.options import RUN_DEFAULTS, RunOptions
from triptych.trainer.batch_order import rank, world_size
from triptych.trainer.curves import Point

RUN_FILE = "run.json"
RUN_VERSION = 2
CLOCK_FILE = "clock.json"  # written last, so a checkpoint that has it is whole
CONFIG_FILE, STEP_FILE = "config.json", "trainer_state.json"  # Trainer writes these, and reads them on resuming
FREE_SETTINGS = ("overwrite", "checkpoint_minutes", "device", "report_to")  # a run may go on with other values of these
CHECKED_BYTES = 2**20  # at each end of a checkpoint's file; reading all of it would slow down every save

logger = logging.getLogger(__name__)


class _Record(NamedTuple):
    """What run.json says."""

    run: str | None = None  # the digest of the run's data and settings
    inherited_step: int | None = None  # where this run took over from one of version 1
    saved: dict[str, list[int]] | None = None  # the stamp of the result, from just before it is moved into OUT


class Progress(NamedTuple):
    """How far the run that is being resumed had come."""

    checkpoint: Path
    step: int
    elapsed: float
    has_state: bool  # whether it goes on with its optimiser and all other state, or only with its weights


def _chosen_values(value: Any) -> object:
    """For JSON: settings as the fields that differ from their defaults, so that a new field changes no digest."""
    if not is_dataclass(value):
        return str(value)
    return {item.name: chosen for item in fields(value) if (chosen := getattr(value, item.name)) != item.default}


def _checksum(path: Path) -> list[int]:
    size = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(CHECKED_BYTES)
        file.seek(max(len(start), size - CHECKED_BYTES))
        return [size, zlib.crc32(start + file.read())]


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


class Workspace(ExitStack):
    """`OUT.unfinished`, where a run keeps its checkpoints until its result is saved in `OUT`.

    A whole run goes inside `with Workspace(...)`, which refuses a second run with the same `OUT`. `source` is the model
    that the run starts from. Under torchrun only the first process checks or writes anything here, and the others read.
    """

    def __init__(self, out: PathLike, command: str, run: RunOptions, source: PathLike | None = None) -> None:
        super().__init__()
        self.out, self.command, self.overwrite = Path(out), command, run.overwrite
        target = Path(os.path.realpath(out))
        self.name, self.path = target.name, target.parent / f"{target.name}.unfinished"
        self._run, self._source = run, source
        self._record, self._is_resumed = self._read_record(), False
        # Each writes into a checkpoint what loading or measuring it needs besides the weights, such as the tokenizer.
        self.checkpoint_files: list[Callable[[Path], object]] = []
        self.design: dict[str, object] = {}  # the config fields that the user chose, which a resumed run must repeat
        self.history: list[Point] = []  # once a trainer has finished
        if rank() == 0:
            # A run that was killed just after saving may replace its own result. `open` sees that it is that run.
            check_output(out, run.overwrite or is_untouched(target, self._record.saved), source)
        # An inherited run cannot be known as this command's. If `--overwrite` is needed for OUT, it may not be meant
        # for that run, which is then kept.
        is_spared = self._record.inherited_step is not None and needs_overwrite(out, source)
        self._may_start_again = run.overwrite and not is_spared

    def __enter__(self) -> Self:
        if rank() == 0:
            self.enter_context(only_writer(self.out))
        return self

    def _read_record(self) -> _Record:
        """The one place that knows the versions of run.json. A missing or damaged file gives an empty record."""
        stored = None
        with suppress(UserError, OSError):
            stored = read_json(self.path / RUN_FILE)
        version = stored.get("version") if isinstance(stored, dict) else None
        checkpoints = self.checkpoints()
        if version == 1 and checkpoints:
            # Its digest covered the model's whole config and the recipe of its day, so nothing can match it any more.
            return _Record(inherited_step=_step_of(checkpoints[-1]))
        record = _Record(*map(stored.get, _Record._fields)) if stored and version == RUN_VERSION else _Record()
        return record if checkpoints else record._replace(inherited_step=None)

    def _write_record(self) -> None:
        write_json(self.path / RUN_FILE, {"version": RUN_VERSION, **self._record._asdict()})

    @property
    def is_inherited(self) -> bool:
        """Whether the run's first steps were taken by an earlier release, on rows that it chose in its own way."""
        return self._record.inherited_step is not None and not self._may_start_again

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"  # Trainer's name for it

    def checkpoints(self) -> list[Path]:
        """The whole ones, oldest first."""
        clocks = self.path.glob(f"checkpoint-*/{CLOCK_FILE}")
        return sorted((path.parent for path in clocks if path.parent.name.partition("-")[2].isdigit()), key=_step_of)

    def begun_config(self) -> dict[str, Any] | None:
        """The model's config in the run that is about to be resumed. It is empty if that run saved none.

        It is None if there is no such run, or if `--overwrite` may yet drop it: the model must then be built afresh.
        """
        if self._may_start_again or not (saved := self.checkpoints()):
            return None
        return read_json(path) if (path := saved[-1] / CONFIG_FILE).is_file() else {}

    def _digest(self, identity: object) -> str:
        settings = replace(self._run, **{name: getattr(RUN_DEFAULTS, name) for name in FREE_SETTINGS})
        source = self._source
        if source is not None and os.path.isdir(source):  # so that a project can be moved as a whole
            source = os.path.relpath(os.path.realpath(source), self.path.parent)
        described = [self.command, identity, settings, source, world_size(), *([self.design] if self.design else [])]
        return hashlib.sha256(json.dumps(described, default=_chosen_values).encode()).hexdigest()

    def _check_resumable(self, digest: str, checkpoint: Path) -> None:
        if self._record.run not in (None, digest):
            raise UserError(
                f"{self.path} holds an unfinished run with other data or settings; repeat that command to resume it"
            )
        if self._record.run is None and self._record.inherited_step is None:
            raise UserError(f"{self.path / RUN_FILE} is missing, damaged or of a newer version; restore it or upgrade")
        if (checkpoint / CONFIG_FILE).exists():
            read_json(checkpoint / CONFIG_FILE)
        read_json(checkpoint / STEP_FILE)
        for name, checksum in self._read_clock(checkpoint).get("files", {}).items():
            path, is_weights = checkpoint / name, "model" in name
            if path.exists() and _checksum(path) != checksum:
                remedy = "restore it" if is_weights else "delete that file to go on from the weights alone"
                raise UserError(f"{path} is cut short or damaged; {remedy}")
            if is_weights and not path.exists():
                raise UserError(f"{path} is missing; restore it")

    def _read_clock(self, checkpoint: Path) -> dict[str, Any]:
        clock = read_json(checkpoint / CLOCK_FILE)
        if not isinstance(clock, dict) or not isinstance(clock.get("elapsed"), int | float):
            raise UserError(f"{checkpoint / CLOCK_FILE} is damaged; restore it")
        return clock

    def open(self, identity: object) -> None:
        """Keeps the checkpoints if they are this run's. Others are an error, or are deleted under `--overwrite`.

        `identity` is digests of the data, and the user's settings as dataclasses. Its digest is stored, so it must
        hold nothing that an upgrade can change, such as the model's config or a library's version.
        """
        digest, checkpoints = self._digest(identity), self.checkpoints()
        if digest != self._record.run:
            check_output(self.out, self.overwrite, self._source)
        if checkpoints and (self._record.inherited_step is None or self.is_inherited):
            try:
                self._check_resumable(digest, checkpoints[-1])
            except (UserError, FileNotFoundError) as error:
                if not self._may_start_again:
                    way = f"delete {self.path}" if self.overwrite else "pass --overwrite"
                    raise UserError(f"{error}. To start again, {way}") from None
            else:
                self._record = self._record._replace(run=digest)  # an inherited run is stored so at its next checkpoint
                return
        if checkpoints:
            logger.warning("The unfinished run in %s cannot go on, so --overwrite starts again.", self.path)
        self._remove_checkpoints()
        self.path.mkdir(parents=True, exist_ok=True)
        if self.out.is_dir():
            copy_permissions(self.out, self.path)
        self._record = _Record(digest, saved=self._record.saved if digest == self._record.run else None)
        self._write_record()

    def resume(self) -> Progress | None:
        """Where to go on from, if anywhere. Every process calls it, once the first has called `open`."""
        if not (checkpoints := self.checkpoints()):
            return None
        self._is_resumed = True
        checkpoint, clock = checkpoints[-1], self._read_clock(checkpoints[-1])
        step = _step_of(checkpoint)
        missing = [name for name in clock.get("files", ()) if not (checkpoint / name).exists()]
        if step == self._record.inherited_step:
            logger.warning(
                "An earlier release began the run in %s. It goes on from its weights and step under today's recipe, "
                "with a new optimiser. Its data and settings cannot be compared with this command's.", self.path,
            )  # fmt: skip
        elif missing:
            logger.warning("%s is missing, so the run goes on with a new optimiser.", checkpoint / missing[0])
        return Progress(checkpoint, step, clock["elapsed"], step != self._record.inherited_step and not missing)

    def _remove_checkpoints(self, keep: Path | None = None) -> None:
        for path in self.path.glob("checkpoint-*"):
            if path != keep and path.name.partition("-")[2].isdigit():
                (path / CLOCK_FILE).unlink(missing_ok=True)  # first, so that a half-deleted one never counts as whole
                shutil.rmtree(path)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Names this folder when a write fails. torch raises a RuntimeError for that, and nobody names the file."""
        try:
            yield
        except (RuntimeError, SafetensorError, OSError) as error:
            raise OSError(f"cannot save to {self.path}; is the disk full? A rerun resumes ({error})") from None

    def seal(self, step: int, elapsed: float) -> None:
        """Marks a step's checkpoint as whole, and deletes the older ones."""
        checkpoint = self.checkpoint(step)
        with self.saving():
            for write in self.checkpoint_files:
                write(checkpoint)
        follow_umask(checkpoint)
        state = (path for path in checkpoint.rglob("*") if path.is_file() and path.suffix not in (".py", ".json"))
        files = {path.relative_to(checkpoint).as_posix(): _checksum(path) for path in state}
        if self._record.inherited_step is not None:
            self._write_record()
        write_json(checkpoint / CLOCK_FILE, {"step": step, "elapsed": elapsed, "files": files})
        self._remove_checkpoints(keep=checkpoint)

    def _is_another_runs(self) -> bool:
        """A command that takes no training steps has not used an inherited run, so it leaves that run as it is."""
        return self.is_inherited and not self._is_resumed

    def note_result(self, draft: Path) -> None:
        """Call it just before `draft` becomes OUT. If a kill follows, the same command can then still be repeated."""
        if self._record.run is not None and not self._is_another_runs():
            self._record = self._record._replace(saved=stamp(draft))
            self._write_record()

    def clear(self) -> None:
        """Deletes what the run kept here, once its result is saved."""
        if self._is_another_runs():
            logger.warning("The unfinished run in %s was not used, and is left as it is.", self.path)
            return
        self._remove_checkpoints()
        (self.path / RUN_FILE).unlink(missing_ok=True)
        with suppress(OSError):  # the user has put files of their own in it
            self.path.rmdir()
