"""Matches paths within a folder against globs, by rules like those of .gitignore."""

from collections.abc import Iterable
from functools import cached_property

from triptych.errors import UserError, checking

MOST_UNFOLDED = 1000  # how many globs the braces of a whole list may stand for. Each takes a moment to compile


def _spelled_out(pattern: str) -> list[str]:
    """A glob with no slash before its end matches at any depth, and one that matches a folder matches all below it."""
    stem = pattern.rstrip("/")
    if not stem.removeprefix("./"):
        raise UserError(f"{pattern!r} is not a glob; give one such as '*.pdf' or 'docs/**'")
    stem = stem.removeprefix("./").lstrip("/") if "/" in stem else f"**/{stem}"
    return [f"{stem}/**"] if pattern.endswith("/") else [stem, f"{stem}/**"]


class Globs:
    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns, self._matchers, unfolded = tuple(patterns), [], 0
        for pattern in self.patterns:
            from bracex import expand  # which is how wcmatch unfolds braces
            from wcmatch import glob  # it is slow to import, and most searches have no glob

            spellings = _spelled_out(pattern)
            flags = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.IGNORECASE | glob.FORCEUNIX
            # The libraries refuse braces that unfold too far, with errors of several classes.
            with checking(f"the glob {pattern!r}", refusal=Exception):
                unfolded += len(expand(pattern, limit=max(MOST_UNFOLDED - unfolded, 1))) - 1
                self._matchers.append(glob.compile(spellings, flags=flags))

    def matching(self, path: str) -> list[str]:
        """The globs that match. `path` has forward slashes, and ends in one if it is a folder's."""
        return [pattern for pattern, matcher in zip(self.patterns, self._matchers) if matcher.match(path)]

    @cached_property
    def _last_parts(self) -> dict[str, "Globs"]:
        from bracex import expand

        parts = {pattern: [one.rpartition("/")[2] for one in expand(pattern)] for pattern in self.patterns}
        return {pattern: Globs(part for part in found if part.strip("*.")) for pattern, found in parts.items()}

    def endings(self, path: str) -> list[str]:
        """The last part of each glob that asks for this file by its name, and not just for a folder that holds it."""
        name = path.rpartition("/")[2]
        return [ending for pattern in self.matching(path) for ending in self._last_parts[pattern].matching(name)]
