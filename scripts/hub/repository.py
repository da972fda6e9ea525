"""Which files of a model folder make up its repository. Nothing here imports torch."""

import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from triptych.errors import UserError
from triptych.files.text import read_json
from triptych.hub.kinds import ModelKind, ModelT

CARD = "README.md"
VOCABULARY_FILES = ("tokenizer.json", "vocab.txt", "vocab.json")  # a tokenizer needs one of these
TOKENIZER_FILES = (
    *VOCABULARY_FILES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
    "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model",
)  # fmt: skip
SETTINGS_FILES = ("generation_config.json", "modules.json", "config_sentence_transformers.json")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(\w+)\s+import", re.MULTILINE)  # as transformers finds them


def stated_model_type(folder: Path) -> object:
    """The `model_type` in a folder's config.json."""
    if not folder.is_dir():
        raise UserError(
            f"{folder} is a file, but a model is a folder" if folder.exists() else f"{folder}: no such folder"
        )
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
        files = [folder / name for name in sorted(set(read_json(index)["weight_map"].values()))]
    else:
        raise UserError(f"{folder} has no model.safetensors; `triptych init` writes one")
    for path in files:
        try:
            safe_open(path, "numpy")
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is missing, cut short or damaged ({error})") from None
    return files


def imported_files(code: str) -> list[str]:
    """The names of the files in its own folder that some Python code imports."""
    return [f"{module}.py" for module in _RELATIVE_IMPORT.findall(code)]


def code_files(folder: Path, kind: ModelKind[ModelT]) -> list[Path]:
    """The modelling file and all that it imports."""
    found: dict[str, Path] = {}
    waiting = [(f"modeling_{kind.folder}.py", "config.json")]
    while waiting:
        name, needed_by = waiting.pop()
        if name not in found:
            if not (folder / name).is_file():
                raise UserError(f"{folder / name} is missing; {needed_by} needs it")
            found[name] = folder / name
            waiting += [(imported, name) for imported in imported_files(found[name].read_text("utf-8"))]
    return sorted(found.values())


def repository_files(folder: Path, kind: ModelKind[ModelT]) -> list[Path]:
    """All that is published of a model. Raises a UserError that names a file which is missing or damaged."""
    files = [folder / "config.json", *code_files(folder, kind), *weight_files(folder)]
    if not any((folder / name).is_file() for name in VOCABULARY_FILES):
        raise UserError(f"{folder / 'tokenizer.json'} is missing")
    optional = {CARD, "model.safetensors.index.json", *TOKENIZER_FILES, *SETTINGS_FILES}
    return sorted(files + [p for p in folder.iterdir() if p.is_file() and (p.name in optional or is_licence(p.name))])


def is_licence(name: str) -> bool:
    return name.upper().startswith(("LICENSE", "LICENCE", "NOTICE"))


def is_code(name: str) -> bool:
    return "/" not in name and name.endswith(".py")
