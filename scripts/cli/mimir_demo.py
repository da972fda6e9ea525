"""MIMIR's part of `triptych demo`. The example messages and their labels are model-written."""

from dataclasses import replace
from pathlib import Path
from typing import cast

from triptych.decisions.serving import load_pipeline
from triptych.decisions.settings import Guarantee, Recipe, TableTask
from triptych.decisions.training import train
from triptych.mimir.answers import Result
from triptych.options import RunOptions

TITLE = "MIMIR learns to route support messages"
EXAMPLES = Path(__file__).with_name("support_messages.csv")
UNSEEN = (
    "You took 40 pounds from my card and I never ordered anything.",
    "The postman still hasn't brought my shoes.",
    "I can't get in, it says my password is wrong.",
    "Every time I press print, the whole window closes.",
    "Do you have any jobs going in Lisbon?",
)


def demonstrate(folder: Path, pages: Path, run: RunOptions) -> None:
    print("The encoder is pretrained. The head starts untrained, and learns from model-written examples.", flush=True)
    metrics = train(
        EXAMPLES,
        folder,
        table=TableTask(label="team", text=("message",), question="Which team takes this?"),
        recipe=Recipe(holdout=0.3),
        guarantee=Guarantee(risk=0.25),  # the few held-out rows cannot prove a lower error rate
        run=replace(run, epochs=15),
    )
    print(f"Accuracy on the {metrics['rows']} held-out messages: {metrics['accuracy']:.2f}. Unseen messages:\n")
    results = cast(list[Result], load_pipeline(folder, device=run.device)(list(UNSEEN)))
    for message, result in zip(UNSEEN, results):
        print(f"{result['answer']!s:10} {result['confidence']:.2f}  {result['status']:9} {message}")
    print("\nNo team fits the last one. The error bound covers only messages like the examples.")
