"""Matches paths within a folder against globs, by rules like those of .gitignore."""

from collections.abc import Iterable

from wcmatch import glob

from triptych.errors import UserError, checking

_FLAGS = glob.GLOBSTAR | glob.DOTGLOB | glob.BRACE | glob.IGNORECASE | glob.FORCEUNIX


def _spelled_out(pattern: str) -> list[str]:
    """A glob with no slash before its end matches at any depth, and one that matches a folder matches all below it."""
    stem = pattern.rstrip("/")
    if not stem.removeprefix("./"):
        raise UserError(f"{pattern!r} is not a glob; give one such as '*.pdf' or 'docs/**'")
    stem = stem.removeprefix("./").lstrip("/") if "/" in stem else f"**/{stem}"
    return [f"{stem}/**"] if pattern.endswith("/") else [stem, f"{stem}/**"]


class Globs:
    def __init__(self, patterns: Iterable[str]) -> None:
        self.patterns, self._matchers = tuple(patterns), []
        for pattern in self.patterns:
            spellings = _spelled_out(pattern)
            # wcmatch refuses braces that unfold too far, with an error whose class it does not export.
            with checking(f"the glob {pattern!r}", refusal=Exception):
                self._matchers.append(glob.compile(spellings, flags=_FLAGS))

    def matching(self, path: str) -> list[str]:
        """The globs that match. `path` has forward slashes, and ends in one if it is a folder's."""
        return [pattern for pattern, matcher in zip(self.patterns, self._matchers) if matcher.match(path)]

    def matches(self, path: str) -> bool:
        return bool(self.matching(path))
