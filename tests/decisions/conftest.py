import random

import pytest

from triptych.decisions.settings import TableTask
from triptych.decisions.training import train
from triptych.options import RunOptions


def write_tickets(path, rows, seed):
    """The team follows from the message's word, but one label in fifty is noise."""
    draw, lines = random.Random(seed), ["id,text,weight,sent,team"]
    for number in range(rows):
        word, team = draw.choice([("xxx", "007"), ("ooo", "NA"), ("###", "None")])
        team = draw.choice(["007", "NA", "None"]) if draw.random() < 0.02 else team
        lines.append(f"{number:04},{word} {seed}{number},{draw.random():.2f},2026-03-{draw.randint(13, 28)},{team}")
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.fixture(scope="session")
def tickets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tickets")
    return {name: write_tickets(folder / f"{name}.csv", 400, seed) for seed, name in enumerate(("train", "new"))}


@pytest.fixture(scope="session")
def router(tiny, tickets, tmp_path_factory):
    """Trained and calibrated on the tickets. Copy it before changing it."""
    out = tmp_path_factory.mktemp("router") / "model"
    run = RunOptions(max_steps=80, learning_rate=3e-3, mixed_precision=False)
    train(tickets["train"], out, start=tiny["mimir"], table=TableTask(label="team", text=("text",)), run=run)
    return out
