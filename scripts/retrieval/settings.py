"""The settings of the retriever's commands."""

from argparse import BooleanOptionalAction
from dataclasses import dataclass, fields

from triptych.errors import UserError
from triptych.options import Options, option

INDEX_KINDS = ("exact", "approximate", "compressed")
RERANK_DEPTH = 50


def _column(description: str) -> str | None:
    return option(None, description, metavar="NAME")


@dataclass(frozen=True, kw_only=True)
class FolderFiles(Options):
    """Which of a folder's files to read."""

    include: tuple[str, ...] = option((), "read only the folder's files that match one of these", metavar="GLOB")
    exclude: tuple[str, ...] = option((), "leave out the folder's files that match one of these", metavar="GLOB")
    ignore: bool = option(True, "leave out what .gitignore and .ignore files name")


@dataclass(frozen=True, kw_only=True)
class CorpusColumns(FolderFiles):
    """Which of a corpus's files and columns to read, and how to cut them into passages."""

    id_column: str | None = _column("the corpus's column of ids; with `none`, an id is a digest of the passage")
    title_column: str | None = _column("the column of passages' titles, or `none`")
    text_column: tuple[str, ...] = option((), "the corpus's column of texts; several are joined", metavar="NAME")
    cut_rows: bool = option(False, "cut long rows of a table or JSON Lines into passages, each of which is a hit")
    passage_characters: int = option(
        800, "the longest passage to cut from a file, or from a row with --cut-rows", above=15
    )
    truncate: bool | None = option(
        None,
        "embed only the start of a passage that is too long for the model (default: as the index has it, or all of it)",
        action=BooleanOptionalAction,
    )

    def how_files_are_read(self) -> list[object]:
        """The settings that decide which passages a file gives."""
        others = {item.name for item in fields(FolderFiles)} | {"truncate"}
        return [getattr(self, item.name) for item in fields(CorpusColumns) if item.name not in others]


@dataclass(frozen=True, kw_only=True)
class QueryColumns(Options):
    """The columns of a file of questions, where their names do not show what they are for."""

    query_column: str | None = _column("the column of questions")
    query_id_column: str | None = _column("the column of the questions' ids, or `none`")


@dataclass(frozen=True, kw_only=True)
class Sources(CorpusColumns, QueryColumns):
    """What goes with the questions, and which columns to read."""

    split: str | None = option(None, "which of a BEIR folder's judgements to use (default: train, or test to evaluate)")
    corpus: str | None = option(None, "the passages to search, or those that --qrels names", metavar="CORPUS")
    qrels: str | None = option(None, "judgements, in TREC's or BEIR's format", metavar="FILE")
    passage_column: tuple[str, ...] = option(
        (), "the columns of the questions' passages, which are positives unless a label says otherwise", metavar="NAME"
    )
    negative_column: tuple[str, ...] = option((), "the columns of hard negatives, or `none`", metavar="NAME")
    answer_column: str | None = _column("the column of short answers, or `none`")
    label_column: str | None = _column("the column that says whether a pair's passage is relevant, or `none`")
    min_score: float | None = option(None, "the least label that marks a positive", type=float, metavar="NUMBER")
    positive_label: tuple[str, ...] = option((), "the labels that mark a positive", metavar="VALUE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_score is not None and self.positive_label:
            raise UserError("give either --min-score or --positive-label")


@dataclass(frozen=True, kw_only=True)
class Recipe(Options):
    """Training a retriever."""

    negatives: int = option(1, "how many of a question's hard negatives to draw at each step", above=-1)
    towers: int | None = option(None, "with 2, passages get an encoder of their own", type=int, choices=(1, 2))
    split_at: float | None = option(
        None, "turn one tower into two after this share of the run", type=float, above=0, below=1, metavar="SHARE"
    )
    temperature: float | None = option(None, "divides the loss's scores (default: the model's)", type=float, above=0)
    mutual: bool = option(False, "also train each passage to pick its question")
    holdout: float = option(0.15, "the share of documents kept back, to check that training helps", above=-1, below=1)
    dropout: float = option(0.0, "the towers' dropout in this run", above=-1, below=1)
    gradient_caching: bool = option(False, "encode a batch in pieces, twice, so that memory does not limit its size")
    max_question_length: int | None = option(None, "in tokens; saved with the model", type=int, above=2)
    max_passage_length: int | None = option(None, "in tokens; saved with the model", type=int, above=2)
    question_prefix: str | None = option(None, "put before every question; saved with the model", metavar="TEXT")
    passage_prefix: str | None = option(None, "put before every passage; saved with the model", metavar="TEXT")


@dataclass(frozen=True, kw_only=True)
class Adapting(Options):
    """Adapting a retriever to documents."""

    size: int = option(640, "how many numbers to add to each vector", above=0)
    weight: float = option(2.0, "how much those count; more suits a weaker model", above=0)
    questions: int = option(12_000, "the most questions to make up from the documents", above=19)


@dataclass(frozen=True, kw_only=True)
class Mining(Options):
    """Choosing hard negatives."""

    negatives: int = option(16, "how many to keep for each question, best-ranked first", above=0)
    min_rank: int = option(1, "the best rank to take from, not counting the question's positives", above=0)
    max_rank: int = option(100, "the worst rank to take from", above=0)
    margin: float | None = option(None, "keep only what scores at least this far below the best positive", type=float)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_rank > self.max_rank:
            raise UserError(f"--min-rank {self.min_rank} lies past --max-rank {self.max_rank}")


@dataclass(frozen=True, kw_only=True)
class Indexing(CorpusColumns):
    """Indexing."""

    kind: str | None = option(
        None, "how vectors are searched (default: as the index has it, or exact)", choices=INDEX_KINDS
    )
    hybrid: bool | None = option(
        None,
        "record that searches use keywords and vectors together (default: as the index has it, or both)",
        action=BooleanOptionalAction,
    )
    remove: tuple[str, ...] = option((), "documents to remove: ids, or files' paths within their folder", metavar="ID")
    sync: bool = option(False, "remove all that is not CORPUS's: other folders' files, and rows that it does not have")
    overwrite: bool = option(False, "replace all that the index holds, even if another model made it")

    @property
    def replaces_all(self) -> bool:
        """Whether the index is to hold nothing but the given corpus."""
        return self.sync or self.overwrite


FOLDER_DEFAULTS = FolderFiles()
SOURCE_DEFAULTS = Sources()
RECIPE_DEFAULTS = Recipe()
ADAPTING_DEFAULTS = Adapting()
MINING_DEFAULTS = Mining()
INDEXING_DEFAULTS = Indexing()
