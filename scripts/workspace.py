"""The folder of an unfinished run: whose it is, and which of its checkpoints are whole."""

import hashlib
import json
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from triptych.batch_order import world_size
from triptych.options import RunOptions
from triptych.outputs import check_output, write_json
from triptych.text_files import PathLike, read_json

RUN_VERSION = 1
CLOCK_FILE = "clock.json"  # written last, so a checkpoint that has it is whole


class Workspace:
    """`OUT.unfinished`, where a run keeps its checkpoints until its result is saved."""

    def __init__(self, out: PathLike, command: str, run: RunOptions) -> None:
        check_output(out, command, run.overwrite)
        self.name = Path(out).resolve().name
        self.path = Path(out).resolve().with_name(f"{self.name}.unfinished")
        self._run = run

    def checkpoint(self, step: int) -> Path:
        return self.path / f"checkpoint-{step}"  # Trainer's name for it

    def checkpoints(self) -> list[Path]:
        whole = [path.parent for path in self.path.glob(f"checkpoint-*/{CLOCK_FILE}")]
        return sorted(whole, key=lambda path: int(path.name.removeprefix("checkpoint-")))

    def open(self, identity: Any) -> None:
        """`identity` is the data and settings; only a run with the same ones may resume."""
        settings = asdict(self._run) | {"overwrite": None, "checkpoint_minutes": None, "processes": world_size()}
        digest = hashlib.sha256(json.dumps([identity, settings], default=str).encode()).hexdigest()
        record, description = self.path / "run.json", {"version": RUN_VERSION, "run": digest}
        if record.exists() and read_json(record) == description:
            return
        if self.checkpoints() and not self._run.overwrite:
            raise ValueError(
                f"{self.path} holds an unfinished run with other data or settings; "
                "repeat that command to resume it, or pass --overwrite to start again"
            )
        self._remove_checkpoints()
        write_json(record, description)

    def _remove_checkpoints(self, keep: Path | None = None) -> None:
        for path in self.path.glob("checkpoint-*"):
            if path != keep:
                (path / CLOCK_FILE).unlink(missing_ok=True)
                shutil.rmtree(path)

    def seal(self, step: int, elapsed: float) -> None:
        checkpoint = self.checkpoint(step)
        write_json(checkpoint / CLOCK_FILE, {"step": step, "elapsed": elapsed})
        self._remove_checkpoints(keep=checkpoint)

    def close(self) -> None:
        self._remove_checkpoints()
        (self.path / "run.json").unlink(missing_ok=True)
        if not any(self.path.iterdir()):
            self.path.rmdir()
