"""Every command, with its default flags, where there is a GPU. CI runs these on the one in pretend_gpu.py."""

import argparse
import json
import shlex
import shutil
import sys

import pytest
import torch
from hub.conftest import hub, unchecked  # noqa: F401
from running_server import running_server
from support import write_lines

from triptych.cli import build_parser

pytestmark = pytest.mark.slow
TEAMS = {"charged twice": "billing", "card stolen": "security", "parcel late": "delivery"}
# Each list runs in order, in a folder of its own. Tiny models stand in for the default ones, which are downloads.
JOBS = {
    "repository": ["init byte-mamba new", "check new", "push new team/new", "export {dpr} graphs"],
    "asking": [
        "ask 'Is it late?' inbox.csv --model {reading}",
        "ask 'Which team?' some.csv --options billing security delivery --label team --model {reading} --save taught",
    ],
    "decisions": [
        "mimir train tickets.csv --label team --from {reading} --out router",
        "mimir calibrate router unseen.csv",
        "mimir decide router inbox.csv",
        "mimir eval router unseen.csv",
        "mimir suggest router inbox.csv",
        "mimir train orders.csv --label price --from {reading} --out prices",
        "mimir decide prices orders.csv",
        "mimir train unseen.csv --label team --from {mimir} --out published",
    ],
    "retrieval": [
        "search parcel docs --model {dpr}",
        "dpr index {dpr} docs --out index",
        "dpr search index parcel",
        "dpr mine {dpr} pairs.jsonl --out mined.jsonl",
        "dpr train pairs.jsonl --from {dpr} --out trained",
        "dpr adapt {dpr} docs --out adapted",
        "dpr eval adapted pairs.jsonl",
    ],
    "bytes": [
        "logs unseen.csv --normal tickets.csv",
        "byte-mamba train tickets.csv --out writer --eval inbox.csv",
        "byte-mamba generate writer Once",
        "byte-mamba generate {bytes} Once",
        "byte-mamba score writer inbox.csv",
        "byte-mamba score writer inbox.csv --lines --adapt",
        "byte-mamba pools writer parcel",
    ],
}
# These need more than a command line. Each has a test that takes the `each_device` fixture, or one below.
ELSEWHERE = {"demo", "mcp", "serve", "mimir import", "dpr import"}


def commands_of(parser):
    groups = [action for action in parser._actions if isinstance(action, argparse._SubParsersAction)]
    if not groups:
        return [""]
    return [f"{name} {rest}".strip() for name, own in groups[0].choices.items() for rest in commands_of(own)]


def test_no_command_is_left_out():
    lines = [line for job in JOBS.values() for line in job]
    untried = {name for name in commands_of(build_parser()) if not any(line.startswith(f"{name} ") for line in lines)}
    assert untried == ELSEWHERE


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    rows = [(f"{text}, says note {number}", team) for number in range(70) for text, team in TEAMS.items()]
    tables = {"tickets": rows[:90], "unseen": rows[90:], "some": [*rows[:9], *((text, "") for text, _ in rows[9:15])]}
    for name, table in tables.items():
        (tmp_path / f"{name}.csv").write_text("text,team\n" + "".join(f'"{text}",{team}\n' for text, team in table))
    (tmp_path / "inbox.csv").write_text("text\nWhere is my parcel?\nI paid twice.\n")
    (tmp_path / "orders.csv").write_text("weight,price\n" + "".join(f"{n % 37},{n % 37 * 2.5}\n" for n in range(99)))
    write_lines(tmp_path / "pairs.jsonl", ({"query": f"Note {n}?", "pos": [f"See note {n}."]} for n in range(12)))
    (tmp_path / "docs").mkdir()
    for number, (text, team) in enumerate(rows[:40]):
        (tmp_path / "docs" / f"{number}.txt").write_text(f"A customer wrote: {text}. That is a matter for {team}.")


@pytest.mark.gpu
@pytest.mark.parametrize("job", JOBS)
def test_the_commands_of_a_job(job, files, tiny, tiny_reading, hub, unchecked, cli):  # noqa: F811
    models = {"mimir": tiny["mimir"], "dpr": tiny["dpr"], "bytes": tiny["byte-mamba"], "reading": tiny_reading}
    for line in JOBS[job]:
        status, _, errors = cli(*(word.format(**models) for word in shlex.split(line)))
        assert status == 0, f"{line}\n{errors}"


@pytest.mark.gpu
def test_a_server_decides_embeds_and_searches(files, tiny, tiny_reading, cli):
    shutil.copytree(tiny["dpr"], "retriever")
    assert cli("dpr", "index", "retriever", "docs", "--out", "index")[0] == 0
    asked = {"context": "Late.", "decision": {"type": "yes_no", "question": "Is it late?"}}
    with running_server(tiny_reading, "retriever", "index") as server:
        for route, body in {"decide": asked, "embeddings": {"input": "Late."}, "search": {"question": "late"}}.items():
            response = server.http.post(f"/v1/{route}", content=json.dumps(body))
            assert response.status_code == 200, response.text


@pytest.mark.gpu
@pytest.mark.skipif("pretend_gpu" not in sys.modules, reason="it tests the pretend GPU itself")
def test_the_pretend_gpu_refuses_what_a_real_one_would():
    layer, here = torch.nn.Linear(2, 2).to("mps"), torch.ones(2)
    there = layer(here.to("mps"))
    assert there.device.type == "mps" and here.is_cpu and there.detach().cpu().numpy().shape == (2,)
    assert (there * torch.tensor(2.0))[torch.tensor([0])].is_mps
    for mistake in (
        lambda: layer(here),
        lambda: there.detach().numpy(),
        lambda: there.double(),
        lambda: here[there.argsort()],
        lambda: torch.cat([here, there]),
        lambda: torch.rand(2, device="mps", generator=torch.Generator()),
    ):
        with pytest.raises((RuntimeError, TypeError), match=r"device|generator"):
            mistake()
