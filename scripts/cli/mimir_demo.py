"""MIMIR's part of `triptych demo`. The example messages and their labels are model-written."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from triptych.decisions.calibration import calibrate
from triptych.decisions.data.review_files import write_review_file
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
    ({"type": "choice", "question": QUESTION, "options": ["account", "billing", "delivery", "technical"]}, UNSEEN[:2]),
    (
        {"type": "rate", "question": "How positive is this review?", "levels": ["negative", "neutral", "positive"]},
        ("The boots fell apart in a week.", "Lovely boots, and they came a day early."),
    ),
)


def _split_examples(folder: Path) -> tuple[Path, Path]:
    """A file with the first few messages of each team, and a file with the rest."""
    few: list[dict[str, str]] = []
    held_out: list[dict[str, str]] = []
    seen = Counter[str]()
    for _, row in Table(EXAMPLES, (), FILE_DEFAULTS).rows():
        seen[row["team"]] += 1
        (few if seen[row["team"]] <= LABELS_A_TEAM else held_out).append({"text": row["message"], "team": row["team"]})
    write_review_file(folder / "few_messages.csv", few)
    write_review_file(folder / "other_messages.csv", held_out)
    return folder / "few_messages.csv", folder / "other_messages.csv"


def _show(messages: Sequence[str], results: object) -> None:
    for message, result in zip(messages, cast(list[Result], results)):
        answer = (
            {True: "yes", False: "no"}[result["answer"]] if isinstance(result["answer"], bool) else result["answer"]
        )
        status = "out of scope" if result.get("out_of_scope") else result["status"]
        print(f"  {answer!s:10} {result['confidence']:.2f}  {status:12}  {message}", flush=True)


def demonstrate(folder: Path, pages: Path, run: RunOptions) -> None:
    print("With no labels, it reads the question. All messages here are model-written.", flush=True)
    decide = load_pipeline(default_model(), Placement(run.device))
    for decision, messages in ASKED:
        print(f"\n{decision['question']}")
        _show(messages, decide([{"context": message, "decision": decision} for message in messages]))

    with tempfile.TemporaryDirectory(prefix="triptych-demo-") as scratch:
        few, held_out = _split_examples(Path(scratch))
        print(f"\nNow a small, quick model learns from {LABELS_A_TEAM} labelled messages a team.", flush=True)
        table = TableTask(label="team", text=("text",), question=QUESTION)
        recipe = Recipe(quick=True, holdout=0, reader=NO_READER)
        metrics = train(few, folder, eval_data=held_out, table=table, recipe=recipe, run=run)
        print(
            f"Accuracy on {metrics['rows']} held-out messages: {metrics['accuracy']:.2f}. They now calibrate it.",
            flush=True,
        )
        calibrate(folder, held_out, guarantee=Guarantee(risk=RISK), device=run.device)
    print()
    _show(UNSEEN, load_pipeline(folder, Placement(run.device))(UNSEEN))
    print("\nNo team fits the last one. A message that is unlike the examples is out of scope, and is never decided.")
