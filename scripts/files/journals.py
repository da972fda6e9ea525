"""Keeps results on disk as they come, so that a command which was stopped need not work them out again."""

import hashlib
import json
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from triptych.errors import UserError
from triptych.files.text import Json

JOURNAL_VERSION = 1


def key_of(*identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, default=str).encode()).hexdigest()[:24]


class Journal:
    """A JSON Lines file that only grows. Of two lines with one key, the later counts. Hold a lock while you use it."""

    def __init__(self, path: Path) -> None:
        self.path, self._lock = path, threading.Lock()
        self.earlier: dict[str, Json] = {}  # what it held when it was opened
        self._start = ""  # a kill or a full disk may have cut the last line short
        with suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                self._start = "" if line.endswith(b"\n") else "\n"
                with suppress(json.JSONDecodeError, UnicodeError, KeyError, TypeError):
                    if (entry := json.loads(line))["version"] > JOURNAL_VERSION:
                        raise UserError(f"{path} is of a newer version than this code reads; upgrade it")
                    self.earlier[entry["key"]] = entry["value"]

    def add(self, values: Mapping[str, object]) -> None:
        lines = [json.dumps({"version": JOURNAL_VERSION, "key": key, "value": values[key]}) + "\n" for key in values]
        try:
            with self._lock, open(self.path, "a", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.write(self._start + "".join(lines))
                file.flush()
                os.fsync(file.fileno())
                self._start = ""
        except OSError as error:  # a failed write names no file
            raise OSError(error.errno, error.strerror, str(self.path)) from None
