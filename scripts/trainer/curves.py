"""A run's history: its figures at each line of the log, kept in the model's folder and drawn as curves."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from triptych.errors import UserError
from triptych.files.text import PathLike, read_json
from triptych.files.writing import replacing_file, write_json
from triptych.hub.repository import HISTORY_FILES

HISTORY, PICTURE = HISTORY_FILES
HISTORY_VERSION = 1
EVAL = "eval_"  # starts the name of a figure that was measured on a sample of --eval
NOT_DRAWN = ("step", "epoch", "minutes", "learning_rate", "grad_norm")

Point = dict[str, float]


def points_of(logs: Sequence[Mapping[str, Any]]) -> list[Point]:
    """From Trainer's log. Its `epoch` means nothing here, and JSON has no NaN."""
    steps = (entry for entry in logs if "minutes" in entry)
    return [{name: value for name, value in one.items() if name != "epoch" and math.isfinite(value)} for one in steps]


def write_history(folder: Path, points: Sequence[Point]) -> None:
    write_json(folder / HISTORY, {"version": HISTORY_VERSION, "points": points})


def read_history(folder: PathLike) -> list[Point]:
    if not (path := Path(folder, HISTORY)).is_file():
        raise UserError(f"{folder} has no {HISTORY}; a training run writes one")
    stored = read_json(path)
    if not isinstance(stored, dict) or stored.get("version") != HISTORY_VERSION:
        raise UserError(f"{path} is damaged, or of a newer version than this code reads")
    return stored["points"]


def plot(folders: Sequence[PathLike], out: PathLike, by: str = "step") -> None:
    """Draws the histories of some trained models into the picture `out`, against their `step` or their `minutes`."""
    from matplotlib.figure import Figure  # slow to import

    if by not in ("step", "minutes"):
        raise UserError(f"by must be 'step' or 'minutes', not {by!r}")
    histories = [read_history(folder) for folder in folders]
    found = dict.fromkeys(name.removeprefix(EVAL) for points in histories for point in points for name in point)
    # A byte model's loss also has the terms that teach it where to close, so its bits per byte stand in for that.
    names = [name for name in found if name not in NOT_DRAWN and (name != "loss" or "bits_per_byte" not in found)]
    figure = Figure(figsize=(4 * len(names), 3.2), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names):
        for number, (folder, points) in enumerate(zip(folders, histories)):
            model = f"{Path(folder).name}, ".replace("$", r"\$") if len(folders) > 1 else ""
            for key, style, data in ((name, ".:", "training"), (EVAL + name, ".-", "eval")):
                if pairs := [(point[by], point[key]) for point in points if key in point]:
                    axes.plot(*zip(*pairs), style, color=f"C{number}", label=model + data)
        axes.set(xlabel=by, title=name.replace("_", " "))
        axes.legend(fontsize="small")
    with replacing_file(out) as draft:
        figure.savefig(draft, dpi=100)
