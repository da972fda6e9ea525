"""The seven request types: what each asks, its options, and how its answers and labels are spelled.

A request's *decision* is the part that says what to decide. The network knows only six types, DECISION_TYPES, onto
which the seven are mapped.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from .errors import RequestError
from .segments import finite_number

# Each type's required fields. The first holds the wording, and the second the options, if there are any.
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
NULLABLE_TYPES = ("choice", "yes_no", "verify")  # these may answer None, for "none applies"
LARGEST_BOUND = 1e150  # of an estimate's range; beyond it, a squared error would be infinite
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
    ids: tuple[str, ...] = ()  # what answers and labels call the options
    texts: tuple[str, ...] = ()  # what the network reads for each
    low: float = 0.0  # an estimate's range
    high: float = 1.0

    @property
    def network_type(self) -> str:
        return "binary" if self.type == "choice" and len(self.ids) == 2 else NETWORK_TYPES[self.type]

    def spell(self, index: int) -> str | bool | None:
        """The answer for an option's index; one past the last is "none applies"."""
        if index == len(self.ids):
            return None
        return bool(index) if self.type == "yes_no" else self.ids[index]

    def label_indices(self, label: object) -> list[int]:
        """The options that a label marks as right."""
        if label is None and self.type in (*NULLABLE_TYPES, "multi_choice"):
            return []
        if self.type == "yes_no":
            if not isinstance(label, bool):
                raise RequestError(f"a yes_no label must be true, false or null, not {label!r}")
            return [int(label)]
        names = [label]
        if isinstance(label, list | tuple) and self.type in ("multi_choice", "rank"):
            names = list(label)
        elif self.type == "multi_choice":
            raise RequestError(f"a multi_choice label must be a list of option ids, not {label!r}")
        if self.type == "rank" and not names:
            raise RequestError("a rank label must name at least one candidate")
        for name in names:
            if name not in self.ids:
                shown = ", ".join(map(repr, self.ids[:8])) + (", ..." if len(self.ids) > 8 else "")
                raise RequestError(f"the label {name!r} is not one of {shown}")
        return sorted({self.ids.index(name) for name in names})

    def label_position(self, label: object) -> float:
        """Where an estimate's label lies between low (0) and high (1)."""
        number = finite_number(label, "an estimate's label")
        if not self.low <= number <= self.high:
            raise RequestError(f"the label {number:g} is outside {self.low:g} to {self.high:g}")
        return (number - self.low) / (self.high - self.low)


def _options(given: object, field: str, fewest: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if not isinstance(given, Mapping | list | tuple):
        raise RequestError(f"{field} must be a list of texts, or a map from id to text")
    ids = tuple(given)
    texts = tuple(given.values()) if isinstance(given, Mapping) else ids
    if len(ids) < fewest:
        raise RequestError(f"{field} needs at least {fewest} entries, but has {len(ids)}")
    for names in (ids, texts):
        seen = set()
        for name in names:
            if not isinstance(name, str) or not name.strip():
                raise RequestError(f"{field} must be texts that are not blank, but holds {name!r}")
            if name in seen:
                raise RequestError(f"{field} holds {name!r} twice")
            seen.add(name)
    return ids, texts


def parse_decision(given: object) -> Decision:
    kind = given.get("type") if isinstance(given, Mapping) else None
    if not isinstance(given, Mapping) or not isinstance(kind, str) or kind not in FIELDS:
        raise RequestError(f"decision must be an object whose type is one of {', '.join(FIELDS)}; got {kind!r}")
    fields = FIELDS[kind]
    if missing := [name for name in fields if name not in given]:
        raise RequestError(f"a {kind} decision needs {' and '.join(missing)}")
    allowed = ("type", *fields, *(["unit"] if kind == "estimate" else []))
    if unknown := [name for name in given if name not in allowed]:
        raise RequestError(f"a {kind} decision has no field {unknown[0]!r}; it takes {', '.join(allowed)}")
    wording = given[fields[0]]
    if not isinstance(wording, str) or not wording.strip():
        raise RequestError(f"{fields[0]} must be a text that is not blank")
    if kind == "verify":
        return Decision(kind, VERIFY_PREFIX + wording, tuple(VERDICTS), tuple(VERDICTS.values()))
    if kind == "yes_no":
        return Decision(kind, wording, ("no", "yes"), ("no", "yes"))
    if kind == "estimate":
        low, high = finite_number(given["low"], "low"), finite_number(given["high"], "high")
        if low >= high:
            raise RequestError(f"low ({low:g}) must be below high ({high:g})")
        if max(-low, high) > LARGEST_BOUND:
            raise RequestError(f"low and high must lie within ±{LARGEST_BOUND:g}")
        return Decision(kind, wording, low=low, high=high)
    return Decision(kind, wording, *_options(given[fields[1]], fields[1], 3 if kind == "rate" else 2))
