"""Works out what each column of a table, or each field of a JSON object, is for, and says so in the log."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence

from triptych.errors import UserError
from triptych.files.tables import column_key
from triptych.files.text import PathLike, some_of

NONE = "none"  # as a flag's value, it says that no column has that role

# Names in the form that `name_key` gives them. Where a file has several of one tuple's, the earliest is used.
PLAIN_IDS = ("_id", "id")
DOCUMENT_IDS = (
    "doc_id", "document_id", "documentid", "passage_id", "passageid", "corpus_id", "chunk_id", "chunkid", "pid",
    "docno", "uid", "uuid", "guid",
)  # fmt: skip

logger = logging.getLogger(__name__)


class NoColumn(UserError):
    """A file has no column for a role that must be filled."""


def name_key(name: str) -> str:
    """A column's name, whatever its case, spaces and hyphens."""
    return column_key(name).replace("-", "_")


class ColumnRoles:
    """Gives roles to a file's columns, one role after another. A column gets one role at most.

    A column that a flag names must be there, unless `must_have_named` is false.
    """

    def __init__(self, path: PathLike, names: Iterable[str], must_have_named: bool = True) -> None:
        self.path, self.names, self.must_have_named = path, list(names), must_have_named
        self.roles: dict[str, list[str]] = {}

    def free(self, known: Sequence[str] | re.Pattern[str]) -> list[str]:
        """The columns without a role that have one of the `known` names, in that order, or that match the pattern."""
        names = self.unused()
        if isinstance(known, re.Pattern):
            return [name for name in names if known.fullmatch(name_key(name))]
        exact = [key for key in known if key in names]
        return exact + [name for key in known for name in names if name_key(name) == key and name not in exact]

    def give(self, role: str, names: Sequence[str]) -> None:
        self.roles.setdefault(role, []).extend(names)

    def give_named(self, role: str, wanted: str | Sequence[str] | None, flag: str) -> None:
        """Gives the role to the columns that a flag names, which settles it."""
        asked = [wanted] if isinstance(wanted, str) else list(wanted or ())
        if asked == [NONE] and NONE not in self.names:
            return self.give(role, [])
        for name in asked:
            if found := self.free([name, name_key(name)]):
                self.give(role, found[:1])
            elif self.must_have_named:
                raise UserError(f"{flag} names {name!r}, but {self.path} has only {some_of(self.unused())} for it")

    def give_first(self, role: str, known: Sequence[str]) -> None:
        """Gives the role to the first column with a known name, unless the role is settled."""
        if role not in self.roles and (found := self.free(known)):
            self.give(role, found[:1])

    def give_only(self, role: str, known: Sequence[str], flag: str) -> None:
        """As `give_first`, for names of which none is likelier than another. So two of them are refused."""
        if role not in self.roles and len(found := self.free(known)) > 1:
            raise UserError(f"{self.path}: the {role} could be {' or '.join(found)}; name the column with {flag}")
        self.give_first(role, known)

    def all_for(self, role: str) -> list[str]:
        return self.roles.get(role, [])

    def one_for(self, role: str) -> str | None:
        return next(iter(self.all_for(role)), None)

    def require(self, role: str, known: Sequence[str], flag: str) -> str:
        self.give_first(role, known)
        if (name := self.one_for(role)) is None:
            remedy = "" if flag == "--columns" else f"Name the {role}'s column with {flag}. "
            raise NoColumn(
                f"{self.path} has no column {known[0]!r}; it has {some_of(self.names)}. "
                f"{remedy}If it has no header, name its columns with --columns"
            )
        return name

    def take_back(self, role: str) -> None:
        self.roles.pop(role, None)

    def unused(self) -> list[str]:
        taken = {name for names in self.roles.values() for name in names}
        return [name for name in self.names if name not in taken]

    def report(self, note: str = "") -> None:
        used = "; ".join(f"{role} from {some_of(names)}" for role, names in self.roles.items() if names)
        unused = f" Not used: {some_of(self.unused())}." if self.unused() else ""
        logger.info("%s: %s.%s%s", self.path, used, unused, note and f" {note}")


class Layouts:
    """The roles of a file's columns. A table has one layout, and a JSON file one for each set of fields."""

    def __init__(self, give_roles: Callable[[ColumnRoles], None], must_have_named: bool = True) -> None:
        self.give_roles, self.must_have_named = give_roles, must_have_named
        self.known: dict[tuple[str, ...], ColumnRoles] = {}

    def of(self, row: Iterable[str], where: PathLike) -> ColumnRoles:
        if (names := tuple(row)) not in self.known:
            columns = ColumnRoles(where, names, self.must_have_named and not self.known)
            self.give_roles(columns)
            self.known[names] = columns
        return self.known[names]

    def report(self, path: PathLike, note: str = "") -> None:
        """One line for all the layouts."""
        joined = ColumnRoles(path, dict.fromkeys(name for names in self.known for name in names))
        for layout in self.known.values():
            for role, names in layout.roles.items():
                joined.give(role, [name for name in names if name not in joined.all_for(role)])
        if self.known:
            joined.report(note)
