"""MIMIR's part of `triptych demo`. The example messages and their labels are model-written."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import cast

from triptych.decisions.calibration import calibrate
from triptych.decisions.data.review_files import write_review_file
from triptych.decisions.evaluation import evaluate
from triptych.decisions.serving import load_pipeline
from triptych.decisions.settings import Guarantee, Recipe, TableTask
from triptych.decisions.training import train
from triptych.files.tables import Table
from triptych.initialising import initialise
from triptych.mimir.answers import Result
from triptych.options import FILE_DEFAULTS, Placement, RunOptions

TITLE = "MIMIR routes support messages, with no labels and then with a few"
EXAMPLES = Path(__file__).with_name("support_messages.csv")
QUESTION = "Which team takes this?"
LABELS_A_TEAM = 5
RISK = 0.25  # the few held-out messages cannot prove a lower error rate
UNSEEN = (
    "You took 40 pounds from my card and I never ordered anything.",
    "The postman still hasn't brought my shoes.",
    "I can't get in, it says my password is wrong.",
    "Every time I press print, the whole window closes.",
    "Do you have any jobs going in Lisbon?",
)


def _split_examples(folder: Path) -> tuple[list[str], Path, Path]:
    """The teams, a file with the first few messages of each, and a file with the rest."""
    few: list[dict[str, str]] = []
    held_out: list[dict[str, str]] = []
    seen = Counter[str]()
    for _, row in Table(EXAMPLES, (), FILE_DEFAULTS).rows():
        seen[row["team"]] += 1
        (few if seen[row["team"]] <= LABELS_A_TEAM else held_out).append({"text": row["message"], "team": row["team"]})
    write_review_file(folder / "few_messages.csv", few)
    write_review_file(folder / "other_messages.csv", held_out)
    return sorted(seen), folder / "few_messages.csv", folder / "other_messages.csv"


def _route(model: Path, requests: list[object], device: str | None) -> None:
    for message, result in zip(UNSEEN, cast(list[Result], load_pipeline(model, Placement(device))(requests))):
        status = "out of scope" if result.get("out_of_scope") else result["status"]
        print(f"  {result['answer']!s:10} {result['confidence']:.2f}  {status:12}  {message}", flush=True)


def demonstrate(folder: Path, pages: Path, run: RunOptions) -> None:
    with tempfile.TemporaryDirectory(prefix="triptych-demo-") as scratch:
        teams, few, held_out = _split_examples(Path(scratch))

        print(f"With no labels, it has only the teams' names: {', '.join(teams)}.", flush=True)
        new = initialise("mimir", Path(scratch) / "new", preset="small")
        metrics = evaluate(new, held_out, label="team", options=teams, question=QUESTION, device=run.device)
        print(f"Accuracy on {metrics['rows']} held-out messages, all model-written: {metrics['accuracy']:.2f}.\n")
        decision = {"type": "choice", "question": QUESTION, "options": teams}
        _route(new, [{"context": message, "decision": decision} for message in UNSEEN], run.device)

        print(f"\nNow it learns from {LABELS_A_TEAM} labelled messages a team.", flush=True)
        table = TableTask(label="team", text=("text",), question=QUESTION)
        recipe = Recipe(quick=True, holdout=0)
        metrics = train(few, folder, start=new, eval_data=held_out, table=table, recipe=recipe, run=run)
        print(f"Accuracy on the same held-out messages: {metrics['accuracy']:.2f}. They now calibrate it.", flush=True)
        calibrate(folder, held_out, guarantee=Guarantee(risk=RISK), device=run.device)
    print()
    _route(folder, list(UNSEEN), run.device)
    print("\nNo team fits the last one. A message that is unlike the examples is out of scope, and is never decided.")
