"""The HTTP routes. Each turns a body into rows for a served folder, and their results into an answer."""

import base64
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import SkipValidation
from starlette.exceptions import HTTPException
from starlette.responses import PlainTextResponse, Response

from triptych.errors import UserError
from triptych.retrieval.index.encoders import Side
from triptych.server import schemas
from triptych.server.metrics import Metrics
from triptych.server.refusals import MOST_ROWS, Refusal, json_response, only_text
from triptych.server.served import Served, choose
from triptych.server.systemone import Asked
from triptych.server.work import Decided, Deciding, Embedding, OwnRequest, Searching, TextRow, own_answer, questions_in

SIDES: dict[str, Side] = {"question": "question", "query": "question", "passage": "passage", "document": "passage"}

Probe = dict[Literal["status"], Literal["ok", "loading"]]
OneRequest = str | schemas.DecisionRequest
router = APIRouter(responses={"4XX": {"model": schemas.Problem, "description": "The request was refused."}})


def _or_refuse(result: Any, *where: str | int) -> Any:
    if isinstance(result, UserError):
        raise Refusal(422, str(result), ["body", *where])
    return result


@router.post("/v1/systemone", response_model=schemas.SystemOneResponse)
async def system_one(body: schemas.SystemOneRequest, request: Request) -> Response:
    """Answers named questions about one state."""
    if body.assets:
        raise only_text()
    model = choose(request.app.state.served, Deciding, body.model)
    asked = [Asked(body.state, name, question) for name, question in body.questions.items()]
    rows = [item for item in asked if not item.has_one_answer]
    results = await model.results(rows, request.scope["body_bytes"] * len(rows))  # each question reads the whole state
    decided: dict[str, Decided] = {row.name: _or_refuse(own, "questions", row.name) for row, own in zip(rows, results)}
    answers = {item.name: item.answer(decided.get(item.name)) for item in asked}
    usage = {"input_tokens": sum(own.tokens for own in decided.values()), "output_tokens": 0}
    return json_response({"model": model.name, "answers": answers, "usage": usage})


@router.get("/v1/models", response_model=schemas.ModelList)
async def models(request: Request) -> Response:
    """Lists what is served."""
    cards = []
    for item in request.app.state.served:
        tasks = item.loaded.decider.tasks if isinstance(item.loaded, Deciding) else {}
        day = datetime.fromtimestamp(item.loaded_at, UTC).date().isoformat()
        cards.append(
            {"name": item.name, "id": item.name, "object": "model", "description": item.kind.noun}
            | {"owned_by": "triptych", "release_date": day, "created": int(item.loaded_at)}
            | {"tasks": {name: task["decision"] for name, task in tasks.items()}}
        )
    return json_response({"object": "list", "models": cards, "data": cards})


@router.post(
    "/v1/decide", response_model=schemas.DecisionResult | list[schemas.DecisionResult | schemas.DecisionFailure]
)
async def decide(
    body: Annotated[SkipValidation[OneRequest | list[OneRequest]], Body()],
    request: Request,
    model: str | None = None,
    task: Annotated[str | None, Query(description="The task of requests that name none.")] = None,
    evidence: Annotated[int, Query(ge=0, description="How many parts of the context to report.")] = 5,
) -> Response:
    """Answers one request, or a list. In a list, a bad request gets an error in its place, and the others go on."""
    given: list[object] = list(body) if isinstance(body, list) else [body]
    if len(given) > MOST_ROWS:
        raise Refusal(422, f"{len(given):,} requests are more than the limit of {MOST_ROWS:,}", ["body"])
    chosen = choose(request.app.state.served, Deciding, model)
    size = request.scope["body_bytes"] * max(map(questions_in, given), default=1)
    results = await chosen.results([OwnRequest(item, task, evidence) for item in given], size)
    # Other routes name the model in the body. Here that key may be a table's column, so it cannot be taken for a name.
    for number, (item, result) in enumerate(zip(given, results)):
        named = item["model"] if isinstance(item, Mapping) and "model" in item else chosen.name
        if isinstance(result, Decided) and "model" in result.unread and named != chosen.name:
            results[number] = UserError("name the model in the address, as in /v1/decide?model=NAME")
    answers = [own_answer(item, result) for item, result in zip(given, results)]
    if isinstance(body, list):
        return json_response(answers)
    _or_refuse(results[0])
    return json_response(answers[0])


@router.post("/v1/search", response_model=schemas.SearchResponse)
async def search(body: schemas.SearchRequest, request: Request) -> Response:
    """Finds an index's best passages for a question."""
    index = choose(request.app.state.served, Searching, body.index)
    (hits,) = await index.results([body], request.scope["body_bytes"])
    return json_response({"index": index.name, "hits": _or_refuse(hits)})


@router.post("/v1/embeddings", response_model=schemas.EmbeddingResponse)
async def embeddings(body: schemas.EmbeddingRequest, request: Request) -> Response:
    """Gives each text's vector, as a passage or as a question."""
    name, _, ending = (body.model or "").rpartition(":")
    sides = {SIDES[named] for named in (name and ending, body.input_type) if named in SIDES}
    if len(sides) > 1:
        raise Refusal(422, "the model's name and input_type name different sides", ["body", "input_type"])
    model = choose(request.app.state.served, Embedding, name if name and ending in SIDES else body.model)
    side = sides.pop() if sides else "passage"
    rows = [TextRow(text, side, body.truncate) for text in body.input]
    results = await model.results(rows, request.scope["body_bytes"])
    data = []
    for number, result in enumerate(results):
        vector = _or_refuse(result, "input", number).vector.astype("<f4")
        if body.dimensions not in (None, len(vector)):
            raise Refusal(422, f"this model's vectors have {len(vector)} dimensions", ["body", "dimensions"])
        written = base64.b64encode(vector.tobytes()).decode() if body.encoding_format == "base64" else vector.tolist()
        data.append({"object": "embedding", "index": number, "embedding": written})
    tokens = sum(result.tokens for result in results)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "model": model.name, "data": data, "usage": usage})


@router.api_route("/healthz", methods=["HEAD"], include_in_schema=False)
@router.get("/healthz", response_model=Probe)
async def health() -> Response:
    """Succeeds while the process is alive."""
    return json_response({"status": "ok"})


@router.api_route("/readyz", methods=["HEAD"], include_in_schema=False)
@router.get("/readyz", response_model=Probe, responses={503: {"model": Probe}})
async def readiness(request: Request) -> Response:
    """Succeeds once every folder is loaded."""
    is_ready = all(item.loaded for item in request.app.state.served)
    return json_response({"status": "ok" if is_ready else "loading"}, 200 if is_ready else 503)


@router.get("/metrics", response_class=PlainTextResponse)
def metrics_page(request: Request) -> Response:
    """Counts, times and drift, in Prometheus' format."""
    return Response(generate_latest(request.app.state.metrics.registry), media_type=CONTENT_TYPE_LATEST)


async def _refuse(_: Request, error: Exception) -> Response:
    """Gives every refusal one form. FastAPI's own would also send the whole input back."""
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        message = "this must not be blank" if first["type"] == "string_pattern_mismatch" else first["msg"]
        error = Refusal(422, message.removeprefix("Value error, "), first["loc"])
    elif isinstance(error, HTTPException):
        error = Refusal(error.status_code, f"{error.detail}; /openapi.json lists the routes", headers=error.headers)
    assert isinstance(error, Refusal)
    return error.response()


def build_app(served: Sequence[Served], metrics: Metrics) -> FastAPI:
    # FastAPI's pages of documentation would load scripts from another site.
    app = FastAPI(title="Triptych", version="1", docs_url=None, redoc_url=None, redirect_slashes=False)
    app.state.served, app.state.metrics = served, metrics
    app.include_router(router)
    for kind in (Refusal, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, _refuse)
    metrics.routes = {*app.openapi()["paths"], "/openapi.json"}
    return app
