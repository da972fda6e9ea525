"""`triptych logs`: how lines become kinds, findings and incidents."""

import bz2
import gzip
import json
import lzma
import random
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import edit_json

from triptych import UserError
from triptych.byte_lm.findings import count_lines, examine, watch
from triptych.logs import folding, tally
from triptych.logs.alarms import serious_words
from triptych.logs.changes import count_findings
from triptych.logs.folding import fold
from triptych.logs.novelty import Judge, new_findings
from triptych.logs.values import value_findings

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
def report_on(tmp_path):
    def run(today, normal=()):
        (tmp_path / "today.log").write_text("\n".join(today), newline="")
        (tmp_path / "normal.log").write_text("\n".join(normal), newline="")
        return examine(tmp_path / "today.log", normal=tmp_path / "normal.log" if normal else ())

    return run


@pytest.fixture
def compared(report_on):
    return lambda today, normal=None: report_on(today, normal or day("Jan")).findings


def marked(finding):
    return finding.text[slice(*finding.span)]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("Mon Jan  5 09:01:02 PST 2026 up", "Tue Feb 17 23:59:59 PDT 2027 up"),
        ("[10/Oct/2026:13:55:36 +0000] up", "[01/Nov/2026:01:02:03 -0700] up"),
        ("2026-01-05T09:01:02.123Z up", "2026-02-17T23:59:59+01:00 up"),
        ("juil. 31 09:01:02 host up", "août  1 23:59:59 host up"),
        ("[Mi, 30 Sep 2026 09:01:02] up", "[Do, 01 Okt 2026 09:01:02] up"),
        ("31-juil.-2026 09:01:02.123 up", "01-août-2026 09:01:02.123 up"),
        ("7月 31 09:01:02 up", "10月  1 09:01:02 up"),
        ("on Wednesday, January 5 up", "on Saturday, FEB 12 up"),
        ("id 123e4567-e89b-12d3-a456-426614174000 up", "id deadbeef-aaaa-4bbb-cccc-ddddeeeeffff up"),
        ("from 10.0.0.1:80 up", "from fe80::1 up"),
        ("to a@example.org up", "to someone.else@example.com up"),
        ('{"a": 1, "msg": "up"}', '{"msg":"up","a":22}'),
    ],
)
def test_what_is_never_news_folds_away(one, other):
    assert fold(one) == fold(other) != fold(other.replace("up", "down"))


def test_a_word_alarms_only_where_it_reports_a_fault():
    assert all(
        map(
            serious_words,
            ["write failed", "FATAL: gone", "KeyError: 3", "errors=2", "E0901 10:00:00 gone", "exit code 2"],
        )
    )
    assert not any(map(serious_words, ["installing libgpg-error", "ok=3 failed=0", "0 errors", "reading errors.py"]))


def test_a_normal_day_in_another_month_reports_nothing(compared):
    assert compared(day("Feb", lines=900)) == []


def test_a_new_kind_is_one_finding_with_its_place_and_its_odd_part(compared):
    today = day("Feb", [["job {} was killed brutally"]] * 3 + [["read {} shiny keys"]])
    first, second = compared(today)
    numbers = [number for number, line in enumerate(today, 1) if "killed" in line]
    assert (first.reason, first.count, first.normal_count) == ("new", 3, 0)
    assert [first.first_line, first.last_line, first.text] == [numbers[0], numbers[-1], today[numbers[0] - 1]]
    assert [marked(first), marked(second)] == ["killed brutally", "shiny"]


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


def test_a_place_that_has_held_a_few_states_takes_no_other(compared, report_on):
    states = [[f"backup state is {word}"] for word in ("idle", "queued", "running", "done", "checked")] * 12
    assert compared(day("Feb", states), day("Jan", states)) == []
    today = day("Feb", [*states, ["backup state is stuck"]])
    assert [marked(own) for own in compared(today, day("Jan", states))] == ["stuck"]
    remarks = [[remark] for remark in ("somebody rebuilt everything", "certificates rotated", "scheduler overhauled")]
    assert [marked(own) for own in compared(today, day("Jan", states + remarks))] == ["stuck"]
    assert [marked(own) for own in report_on(today).findings] == ["stuck"]


def from_pods(*names, form="[pod/agent-{}/main] {}"):
    return [form.format(names[number // 4 % len(names)], line) for number, line in enumerate(day("Jan"))]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x2k9p 4mzq8", "qwzrt 8hv2n"),
        ("qwzrt 8hv2n", "x2k9p 4mzq8"),
        ("qwzrt bcdfg", "hjklm npqrs"),
        ("qwzrt", "x2k9p"),
    ],
)
@pytest.mark.parametrize("form", ["[pod/agent-{}/main] {}", "{1} in /tmp/{0}/work"])
def test_a_generated_name_without_a_digit_is_no_news(compared, before, after, form):
    normal, today = from_pods(*before.split(), form=form), from_pods(*after.split(), form=form)
    assert compared(today, normal) == []
    (finding,) = compared([*today, today[1].replace("was started", "has crashed")], normal)
    assert "crashed" in finding.text


def test_a_new_head_is_news_if_the_old_one_goes_on_or_if_it_is_a_plain_word(compared):
    assert compared(from_pods("alpha", "replayed", form="{} {}"), from_pods("alpha", form="{} {}"))
    started, stopped = (
        [f"init: {verb} the {unit} service" for unit in ("mail", "web", "print")] for verb in ("Up", "Down")
    )
    assert [marked(own) for own in compared(started + day("Jan") + stopped, started + day("Jan"))] == ["Down"]


@pytest.mark.parametrize(
    "form", ["{}0901 10:00:00.1 1 loop.go:8] {}", "[rank0]:{}20260901 10:00:00 {}", "{}2026-09-01T10:00:00 {}"]
)
def test_a_severity_that_is_joined_to_the_date_is_read(compared, form):
    normal = [form.format("I", f"queue depth is {number}") for number in range(50)]
    (finding,) = compared([*normal, form.format("E", "queue depth is 7")], normal)
    assert finding.first_line == 51


def test_an_error_after_a_progress_bars_redraws_is_seen(compared):
    def bar(steps):
        return "".join(f"\rtrain {step}%|{'#' * (step // 10):20}|" for step in range(steps))

    (finding,) = compared([bar(200), f"{bar(150)}the loss is not finite", bar(60)], [bar(200)] * 3)
    assert finding.first_line == 2 and finding.text.endswith("not finite") and "\r" not in finding.text


def test_news_at_the_end_of_a_long_line_is_read_and_shown(cli, report_on, tmp_path, monkeypatch):
    draw = random.Random(0)
    vocabulary = ["".join(draw.choices("ghijklmn", k=9)) for _ in range(3000)]

    def logged(seed, level="info", end=""):
        return json.dumps({"level": level, "body": " ".join(random.Random(seed).choices(vocabulary, k=800)) + end})

    normal, calm = [logged(seed) for seed in range(6)], [logged(seed) for seed in range(6, 9)]
    assert not report_on(calm, normal).findings
    for line, cause in [(logged(9, "fatal"), "fatal"), (logged(9, "high", " connection refused"), "refused")]:
        assert [own.first_line for own in report_on([*calm, line], normal).findings] == [4]
        assert cause in cli("logs", tmp_path / "today.log", "--normal", tmp_path / "normal.log")[1]
    vocabulary[30:] = []  # now no word of a body is new, and still no line is like another
    assert [
        own.first_line for own in report_on([logged(7), logged(8, "fatal")], [*map(logged, range(6))]).findings
    ] == [2]
    monkeypatch.setattr(folding, "PIECE_BYTES", 4)
    assert list(folding.split_lines([b"a\nbc d", b"e f", b"g\nh"])) == [
        (1, ["a"]),
        (2, ["bc de "]),
        (2, ["fg"]),
        (3, ["h"]),
    ]


@pytest.mark.parametrize(
    ("form", "is_failure"),
    [
        ("Tests run: 50, Failures: {}, Skipped: 1", True),
        ("the job ended with exit code {}", True),
        ("test result: 50 passed; {} failed", True),
        ('{{"numErrors": {}, "msg": "done"}}', True),
        ("web : ok=3 changed=1 failed={}", True),
        ("    {} Error(s)", True),
        ("| failed | {} |", True),
        ("the command returned {}", True),
        ("the query returned {} rows", False),
        ("web : ok=3 changed={} failed=0", False),
        ("Failures: 0, Skipped: {}", False),
    ],
)
def test_a_summary_that_occurs_once_is_read(compared, form, is_failure):
    found = compared(["starting", form.format(12)], ["starting", form.format(0)])
    assert [(own.reason, marked(own)) for own in found] == [("value", "12")] * is_failure


def test_a_count_of_failures_that_was_not_zero_must_grow_far(compared):
    assert [bool(compared([f"Failures: {count}"], ["Failures: 2"])) for count in (9, 120)] == [False, True]


def test_durations_in_other_units_are_compared(compared):
    normal, today = ([f"GET /a took {400 + n % 9}.5{unit}" for n in range(60)] for unit in ("µs", "ms"))
    assert [own.reason for own in compared(today, normal)] == ["value"] and not compared(normal, today)


def test_a_calm_line_beside_an_error_ranks_above_the_same_elsewhere(report_on):
    today = day("Feb")
    today[300:300] = [f"Feb 11 10:05:00 {line}" for line in ("ERROR cannot reach the database", "wanted 3")]
    today.insert(50, "Feb 11 10:00:50 waited 3")
    assert [own.text.split()[3] for own in report_on(today, day("Jan")).kinds[:3]] == ["ERROR", "wanted", "waited"]


def test_a_run_that_lacks_its_end_is_unfinished_but_a_service_is_not(report_on):
    run = ["building the site", *day("Jan"), "uploaded 12 pages"]
    for today, normal in [(run[:200], run), (run[:-1], run), (run[1:200], run[1:]), ([], run), (["", " "], ())]:
        assert [own.reason for own in report_on(today, normal).findings] == ["unfinished"]
    assert "unfinished" not in [own.reason for own in report_on([*run[:-1], "uploaded 12 small pages"], run).kinds]
    chatter = [[f"visitor asked about {word} {word}"] for word in "abcdefghij"]
    assert not report_on(day("Feb"), [*day("Jan", chatter), "Jan 11 11:00:00 a rare remark"]).findings


def requests(seed, failing=(), slow="", form='10.0.0.1 [02/Jan/2027:06:11:01] "GET {} HTTP/1.1" {} {} "{}" {:.3f}'):
    draw, lines = random.Random(seed), []
    for number in range(1000):
        route, agent = (
            draw.choice(["/", "/a", "/b", "/c", "/d", "/search"]),
            draw.choice(["curl/8.5", "Mozilla/5.0 (X11)"]),
        )
        status, size = (500, 21) if number in failing else (200, 512)
        lines.append(form.format(route, status, size, agent, draw.uniform(0.02, 0.04) + 2 * (route == slow)))
    return lines


@pytest.mark.parametrize(
    "form", [{}, {"form": '{{"uri":"{}","status":{},"bytes":{},"agent":"{}","request_time":"{:.3f}"}}'}]
)
def test_an_outage_and_a_slow_route_are_one_incident_each_and_a_stray_500_is_none(report_on, form):
    normal, outage = requests(0, **form), requests(1, range(400, 1000, 3), **form)
    assert not report_on(requests(1, [500], **form), normal).findings
    for usual in (normal, ()):
        (incident,) = report_on(outage, usual).incidents
        assert (marked(incident.lead), incident.lead.count, incident.lead.first_line) == ("500", 200, 401)
    assert not report_on(outage, requests(0, range(0, 1000, 6), **form)).findings
    (incident,) = report_on(requests(1, slow="/search", **form), normal).incidents
    assert "/search" in incident.lead.text and marked(incident.lead).startswith("2.0")


@pytest.mark.parametrize(("form", "scale"), [("request {} served", 1), ("up for {}.5 s", 1), ("worker [{}] polled", 0)])
def test_counters_and_process_numbers_may_grow(compared, form, scale):
    normal, today = ([form.format(start + scale * n + n % 3) for n in range(300)] for start in (40, 90_000))
    assert compared(today, normal) == []


def test_with_no_normal_log_rare_kinds_and_frequent_errors_are_found(report_on):
    found = report_on(day("Feb", [["disk {} is on fire"], *[["ERROR job {} was lost"]] * 147])).findings
    assert [(own.reason, own.count) for own in found] == [("rare", 147), ("rare", 1)]


def test_findings_that_begin_together_are_one_incident_led_by_the_cause(report_on):
    today = day("Feb")
    block = ["ERROR cannot reach the database", "ERROR see the manual for further explanations"]
    today[300:300] = [f"Feb 11 10:05:00 {line}" for line in [*block, *["read 5 keys"] * 500]]
    today.insert(50, "Feb 11 10:00:50 a visitor waved")
    first, second = report_on(today, day("Jan")).incidents
    assert first.lead.text.endswith("database") and sorted(own.reason for own in first.others) == ["new", "surge"]
    assert first.time == "Feb 11 10:05:00" and not second.others
    assert first.lead.context == tuple((number, today[number - 1]) for number in (300, 301, 303, 304))
    assert [own["reason"] for own in first.as_json()["findings"]] == [own.reason for own in first.others]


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
        ("a.log", lambda text: text.replace("job", "\x1b[32mjob\x1b[0m").encode()),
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
    assert (
        status == 1
        and odd["oddness"] > 1
        and odd["findings"] == []
        and [own["normal_count"] for own in usual] == [200] * 4
    )
    page = (tmp_path / "a.html").read_text()
    assert "&lt;" in page and "<script>" not in page and "\x07" not in page + cli("logs", today, "--normal", folder)[1]
    assert "--overwrite" in cli("logs", today, "--normal", folder, "--html", tmp_path / "a.html")[2]
    assert "would replace" in cli("logs", today, "--normal", folder, "--html", folder / "1.log", "--overwrite")[2]


def test_several_logs_or_a_folder_are_examined_each_by_itself(cli, tmp_path):
    (folder := tmp_path / "logs").mkdir()
    (normal := tmp_path / "normal.log").write_text("\n".join(day("Jan")))
    for name, extra in {"a": [["job {} crashed"]], "b": [], "c": [["job {} crashed"]]}.items():
        (folder / name).write_text("\n".join(day("Feb", extra)))
    for logs in ([folder], sorted(folder.iterdir())):
        status, printed, _ = cli("logs", *logs, "--normal", normal, "--json")
        assert status == 1 and [Path(json.loads(line)["log"]).name for line in printed.splitlines()] == ["a", "c"]
    assert str(folder / "c") in cli("logs", folder, "--normal", normal)[1]
    assert "would replace" in cli("logs", folder, "--html", folder / "a", "--overwrite")[2]


def test_what_is_saved_gives_the_same_and_is_kept_and_a_newer_version_is_refused(cli, report_on, tmp_path):
    today = day("Feb", [["job {} crashed"]]) + requests(1, range(100), "/a")
    report, log, model = report_on(today, day("Jan") + requests(0)), tmp_path / "today.log", tmp_path / "model"
    saving = ("logs", "--normal", tmp_path / "normal.log", "--save", model)
    assert cli(*saving)[0] == 0 and examine(log, model=model) == report
    assert {own.text for own in watch(log, model)} == {own.text for own in report.findings} != set()
    assert "--overwrite" in cli(*saving)[2]
    edit_json(model / "normal_log.json", version=3)
    status, _, error = cli("logs", log, "--model", model)
    assert status == 2 and "newer" in error


def test_a_folder_of_version_1_still_works(tmp_path):
    """Release 0.3.0 wrote the file, from such lines of 31 July without the faults."""
    shutil.copy(Path(__file__).with_name("normal_log_version_1.json"), tmp_path / "normal_log.json")
    forms = [
        "août 01 10:00:00 GET /orders/7 answered 200 in 5 ms",
        "août 01 10:00:00 user gus logged in",
        "I0801 10:00:00.000001 1 loop.go:88] job 9 ended with exit code 0",
        '{"errors": 0, "msg": "tick", "code": 7, "at": "10:00:00"}',
    ]
    faults = [forms[0].replace("200", "503"), forms[2].replace("code 0", "code 137"), forms[3].replace('": 0', '": 3')]
    (tmp_path / "a.log").write_text("\n".join([*forms * 30, *faults, "août 01 10:00:00 user gus vanished"]))
    assert sorted(map(marked, examine(tmp_path / "a.log", model=tmp_path).findings)) == [
        "137",
        "3",
        "503",
        "vanished",
    ]


@pytest.mark.slow
def test_a_pipe_is_answered_while_it_is_open_each_kind_once_and_with_no_heavy_library(report_on, tmp_path):
    report_on([], normal := day("Jan"))
    examine(tmp_path / "today.log", normal=tmp_path / "normal.log", save=tmp_path / "model")
    program = "import sys; from triptych.cli import main; print(main(sys.argv[1:]), *sys.modules)"
    command = [sys.executable, "-c", program, "logs", "--model", tmp_path / "model", "--json"]
    faults = ["Jan 11 10:05:00 job 7 was quarantined", "Jan 11 10:05:01 GET /orders/8 answered 500"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        for fault in faults:
            print(*normal[:30], fault, faults[0], sep="\n", file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["text"] == fault
        status, *loaded = process.communicate()[0].split()
    assert status == "1" and not {"torch", "numpy", "transformers", "huggingface_hub"} & set(loaded)


@pytest.mark.slow
def test_memory_follows_the_kinds_and_those_have_a_limit(tmp_path, monkeypatch):
    def peak(lines):
        (tmp_path / "a.log").write_text(
            "\n".join(day("Jan", lines=lines, messages=[own.replace("{}", "x{}") for own in MESSAGES]))
        )
        tracemalloc.start()
        count_lines([tmp_path / "a.log"], tally.Tally())
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(9000) < 1.2 * peak(3000)
    monkeypatch.setattr(tally, "MOST_KINDS", 3)
    with pytest.raises(UserError, match="more than 3 kinds"):
        count_lines([tmp_path / "a.log"], tally.Tally())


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
    "\r",
    " 200",
    " 0.5",
    "Caused by: ",
    PYTHON_TRACE[1],
]


LINES = st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), max_size=30)


@settings(max_examples=25)
@given(LINES, LINES)
def test_any_lines_are_counted_once_and_can_be_reported(usual, lines):
    normal = tally.Tally()
    log = tally.Tally("", normal if any(map(str.strip, usual)) else None)
    for own, given_lines in ((normal, usual), (log, lines)):
        own.add(1, given_lines)
        own.end_file()
        own.join_variants()
    if "\r" not in "".join(lines):
        assert sum(kind.seen.count for kind in log.kinds.values()) == sum(bool(line.strip()) for line in lines)
    findings = [*new_findings(log, Judge(log.normal or log)), *value_findings(log), *count_findings(log)]
    assert all(0 <= finding.span[0] <= finding.span[1] <= len(finding.text) for finding in findings)
    assert set(log.kinds) <= {name for finding in findings for name in finding.subject}
