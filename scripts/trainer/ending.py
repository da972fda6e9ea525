"""The end of every training run: save the model, then measure it, then add the figures to its card.

Saving comes first, so that nothing which goes wrong afterwards can cost the training.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from triptych.errors import UserError
from triptych.files.writing import replacing_folder, write_text
from triptych.hub import checkpoints
from triptych.hub.cards import Purpose, render_card
from triptych.hub.checkpoints import Checkpoint, NotFiniteError
from triptych.hub.kinds import ModelKind, ModelT
from triptych.hub.licences import parts_of
from triptych.hub.repository import CARD
from triptych.trainer import curves
from triptych.trainer.workspace import Workspace

FiguresT = TypeVar("FiguresT")

logger = logging.getLogger(__name__)


class Measurement(NamedTuple, Generic[FiguresT]):
    figures: FiguresT  # what `train` returns
    for_card: Mapping[str, object]  # the card shows the floats among these, and the `cards.SIZE_FIGURES`
    dataset: str  # what the card says that they were measured on; `cards.data_name` names a file or folder


def finish_run(
    workspace: Workspace,
    kind: ModelKind[ModelT],
    checkpoint: Checkpoint[ModelT],
    description: str,
    measure: Callable[[], Measurement[FiguresT]] | None,
    add_files: Callable[[Path], None] | None = None,
    purpose: Callable[[], Purpose | None] = lambda: None,
) -> FiguresT | None:
    """Returns the figures, if there is something to `measure`. Call it in the first process only.

    `description` is the card's Markdown about this training. If it starts with "Trained on", the cards of later runs
    repeat it. `add_files` writes more files into the new folder. `purpose` is called before and after measuring, which
    may calibrate the model.
    """
    has_curves = any(name.startswith(curves.EVAL) for point in workspace.history for name in point)
    if has_curves:
        description += f"\n\n![Curves from during the training; eval is a sample of the test data]({curves.PICTURE})"

    checkpoint = checkpoint._replace(provenance=checkpoint.provenance.after_training(description, purpose()))
    try:
        # The workspace has checked OUT, and has held its lock since.
        with replacing_folder(workspace.out, workspace.command, overwrite=True) as draft:
            checkpoints.save(kind, checkpoint, draft, workspace.name)
            if add_files is not None:
                add_files(draft)
            if workspace.history:
                curves.write_history(draft, workspace.history)
            if has_curves:
                curves.plot([draft], draft / curves.PICTURE)
            workspace.note_result(draft)
    except NotFiniteError as error:
        raise UserError(f"{error}; try a lower --learning-rate") from None
    workspace.clear()
    if measure is None:
        return None
    try:
        measurement = measure()
        provenance = checkpoint.provenance.with_figures(measurement.dataset, measurement.for_card)
        provenance, parts = replace(provenance, purpose=purpose()), parts_of(vars(checkpoint.model.config))
        write_text(workspace.out / CARD, render_card(kind.source, workspace.name, provenance, parts))
    except BaseException:
        logger.warning("The trained model is saved in %s, but measuring it did not finish.", workspace.out)
        raise
    return measurement.figures
