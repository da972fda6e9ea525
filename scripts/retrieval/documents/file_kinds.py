"""Tells a file's kind by its name, or a script's by its first line, and names the reader of each kind."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from triptych.files.text import format_suffix

# An index records this. Raise it when a reader gives other text for the same file, and all files are read again.
READING_VERSION = 3

_SUFFIXES_OF_LANGUAGE = {
    "bash": ".sh .bash .zsh", "c": ".c", "cpp": ".h .cc .cpp .cxx .hh .hpp .cu .cuh", "csharp": ".cs", "css": ".css",
    "dart": ".dart", "elixir": ".ex .exs", "go": ".go", "haskell": ".hs", "java": ".java",
    "javascript": ".js .jsx .mjs .cjs", "julia": ".jl", "kotlin": ".kt .kts", "lua": ".lua", "perl": ".pl .pm",
    "php": ".php", "powershell": ".ps1", "protobuf": ".proto", "python": ".py .pyi", "r": ".r", "ruby": ".rb",
    "rust": ".rs", "scala": ".scala", "sql": ".sql", "swift": ".swift", "terraform": ".tf", "typescript": ".ts .tsx",
    "zig": ".zig",
}  # fmt: skip
LANGUAGES = {suffix: language for language, suffixes in _SUFFIXES_OF_LANGUAGE.items() for suffix in suffixes.split()}


class Kind(NamedTuple):
    name: str
    reader: str  # a module of this package. Its `read(path, encoding)` gives the file's Content
    max_mebibytes: int


TEXT = Kind("text", "content", 256)
SOURCE_CODE = Kind("source code", "code_files", 4)
PLAIN_SOURCE = Kind("plain source", "content", 4)  # settings, data, and code whose definitions are not sought
_SUFFIXES_OF_KIND = {
    TEXT: ".txt .text .rst .adoc .asciidoc .org .tex .bib .textile .wiki .pod .srt .vtt",
    Kind("Markdown", "markdown.markdown_files", 64): ".md .markdown .mdx .mdown .mkd .qmd .rmd",
    Kind("PDF", "pdf.pdf_files", 512): ".pdf",
    Kind("HTML", "html.html_files", 64): ".html .htm .xhtml",
    Kind("DOCX", "office.docx_files", 256): ".docx",
    Kind("PowerPoint", "office.pptx_files", 512): ".pptx .pptm .ppsx",
    Kind("notebook", "markdown.notebook_files", 256): ".ipynb",
    SOURCE_CODE: " ".join(LANGUAGES),
    PLAIN_SOURCE: ".yaml .yml .toml .json .jsonc .json5 .xml .xsd .xsl .ini .cfg .conf .properties .hcl .nix .log "
    ".graphql .gql .prisma .thrift .cmake .mk .gradle .groovy .bzl .bazel .dockerfile .service .csproj .bat .cmd .fish "
    ".vue .svelte .astro .scss .sass .less .j2 .jinja .erb .hbs .clj .cljs .el .lisp .scm .erl .ml .mli .fs .vb .m .mm "
    ".f90 .nim .elm .sol .v .sv .vhd .asm .pyx .vim .tcl .awk .mts .cts .diff .patch",
}  # fmt: skip
KINDS = {suffix: kind for kind, suffixes in _SUFFIXES_OF_KIND.items() for suffix in suffixes.split()}
ROW_SUFFIXES = (".csv", ".tsv", ".tab", ".xlsx", ".parquet", ".jsonl", ".ndjson")
_TEXT_NAME = re.compile(
    r"readme|licen[cs]e(-\w+)?|copying|changelog|changes|news|notice|authors|contributing|codeowners|todo|install"
    r"|(gnu)?makefile|(docker|container)file(\.\w+)?|(just|proc|gem|rake|vagrant|jenkins|pip|brew|caddy)file|go\.mod"
)
GENERATED_NAME = re.compile(r"package-lock\.json|npm-shrinkwrap\.json|pnpm-lock\.yaml|.*\.(min\.(js|css)|lock\.json)")
_INTERPRETERS = {
    "bash": "sh bash zsh dash ksh ash bats", "python": "python pypy uv", "javascript": "node nodejs bun zx",
    "typescript": "deno tsx", "perl": "perl", "ruby": "ruby", "php": "php", "lua": "lua luajit", "r": "rscript",
    "powershell": "pwsh", "julia": "julia", "elixir": "elixir", "swift": "swift",
}  # fmt: skip
_LANGUAGE_OF_PROGRAM = {program: language for language, names in _INTERPRETERS.items() for program in names.split()}


def kind_of(name: str) -> Kind | None:
    return KINDS.get(format_suffix(name)) or (TEXT if _TEXT_NAME.fullmatch(name.lower()) else None)


def script_language(file: Path | os.DirEntry[str]) -> str | None:
    """By a first line such as `#!/usr/bin/env python3`. It is `text` for an interpreter that is not known here."""
    with suppress(OSError):
        # A folder may hold many thousands of pictures, so a file with a suffix is opened only if it can be run.
        if file.is_file() and (not format_suffix(file.name) or file.stat().st_mode & 0o111):
            with open(file, "rb", buffering=0) as opened:
                start = opened.read(4096)
            if re.match(rb"(\xef\xbb\xbf)?#!\s*/", start) and b"\0" not in start:  # an archive may start so too
                words = re.findall("[a-z]+", start.partition(b"\n")[0].decode("latin-1").lower())
                return next(filter(None, map(_LANGUAGE_OF_PROGRAM.get, reversed(words))), "text")
    return None


def kind_of_file(path: Path) -> Kind | None:
    if format_suffix(path.name) in KINDS or (language := script_language(path)) is None:
        return kind_of(path.name)
    return PLAIN_SOURCE if language == "text" else SOURCE_CODE
