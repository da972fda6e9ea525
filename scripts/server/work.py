"""What each kind of folder does with a batch of rows. It runs in that folder's own threads, several at once.

Once loaded, none needs its folder. Importing torch takes seconds, so a kind's `module` waits until it is served.
"""

import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from triptych.catalog import DPR, MIMIR
from triptych.errors import UserError
from triptych.files.text import Json
from triptych.hub.repository import stated_model_type
from triptych.options import TORCH, Placement
from triptych.retrieval.index.encoders import SIDES, Side
from triptych.retrieval.index.kinds import copy_index
from triptych.retrieval.index.ranking import listed
from triptych.retrieval.index.store import is_index
from triptych.retrieval.searching import Index

if TYPE_CHECKING:
    from triptych.decisions.decider import Decider
    from triptych.server.schemas import SearchRequest
    from triptych.server.systemone import Asked

Fields = dict[str, Any]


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
    noun, module = "decision model", "triptych.decisions.decider"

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
    """Callers store its vectors, and compare them with later ones from other machines. So it computes in float32, as
    `model.encode_passages` does, unless something faster is `wanted`.
    """

    noun, module = "retriever", "triptych.retrieval.index.models"

    def __init__(self, folder: Path, wanted: Placement) -> None:
        from triptych.hub import checkpoints
        from triptych.retrieval.index.models import placed_encoder

        checkpoint, is_open = checkpoints.load(DPR, folder), wanted.precision is None and wanted.backend is None
        checkpoints.detach_from_files(checkpoint.model)
        self.encoder = placed_encoder(checkpoint, Placement(wanted.device, "float32", TORCH) if is_open else wanted)
        for side in SIDES:  # this finds damaged weights, and converts the towers if the backend needs that
            self.encoder.embed("A trial.", side)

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


class Searching:
    """It reads a private copy of the index, which is deleted with it."""

    noun, module = "index", "triptych.retrieval.searching"

    def __init__(self, folder: Path, placement: Placement) -> None:
        copy = tempfile.mkdtemp(prefix="triptych-")
        weakref.finalize(self, shutil.rmtree, copy, ignore_errors=True)
        try:
            copy_index(folder, Path(copy))
            self.index = Index(copy, **placement._asdict())
        except UserError as error:
            raise UserError(str(error).replace(copy, str(folder))) from None
        if checkpoint := self.index.encoder.checkpoint:
            from triptych.hub.checkpoints import detach_from_files

            detach_from_files(checkpoint.model)
        self.index.search("A trial.")  # which reads the vectors

    def __call__(self, rows: Sequence["SearchRequest"]) -> list[Json]:
        asked = [row.question for row in rows]
        settings = [row.model_dump(exclude={"index", "question"}) for row in rows]
        return list(map(listed, _in_groups(asked, settings, lambda some, own: self.index.search_all(some, **own))))


Loaded = Deciding | Embedding | Searching


def kind_of(folder: Path) -> type[Loaded] | None:
    """None for a folder that is neither one of our models nor an index."""
    if is_index(folder):
        return Searching
    kinds: dict[object, type[Loaded]] = {MIMIR.model_type: Deciding, DPR.model_type: Embedding}
    try:
        return kinds.get(str(stated_model_type(folder)))
    except (UserError, OSError):
        return None
