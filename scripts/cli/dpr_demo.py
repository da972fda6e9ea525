"""The retriever's part of `triptych demo`."""

from pathlib import Path

from triptych.cli.dpr_search import print_hits
from triptych.initialising import initialise
from triptych.options import RunOptions
from triptych.retrieval.indexing import build_index
from triptych.retrieval.searching import Index

TITLE = "DPR searches a folder by meaning and by keyword: Python's language reference"
QUESTIONS = (
    "How do I write a small anonymous function?",
    "__set_name__",
    "How do I run clean-up code whether or not an exception was raised?",
)


def demonstrate(folder: Path, pages: Path, run: RunOptions) -> None:
    initialise("dpr", folder, overwrite=run.overwrite)
    print("The weights are a pretrained sentence encoder's; nothing has trained them on this text.", flush=True)
    counts = build_index(folder, pages, pages.with_name("index"))
    print(f"Indexed {counts['passages']} passages, as `triptych dpr index DIR FOLDER --out INDEX` would.")
    with Index(pages.with_name("index")) as index:
        for question in QUESTIONS:
            print(f"\n{question}")
            print_hits(index.search(question, k=1))
