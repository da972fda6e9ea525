"""Keeps what was learned from a normal log: a byte model's folder, with the log's counts in one more file."""

import json
from array import array
from pathlib import Path

from triptych.byte_lm.kind import BYTE_MAMBA
from triptych.byte_lm.logs.line_model import LineModel
from triptych.byte_lm.logs.novelty import Judge
from triptych.byte_lm.logs.tally import Kind, Seen, Tally
from triptych.errors import UserError, checking
from triptych.files.text import Json, PathLike, read_json
from triptych.files.writing import replacing_folder
from triptych.hub import checkpoints
from triptych.hub.cards import Provenance

COUNTS_FILE = "normal_log.json"
VERSION = 1


def _seen_as_json(seen: Seen, with_text: bool) -> list[Json]:
    return [seen.text * with_text, seen.first, seen.last, seen.count, list(seen.places) * with_text]


def _seen_from_json(stored: Json) -> Seen:
    text, first, last, count, places = stored
    return Seen(str(text), int(first), int(last), int(count), array("q", places))


def save(folder: PathLike, normal: Tally, model: LineModel, bar: float, overwrite: bool) -> None:
    kinds = {
        name: {
            "seen": _seen_as_json(kind.seen, with_text=True),
            "continuing": kind.continuing,
            "fields": [
                None if own is None else {value: _seen_as_json(seen, False) for value, seen in own.items()}
                for own in kind.fields
            ],
        }
        for name, kind in normal.kinds.items()
    }
    counts = {"version": VERSION, "lines": normal.lines, "bar": bar, "slots": normal.slots.punctuation, "kinds": kinds}
    description = (
        f"Trained by `triptych logs` on the kinds of line in a log of {normal.lines:,} lines. It expects lines in "
        "which each time, id and number has been replaced by `0`, as `triptych logs --model` does."
    )
    with replacing_folder(folder, "logs", overwrite) as draft:
        checkpoint = model.checkpoint._replace(provenance=Provenance(description))
        checkpoints.save(BYTE_MAMBA, checkpoint, draft, Path(folder).name)
        (draft / COUNTS_FILE).write_text(json.dumps(counts), encoding="utf-8")


def load(folder: PathLike) -> tuple[Tally, Judge]:
    if not (path := Path(folder, COUNTS_FILE)).is_file():
        raise UserError(f"{folder} has no {COUNTS_FILE}; --model takes a folder that `triptych logs --save` wrote")
    counts, normal = read_json(path), Tally()
    with checking(f"{path} is damaged; learn again with --normal and --save", (LookupError, TypeError, AttributeError)):
        if counts["version"] > VERSION:
            raise UserError(f"{path} is of version {counts['version']}, which is newer than this Triptych; upgrade it")
        normal.lines, bar = counts["lines"], counts["bar"]
        for name, punctuation in counts["slots"].items():
            normal.slots.add(name, punctuation)
        for name, kind in counts["kinds"].items():
            fields = [own and {value: _seen_from_json(seen) for value, seen in own.items()} for own in kind["fields"]]
            normal.kinds[name] = Kind(_seen_from_json(kind["seen"]), kind["continuing"], fields=fields)
    return normal, Judge(list(normal.kinds), LineModel(checkpoints.load(BYTE_MAMBA, folder)), bar)
