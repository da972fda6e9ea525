"""`triptych demo`: builds all three models, round-trips each, and runs each on real text."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from triptych.catalog import BYTE_MAMBA, DPR, MIMIR
from triptych.check_round_trip import check
from triptych.cli import byte_demo, dpr_demo, mimir_demo
from triptych.cli.allocator import keep_freed_memory
from triptych.files.text import PathLike
from triptych.files.writing import check_output
from triptych.options import RunOptions

PARTS = (
    (DPR.name, dpr_demo.TITLE, dpr_demo.demonstrate),
    (MIMIR.name, mimir_demo.TITLE, mimir_demo.demonstrate),
    (BYTE_MAMBA.name, byte_demo.TITLE, byte_demo.demonstrate),
)


def run_demo(out: PathLike | None, minutes: float, overwrite: bool = False) -> None:
    """Each part's `demonstrate` writes a model to the folder that it is given, and shows it at work."""
    keep_freed_memory()
    for folder in [Path(out, name) for name, _, _ in PARTS] if out else []:
        check_output(folder, overwrite)
    run = RunOptions(max_minutes=minutes, overwrite=True)
    with tempfile.TemporaryDirectory(prefix="triptych-demo-") as scratch:
        (pages := Path(scratch, "reference")).mkdir()
        for topic, text in topics.items():  # the pages behind Python's `help`: real text that every installation has
            (pages / f"{topic}.txt").write_text(text, encoding="utf-8")
        for number, (name, title, demonstrate) in enumerate(PARTS, 1):
            folder = Path(out or scratch) / name
            print(f"\n== {number} of 3: {title} ==\n", flush=True)
            demonstrate(folder, pages, run)
            report = check(folder)
            print(f"\nRound trip: {report.tensors} tensors and all outputs came back the same.", flush=True)
    print(f"\nThe three folders are in {out}." if out else "\nTo keep the three folders, pass --out DIR.")
