"""Keeps a counted normal log in a folder. The threshold is not kept, but fitted again from the kinds."""

import json
from collections import Counter
from pathlib import Path

from triptych.errors import UserError, checking
from triptych.files.text import Json, PathLike, read_json
from triptych.files.writing import replacing_folder
from triptych.logs.counts import Kind, Seen
from triptych.logs.folding import fold, in_key_order, labelled_values
from triptych.logs.slots import SLOT, TOKEN
from triptych.logs.tally import Tally

COUNTS_FILE = "normal_log.json"
VERSION = 2


def save(folder: PathLike, normal: Tally, overwrite: bool) -> None:
    kinds = {}
    for name, kind in normal.kinds.items():
        seen = [kind.seen.text, kind.seen.first, kind.seen.last, kind.seen.count, list(kind.seen.stretches)]
        fields = {
            by: {n: ["", s.first, s.last, s.count, []] for n, s in own.items()} for by, own in kind.fields.items()
        }
        kinds[name] = {"seen": seen, "fields": fields}
    counts = {"version": VERSION, "lines": normal.lines, "files": normal.files, "slots": normal.slots.fillers}
    with replacing_folder(folder, "logs", overwrite) as draft:
        (draft / COUNTS_FILE).write_text(json.dumps(counts | {"kinds": kinds}), encoding="utf-8")


def _seen(stored: Json) -> Seen:
    text, first, last, count, stretches = stored
    return Seen(str(text), int(first), int(last), int(count), Counter(stretches))


def _upgraded(old: str, stored: Json) -> tuple[str, Json]:
    """Version 1 folded a line's start otherwise, and listed fields by place. Each kind's example gives both anew."""
    text, first = stored["seen"][0].rpartition("\r")[2], stored["seen"][1]
    parts, old_parts = TOKEN.split(fold(text)), TOKEN.split(old)
    for place in range(-min(len(parts), len(old_parts)), 0):
        parts[place] = SLOT if old_parts[place] == SLOT else parts[place]
    values, fields = list(labelled_values(in_key_order(text), name := "".join(parts))), {}
    for place, field in enumerate(stored["fields"]):
        shown = [value.lstrip("-") for value, seen in (field or {}).items() if seen[1] == first]
        if found := [(abs(at - place), label) for at, (label, value) in enumerate(values) if value[0] in shown]:
            fields[min(found)[1]] = field
    return name, fields


def load(folder: PathLike) -> Tally:
    if not (path := Path(folder, COUNTS_FILE)).is_file():
        raise UserError(f"{folder} has no {COUNTS_FILE}; --model takes a folder that `triptych logs --save` wrote")
    counts, normal = read_json(path), Tally()
    with checking(f"{path} is damaged; learn again with --normal and --save", (LookupError, TypeError, AttributeError)):
        if (version := counts["version"]) > VERSION:
            raise UserError(f"{path} is of version {version}, which is newer than this Triptych; upgrade it")
        normal.lines, normal.files = counts["lines"], counts.get("files", 1)
        for old, stored in counts["kinds"].items():
            name, fields = _upgraded(old, stored) if version == 1 else (old, stored["fields"])
            kind = Kind(_seen(stored["seen"]))
            kind.fields |= {by: {abs(float(n)): _seen(seen) for n, seen in own.items()} for by, own in fields.items()}
            if normal.kinds.setdefault(name, kind) is not kind:
                normal.kinds[name].absorb(kind)
            if (fillers := counts["slots"].get(old)) is not None:
                normal.slots.add(name, [fillers] * name.count(SLOT) if version == 1 else fillers)
    return normal
