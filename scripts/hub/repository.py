"""Which files of a model folder make up its repository. Nothing here imports torch."""

import re
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError, safe_open

from triptych.errors import UserError, checking
from triptych.files.text import read_json
from triptych.files.writing import WEIGHTS_ENTRIES

CARD = "README.md"
VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")  # a tokenizer needs one of these
TOKENIZER_FILES = (
    *VOCABULARY_FILES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model",
)  # fmt: skip
SETTINGS_FILES = ("generation_config.json", "modules.json", "config_sentence_transformers.json")
HISTORY_FILES = ("history.json", "curves.png")  # what training measured at intervals; the card shows the picture
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)  # as transformers finds them
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")


def require_folder(folder: Path) -> None:
    if not folder.is_dir():
        fault = " is a file, but a model is a folder" if folder.exists() else ": no such folder"
        raise UserError(f"{folder}{fault}")


def require_tokenizer(folder: Path, with_settings: bool = True) -> None:
    """Without a vocabulary, transformers makes up an empty tokenizer. Only its own models have default settings."""
    if not any((folder / name).is_file() for name in VOCABULARY_FILES):
        raise UserError(f"{folder / 'tokenizer.json'} is missing")
    if with_settings and not (folder / "tokenizer_config.json").is_file():
        raise UserError(f"{folder / 'tokenizer_config.json'} is missing")


def stated_model_type(folder: Path) -> object:
    """The `model_type` in a folder's config.json."""
    require_folder(folder)
    if not (folder / "config.json").is_file():
        raise UserError(f"{folder} has no config.json, so it is not a model folder")
    config = read_json(folder / "config.json")
    return config.get("model_type") if isinstance(config, dict) else None


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that transformers would load, each checked to be whole."""
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() and index.exists():
        raise UserError(f"{folder} has both model.safetensors and shards, and only the first would load; remove one")
    if single.exists():
        files = [single]
    elif index.exists():
        with checking(f"{index} does not list the shards", (LookupError, TypeError, AttributeError)):
            files = [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    else:
        raise UserError(f"{folder} has no model.safetensors; `triptych init` (scripts/initialising.py) fills it")
    for path in files:
        with checking(f"{path} is missing, cut short or damaged", (SafetensorError, OSError)):
            safe_open(path, "numpy")
    return files


def with_imports(name: str, read: Callable[[str], str]) -> set[str]:
    """A file of code, and all those of its folder that it imports, directly or not. `read` gives a file's text."""
    found, waiting = set(), [name]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += [f"{module}.py" for module in _RELATIVE_IMPORT.findall(read(name))]
    return found


def code_files(folder: Path, modeling_file: str) -> list[Path]:
    """The modelling file and all that it imports."""

    def read(name: str) -> str:
        if not (folder / name).is_file():
            raise UserError(f"{folder / name} is missing, and the model's code needs it")
        return (folder / name).read_text("utf-8", errors="replace")

    return sorted(folder / name for name in with_imports(modeling_file, read))


def repository_files(folder: Path, modeling_file: str) -> list[Path]:
    """All that is published of a model. Raises a UserError that names a file which is missing or damaged."""
    files = [folder / "config.json", *code_files(folder, modeling_file), *weight_files(folder)]
    require_tokenizer(folder)
    optional = {CARD, "model.safetensors.index.json", *TOKENIZER_FILES, *SETTINGS_FILES, *HISTORY_FILES}
    return sorted(files + [p for p in folder.iterdir() if p.is_file() and (p.name in optional or is_licence(p.name))])


def is_generated(name: str) -> bool:
    """Whether saving a model and its tokenizer can write a file of this name, apart from the config and the code."""
    return name in (*WEIGHTS_ENTRIES, *TOKENIZER_FILES, *SETTINGS_FILES) or bool(_SHARD.fullmatch(name))


def is_licence(name: str) -> bool:
    return name.upper().startswith(("LICENSE", "LICENCE", "NOTICE"))
