import random
import shutil

import pytest
from running_server import running_server
from support import edit_json, write_lines

from triptych.decisions.settings import TableTask
from triptych.decisions.training import train
from triptych.options import RunOptions
from triptych.retrieval.indexing import build_index

TEAMS = {"xxx": "billing", "ooo": "lost_card", "###": "sales"}


@pytest.fixture(scope="session")
def folders(tiny, tmp_path_factory):
    """A calibrated router with the task "team", a retriever and an index. Copy one before changing it."""
    root, draw = tmp_path_factory.mktemp("served"), random.Random(0)
    rows = [f"{word} {number},{TEAMS[word]}" for number in range(600) for word in [draw.choice(list(TEAMS))]]
    (root / "tickets.csv").write_text("\n".join(["text,team", *rows]))
    run = RunOptions(max_steps=80, learning_rate=3e-3, mixed_precision=False)
    train(
        root / "tickets.csv",
        root / "router",
        start=tiny["mimir"],
        table=TableTask(label="team"),
        run=run,
    )
    shutil.copytree(tiny["dpr"], root / "retriever")
    edit_json(root / "retriever/config.json", question_prefix="query: ")
    words = ["apple pie", "brick wall", "cloud cover", "delta wing"]
    write_lines(
        root / "notes.jsonl", ({"id": text[0], "text": text, "even": n % 2 == 0} for n, text in enumerate(words))
    )
    build_index(root / "retriever", root / "notes.jsonl", root / "notes")
    return {name: root / name for name in ("router", "retriever", "notes")}


@pytest.fixture(scope="session")
def server(folders):
    with running_server(*folders.values()) as running:
        yield running
