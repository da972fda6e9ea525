"""The folder of an unfinished run: whose it is, and which of its checkpoints are whole."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError

from triptych.errors import UserError
from triptych.files.locks import only_writer
from triptych.files.text import PathLike, read_json
from triptych.files.writing import check_output, write_json
from triptych.options import RunOptions
from triptych.trainer.batch_order import rank, world_size

RUN_FILE = "run.json"
RUN_VERSION = 1
CLOCK_FILE = "clock.json"  # written last, so a checkpoint that has it is whole


def _record(described: str) -> dict[str, object]:
    return {"version": RUN_VERSION, "run": hashlib.sha256(described.encode()).hexdigest()}


class Workspace:
    """`OUT.unfinished`, where a run keeps its checkpoints until its result is saved in `OUT`.

    A whole run goes inside `with Workspace(...)`, which refuses a second run with the same `OUT`.
    """

    def __init__(self, out: PathLike, command: str, run: RunOptions, source: PathLike | None = None) -> None:
        check_output(out, run.overwrite, source)
        self.is_inherited = False
        self.out, self.command, self.overwrite = Path(out), command, run.overwrite
        self.name = self.out.resolve().name
        self.path = self.out.resolve().with_name(f"{self.name}.unfinished")
        self._run, self._lock = run, ExitStack()

    def __enter__(self) -> Self:
        if rank() == 0:
            self._lock.enter_context(only_writer(self.out))
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"  # Trainer's name for it

    def checkpoints(self) -> list[Path]:
        """The whole ones, oldest first."""
        whole = [path.parent for path in self.path.glob(f"checkpoint-*/{CLOCK_FILE}")]
        return sorted(whole, key=lambda path: int(path.name.removeprefix("checkpoint-")))

    def begun_config(self) -> dict[str, Any] | None:
        """The model's config in the run that is about to be resumed, or None if there is no such run.

        It is empty for a sharded run of the first release, which saved none.
        """
        if self.overwrite or not (saved := self.checkpoints()):
            return None
        return read_json(path) if (path := saved[-1] / "config.json").is_file() else {}

    def _describe(self, identity: object) -> str:
        settings = asdict(self._run) | {"overwrite": None, "checkpoint_minutes": None, "processes": world_size()}
        del settings["device"]  # a run may go on elsewhere
        return json.dumps([identity, settings], default=str)

    def holds(self, identity: object) -> bool:
        """Whether there is a checkpoint here of the run that `identity` stands for."""
        described, record = self._describe(identity), self.path / RUN_FILE
        if not self.checkpoints() or not record.exists():
            return False
        return read_json(record) in (_record(described), _record(self._before_upgrade(described)))

    def open(self, identity: object) -> None:
        """`identity` stands for the data and the settings. Only a run with the same ones may use the checkpoints.

        Its digest is stored, so a change to what goes into it would strand the runs that an earlier release began.
        """
        if not self.holds(identity):
            if self.checkpoints() and not self.overwrite:
                raise UserError(
                    f"{self.path} holds an unfinished run with other data or settings; "
                    "repeat that command to resume it, or pass --overwrite to start again"
                )
            self._remove_checkpoints()
        write_json(self.path / RUN_FILE, _record(self._describe(identity)))

    def _before_upgrade(self, described: str) -> str:
        """The run's description as it was at the last checkpoint, if transformers has been upgraded since.

        A description includes the model's config, and transformers writes its own version into every config.
        """
        configs = [path for folder in self.checkpoints() if (path := folder / "config.json").is_file()]
        if not configs:
            return described
        version = json.dumps(read_json(configs[-1]).get("transformers_version"))
        return re.sub(r'(?<="transformers_version": )"[^"]*"', lambda _: version, described)

    def _remove_checkpoints(self, keep: Path | None = None) -> None:
        for path in self.path.glob("checkpoint-*"):
            if path != keep:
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
        write_json(checkpoint / CLOCK_FILE, {"step": step, "elapsed": elapsed})
        self._remove_checkpoints(keep=checkpoint)

    def clear(self) -> None:
        """Deletes what the run kept here, once its result is saved."""
        self._remove_checkpoints()
        (self.path / RUN_FILE).unlink(missing_ok=True)
        with suppress(OSError):  # the user has put files of their own in it
            self.path.rmdir()
