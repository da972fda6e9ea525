"""`triptych demo`: builds all three models, round-trips each, and runs each on real text."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from triptych.catalog import BYTE_MAMBA, DPR, MIMIR
from triptych.check_round_trip import check
from triptych.options import RunOptions
from triptych.text_files import PathLike


def _write_language_reference(folder: Path) -> Path:
    """The pages behind Python's `help`: real text that every installation has."""
    folder.mkdir()
    for name, text in topics.items():
        (folder / f"{name}.txt").write_text(text, encoding="utf-8")
    return folder


def run_demo(out: PathLike | None, minutes: float) -> None:
    """Each package's `demonstrate` writes a model to the folder that it is given, and shows it at work."""
    run = RunOptions(max_minutes=minutes)
    with tempfile.TemporaryDirectory(prefix="triptych-demo-") as scratch:
        pages = _write_language_reference(Path(scratch) / "reference")
        for number, kind in enumerate((DPR, MIMIR, BYTE_MAMBA), 1):
            module, folder = kind.module("demo"), Path(out or scratch) / kind.name
            print(f"\n== {number} of 3: {module.TITLE} ==\n", flush=True)
            module.demonstrate(folder, pages, run)
            report = check(folder)
            print(f"\nRound trip: {report.tensors} tensors and all outputs came back the same.", flush=True)
    print(f"\nThe three folders are in {out}." if out else "\nTo keep the three folders, pass --out DIR.")
