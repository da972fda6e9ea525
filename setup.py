"""Reads the optional extras from requirements.txt, which pyproject.toml alone cannot do."""

import re
from pathlib import Path

from setuptools import setup

requirements = Path(__file__).with_name("requirements.txt").read_text(encoding="utf-8")
extras: dict[str, list[str]] = {}
for extra, requirement in re.findall(r"^# \[([\w-]+)\] (.+)$", requirements, re.MULTILINE):
    extras.setdefault(extra, []).append(requirement)

setup(extras_require=extras)
