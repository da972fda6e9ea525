"""Offers search and decisions to an agent, as MCP tools on standard input and output."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Annotated, Any, TypeVar

from anyio import from_thread
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.mcpserver.tools import Tool
from mcp.server.mcpserver.utilities.func_metadata import FuncMetadata
from mcp.types import ToolAnnotations
from pydantic import Field

from triptych.errors import UserError
from triptych.files.progress import WATCHER
from triptych.files.text import PathLike
from triptych.options import OPEN_PLACEMENT, Placement
from triptych.retrieval.folder_search import FolderIndex, mending, merged, open_folder
from triptych.retrieval.searching import Index
from triptych.server.schemas import DecisionType, Options
from triptych.server.served import DEFAULT_NAME, folders_by_name
from triptych.server.work import Deciding, Embedding, Fields, OwnRequest, Searching, kind_of, own_answer

PROGRESS_SECONDS = 0.5

ResultT = TypeVar("ResultT")


@contextmanager
def _for_the_agent(call: Context, turn: threading.Lock) -> Iterator[None]:
    """Takes the lock, reports progress and errors, and stops the block at its next step if the call is cancelled."""
    reports, reported = count(1), 0.0  # MCP's number must rise through all stages, so the message has the figures

    def watch(doing: str, done: int, total: int) -> None:
        nonlocal reported
        from_thread.check_cancelled()
        if time.monotonic() > reported + PROGRESS_SECONDS:
            reported = time.monotonic()
            from_thread.run(call.report_progress, next(reports), None, f"{doing}: {done:,} of {total:,}")

    WATCHER.set(watch)  # each call's thread has a context of its own
    try:
        with turn:
            from_thread.check_cancelled()
            yield
    except (UserError, OSError) as error:
        raise ToolError(str(error)) from None


class _Arguments(FuncMetadata):
    def pre_parse_json(self, data: dict[str, Any]) -> dict[str, Any]:
        """Some clients send a list as JSON in a string. But a context such as "[1, 2]" is the user's text."""
        return super().pre_parse_json(data) | {name: data[name] for name in data.keys() & {"context"}}


def _tool(function: Callable[..., Fields]) -> Tool:
    """It refuses an argument that it does not know, so that a misspelt filter is not taken for no filter."""
    tool = Tool.from_function(function, annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False))
    closed = type(tool.name, (tool.fn_metadata.arg_model,), {"model_config": {"extra": "forbid"}})
    tool.fn_metadata = _Arguments.model_validate(dict(tool.fn_metadata, arg_model=closed))
    tool.parameters["additionalProperties"] = False
    return tool


def _chosen(folders: dict[str, ResultT], name: str | None, what: str) -> str:
    """A name is only ever looked up, so a tool reaches nothing but what the command line named."""
    if name is not None and name not in folders:
        raise UserError(f"there is no {what} called {name[:80]!r}; there is {', '.join(folders)}")
    return name or next(iter(folders))


class Tools:
    """Nothing is loaded before its first use, so that a client's handshake is answered at once."""

    def __init__(self, paths: Sequence[PathLike], placement: Placement) -> None:
        self.placement = placement
        self.sources: dict[str, Path] = {}  # folders of documents, and indexes
        self.models: dict[str, Path | None] = {}
        self.retriever: Path | None = None  # for the folders of documents
        for name, folder in folders_by_name(paths).items():
            if (kind := kind_of(folder)) is Deciding:
                self.models[name] = folder
            elif kind is not Embedding:
                self.sources[name] = folder
            elif self.retriever:
                raise UserError(f"{self.retriever} and {folder} are both DPR models; name the one to search with")
            else:
                self.retriever = folder
        if not self.sources and (self.retriever or not paths):
            self.sources = folders_by_name(["."])
        self.models = self.models or {DEFAULT_NAME: None}
        self._indexes: dict[str, Index] = {}
        self._deciding: dict[str, Deciding] = {}
        self._search_lock, self._decide_lock = threading.Lock(), threading.Lock()
        self._background, self._is_closed = ThreadPoolExecutor(1), False
        self._embedding: dict[str, Future[None]] = {}

    def close(self) -> None:
        self._is_closed = True
        self._background.shutdown(cancel_futures=True)

    def _embed_between_calls(self, index: FolderIndex) -> None:
        """A failure ends it quietly. The next search meets the same fault, and reports it."""

        def give_way(*_: object) -> None:
            with self._search_lock:
                if self._is_closed:
                    raise CancelledError

        WATCHER.set(give_way)
        give_way()
        index.embed_all(in_background=True)

    def _using(self, name: str, work: Callable[[Index], ResultT], is_fresh: bool) -> ResultT:
        folder, placement = self.sources[name], self.placement._asdict()
        is_index = kind_of(folder) is Searching

        def attempt() -> ResultT:
            # An Index follows its own updates. A folder's is brought up to date by opening it again.
            if is_index and name not in self._indexes:
                self._indexes[name] = Index(folder, **placement)
            elif not is_index and (is_fresh or name not in self._indexes):
                self._indexes[name] = opened = open_folder(folder, self.retriever, embed_all=False, **placement)
                if name not in self._embedding or self._embedding[name].done():
                    self._embedding[name] = self._background.submit(self._embed_between_calls, opened)
            try:
                return work(self._indexes[name])
            except UserError:
                del self._indexes[name]  # it may have been rebuilt with another model
                raise

        return attempt() if is_index else mending(folder, attempt)

    def search(
        self,
        call: Context,
        question: Annotated[str, Field(description="In plain words, or a name or an error message.")],
        k: Annotated[int, Field(ge=1, le=100, description="How many passages to return.")] = 5,
        path: Annotated[str | list[str] | None, Field(description="Only files that match, such as docs/**.")] = None,
        where: Annotated[dict[str, Any] | None, Field(description="Only passages with this metadata.")] = None,
        source: Annotated[str | list[str] | None, Field(description="Folders or indexes. Default: the first.")] = None,
    ) -> Fields:
        """Finds the passages of code and documents that best answer a question, by meaning and by keyword.

        Changed files are read first. A hit that is "weak" has little to do with the question. While "embedded" is
        below 1, the search leans on keywords, so use the words that the text would.
        """
        with _for_the_agent(call, self._search_lock):
            asked = [source] if isinstance(source, str) else source or [""]
            names = [_chosen(self.sources, name or None, "folder or index") for name in asked]
            search = partial(Index.search, question=question, k=k, where=where, path=path)
            hits = merged({name: self._using(name, search, is_fresh=True) for name in names}, k)
            done, total = map(sum, zip(*(self._indexes[name].embedded() for name in names)))
        listed = [{"rank": rank, **hit.as_json(), "source": name} for rank, (name, hit) in enumerate(hits, 1)]
        return {
            "source": names if len(names) > 1 else names[0],
            "embedded": done / total if total else 1.0,
            "hits": listed,
        }

    def read(
        self,
        call: Context,
        id: Annotated[str, Field(description="The id of a hit from search, or FILE:LINE.")],
        around: Annotated[int, Field(ge=0, le=20, description="How many passages to add on each side.")] = 1,
        source: Annotated[str | None, Field(description="The hit's source. Default: the first.")] = None,
    ) -> Fields:
        """Gives the text before and after a hit, as the last search saw it. Each passage names its first line."""
        with _for_the_agent(call, self._search_lock):
            name = _chosen(self.sources, source, "folder or index")
            passages = self._using(name, lambda index: index.around(id, around), is_fresh=False)
        return {"source": name, "passages": [passage.as_json() for passage in passages]}

    def decide(
        self,
        call: Context,
        context: Annotated[str | list[str] | dict[str, Any], Field(description="The text to decide about.")],
        question: Annotated[str | None, Field(description="Or the claim to verify. Leave it out for a task.")] = None,
        options: Annotated[Options | None, Field(description="The answers, or each one's description.")] = None,
        type: Annotated[DecisionType | None, Field(description="Default: choice with options, or yes_no.")] = None,
        low: Annotated[float | None, Field(description="The least that an estimate may be.")] = None,
        high: Annotated[float | None, Field(description="The most that an estimate may be.")] = None,
        task: Annotated[str | None, Field(description="A task that the model was trained on.")] = None,
        model: Annotated[str | None, Field(description="The name of a model. Left out, it is the first.")] = None,
    ) -> Fields:
        """Classifies, ranks or rates a text, or answers yes or no, with probabilities and evidence.

        A status of "deferred" means that a person should decide.
        """
        with _for_the_agent(call, self._decide_lock):
            if (name := _chosen(self.models, model, "model")) not in self._deciding:
                self._deciding[name] = Deciding(self.models[name], self.placement)
            deciding, request = self._deciding[name], dict[str, object](context=context)
            if question or options or type:
                kind = type or ("choice" if options else "yes_no")
                listing = {"rank": "candidates", "rate": "levels"}.get(kind, "options")
                wording = question or (deciding.decider.default_question if options else None)
                fields = {"type": kind, "question": wording, listing: options, "low": low, "high": high}
                request["decision"] = {key: value for key, value in fields.items() if value is not None}
            elif isinstance(context, dict) and any(deciding.decider.is_row(context, t) for t in deciding.decider.tasks):
                request = context
            (outcome,) = deciding([OwnRequest(request, task, evidence=3)])
            if isinstance(outcome, UserError):
                raise outcome
            return own_answer(request, outcome)


def serve_mcp(paths: Sequence[PathLike] = (), placement: Placement = OPEN_PLACEMENT) -> None:
    """Returns when the client closes standard input."""
    tools = Tools(paths, placement)
    about = f"Sources to search: {', '.join(tools.sources) or 'none'}. Models that decide: {', '.join(tools.models)}."
    offered: list[Callable[..., Fields]] = [tools.search, tools.read] if tools.sources else []
    listed_tools = [_tool(function) for function in (*offered, tools.decide)]
    with closing(tools):
        MCPServer("triptych", instructions=about, tools=listed_tools, log_level="WARNING").run("stdio")
