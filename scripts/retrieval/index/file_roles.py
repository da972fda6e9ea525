"""Tells from a path what part a file plays in a repository, and from a question which parts it asks for."""

import re
from collections.abc import Collection
from functools import lru_cache
from posixpath import basename
from typing import Literal, NamedTuple

from triptych.files.text import format_suffix
from triptych.retrieval.documents.file_kinds import PLAIN_SOURCE, SOURCE_CODE, kind_of

_SETTINGS_AND_DATA = (".json", ".yaml", ".yml", ".toml", ".xml", ".ini", ".cfg", ".conf", ".log", ".css")


class Role(NamedTuple):
    weight: float  # multiplies a passage's score, unless the question asks for the role
    path: str  # both are regular expressions
    question: str


CODE = Role(1.0, "", r"implement(s|ed|ation)|defined|raised|thrown")
TESTS = Role(
    0.5,
    r"(^|/)(_*tests?_*|specs?|testdata|fixtures|e2e|bench(es|marks?))/|(^|[/._-])(tests?|spec|conftest)[._-][^/]*$"
    r"|(?-i:[a-z]Tests?)[./]",
    r"test(s|ed|ing|_\w+)?|(?-i:Test[A-Z]\w+)|fixtures?|benchmarks?",
)
EXAMPLES = Role(0.5, r"(^|(?<!com)(?<!org)/)_?(examples?|samples?|demos?)/", r"examples?|sample code|demos?")
CHANGELOG = Role(
    0.5,
    r"(^|/)(change(s|log)|history|news|release[_-]?notes|releases)(\.(md|rst|txt|adoc))?($|/.*\.(md|rst|txt)$)",
    r"change ?log|what('s| is| was| has)? (new|changed)|which release|release notes|(in|since|version) v?\d+(\.\d+)+",
)
GENERATED = Role(
    0.5,
    r"(^|/)(vendor|third_party|node_modules|dist|_*generated_*|[^/]*\.egg-info)/|[._](pb2?|gen|generated|d)\.\w+$",
    r"vendored|generated (code|files?)|typings|type declarations?",
)
DOCS = Role(
    0.8,
    r"(^|/)docs?/",  # and any file of prose
    r"how (do|can|should|would) (i|we|you|one)|^how to|docs|document(ation|ed)|guide|tutorial|readme",
)
ROLES = (TESTS, EXAMPLES, CHANGELOG, GENERATED, DOCS)
# These words count only if the question has none of the above. The first that it has decides.
_HINTS = ((CODE, "where|how (is|are)"), (DOCS, r"^why|install\w*|licen[cs]e|contribut\w+|upgrading|getting started"))
_PATHS = [(role, re.compile(role.path, re.IGNORECASE)) for role in ROLES]


def _content(path: str) -> Literal["program", "data", "prose"]:
    """A file of no known kind, and with no suffix, was read for being a script."""
    name = basename(path)
    kind, suffix = kind_of(name), format_suffix(name)
    if name.lower().endswith(("file", "cmakelists.txt", ".ipynb")) or (kind is None and not suffix):
        return "program"
    if kind is None or suffix in _SETTINGS_AND_DATA:
        return "data"
    return "program" if kind in (SOURCE_CODE, PLAIN_SOURCE) else "prose"


@lru_cache(2**15)
def is_program(path: str) -> bool:
    return _content(path) == "program"


@lru_cache(2**15)
def role_of(path: str) -> Role:
    usual = DOCS if _content(path) == "prose" else CODE
    return next((role for role, pattern in _PATHS if pattern.search(path)), usual)


def roles_of(paths: Collection[str]) -> list[Role]:
    """A Python package called `test` with no tests in it is a library for writing them, as django/test/ is."""
    packages = [path.removesuffix("__init__.py") for path in paths if path.endswith("/test/__init__.py")]
    tests = [path for path in paths if path.startswith(tuple(packages)) and role_of(basename(path)) is TESTS]
    libraries = tuple(one for one in packages if not any(path.startswith(one) for path in tests))
    return [role_of(path.replace("/test/", "/") if path.startswith(libraries) else path) for path in paths]


def asked_roles(question: str) -> tuple[Role, ...]:
    def has(words: str) -> bool:
        """Not as a part of an address, such as example.com."""
        return re.search(rf"\b({words})\b(?![.@]\w)", question.strip(), re.IGNORECASE) is not None

    asked = [role for role in (CODE, *ROLES) if has(role.question)]
    return tuple(asked or [role for role, words in _HINTS if has(words)][:1])
