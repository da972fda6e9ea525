"""What each kind of folder does with a batch of rows. It runs in that folder's own threads, several at once."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from triptych.catalog import DPR, MIMIR
from triptych.errors import UserError
from triptych.files.text import Json
from triptych.hub.repository import stated_model_type
from triptych.options import Placement
from triptych.retrieval.index.store import is_index

if TYPE_CHECKING:
    from triptych.decisions.decider import Decider
    from triptych.server.systemone import Asked

DECIDES, EMBEDS, SEARCHES = "decision model", "retriever", "index"
Side = Literal["question", "passage"]
Fields = dict[str, Any]


def kind_of(folder: Path) -> str | None:
    """None for a folder that is neither one of our models nor an index."""
    if is_index(folder):
        return SEARCHES
    try:
        return {MIMIR.model_type: DECIDES, DPR.model_type: EMBEDS}.get(str(stated_model_type(folder)))
    except (UserError, OSError):
        return None


class OwnRequest(NamedTuple):
    """Like `Asked`, it is put into our terms only when its turn comes, by the model of that moment."""

    given: object
    task: str | None
    evidence: int

    def request(self, decider: "Decider") -> tuple[object, str | None]:
        return self.given, self.task


def questions_in(request: object) -> int:
    """Each option of a multi_choice is a question of its own, for which a model may read the context again."""
    match request:
        case {"decision": {"type": "multi_choice", "options": list() | dict() as options}}:
            return max(len(options), 1)
    return 1


class Decided(NamedTuple):
    result: Fields
    task: str | None
    unread: tuple[str, ...]
    tokens: int


def own_answer(request: object, outcome: Decided | UserError) -> Fields:
    """As `triptych mimir decide` prints it."""
    named = {"id": request["id"]} if isinstance(request, dict) and "id" in request else {}
    if isinstance(outcome, UserError):
        return named | {"error": str(outcome)}
    return named | outcome.result | ({"unread": list(outcome.unread)} if outcome.unread else {})


class Deciding:
    def __init__(self, folder: Path | None, placement: Placement) -> None:
        """None stands for the default model of `triptych ask`."""
        from triptych.decisions.decider import Decider
        from triptych.decisions.folder.cache import default_model

        self.decider = Decider(folder or default_model(), placement)

    def __call__(self, rows: Sequence["OwnRequest | Asked"]) -> list[Decided | UserError]:
        outcomes: dict[int, Decided | UserError] = {}
        ready = {}
        for number, row in enumerate(rows):
            try:
                ready[number] = self.decider.prepare(*row.request(self.decider))
            except UserError as error:
                outcomes[number] = UserError(str(error))  # without its traceback, which holds the whole batch
        results = self.decider.answer([item for item, _ in ready.values()], max(row.evidence for row in rows))
        for (number, (item, unread)), result in zip(ready.items(), results):
            fields: Fields = dict(result)
            if "error" in fields:
                outcomes[number] = UserError(fields["error"])
            else:
                fields["evidence"] = fields["evidence"][: rows[number].evidence]
                outcomes[number] = Decided(fields, item.task, unread, item.record.own_tokens)
        return [outcomes[number] for number in range(len(rows))]


def _in_groups(items: Sequence[Any], settings: Sequence[Any], work: Callable[[Any, Any], Iterable[Any]]) -> list[Any]:
    """Each item's result. Items with the same settings share one call of `work`."""
    groups: dict[str, list[int]] = {}
    for number, own in enumerate(settings):
        groups.setdefault(repr(own), []).append(number)
    results: dict[int, Any] = {}
    for numbers in groups.values():
        results.update(zip(numbers, work([items[number] for number in numbers], settings[numbers[0]])))
    return [results[number] for number in range(len(items))]


class TextRow(NamedTuple):
    text: str
    side: Side
    truncate: bool


class Embedded(NamedTuple):
    vector: Any  # a float32 array
    tokens: int


class Embedding:
    def __init__(self, folder: Path, placement: Placement) -> None:
        from triptych.retrieval.index.models import served_encoder

        self.encoder = served_encoder(folder, placement)

    def _tokens(self, row: TextRow) -> list[int]:
        (tokens,), cut = self.encoder.tokenize([row.text], row.side)
        if cut and not row.truncate:
            limit = self.encoder.facts.limits[row.side]
            raise UserError(f'a {row.side} may have {limit:,} tokens; split this one, or send "truncate": true')
        return tokens

    def __call__(self, rows: Sequence[TextRow]) -> list[Embedded]:
        tokens = list(map(self._tokens, rows))
        vectors = _in_groups(tokens, [row.side for row in rows], self.encoder.encode)
        return [Embedded(vector, len(own)) for vector, own in zip(vectors, tokens)]


class SearchRow(NamedTuple):
    question: str
    settings: Fields  # keywords of `Index.search_all`


class Searching:
    def __init__(self, folder: Path, placement: Placement) -> None:
        from triptych.retrieval.searching import Index

        self.index = Index.snapshot(folder, **placement._asdict())
        self.index.search("A trial.")  # which reads the vectors

    def __call__(self, rows: Sequence[SearchRow]) -> list[Json]:
        from triptych.retrieval.index.ranking import listed

        questions, settings = zip(*rows)
        return list(map(listed, _in_groups(questions, settings, lambda some, own: self.index.search_all(some, **own))))


Loaded = Deciding | Embedding | Searching
# Importing torch takes seconds, so each kind's code is imported only when a folder of that kind is served.
MODULES = {
    DECIDES: "triptych.decisions.decider",
    EMBEDS: "triptych.retrieval.index.models",
    SEARCHES: "triptych.retrieval.searching",
}
LOADERS: dict[str, type[Loaded]] = {DECIDES: Deciding, EMBEDS: Embedding, SEARCHES: Searching}
