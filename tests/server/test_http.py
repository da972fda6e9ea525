"""A real server, called by the real clients, gives what the Python calls give."""

import gzip
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import typesafe_sdk as typesafe
from prometheus_client.parser import text_string_to_metric_families
from typesafe_sdk import Choice, Noul, Score

from triptych.decisions.serving import load_pipeline
from triptych.hub import checkpoints
from triptych.mimir.pipeline_answers import Result
from triptych.retrieval.kind import DPR
from triptych.retrieval.searching import Index
from triptych.server.schemas import DecisionResult

pytestmark = pytest.mark.slow

TEAMS = dict.fromkeys(["sales", "billing", "lost_card"])
DECISIONS = [
    {"type": "choice", "question": "Which?", "options": {"a": "one", "b": "two", "c": "three"}},
    {"type": "multi_choice", "question": "Which?", "options": ["a", "b"]},
    {"type": "yes_no", "question": "Is it?"},
    {"type": "verify", "claim": "It is."},
    {"type": "rank", "question": "Which first?", "candidates": ["a", "b", "c"]},
    {"type": "rate", "question": "How good?", "levels": ["bad", "fair", "good"]},
    {"type": "estimate", "question": "How many?", "low": 0, "high": 9},
]


@pytest.fixture(scope="module")
def pipeline(folders):
    return load_pipeline(folders["router"])


@pytest.fixture
def decisions(server, monkeypatch):
    monkeypatch.setenv("TYPESAFE_BASE_URL", server.url)
    monkeypatch.setenv("TYPESAFE_API_KEY", "unused")
    with typesafe.TypeSafeClient() as client:
        yield client


@pytest.fixture
def embed(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused") as client:
        yield client.embeddings.create


def rounded(value):
    return json.loads(json.dumps(value), parse_float=lambda text: pytest.approx(float(text), abs=1e-4))


def samples(server, name):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {tuple(s.labels.values()): s.value for family in families for s in family.samples if s.name == name}


def test_a_decision_client_gets_the_pipelines_answers(decisions, pipeline):
    questions = {
        "which": Choice(instructions="Which?", criteria=DECISIONS[0]["options"]),
        "is": Noul(instructions="Is it?"),
        "good": Score(instructions="How good?", criteria=["bad", "fair", "good"]),
    }
    answers = decisions.system_one(state="xxx 1", questions=questions).answers
    which, holds, good = (pipeline({"context": "xxx 1", "decision": DECISIONS[n]})["probabilities"] for n in (0, 2, 5))
    assert answers["which"].probabilities == rounded({name: own / sum(which.values()) for name, own in which.items()})
    assert answers["which"].choice == max(which, key=which.get)
    assert answers["is"].noul == pytest.approx(holds["yes"] / sum(holds.values()), abs=1e-4)
    assert answers["good"].score == pytest.approx(good["fair"] + 2 * good["good"], abs=1e-4)
    assert [model.name for model in decisions.models.list().models] == ["router", "retriever", "notes"]


@pytest.mark.parametrize("state", ["ooo 9000", {"Text": "ooo 9000"}])
def test_a_question_that_equals_a_saved_task_gets_its_status(decisions, pipeline, state):
    asked = {"any": Choice(criteria=TEAMS), "other": Choice(instructions="Who must not see it?", criteria=TEAMS)}
    answers = decisions.system_one(state=state, questions=asked).raw_http_response.json()["answers"]
    own = pipeline("ooo 9000")
    assert own["status"] != "uncalibrated"
    assert [answers["any"][key] for key in ("task", "choice", "status")] == ["team", own["answer"], own["status"]]
    assert answers["any"]["confidence"] == pytest.approx(own["confidence"], abs=1e-4)
    assert (answers["other"]["task"], answers["other"]["status"]) == (None, "uncalibrated")


def test_wording_may_be_absent_or_an_object_and_a_question_may_have_one_or_two_answers(decisions):
    questions = {
        "is_urgent": Noul(criteria={"true": "It cannot wait."}),
        "spam": Noul(instructions={"ask": "Spam?"}, criteria={"true": {"has": ["links", 3]}, "false": "It is not."}),
        "alike": Choice(instructions=["Which", "one?"], criteria={"a": {"is": "x"}, "b": {"is": "x"}, "c": None}),
        "only": Choice(criteria={"a": None}),
        "flat": Score(criteria=["all"]),
        "two": Score(criteria=[{"is": "low"}, "high"]),
    }
    answers = decisions.system_one(state={"user": {"said": "hi " * 600, "age": 3}}, questions=questions).answers
    assert list(answers) == list(questions) and (answers["only"].choice, answers["flat"].score) == ("a", 0)
    assert answers["two"].score == pytest.approx(answers["two"].probabilities[1])
    assert sum(answers["alike"].probabilities.values()) == pytest.approx(1)


def test_images_are_refused(server):
    sent = [
        {"json": {"state": "a", "questions": {"q": {"type": "box"}}}},
        {"json": {"state": "a", "questions": {"q": {"type": "noul"}}, "assets": [{"type": "image"}]}},
        {"files": {"image": b"\x89PNG" * 2**20}},
    ]
    for response in (server.http.post("/v1/systemone", **body) for body in sent):
        assert response.status_code == 422 and "image" in response.json()["detail"][0]["msg"]


def test_all_seven_types_and_a_bad_row_in_one_list(server, pipeline):
    requests = [{"id": n, "context": ["xxx", "ooo"], "decision": decision} for n, decision in enumerate(DECISIONS)]
    bad, *answers = server.http.post("/v1/decide?evidence=1", json=[{"id": "x", "context": 3.5}, *requests]).json()
    assert bad.keys() == {"id", "error"}
    assert answers == rounded([{"id": n} | own for n, own in enumerate(pipeline(requests, max_evidence=1))])
    assert server.http.post("/v1/decide", json="xxx 1").json() == rounded(pipeline("xxx 1"))
    assert server.http.post("/v1/decide", json={"text": "xxx", "tsak": 1}).json()["unread"] == ["tsak"]
    assert server.http.post("/v1/decide", json=[]).json() == []


def test_requests_at_once_share_batches_and_get_their_own_answers(server, pipeline):
    texts = [f"{word} {number}" if number % 7 else "" for number in range(40) for word in ("xxx", "ooo", "###")]
    before = samples(server, "triptych_batches_total")["router",]
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda text: server.http.post("/v1/decide", json=text), texts))
    assert [response.status_code for response in responses] == [200 if text else 422 for text in texts]
    assert [own.json() for own in responses if own.is_success] == rounded(pipeline(list(filter(None, texts))))
    assert samples(server, "triptych_batches_total")["router",] - before < len(texts)


def test_search_is_the_indexs_own(server, folders):
    with Index(folders["notes"]) as index:
        for settings in ({"k": 3}, {"where": {"even": True}}, {"hybrid": False}):
            hits = server.http.post("/v1/search", json={"question": "brick", **settings}).json()["hits"]
            expected = [[hit.passage.id, hit.score] for hit in index.search("brick", **settings)]
            assert hits and [[hit["id"], hit["score"]] for hit in hits] == rounded(expected)


def test_embeddings_of_either_side(embed, folders):
    model, tokenizer, _ = checkpoints.load(DPR, folders["retriever"])
    texts = ["apple pie", "a brick"]
    passages, questions = model.encode_passages(texts, tokenizer), model.encode_questions(texts, tokenizer)
    assert not np.allclose(passages, questions)
    for expected, asked in [
        (passages, {"model": "retriever"}),  # the client asks for base64
        (passages, {"model": "retriever:passage", "encoding_format": "float"}),
        (questions, {"model": "retriever:question"}),
        (questions, {"model": "retriever", "extra_body": {"input_type": "query"}}),
    ]:
        np.testing.assert_allclose([item.embedding for item in embed(input=texts, **asked).data], expected, atol=1e-5)
    with pytest.raises(openai.UnprocessableEntityError, match=r"input\.1: a passage may have"):
        embed(model="retriever", input=["a", "word " * 9000])
    assert embed(model="retriever", input="word " * 9000, extra_body={"truncate": True}).usage.total_tokens < 9000


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("decide", b"{", 422, "not JSON"),
        ("decide", b"", 422, "not JSON"),
        ("decide", b'"\xff"', 422, "not JSON"),
        ("decide", b'{"context": NaN}', 422, "not JSON"),
        ("decide", b'"\\ud800"', 422, "not JSON"),
        ("decide", b"[" * 5000, 422, "not JSON"),
        ("decide", 7, 422, "a text or an object"),
        ("decide", None, 422, "a text or an object"),
        ("decide", b" " * (2**21 + 1), 413, "2,097,152 bytes"),
        ("decide", ["a"] * 1025, 422, "limit of 1,024"),
        ("decide", {"context": "a", "decision": DECISIONS[0] | {"options": ["a"] * 4097}}, 422, "limit of 4,096"),
        ("decide", {"context": "a", "decision": {"type": ["choice"]}}, 422, "type"),
        ("decide", {"context": "a", "model": "/etc"}, 422, "model=NAME"),
        ("decide", "word " * 40_000, 422, "max_context_tokens"),
        ("decide?task=other", "a", 422, "it has team"),
        ("decide?model=../router", "a", 404, "it has router"),
        ("decide?model=notes", "a", 404, "no decision model"),
        ("systemone", {"state": "a", "questions": {}}, 422, "at least 1"),
        ("systemone", {"state": "a", "questions": dict.fromkeys(range(1025))}, 422, "limit of 1,024"),
        ("systemone", {"state": "a", "questions": {"q": {"type": "noul"}}, "model": "org/repo"}, 404, "it has router"),
        ("search", {"question": "a", "wehre": {}}, 422, "wehre"),
        ("search", {"question": "a", "where": {"colour": "red"}}, 422, "colour"),
        ("search", {"question": "word " * 8000}, 422, "512 tokens"),
        ("search", {"question": "a", "k": 1001}, 422, "1000"),
        ("embeddings", {"input": [[1, 2]]}, 422, "check_embedding_ctx_length=False"),
        ("embeddings", {"input": " "}, 422, "blank"),
        ("embeddings", {"input": "a", "dimensions": 3}, 422, "dimensions"),
        ("other", {}, 404, "openapi.json"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 30 else "",
)
def test_a_bad_request_is_told_why(server, route, body, status, cause):
    response = server.http.post(f"/v1/{route}", content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status and cause in response.json()["error"]["message"]


def test_a_body_may_be_packed_but_not_past_the_limit(server):
    def post(body):
        return server.http.post("/v1/decide", content=gzip.compress(body), headers={"Content-Encoding": "gzip"})

    assert post(b'\xef\xbb\xbf"xxx"').json()["answer"] == "billing"
    assert post(b" " * 10**8).status_code == 413
    assert server.http.post("/v1/decide", content=iter([b" " * 2**20] * 3)).status_code == 413


def test_a_large_body_is_refused_before_it_is_sent(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=10) as connection:
        connection.sendall(b"POST /v1/decide HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9999999999\r\n\r\n")
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "example.com"}, 403),
        ({"Host": "127.0.0.1.example.com"}, 403),
        ({"Origin": "http://example.com"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:1", "Origin": "http://[::1]:3000"}, 200),
    ],
)
def test_loopback_is_for_this_machine(server, headers, status):
    assert server.http.post("/v1/decide", json="xxx", headers=headers).status_code == status


def test_metrics_show_drift_and_nothing_shows_a_users_text(server):
    for _ in range(2):
        server.http.post("/v1/decide", json=[f"xxx {number}" for number in range(500)])
    now, usual = samples(server, "triptych_task_share"), samples(server, "triptych_task_calibration_share")
    assert now.keys() == usual.keys() and len(now) == 5
    (billing,) = (labels for labels in now if "billing" in labels)
    assert now[billing] == 1 and 0.2 < usual[billing] < 0.5
    assert samples(server, "triptych_task_drifting") == {("router", "team"): 1}

    secret = {"context": "SECRET", "SECRET": 1, "decision": DECISIONS[0] | {"options": ["SECRET", "b"]}}
    for route in ("decide", "decide?task=SECRET", "search", "SECRET"):
        server.http.post(f"/v1/{route}", json=secret)
    assert "SECRET" not in server.http.get("/metrics").text + server.log.read_text()


def test_the_description_is_typed(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    posts = [path["post"] for path in paths.values() if "post" in path]
    assert len(posts) == 4 and {"/healthz", "/readyz", "/metrics", "/v1/models"} <= paths.keys()
    for post in posts:
        assert all(re.search(r"\$ref", json.dumps(part)) for part in (post["requestBody"], post["responses"]["200"]))
    assert DecisionResult.model_fields.keys() == {"id", "unread", *Result.__annotations__}
