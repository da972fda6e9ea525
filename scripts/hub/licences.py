"""The pretrained parts that a model holds beside its encoder, such as MIMIR's reader, and the licence of the whole.

Training may add a part or drop it. So the config describes each one, as `cards.part_credit` words it, and the card and
the licence files are made from the config at every save.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

Licence = Mapping[str, Any]  # a card's `license`, and its `license_name` and `license_link` if it has them
Part = Mapping[str, Any]
PERMISSIVE = ("apache-2.0", "mit", "bsd-2-clause", "bsd-3-clause", "cc0-1.0")
OF_A_PART = "-of-"  # as in the file LICENSE-of-reader


def parts_of(fields: Mapping[str, Any]) -> dict[str, Part]:
    """Each part by its field's name. A part may hold further parts."""
    parts: dict[str, Part] = {}
    for role, value in fields.items():
        if isinstance(value, dict) and isinstance(value.get("licence"), str):
            parts |= {role: value} | parts_of(value)
    return parts


def name_of(licence: Licence) -> str:
    return str(licence.get("license_name", licence["license"]))


def combined(own: Licence, parts: Iterable[Part]) -> Licence:
    """Permissive licences give way to any other, so that the Hub's filters show what limits the model's use."""
    licences = [own, *(part.get("licence_fields", {"license": part["licence"]}) for part in parts)]
    strict = {name_of(licence): licence for licence in licences if licence["license"] not in PERMISSIVE}
    if len(strict) > 1:
        return {"license": "other", "license_name": re.sub(r"[^a-z0-9.]+", "-", " and ".join(strict).lower())}
    return next(iter(strict.values()), own)


def licence_texts(parts: Mapping[str, Part]) -> dict[str, str]:
    """By file name. A stranger's config may have chosen the names, so none of them can lead out of the folder."""
    files = {f"{name}{OF_A_PART}{role}": text for role in parts for name, text in parts[role].get("terms", {}).items()}
    return {re.sub(r"[^\w-]", "-", name): text for name, text in files.items()}
