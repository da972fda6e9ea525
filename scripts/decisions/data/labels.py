"""Labels as people and their tools write them, and the options that they mean."""

import logging
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain

from triptych.decisions.data.rows import NO_LABEL, Row
from triptych.errors import UserError
from triptych.files.cells import cell_value, read_cell
from triptych.files.column_values import is_missing, parse_number
from triptych.files.text import PathLike
from triptych.mimir.processing_context import finite_number
from triptych.mimir.processing_requests import NULLABLE_TYPES, Decision

NONE_APPLIES = "none applies"
# What tools write for a missing value. `NA` and `None` are not among them, since people name classes so.
BLANKS = frozenset({"", "nan", "NaN", "<NA>", "null", "NULL", "\\N"})
YES_NO = {"true": True, "yes": True, "y": True, "1": True, "false": False, "no": False, "n": False, "0": False}
_WHOLE_WITH_FRACTION = re.compile(r"(-?[0-9]+)[.,]00?")  # pandas writes 1 as 1.0 once its column has a gap

logger = logging.getLogger(__name__)


def label_key(label: object) -> str:
    """The same for labels that differ only in what nobody can see, or as 1 and 1.0 do."""
    text = str(label).lower() if isinstance(label, bool) else unicodedata.normalize("NFC", str(label))
    text = " ".join("".join(letter for letter in text if unicodedata.category(letter) != "Cf").split())
    return whole[1] if (whole := _WHOLE_WITH_FRACTION.fullmatch(text)) else text


def _look_alike_key(label: str) -> object:
    """The same for labels that may or may not be one: `Sales` and `SALES`, or 2.5 and 2.50."""
    key = unicodedata.normalize("NFKC", label_key(label)).casefold()
    return float(key) if re.fullmatch(r"[-+]?[0-9]{1,15}(\.[0-9]+)?", key) else key


def is_blank(label: object) -> bool:
    if isinstance(label, str):
        return read_cell(label_key(label)) in BLANKS
    return label is NO_LABEL or (isinstance(label, float) and math.isnan(label))


def as_list(label: object) -> list[object]:
    return label if isinstance(label, list) else [label]


def _says_none(label: object) -> bool:
    return isinstance(label, str) and label_key(label).casefold().strip("()") == NONE_APPLIES


def as_cell(label: object) -> object:
    """In a table, an empty cell would mean that the row has no label."""
    return NONE_APPLIES if label in (None, []) else label


def split_labels(cell: str, separators: str) -> list[str]:
    """The labels in a cell that may hold several: a Parquet list, or a text with separators."""
    if isinstance(listed := cell_value(cell), list):
        return [str(item) for item in listed if item is not None]
    parts = re.split(f"[{re.escape(separators)}]", cell) if separators else [cell]
    return [part.strip() for part in parts if part.strip()]


def new_options(written: Iterable[tuple[str, str]], known: Sequence[str] = ()) -> list[str]:
    """The options that these labels name, besides the `known` ones, sorted. Each label comes with its place."""
    spellings = {label_key(option): option for option in known}
    alike = {_look_alike_key(option): (option, "the saved task") for option in known}
    for label, where in written:
        if is_blank(label) or _says_none(label) or spellings.get(key := label_key(label)) in known:
            continue
        first, first_place = alike.setdefault(_look_alike_key(label), (str(label), where.rpartition(", ")[2]))
        if label_key(first) != key:
            raise UserError(
                f"{where}: the label {str(label)!r} differs from {first!r} in {first_place} only by how it is spelled; "
                "spell them alike, or list both with --options"
            )
        spellings[key] = min(spellings.get(key, str(label)), str(label), key=len)
    return sorted(set(spellings.values()) - set(known))


def without_missing(labels: Sequence[str]) -> list[str]:
    """Among numbers, `NA` or a dash is a missing value. Among names, it is one more name."""
    present = {label for label in set(labels) if not is_missing(label)}
    are_numbers = all(
        parse_number(label_key(label), ".") is not None and not re.match("0[0-9]", label) for label in present
    )
    return [label if label in present or not are_numbers or len(present) < 2 else "" for label in labels]


@lru_cache(maxsize=64)
def _ids_by_key(ids: tuple[str, ...]) -> dict[str, str]:
    return {label_key(name): name for name in ids} | {name: name for name in ids}


def unknown_names(decision: Decision, label: object) -> list[str]:
    """The classes in a label that are no option of the decision. One that is only spelled otherwise is a mistake."""
    if decision.type not in ("choice", "multi_choice", "rate"):
        return []
    names = [str(name) for name in as_list(label) if isinstance(name, str | int) and name not in decision.ids]
    return [name for name in names if _look_alike_key(name) not in map(_look_alike_key, decision.ids)]


def warn_of_unknown(rows: Sequence[Row], path: PathLike) -> None:
    unknown = [names for row in rows if (names := unknown_names(row.record.decision, row.label))]
    shown = ", ".join(repr(name) for name, _ in Counter(chain(*unknown)).most_common(5))
    if len(unknown) == len(rows):
        raise UserError(f"no row of {path} has a label that is one of the model's options; they have {shown}")
    if unknown:
        logger.warning("%d rows of %s count as wrong, as the model lacks their label: %s.", len(unknown), path, shown)


def read_label(decision: Decision, written: object, may_be_unknown: bool = False) -> object:
    """The label as the decision spells it, or NO_LABEL if there is none. Raises a RequestError for a wrong one."""
    options = _ids_by_key(decision.ids)

    def spelled(label: object) -> object:
        if not isinstance(label, str | int | float):
            return label
        if decision.type == "yes_no":
            return YES_NO.get(label_key(label).casefold(), label)
        return options.get(str(label), options.get(label_key(label), label))

    label = [spelled(item) for item in written] if isinstance(written, list) else spelled(written)
    only = label[0] if isinstance(label, list) and len(label) == 1 else label
    if only not in decision.ids:
        if is_blank(only) or (label is None and decision.type not in NULLABLE_TYPES):
            return NO_LABEL
        if _says_none(only) and decision.type in (*NULLABLE_TYPES, "multi_choice"):
            return [] if decision.type == "multi_choice" else None
    if decision.type == "estimate":
        return finite_number(label, "an estimate's label")
    if not (unknown := may_be_unknown and unknown_names(decision, label)):
        decision.label_indices(label)
    elif isinstance(label, list):
        decision.label_indices([name for name in label if str(name) not in unknown])
    return label
