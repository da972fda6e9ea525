"""The bodies of requests and answers. Those of requests check them, and all are described in /openapi.json."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, StrictInt

from triptych.options import MOST_SERVED_OPTIONS
from triptych.retrieval.documents.passages import Passage
from triptych.server.refusals import MOST_HITS, MOST_ROWS


def _at_most(most: int) -> BeforeValidator:
    """Refuses a long list before any of its items is checked."""

    def check(value: object) -> object:
        if isinstance(value, list | dict) and len(value) > most:
            raise ValueError(f"{len(value):,} are more than the limit of {most:,}")
        return value

    return BeforeValidator(check)


class Closed(BaseModel):
    """An unknown key is refused, since a misspelt filter would otherwise be left out in silence."""

    model_config = ConfigDict(extra="forbid")


# The protocol of /v1/systemone.

Wording = str | dict[str, Any] | list[Any]
Status = Literal["decided", "deferred", "uncalibrated"]


class ChoiceQuestion(Closed):
    type: Literal["choice"]
    instructions: Wording | None = None
    criteria: Annotated[dict[str, Wording | None], Field(min_length=1), _at_most(MOST_SERVED_OPTIONS)]


class NoulQuestion(Closed):
    type: Literal["noul"]
    instructions: Wording | None = None
    criteria: dict[Literal["true", "false"], Wording | None] | None = None


class ScoreQuestion(Closed):
    type: Literal["score"]
    instructions: Wording | None = None
    criteria: Annotated[list[Wording], Field(min_length=1), _at_most(MOST_SERVED_OPTIONS)]


def _no_box(question: object) -> object:
    if isinstance(question, dict) and question.get("type") == "box":
        raise ValueError("these models read text, so they cannot find a box in an image")
    return question


Question = ChoiceQuestion | NoulQuestion | ScoreQuestion
TaggedQuestion = Annotated[Question, Field(discriminator="type"), BeforeValidator(_no_box)]


class SystemOneRequest(BaseModel):
    model: str | None = None
    state: Wording
    questions: Annotated[dict[str, TaggedQuestion], Field(min_length=1), _at_most(MOST_ROWS)]
    assets: Any = Field(None, description="Images are refused.")


class _Judged(BaseModel):
    status: Status
    task: str | None = Field(description="The saved task that the question equals.")
    out_of_scope: bool | None = None
    none_probability: float | None = Field(None, description="The chance that no criterion applies.")
    question_tokens_cut: int | None = None
    unread: list[str] | None = Field(None, description="Keys of the state that the task does not read.")


class ChoiceAnswer(_Judged):
    type: Literal["choice"]
    choice: str
    confidence: float
    probabilities: dict[str, float]


class NoulAnswer(_Judged):
    type: Literal["noul"]
    noul: float


class ScoreAnswer(_Judged):
    type: Literal["score"]
    score: float
    confidence: float
    legend: dict[str, Wording]
    probabilities: dict[str, float]


class SystemOneUsage(BaseModel):
    input_tokens: int
    output_tokens: int


class SystemOneResponse(BaseModel):
    model: str
    answers: dict[str, Annotated[ChoiceAnswer | NoulAnswer | ScoreAnswer, Field(discriminator="type")]]
    usage: SystemOneUsage


class ModelCard(BaseModel):
    name: str
    id: str
    object: Literal["model"]
    description: str
    release_date: str = Field(description="The day on which it was loaded.")
    created: int
    owned_by: str
    tasks: dict[str, dict[str, Any]] = Field(description="Each saved task's decision.")


class ModelList(BaseModel):
    object: Literal["list"]
    models: list[ModelCard]
    data: list[ModelCard] = Field(description="The same, for OpenAI's clients.")


# Our own requests. The model checks them, so these only describe them.

DecisionType = Literal["choice", "multi_choice", "yes_no", "verify", "rank", "rate", "estimate"]
Options = list[str] | dict[str, str]


class Decision(BaseModel):
    type: DecisionType
    question: str | None = None
    claim: str | None = None
    options: Options | None = None
    candidates: Options | None = None
    levels: Options | None = None
    low: float | None = None
    high: float | None = None
    unit: str | None = None


class DecisionRequest(BaseModel):
    """For a task that was learned from a table, a row's columns may stand in place of the context."""

    model_config = ConfigDict(extra="allow")
    id: Any = None
    context: Wording | None = None
    decision: Decision | None = None
    task: str | None = None


class Evidence(BaseModel):
    source: str
    text: str
    relevance: float


class DecisionResult(BaseModel):
    id: Any = None
    answer: str | bool | float | list[str] | None
    probabilities: dict[str, float]
    confidence: float | None
    status: Status
    evidence: list[Evidence]
    out_of_scope: bool | None = None
    none_probability: float | None = None
    histogram: list[float] | None = None
    prediction_set: list[str | bool | None] | None = None
    interval: list[float] | list[str] | None = None
    question_tokens_cut: int | None = None
    unread: list[str] | None = Field(None, description="Keys of the request that the model does not read.")


class DecisionFailure(BaseModel):
    id: Any = None
    error: str


# Search.

Glob = Annotated[str, Field(max_length=1024)]


class SearchRequest(Closed):
    index: str | None = Field(None, validation_alias=AliasChoices("index", "model"))
    question: str = Field(validation_alias=AliasChoices("question", "query"), max_length=2**16)
    k: StrictInt = Field(10, ge=1, le=MOST_HITS)
    where: Annotated[dict[str, Any], _at_most(64)] | None = None
    path: Glob | Annotated[list[Glob], _at_most(64)] | None = None
    hybrid: StrictBool | None = None
    keyword_weight: float | None = Field(None, gt=0, lt=1)
    probes: StrictInt | None = Field(None, ge=1, le=2**20)
    by_document: StrictBool = False


@dataclass(frozen=True, kw_only=True)
class Hit(Passage):
    rank: int
    score: float
    weak: Annotated[bool, Field(description="It has little to do with the question.")]


class SearchResponse(BaseModel):
    index: str
    hits: list[Hit]


# Embeddings, as OpenAI's clients ask for them.


def _as_texts(given: object) -> object:
    texts = [given] if isinstance(given, str) else given
    if isinstance(texts, list) and any(isinstance(item, int | list) for item in texts):
        raise ValueError(
            "send texts, since token ids mean something else to each model; "
            "LangChain's OpenAIEmbeddings sends texts if it is given check_embedding_ctx_length=False"
        )
    return texts


class EmbeddingRequest(Closed):
    model: str | None = Field(None, description="A name, which may end in :question or :passage.")
    input: Annotated[
        list[Annotated[str, Field(pattern=r"\S")]],
        Field(min_length=1),
        _at_most(MOST_ROWS),
        BeforeValidator(_as_texts, json_schema_input_type=str | list[str]),
    ]
    input_type: Literal["question", "query", "passage", "document"] | None = Field(
        None, description="Default: passage."
    )
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: StrictInt | None = Field(None, description="It must be the model's own.")
    truncate: StrictBool = Field(False, description="Embed the start of a text that is too long, and do not refuse it.")
    user: str | None = Field(None, description="It is not used.")


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(BaseModel):
    prompt_tokens: int
    total_tokens: int


class EmbeddingResponse(BaseModel):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: EmbeddingUsage


class Cause(BaseModel):
    loc: list[str | int]
    msg: str
    type: str


class Problem(BaseModel):
    detail: list[Cause]
    error: dict[str, str] = Field(description="The same, for OpenAI's clients.")
