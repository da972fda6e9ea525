"""MIMIR's part of `triptych demo`. The example messages and their labels are model-written."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from triptych.cli.ask_command import shown
from triptych.decisions.calibration import calibrate
from triptych.decisions.folder.cache import default_model
from triptych.decisions.presets import NO_READER
from triptych.decisions.serving import load_pipeline
from triptych.decisions.settings import Guarantee, Recipe, TableTask
from triptych.decisions.training import train
from triptych.files.tables import Table
from triptych.mimir.pipeline_answers import Result
from triptych.options import FILE_DEFAULTS, Placement, RunOptions

TITLE = "MIMIR answers questions with no training, and then learns to route messages from a few labels"
EXAMPLES = Path(__file__).with_name("support_messages.csv")
QUESTION = "Which team takes this?"
TEAMS = ["account", "billing", "delivery", "technical"]
LABELS_A_TEAM = 5
RISK = 0.25  # the few held-out messages cannot prove a lower error rate
UNSEEN = (
    "You took 40 pounds from my card and I never ordered anything.",
    "The postman still hasn't brought my shoes.",
    "I can't get in, it says my password is wrong.",
    "Every time I press print, the whole window closes.",
    "Do you have any jobs going in Lisbon?",
)
ASKED: tuple[tuple[dict[str, object], tuple[str, ...]], ...] = (
    (
        {"type": "yes_no", "question": "Is the customer angry?"},
        ("This is outrageous, I want my money back now!", "Could you tell me when my order ships?"),
    ),
    ({"type": "choice", "question": QUESTION, "options": TEAMS}, UNSEEN[:2]),
    (
        {"type": "rate", "question": "How positive is this review?", "levels": ["negative", "neutral", "positive"]},
        ("The boots fell apart in a week.", "Lovely boots, and they came a day early."),
    ),
)


def _show(messages: Sequence[str], results: object) -> None:
    for message, result in zip(messages, cast(list[Result], results)):
        status = "out of scope" if result.get("out_of_scope") else result["status"]
        print(f"  {shown(result['answer']):10} {result['confidence']:.2f}  {status:12}  {message}", flush=True)


def demonstrate(folder: Path, pages: Path, run: RunOptions) -> None:
    print("With no labels, it reads the question. All messages here are model-written.", flush=True)
    decide = load_pipeline(default_model(), Placement(run.device))
    for decision, messages in ASKED:
        print(f"\n{decision['question']}")
        _show(messages, decide([{"context": message, "decision": decision} for message in messages]))

    print(f"\nNow a small, quick model learns from {LABELS_A_TEAM} labelled messages a team.", flush=True)
    rows = [row for _, row in Table(EXAMPLES, (), FILE_DEFAULTS).rows()]
    teams = [[row for row in rows if row["team"] == team] for team in TEAMS]
    few = [row for team in teams for row in team[:LABELS_A_TEAM]]
    held_out = [row for row in rows if row not in few]
    table = TableTask(label="team", text=("message",), question=QUESTION)
    recipe = Recipe(quick=True, holdout=0, reader=NO_READER)
    metrics = train(few, folder, eval_data=held_out, table=table, recipe=recipe, run=run)
    print(f"Accuracy on {metrics['rows']} held-out messages: {metrics['accuracy']:.2f}. They now calibrate it.")
    calibrate(folder, held_out, guarantee=Guarantee(risk=RISK), device=run.device)
    print()
    _show(UNSEEN, load_pipeline(folder, Placement(run.device))(UNSEEN))
    print("\nNo team fits the last one. A message that is unlike the examples is out of scope, and is never decided.")
