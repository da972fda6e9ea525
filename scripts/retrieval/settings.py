"""The settings of the retriever's commands."""

from dataclasses import dataclass

from triptych.errors import UserError
from triptych.options import Options, option

INDEX_KINDS = ("exact", "approximate", "compressed")


@dataclass(frozen=True, kw_only=True)
class Sources(Options):
    """What goes with the questions."""

    split: str | None = option(None, "a BEIR folder's judgements; train to train and mine, test to evaluate")
    corpus: str | None = option(None, "the passages, where the questions don't bring them", metavar="CORPUS")
    qrels: str | None = option(None, "judgements, in TREC's or BEIR's format", metavar="FILE")


@dataclass(frozen=True, kw_only=True)
class Recipe(Options):
    """Training a retriever."""

    negatives: int = option(1, "hard negatives a question and step, drawn from those it has", above=-1)
    towers: int | None = option(None, "one shared encoder or two; else as the model has it", type=int, choices=(1, 2))
    split_at: float | None = option(
        None, "turn one tower into two after this share of the run", type=float, above=0, below=1, metavar="SHARE"
    )
    temperature: float | None = option(None, "divides the scores in the loss; else the model's", type=float, above=0)
    mutual: bool = option(False, "also score passages against questions")
    dropout: float = option(0.0, "the towers' dropout in this run", above=-1, below=1)
    gradient_caching: bool = option(False, "encode a batch twice, in pieces, so that its size is not bound by memory")
    max_question_length: int | None = option(None, "in tokens; saved with the model", type=int, above=2)
    max_passage_length: int | None = option(None, "in tokens; saved with the model", type=int, above=2)
    question_prefix: str | None = option(None, "put before every question; saved with the model", metavar="TEXT")
    passage_prefix: str | None = option(None, "put before every passage; saved with the model", metavar="TEXT")


@dataclass(frozen=True, kw_only=True)
class Mining(Options):
    """Choosing hard negatives."""

    negatives: int = option(16, "how many to keep for each question, best-ranked first", above=0)
    min_rank: int = option(1, "the window's first rank, counted without the question's positives", above=0)
    max_rank: int = option(100, "the window's last rank", above=0)
    margin: float | None = option(None, "keep only what scores this far below the best positive", type=float)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_rank > self.max_rank:
            raise UserError(f"--min-rank {self.min_rank} lies past --max-rank {self.max_rank}")


@dataclass(frozen=True, kw_only=True)
class Indexing(Options):
    """Indexing."""

    kind: str | None = option(None, "exact for a new index if left out", choices=INDEX_KINDS)
    passage_characters: int = option(800, "the longest passage to cut from a text file", above=15)
    remove: tuple[str, ...] = option((), "documents to remove: ids, or files' paths within their folder", metavar="ID")
    sync: bool = option(False, "remove every document that CORPUS does not have")
    overwrite: bool = option(False, "replace all that the index holds, even another model's vectors")


SOURCE_DEFAULTS = Sources()
RECIPE_DEFAULTS = Recipe()
MINING_DEFAULTS = Mining()
INDEXING_DEFAULTS = Indexing()
