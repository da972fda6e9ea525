"""How lines become kinds and findings. Unseen words stand in for the model here, so these are quick."""

import bz2
import gzip
import json
import lzma
import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych import UserError
from triptych.byte_lm import findings
from triptych.byte_lm.findings import count_lines, examine
from triptych.byte_lm.line_reading import lines_of_items
from triptych.byte_lm.logs import tally
from triptych.byte_lm.logs.alarms import is_alarming
from triptych.byte_lm.logs.folding import WORD, fold
from triptych.byte_lm.logs.novelty import Novelty
from triptych.byte_lm.logs.ranking import all_findings

MESSAGES = ["GET /orders/{} answered 200", "job {} was started", "heartbeat number {} sent", "read {} keys"]
PYTHON_TRACE = [
    "ERROR request {} failed",
    "Traceback (most recent call last):",
    '  File "a.py", line {}, in show',
    "KeyError: 'total'",
]
JAVA_TRACE = [
    "ERROR call {} failed",
    "java.io.IOException: gone",
    "\tat a.B.c(B.java:{})",
    "Caused by: a.Broken",
    "\t... 3 more",
]


@pytest.fixture(autouse=True)
def learned(monkeypatch):
    """Each list of kinds that a model has learned, with the kinds that it then scored."""
    calls = []

    def learn(known):
        words, scored = set(WORD.findall(" ".join(known))), []
        calls.append((known, scored))

        def bits(name):
            scored.append(name)
            own = np.full(len(name), 0.1)
            for word in WORD.finditer(name):
                own[word.start() : word.end()] += 8 * (word[0] not in words)
            return own

        return lambda names: list(map(bits, names))

    monkeypatch.setattr(findings, "_learn", learn)
    return calls


def day(month, extra=(), messages=MESSAGES, lines=400):
    """Each item of `extra` is a list of lines, which comes somewhere in one piece."""
    draw = random.Random(month)
    records = [[messages[number % len(messages)]] for number in range(lines)]
    for record in extra:
        records.insert(draw.randrange(lines), record)
    return [
        (f"{month} 11 10:{number // 60 % 60:02}:{number % 60:02} " * (place == 0) + line).format(draw.randrange(10**6))
        for number, record in enumerate(records)
        for place, line in enumerate(record)
    ]


@pytest.fixture
def compared(tmp_path):
    def run(today, normal=None):
        (tmp_path / "today.log").write_text("\n".join(today))
        (tmp_path / "normal.log").write_text("\n".join(normal or day("Jan")))
        return examine(tmp_path / "today.log", normal=tmp_path / "normal.log").findings

    return run


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Mon Jan  5 09:01:02 PST 2026 up", "Tue Feb 17 23:59:59 PDT 2027 up"),
        ("[10/Oct/2026:13:55:36 +0000] up", "[01/Nov/2026:01:02:03 -0700] up"),
        ("2026-01-05T09:01:02.123Z up", "2026-02-17T23:59:59+01:00 up"),
        ("id 123e4567-e89b-12d3-a456-426614174000 up", "id deadbeef-aaaa-4bbb-cccc-ddddeeeeffff up"),
        ("from 10.0.0.1:80 up", "from fe80::1 up"),
        ("to a@example.org up", "to someone.else@example.com up"),
        ("\x1b[32mINFO\x1b[0m up", "INFO   up"),
        ('{"a": 1, "msg": "up"}', '{"msg":"up","a":22}'),
    ],
)
def test_what_is_never_news_folds_away(one, other):
    assert fold(one) == fold(other) != fold(other.replace("up", "down"))


def test_a_word_alarms_only_where_it_reports_a_fault():
    assert all(map(is_alarming, ["write failed", "FATAL: gone", "KeyError: 3", "errors=2"]))
    assert not any(map(is_alarming, ["installing libgpg-error", "ok=3 failed=0", "0 errors", "reading errors.py"]))


def test_a_normal_day_in_another_month_reports_nothing_and_needs_no_model(compared, learned):
    assert compared(day("Feb", lines=900)) == [] and not learned


def test_a_new_kind_is_one_finding_with_its_place_and_its_odd_part(compared):
    today = day("Feb", [["job {} was killed brutally"]] * 3 + [["read {} shiny keys"]])
    first, second = compared(today)
    numbers = [number for number, line in enumerate(today, 1) if "killed" in line]
    assert (first.reason, first.count, first.normal_count) == ("new", 3, 0)
    assert [first.first_line, first.last_line, first.text] == [numbers[0], numbers[-1], today[numbers[0] - 1]]
    assert [own.as_json()["span"]["text"] for own in (first, second)] == ["killed brutally", "shiny"]


@pytest.mark.parametrize("trace", [PYTHON_TRACE, JAVA_TRACE])
def test_a_trace_is_one_finding(compared, trace):
    (finding,) = compared(day("Feb", [trace] * 2))
    assert finding.count == 2 and len(finding.text.splitlines()) == len(trace)


def test_a_flood_a_silence_and_a_rare_status(compared):
    (flood,) = compared(day("Feb", [[MESSAGES[3]]] * 900))
    assert (flood.reason, flood.count, flood.normal_count) == ("surge", 1000, 100)
    (gone,) = compared(day("Feb", messages=MESSAGES[:2] + MESSAGES[3:]))
    assert (gone.reason, gone.count, gone.first_line) == ("stopped", 0, None) and "heartbeat" in gone.text
    (halfway,) = compared(day("Feb") + day("Feb", messages=MESSAGES[:2] + MESSAGES[3:]))
    assert halfway.reason == "stopped" and halfway.last_line < 401
    (status,) = compared(day("Feb", [["GET /orders/{} answered 500"]] * 2))
    assert (status.reason, status.count, status.as_json()["span"]["text"]) == ("value", 2, "500")


def test_names_vary_freely_but_a_new_messages_variants_are_one_finding(compared):
    def visits(*names):
        return [[f"user {name} logged in"] for name in names]

    normal = day("Jan", visits("ann", "bo", "cy", "di", "ed"))
    errors = [[f"error loading program image {path} for the job"] for path in ("/a/b", "/c", "./d")]
    found = compared(day("Feb", visits("flo", "gus", "../etc") + errors), normal)
    assert [(own.count, "../etc" in own.text) for own in found] == [(3, False), (1, True)]


def test_with_no_normal_log_no_line_is_judged_by_a_model_that_learned_it(tmp_path, learned):
    extra = [["job {} crashed badly"], ["GET /orders/{} answered 503"], ["disk {} is on fire"]]
    (tmp_path / "a.log").write_text("\n".join(day("Feb", extra)))
    found = examine(tmp_path / "a.log").findings
    assert sorted(own.reason for own in found) == ["rare", "rare", "value"]
    assert len(learned) == 2 and all(scored and set(known).isdisjoint(scored) for known, scored in learned)


def test_a_log_that_always_brings_new_kinds_gets_a_higher_bar(compared):
    def chatter(seed):
        draw = random.Random(seed)
        return [
            [" ".join("".join(draw.choices("ghijklmnop", k=5)) for _ in range(draw.randint(2, 6)))] for _ in range(80)
        ]

    assert len(compared(day("Feb", chatter(1)))) > 60
    found = compared(day("Feb", [*chatter(1), ["the write failed"]]), day("Jan", chatter(2)))
    assert len(found) < 15 and "failed" in found[0].text


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.gz", lambda text: gzip.compress(text.encode())),
        ("a.xz", lambda text: lzma.compress(text.encode())),
        ("a.bz2", lambda text: bz2.compress(text.encode())),
        ("a.log", lambda text: text.replace("\n", "\r").encode()),
        ("a.log", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.log", lambda text: text.encode("utf-16")),
    ],
)
def test_a_log_as_people_save_it_gives_the_same_findings(compared, tmp_path, name, saved):
    today = day("Feb", [["jöb {} failed"]])
    expected = compared(today)
    (tmp_path / name).write_bytes(saved("\n".join(today)))
    assert expected and examine(tmp_path / name, normal=tmp_path / "normal.log").findings == expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("one line\ntwo".encode("utf-16-le"), "UTF-16"),
        ("one line\ntwo".encode("utf-16-be"), "UTF-16"),
        (lzma.compress(b"a"), ".xz"),
        (bz2.compress(b"a"), ".bz2"),
    ],
)
def test_what_would_be_garbage_is_refused(cli, tmp_path, content, cause):
    (tmp_path / "a.log").write_bytes(content)
    status, _, error = cli("logs", tmp_path / "a.log")
    assert status == 2 and cause in error


def test_the_command_its_status_and_its_page(cli, tmp_path):
    (folder := tmp_path / "logs").mkdir()
    (folder / "1.log").write_text("\n".join(day("Jan")))
    (folder / "2.log").write_text("\n".join(day("Mar")))
    (today := folder / "3.log").write_text("\n".join(day("Feb", [["<script>$x\x07 failed"]])))
    assert cli("logs", folder / "1.log", "--normal", folder / "2.log")[:2] == (0, "")

    status, printed, _ = cli("logs", today, "--normal", folder, "--json", "--all", "--html", tmp_path / "a.html")
    odd, *usual = map(json.loads, printed.splitlines())
    assert status == 1 and odd["oddness"] > 1 and [own["normal_count"] for own in usual] == [200] * 4
    page = (tmp_path / "a.html").read_text()
    assert "&lt;" in page and "<script>" not in page and "\x07" not in page + cli("logs", today, "--normal", folder)[1]
    assert "--overwrite" in cli("logs", today, "--normal", folder, "--html", tmp_path / "a.html")[2]
    assert "would replace" in cli("logs", today, "--normal", folder, "--html", folder / "1.log", "--overwrite")[2]


@pytest.mark.slow
def test_memory_follows_the_kinds_and_those_have_a_limit(tmp_path, monkeypatch):
    def peak(lines):
        (tmp_path / "a.log").write_text("\n".join(day("Jan", lines=lines)))
        tracemalloc.start()
        count_lines([tmp_path / "a.log"])
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(16_000) < 1.2 * peak(4000)
    monkeypatch.setattr(tally, "MOST_KINDS", 3)
    with pytest.raises(UserError, match="more than 3 kinds"):
        count_lines([tmp_path / "a.log"])


PIECES = [
    "a",
    "b c",
    " ",
    "  ",
    "\t",
    "1",
    "10:00:00 ",
    "error",
    '{"a":',
    "}",
    "∗",
    "\x1b[0m",
    "é",
    "Caused by: ",
    PYTHON_TRACE[1],
]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), max_size=30))
def test_any_lines_are_counted_once_and_can_be_reported(lines):
    log = tally.Tally()
    for group in lines_of_items(lines):
        log.add(group)
    log.end_record()
    log.join_variants()
    assert sum(kind.seen.count for kind in log.kinds.values()) == sum(bool(fold(line)) for line in lines)
    for finding in all_findings(log, {name: Novelty(2, 0, len(name)) for name in log.kinds}):
        assert 0 <= finding.span[0] <= finding.span[1] <= len(finding.text)
