"""The settings of MIMIR's commands."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from triptych.errors import UserError
from triptych.options import Options, option

REQUEST_TYPES = ("choice", "multi_choice", "yes_no", "verify", "rank", "rate", "estimate")
DEFAULT_RECALL = 0.8

Listed = Sequence[str] | Mapping[str, str]  # each ID or ID=DESCRIPTION, or the descriptions by their ids


@dataclass(frozen=True, kw_only=True)
class Answers(Options):
    """The answers that a question may have."""

    options: Listed = option((), "the options to choose from, each an ID or ID=DESCRIPTION", metavar="ID")  # noqa: RUF009
    options_file: str | Path | None = option(None, "lines of ID, or ID<tab>DESCRIPTION", metavar="FILE")  # noqa: RUF009
    levels: Listed = option((), "a rating's levels, from the lowest up", metavar="ID")  # noqa: RUF009
    type: str | None = option(None, "what to decide, where the other flags do not say", choices=REQUEST_TYPES)
    text: Sequence[str] = option((), "a table's columns to read as running text", metavar="COLUMN")


@dataclass(frozen=True, kw_only=True)
class Question(Answers):
    """Asking with no saved task."""

    question: str | None = option(None, "what to ask of every row; with no options, the answer is yes or no")

    @property
    def is_asked(self) -> bool:
        return bool(self.question or self.options or self.options_file or self.levels or self.type)


@dataclass(frozen=True, kw_only=True)
class Asking(Question):
    """One question."""

    label: str | None = option(None, "learn from the filled cells here, and answer the other rows", metavar="COLUMN")


@dataclass(frozen=True, kw_only=True)
class Teaching(Options):
    """Learning from a teacher."""

    teacher: str | None = option(None, "an OpenAI-compatible server; its key is $OPENAI_API_KEY", metavar="URL")
    teacher_model: str | None = option(None, "the language model to ask there", metavar="NAME")
    risk: float = option(0.05, "how often the model's own answers may differ from the teacher's", above=0, below=1)
    max_calls: int | None = option(None, "ask the teacher about at most this many rows", type=int, above=0, metavar="N")
    save: str | Path | None = option(None, "keep what was learned, as a MIMIR folder", metavar="DIR")  # noqa: RUF009

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.teacher) != bool(self.teacher_model) or (self.max_calls and not self.teacher):
            raise UserError("a language model needs both --teacher URL and --teacher-model NAME")
        if self.teacher and not re.match(r"https?://[^/\s]", self.teacher):
            raise UserError("--teacher must be a URL, such as http://localhost:11434/v1")

    @property
    def base_url(self) -> str:
        """One spelling for all that name the same server, so that its answers are found again."""
        address = urlsplit(self.teacher or "")
        return address._replace(path=address.path.rstrip("/").removesuffix("/chat/completions") or "/v1").geturl()


@dataclass(frozen=True, kw_only=True)
class TableTask(Question):
    """The task of a table."""

    label: str | None = option(None, "the column to predict; without it, the model labels the rows", metavar="COLUMN")
    ignore: tuple[str, ...] = option((), "columns to leave out; the others become fields", metavar="COLUMN")
    keep: tuple[str, ...] = option((), "columns to read, even if they seem only to identify a row", metavar="COLUMN")
    as_text: tuple[str, ...] = option((), "columns not to read as numbers or dates", metavar="COLUMN")
    question_column: str | None = option(None, "the column with each row's question, or claim", metavar="COLUMN")
    label_separators: str = option("|;,", "the characters between several labels in a cell")
    low: float | None = option(None, "an estimate's lower bound; if left out, a little below the labels", type=float)
    high: float | None = option(None, "an estimate's upper bound; if left out, a little above the labels", type=float)


@dataclass(frozen=True, kw_only=True)
class Recipe(Options):
    """Training a decision model."""

    preset: str | None = option(None, "the head's sizes; small if left out", choices=("tiny", "small", "release"))
    quick: bool = option(False, "fit only the match path, on the encoder as it is; no tuning")
    multilingual: bool = option(False, "start from an encoder that reads many languages")
    reader: str | None = option(None, "a T5 checkpoint to try as the reader, or 'none'", metavar="ID")
    allow_forgetting: bool = option(False, "tune even if that may harm the model's tasks that have no rows here")
    trained_layers: int | None = option(None, "how many top encoder layers to tune", type=int, above=0)
    encoder_learning_rate: float = option(2e-4, "the encoder's peak rate; --learning-rate is the head's", above=0)
    typed_values: bool = option(True, "give numbers and dates their own vectors")
    holdout: float | None = option(
        None, "the share of rows kept back for calibration; a tenth if left out", type=float, above=-1, below=1
    )
    group: str | None = option(
        None, "rows with the same value here are related: they are kept back together, as one", metavar="COLUMN"
    )
    time: str | None = option(None, "keep back the latest rows by this column, not random ones", metavar="COLUMN")


@dataclass(frozen=True, kw_only=True)
class Guarantee(Options):
    """Calibration."""

    risk: float = option(
        0.05, "the highest error rate among decided answers, held with 95% confidence", above=0, below=1
    )
    coverage: float = option(0.9, "how often a prediction set or interval holds the label", above=0, below=1)
    tolerance: float | None = option(
        None, "how far off an estimate may be and count as right; by default a tenth of its range", type=float, above=0
    )
    recall: tuple[str, ...] = option(
        (), "the least share of a label's rows to decide rightly or defer; 0.8 if left out", metavar="[LABEL=]SHARE"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.recalls()

    def recalls(self) -> dict[str, float]:
        """By the label as it is written. The empty name stands for all the others."""
        shares = {"": DEFAULT_RECALL}
        for given in self.recall:
            label, _, share = given.rpartition("=")
            if not re.fullmatch(r"0|0?\.[0-9]+", share):
                raise UserError(f"--recall takes a label and a share under 1, as in fraud=0.95, not {given!r}")
            shares[label] = float(share)
        return shares


TABLE_DEFAULTS = TableTask()
RECIPE_DEFAULTS = Recipe()
GUARANTEE_DEFAULTS = Guarantee()
