"""Which files of a model folder make up its repository."""

import re
from fnmatch import fnmatch
from pathlib import Path

from triptych.cards import CARD, is_licence
from triptych.catalog import Kind
from triptych.checkpoints import folder_kind, weight_files
from triptych.outputs import WEIGHT_PATTERNS

TOKENIZER_FILES = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "vocab.txt", "vocab.json", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model",
)  # fmt: skip
SETTINGS_FILES = ("generation_config.json", "modules.json", "config_sentence_transformers.json")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)  # as transformers finds them


def code_files(folder: Path, kind: Kind) -> list[Path]:
    """The modelling file and all that it imports."""
    found: dict[str, Path] = {}
    waiting = [(f"modeling_{kind.folder}.py", "config.json")]
    while waiting:
        name, user = waiting.pop()
        if name not in found:
            if not (folder / name).is_file():
                raise ValueError(f"{folder / name} is missing; {user} needs it")
            found[name] = folder / name
            waiting += [(f"{module}.py", name) for module in _RELATIVE_IMPORT.findall(found[name].read_text("utf-8"))]
    return sorted(found.values())


def repository_files(folder: Path) -> list[Path]:
    """Raises a ValueError that names a file which is missing or damaged."""
    files = [folder / "config.json", *code_files(folder, folder_kind(folder)), *weight_files(folder)]
    if not any((folder / name).is_file() for name in ("tokenizer.json", "vocab.txt", "vocab.json")):
        raise ValueError(f"{folder / 'tokenizer.json'} is missing")
    optional = {CARD, "model.safetensors.index.json", *TOKENIZER_FILES, *SETTINGS_FILES}
    return sorted(files + [p for p in folder.iterdir() if p.is_file() and (p.name in optional or is_licence(p.name))])


def is_code(name: str) -> bool:
    return "/" not in name and name.endswith(".py")


def belongs_to_a_model(name: str) -> bool:
    """Whether a file, left over from an earlier push, could be loaded in place of the new ones or beside them."""
    is_weights = "/" not in name and any(fnmatch(name, pattern) for pattern in WEIGHT_PATTERNS)
    return is_code(name) or is_weights or name in TOKENIZER_FILES + SETTINGS_FILES
