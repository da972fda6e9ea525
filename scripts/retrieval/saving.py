"""Saves a trained or adapted model with its card. A card is published, so it quotes no question or passage."""

from collections.abc import Callable
from functools import partial

from triptych.dpr.configuration_dpr import DPRConfig, Side
from triptych.dpr.modeling_dpr import DPRModel
from triptych.files.text import PathLike
from triptych.hub.cards import Purpose, as_code, as_text, data_name
from triptych.hub.kinds import Checkpoint
from triptych.retrieval.evaluation import Figures, Judge
from triptych.retrieval.kind import DPR
from triptych.trainer.ending import Measurement, finish_run
from triptych.trainer.trained_rows import write_trained_rows
from triptych.trainer.workspace import Workspace


def _reading(config: DPRConfig, side: Side) -> str:
    limit, prefix = config.max_length_for(side), config.prefix_for(side)
    steps = [f"given the prefix {as_code(prefix)}"] if prefix else []
    steps += [f"cut to {limit:,} tokens"] if limit else []
    return f" A {side} is {' and '.join(steps)}." if steps else ""


def _purpose(config: DPRConfig, data: str) -> Purpose:
    """`data` is the name of the training data."""
    towers = "two towers" if config.use_biencoder else "one tower"
    summary = (
        f"This one is tuned for questions and passages like those of {as_text(data)}, and may do worse on others. It "
        f"has {towers}, and its vectors have {config.embedding_size:,} numbers.{_reading(config, 'question')}"
        f"{_reading(config, 'passage')}"
    )
    return Purpose(f"DPR for {as_text(data)}", summary)


def save_and_measure(
    workspace: Workspace,
    checkpoint: Checkpoint[DPRModel],
    data: PathLike,
    description: str,
    trained: set[str],
    judge: Judge | None,
    measure: Callable[[Judge], Figures],
) -> Figures:
    """`trained` has the digests of all the questions that the weights were trained on, in any run."""

    def measurement(judge: Judge) -> Measurement[Figures]:
        figures = measure(judge)
        return Measurement(figures, figures, data_name(judge.data))

    if judge and judge.seen:
        description += f"\n\nThe figures leave out {len(judge.seen):,} questions that it was trained on."
    measuring = partial(measurement, judge) if judge and judge.counts["questions"] else None
    add_digests = partial(write_trained_rows, digests=trained) if trained else None
    purpose = partial(_purpose, checkpoint.model.config, data_name(data))
    figures = finish_run(workspace, DPR, checkpoint, description, measuring, add_digests, purpose=purpose)
    return figures or (judge.counts if judge else {})
