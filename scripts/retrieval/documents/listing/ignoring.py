"""Tells which files git would not show, and which an .ignore file hides. wcmatch reads the patterns."""

import logging
import os
import re
import subprocess
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

GIT_SECONDS = 20
_NOT_LITERAL = re.compile(r"\[.*\]|[*?\\/\s]")
_CLASS = "alnum|alpha|blank|cntrl|digit|graph|lower|print|punct|space|upper|xdigit"
_SET = rf"\[[!^]?+\]?+(?:\\.|\[:(?:{_CLASS}):\]|(?!\[:\w*:\])[^\]\\])*+\]"  # such as [a-z] or [![:digit:]]
# git passes over a line with a loose backslash, an open bracket or an unknown class. Spaces at its end do not count.
_WELL_FORMED = re.compile(rf"((?:\\.|{_SET}|[^\[\\])*?) *")

logger = logging.getLogger(__name__)


class _Rule:
    """One line of an ignore file."""

    def __init__(self, line: str, ignores_case: bool) -> None:
        self.ignores, self._ignores_case = not line.startswith("!"), ignores_case
        self._only_folders, self._pattern = line.endswith("/"), line.removeprefix("!").removesuffix("/")
        # Whatever the rule matches holds this text. Looking for it is far quicker than compiling and trying the rule.
        self.literal = max(_NOT_LITERAL.split(self._pattern.lower()), key=len)

    @cached_property
    def _matches(self) -> Callable[[bytes], bool]:
        """git compares bytes, so a `?` does not match an `é`."""
        from wcmatch import glob

        flags = glob.GLOBSTAR | glob.DOTGLOB | glob.FORCEUNIX | (glob.IGNORECASE if self._ignores_case else 0)
        pattern = re.sub(_SET, lambda found: found[0].replace("/", "\0"), self._pattern)  # wcmatch would cut [^/] there
        return glob.compile(os.fsencode(pattern.removeprefix("/")), flags=flags).match

    def matches(self, path: str) -> bool:
        if self._only_folders and not path.endswith("/"):
            return False
        path = path.removesuffix("/")
        return self._matches(os.fsencode(path if "/" in self._pattern else path.rpartition("/")[2]))


class _RuleFile(NamedTuple):
    folder: str  # its patterns start here
    rules: list[_Rule]


def _read_rules(path: str, folder: str, ignores_case: bool = False) -> tuple[_RuleFile, ...]:
    """A file that is there but cannot be read raises, since what it hides must not be indexed by mistake."""
    if not os.path.isfile(path):
        return ()
    lines = os.fsdecode(Path(path).read_bytes()).removeprefix("\ufeff").replace("\r\n", "\n").split("\n")
    patterns = (found[1] for line in lines if not line.startswith("#") and (found := _WELL_FORMED.fullmatch(line)))
    return (_RuleFile(folder, [_Rule(pattern, ignores_case) for pattern in patterns if pattern]),)


def _verdicts(files: Sequence[_RuleFile], paths: Sequence[str]) -> dict[str, bool]:
    """For each path that a rule matches, whether the last such rule ignores it."""
    verdicts = {}
    for folder, rules in files:
        within = [path[len(folder) :] for path in paths]
        lowered = [path.lower() for path in within]
        all_paths = "\n".join(lowered)
        for rule in rules:
            if rule.literal in all_paths:
                for path, lower in zip(within, lowered):
                    if rule.literal in lower and rule.matches(path):
                        verdicts[folder + path] = rule.ignores
    return verdicts


class _Repository:
    """What only git can tell: its settings, and the files that it tracks. Without git, the defaults and no files."""

    def __init__(self, root: str) -> None:
        self.root = root
        listed = self._git("config", "-z", "--get-regexp", r"^core\.(excludesfile|ignorecase)$")
        settings = dict(item.partition("\n")[::2] for item in listed.split("\0"))
        self.ignores_case = settings.get("core.ignorecase", "").lower() in ("true", "yes", "on", "1")
        default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git", "ignore")
        exclude = ".git/info/exclude"
        if os.path.isfile(f"{root}.git"):  # a worktree or a submodule, whose settings lie elsewhere
            exclude = self._git("rev-parse", "--git-path", "info/exclude").strip()
        self.rules: tuple[_RuleFile, ...] = ()
        for path in (os.path.expanduser(settings.get("core.excludesfile", default)), exclude):
            self.rules += _read_rules(os.path.join(root, path), root, self.ignores_case)

    def _git(self, *words: str) -> str:
        # A repository's own settings may name a program to run as its file monitor. A hook's variables name another
        # repository.
        command = ["git", "-C", self.root, "-c", "core.fsmonitor=false", *words]
        others = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
        variables = {name: value for name, value in os.environ.items() if name not in others}
        try:
            done = subprocess.run(command, capture_output=True, env=variables, timeout=GIT_SECONDS, check=False)
        except (OSError, subprocess.TimeoutExpired):
            logger.debug("%s failed.", command, exc_info=True)
            return ""
        return os.fsdecode(done.stdout)

    @cached_property
    def _tracked(self) -> set[str]:
        """With the folders above them, which end in a slash."""
        tracked = set(self._git("ls-files", "-z").split("\0"))
        for folder in {path.rpartition("/")[0] for path in tracked}:
            while folder and f"{folder}/" not in tracked:
                tracked.add(f"{folder}/")
                folder = folder.rpartition("/")[0]
        return tracked

    def tracks(self, path: str) -> bool:
        name = path[len(self.root) :]
        return name in self._tracked or name.removesuffix("/") in self._tracked  # the second is a submodule


class IgnoreRules(NamedTuple):
    """The rules that hold in one folder. Paths are absolute, with forward slashes, and a folder's ends in one."""

    repository: _Repository | None = None
    of_git: tuple[_RuleFile, ...] = ()  # later ones win
    of_search: tuple[_RuleFile, ...] = ()  # the .ignore files, which win over git's
    only_tracked: bool = False  # git ignores the folder, but tracks something in it

    @classmethod
    def above(cls, folder: Path) -> "IgnoreRules":
        """Those of the folders above, as far up as the repository's root. Outside a repository there are none."""
        chain, rules = [folder, *folder.parents], cls()
        root = next((index for index, one in enumerate(chain) if os.path.exists(one / ".git")), 0)
        for parent in chain[root:0:-1]:
            names = [name for name in (".git", ".gitignore", ".ignore") if os.path.exists(parent / name)]
            rules = rules.entering(f"{parent.as_posix().rstrip('/')}/", names)
        return rules

    def entering(self, folder: str, names: Sequence[str]) -> "IgnoreRules":
        """With those of `folder`, which holds `names`. A repository inside another follows only its own git rules."""
        repository, of_git, of_search, only_tracked = self
        if ".git" in names:
            repository = _Repository(folder)
            of_git, only_tracked = repository.rules, False
        if ".gitignore" in names:
            of_git += _read_rules(f"{folder}.gitignore", folder, bool(repository and repository.ignores_case))
        if ".ignore" in names:
            of_search += _read_rules(f"{folder}.ignore", folder)
        return IgnoreRules(repository, of_git, of_search, only_tracked)

    def shown(self, paths: Sequence[str]) -> dict[str, "IgnoreRules"]:
        """Those of a folder's entries that are not ignored, each with the rules that it inherits."""
        by_git, by_search, shown = _verdicts(self.of_git, paths), _verdicts(self.of_search, paths), {}
        for path in paths:
            if path in by_search:
                if not by_search[path]:
                    shown[path] = self._replace(only_tracked=False)
            elif not (self.only_tracked or by_git.get(path)):
                shown[path] = self
            elif self.repository and self.repository.tracks(path):  # patterns do not apply to what git tracks
                shown[path] = self._replace(only_tracked=True)
        return shown
