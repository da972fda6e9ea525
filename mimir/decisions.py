"""The seven request types: what each asks, its options, and how its answers and labels are spelled."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .segments import finite_number

FIELDS = {
    "choice": ("question", "options"),
    "multi_choice": ("question", "options"),
    "yes_no": ("question",),
    "verify": ("claim",),
    "rank": ("question", "candidates"),
    "rate": ("question", "levels"),
    "estimate": ("question", "low", "high"),
}
NETWORK_TYPES = {
    "choice": "categorical",
    "multi_choice": "multilabel",
    "yes_no": "binary",
    "verify": "categorical",
    "rank": "ranking",
    "rate": "ordinal",
    "estimate": "continuous",
}
NULLABLE_TYPES = ("choice", "yes_no", "verify")
VERIFY_PREFIX = "Judge this statement against the evidence: "
VERDICTS = {
    "supported": "the evidence supports the statement",
    "contradicted": "the evidence contradicts the statement",
    "not_enough_information": "the evidence neither supports nor contradicts the statement",
}


@dataclass(frozen=True)
class Decision:
    type: str
    question: str
    ids: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()
    low: float = 0.0
    high: float = 1.0

    @property
    def network_type(self) -> str:
        return "binary" if self.type == "choice" and len(self.ids) == 2 else NETWORK_TYPES[self.type]

    def spell(self, index: int) -> str | bool | None:
        """The answer for an option's index; one past the last is "none applies"."""
        if index == len(self.ids):
            return None
        return bool(index) if self.type == "yes_no" else self.ids[index]

    def label_indices(self, label: Any) -> list[int]:
        """The options that a label marks as right."""
        if label is None and self.type in (*NULLABLE_TYPES, "multi_choice"):
            return []
        if self.type == "yes_no":
            if not isinstance(label, bool):
                raise ValueError(f"a yes_no label must be true, false or null, not {label!r}")
            return [int(label)]
        many = isinstance(label, list | tuple)
        if self.type == "multi_choice" and not many:
            raise ValueError(f"a multi_choice label must be a list of option ids, not {label!r}")
        names = list(label) if many and self.type in ("multi_choice", "rank") else [label]
        if self.type == "rank" and not names:
            raise ValueError("a rank label must name at least one candidate")
        for name in names:
            if name not in self.ids:
                shown = ", ".join(map(repr, self.ids[:8])) + (", ..." if len(self.ids) > 8 else "")
                raise ValueError(f"the label {name!r} is not one of {shown}")
        return sorted({self.ids.index(name) for name in names})

    def label_position(self, label: Any) -> float:
        """Where an estimate's label lies between low (0) and high (1)."""
        number = finite_number(label, "an estimate's label")
        if not self.low <= number <= self.high:
            raise ValueError(f"the label {number:g} is outside {self.low:g} to {self.high:g}")
        return (number - self.low) / (self.high - self.low)


def _options(given: Any, field: str, fewest: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if not isinstance(given, Mapping | list | tuple):
        raise ValueError(f"{field} must be a list of texts, or a map from id to text")
    ids = tuple(given)
    texts = tuple(given.values()) if isinstance(given, Mapping) else ids
    if len(ids) < fewest:
        raise ValueError(f"{field} needs at least {fewest} entries, but has {len(ids)}")
    for names in (ids, texts):
        seen = set()
        for name in names:
            if not isinstance(name, str) or not name.strip():
                raise ValueError(f"{field} must be texts that are not blank, but holds {name!r}")
            if name in seen:
                raise ValueError(f"{field} holds {name!r} twice")
            seen.add(name)
    return ids, texts


def parse_decision(given: Any) -> Decision:
    kind = given.get("type") if isinstance(given, Mapping) else None
    if not isinstance(kind, str) or kind not in FIELDS:
        raise ValueError(f"decision must be an object whose type is one of {', '.join(FIELDS)}; got {kind!r}")
    fields = FIELDS[kind]
    if missing := [name for name in fields if name not in given]:
        raise ValueError(f"a {kind} decision needs {' and '.join(missing)}")
    allowed = ("type", *fields, *(["unit"] if kind == "estimate" else []))
    if unknown := [name for name in given if name not in allowed]:
        raise ValueError(f"a {kind} decision has no field {unknown[0]!r}; it takes {', '.join(allowed)}")
    wording = given[fields[0]]
    if not isinstance(wording, str) or not wording.strip():
        raise ValueError(f"{fields[0]} must be a text that is not blank")
    if kind == "verify":
        return Decision(kind, VERIFY_PREFIX + wording, tuple(VERDICTS), tuple(VERDICTS.values()))
    if kind == "yes_no":
        return Decision(kind, wording, ("no", "yes"), ("no", "yes"))
    if kind == "estimate":
        low, high = finite_number(given["low"], "low"), finite_number(given["high"], "high")
        if low >= high:
            raise ValueError(f"low ({low:g}) must be below high ({high:g})")
        return Decision(kind, wording, low=low, high=high)
    return Decision(kind, wording, *_options(given[fields[1]], fields[1], 3 if kind == "rate" else 2))
