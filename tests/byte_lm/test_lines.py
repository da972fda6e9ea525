import bz2
import codecs
import gzip
import io
import json
import lzma
import math
import os
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from html.parser import HTMLParser
from queue import Queue

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from triptych import UserError
from triptych.byte_lm import line_reading, lines
from triptych.byte_lm.line_reading import Line, split_lines
from triptych.byte_lm.lines import score_lines, summarise
from triptych.byte_lm.presets import build
from triptych.byte_lm.settings import RANKINGS, LineScoring, Recipe
from triptych.byte_lm.training import train
from triptych.byte_mamba import extra_lines
from triptych.cli import byte_views, main
from triptych.options import RunOptions

LINES = [b"GET /index 200", b"", "東京 café".encode(), b"\xff\x00 a\rb", b"GET /index 200", b"long " * 14, b"x"]


@pytest.fixture(scope="module")
def model():
    """Random weights in float64, with pools short enough for every level to close, and a controller that acts."""
    torch.manual_seed(0)
    model = build("tiny", min_pool=(1, 2, 2), max_pool=(6, 3, 2), close_threshold=0.9).model.double()
    torch.nn.init.normal_(model.controller.weight)
    return model


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").write_bytes(b"\n".join(LINES) + b"\n")
    return tmp_path / "log"


@pytest.fixture
def score(tiny, cli):
    return lambda *arguments: cli("byte-mamba", "score", tiny["byte-mamba"], *arguments)


def records(out):
    return [json.loads(line) for line in out.splitlines()]


def reference_bits(model, before, line):
    """One plain call, with no cache, batch or padding."""
    with torch.no_grad():
        logits = model(torch.tensor([[1, *(byte + 4 for byte in b"\n" + before + line)]])).logits[0]
    *at_bytes, at_end = logits[1 + len(before) :].softmax(-1).tolist()
    chances = [row[byte + 4] for row, byte in zip(at_bytes, line)] + [at_end[10 + 4] + at_end[13 + 4]]
    return [-math.log2(chance) for chance in chances]


@pytest.mark.slow
@pytest.mark.parametrize("in_context", [False, True])
@pytest.mark.parametrize("pass_bytes", [4096, 32])
def test_the_values_are_those_of_a_plain_call(model, log, monkeypatch, in_context, pass_bytes):
    monkeypatch.setattr(extra_lines, "PASS_BYTES", pass_bytes)
    scores = list(score_lines(model, log, LineScoring(in_context=in_context)))
    assert [(score.line, score.data) for score in scores] == [(n, line + b"\n") for n, line in enumerate(LINES, 1)]
    for number, (score, line) in enumerate(zip(scores, LINES)):
        bits = reference_bits(model, b"".join(earlier + b"\n" for earlier in LINES[:number] if in_context), line)
        assert score.byte_bits == pytest.approx(bits, abs=1e-8)
        assert (score.bits, score.bits_per_byte) == pytest.approx((sum(bits), sum(bits) / len(bits)))


@pytest.mark.slow
def test_the_model_alone_scores_lines_as_the_command_does(model, log):
    ours = [score.byte_bits for score in score_lines(model, log)]
    with log.open("rb") as file:
        assert all(bits.tolist() == pytest.approx(own) for bits, own in zip(model.score_lines(file), ours, strict=True))
    with pytest.raises(TypeError, match="list of lines"):
        model.score_lines("one line")


@pytest.mark.slow
def test_lines_share_passes_of_bounded_size_and_a_repeat_is_read_once(model, monkeypatch):
    monkeypatch.setattr(extra_lines, "PASS_BYTES", 192)
    shapes = []
    with model.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape))):
        assert len(list(score_lines(model, ["y" * 249, *[f"{n:03}" for n in range(40)] * 2]))) == 81
    assert shapes == [(1, 1), (1, 192), (1, 58), (32, 4), (8, 4)]


@pytest.mark.slow
@given(st.lists(st.lists(st.sampled_from([b"a", b"bcd", b"\r", b"\n", b"\xff"])).map(b"".join)))
def test_lines_do_not_depend_on_how_the_bytes_arrive(blocks):
    whole = [line.removesuffix(b"\n").removesuffix(b"\r") for line in io.BytesIO(b"".join(blocks))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(line_reading, "LONGEST_LINE", 4)
        found = [line for group in split_lines(blocks) for line in group]
    assert found == [(number, line[:4], len(line[4:])) for number, line in enumerate(whole, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("in_context", [False, True])
def test_a_file_scores_the_same_however_it_was_saved(model, log, tmp_path, in_context):
    saved = {
        "windows": codecs.BOM_UTF8 + b"\r\n".join(LINES) + b"\r\n",
        "unended": b"\n".join(LINES),
        "log.gz": gzip.compress(log.read_bytes()),
        "log.xz": lzma.compress(log.read_bytes()),
        "log.BZ2": bz2.compress(log.read_bytes()),
    }
    for name, content in saved.items():
        (tmp_path / name).write_bytes(content)
    texts = [line.decode("utf-8", "surrogateescape") + "\r\n" for line in LINES]
    clean, *others = (
        [score.bits for score in score_lines(model, source, LineScoring(in_context=in_context))]
        for source in (log, *(tmp_path / name for name in saved), LINES, texts)
    )
    assert len(clean) == len(LINES) and all(other == pytest.approx(clean) for other in others)


@given(st.lists(st.floats(0, 30), min_size=1, max_size=20))
def test_no_run_of_bytes_exceeds_the_mean_by_more_than_the_span(bits):
    span, mean = summarise(Line(1, b"a" * (len(bits) - 1), 0), np.array(bits), "span").span, np.mean(bits)
    runs = [bits[start:end] for end in range(len(bits) + 1) for start in range(end)]
    assert span.start < span.end and span.bits == pytest.approx(sum(bits[span.start : span.end]))
    best = max(sum(run) - mean * len(run) for run in runs)
    assert span.bits - mean * (span.end - span.start) == pytest.approx(best, abs=1e-9)


def test_a_span_holds_whole_characters():
    bits = np.array([0, 0, 1, 0, 9, 0, 0, 0.0])
    assert summarise(Line(1, "ab😀c".encode(), 0), bits, "span").span == (2, 6, 10, "😀")


def test_one_odd_byte_does_not_put_a_short_line_above_an_odd_sentence():
    blank = summarise(Line(1, b"", 0), np.array([12.0]), "bits_per_byte")
    sentence = summarise(Line(2, b"a" * 39, 0), np.full(40, 3.0), "bits_per_byte")
    assert (blank.bits_per_byte, blank.oddness, sentence.oddness) == (12, 0.75, 3)


@pytest.mark.parametrize("rank_by", RANKINGS)
def test_top_gives_the_oddest_first(score, log, rank_by):
    every = records(score(log, "--lines", "--json")[1])
    key = {
        "bits_per_byte": lambda line: line["bits"] / max(16, line["bytes"]),
        "bits": lambda line: line["bits"],
        "span": lambda line: line["span"]["bits"],
    }[rank_by]
    top = records(score(log, "--lines", "--json", "--top", 4, "--rank-by", rank_by)[1])
    assert [(line["line"], line["oddness"]) for line in top] == [
        (line["line"], key(line)) for line in sorted(every, key=key, reverse=True)[:4]
    ]


def test_top_holds_only_the_best_so_far(model, monkeypatch):
    made, held = [], []

    def watched(*arguments):
        held.append(sum(reference() is not None for reference in made))
        score = summarise(*arguments)
        made.append(weakref.ref(score))
        assert score.byte_bits.base is None
        return score

    monkeypatch.setattr(lines, "summarise", watched)
    assert len(list(score_lines(model, map(str, range(100)), LineScoring(top=3)))) == 3
    assert len(held) == 100 and max(held) <= 5


@pytest.mark.parametrize("flags", [[], ["--json", "--in-context"]])
def test_standard_input_is_answered_before_more_of_it_comes(tiny, monkeypatch, flags):
    flushed = Queue()

    class Output(io.StringIO):
        def flush(self):
            flushed.put(self.getvalue().splitlines()[-1])

    reading, writing = os.pipe()
    with open(reading) as stdin, redirect_stdout(Output()), ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr(sys, "stdin", stdin)
        with open(writing, "wb", buffering=0) as pipe:
            status = pool.submit(main, ["byte-mamba", "score", str(tiny["byte-mamba"]), "-", "--lines", *flags])
            for sent, answered in ((b"a\nsec", "a"), (b"ond\r\nlast", "second")):
                pipe.write(sent)
                assert answered in flushed.get(timeout=60).replace("«", "").replace("»", "")
        assert status.result(timeout=60) == 0 and "last" in flushed.get_nowait().replace("«", "").replace("»", "")


def test_plain_score_reads_standard_input(score, log, monkeypatch):
    with log.open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert score("-", "--json")[:2] == (0, score(log, "--json")[1])
        assert "standard input is empty" in score("-")[2]


def test_a_huge_line_is_cut_and_says_so_and_the_next_is_scored(score, tmp_path, monkeypatch):
    monkeypatch.setattr(line_reading, "LONGEST_LINE", 50)
    (tmp_path / "log").write_bytes(b"a" * 200_000 + b"\r\nnext\n")
    _, out, err = score(tmp_path / "log", "--lines", "--json", "--html", tmp_path / "page")
    assert [(line["text"], line["unscored_bytes"]) for line in records(out)] == [("a" * 50, 199_950), ("next", 0)]
    assert "Line 1 has 200000 bytes" in err and "199,950 bytes that were not" in (tmp_path / "page").read_text("utf-8")


def test_the_terminal_shows_the_surroundings_of_a_long_lines_span():
    bits = np.zeros(1002)
    bits[500] = 9
    shown = byte_views.line_for_terminal(
        summarise(Line(1, b"a" * 500 + b"X" + b"b" * 500, 0), bits, "bits"), colour=False
    )
    assert shown.split() == ["1", "9.0", "0.01", f"…{'a' * 200}«X»{'b' * 200}…"]


def test_an_empty_file_has_no_lines(score, tmp_path):
    (tmp_path / "empty").touch()
    status, out, err = score(tmp_path / "empty", "--lines", "--top", 3)
    assert (status, out) == (0, "") and "no lines" in err


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("wide", "a\nb\n".encode("utf-16-le"), "UTF-16"),
        ("big", "a\nb\n".encode("utf-16-be"), "UTF-16"),
        ("unnamed", lzma.compress(b"a\n"), "packed with xz"),
        ("plain.bz2", b"a\n", "not a bzip2 file"),
        ("packed", gzip.compress(b"a\n", mtime=0), "packed with gzip"),
        ("cut.gz", gzip.compress(b"a\nb\n", mtime=0)[:-6], "cut short"),
    ],
    ids=["utf-16-le", "utf-16-be", "unnamed xz", "false bzip2", "unnamed gzip", "cut gzip"],
)
def test_input_that_is_not_lines_is_refused(score, tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    status, _, err = score(tmp_path / name, "--lines")
    assert status == 1 and cause in err and name in err


def test_bad_flags_are_refused_and_the_log_is_kept(score, log):
    for flags in (["--top", 1], ["--in-context"], ["--rank-by", "bits_per_byte"], ["--html", log.with_name("page")]):
        assert "only with --lines" in score(log, *flags)[2]
    assert "--top must be above 0" in score(log, "--lines", "--top", 0)[2]
    assert "would replace" in score(log, "--lines", "--html", log)[2] and log.read_bytes().startswith(LINES[0])


def test_damaged_weights_are_an_error():
    model = build("tiny").model
    torch.nn.init.constant_(model.lm_head.weight, math.nan)
    with pytest.raises(UserError, match="not finite"):
        list(score_lines(model, ["a"]))


def parsed(page):
    """The page's tags with their attributes, and its text."""
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, found: tags.append((tag, dict(found))), texts.append
    parser.feed(page.read_text(encoding="utf-8"))
    return tags, "".join(texts)


def test_text_stays_text(score, tmp_path):
    path, page = tmp_path / "<img src=x>$rows", tmp_path / "page.html"
    path.write_bytes("</td><script>$title &amp; 東\x1b[2J\u202e".encode() + b"\xff\n")
    for flags in ([], ["--json", "--overwrite"]):
        status, out, _ = score(path, "--lines", "--html", page, *flags)
        assert status == 0 and not {"\x1b", "\u202e"} & set(out)
    assert json.loads(out)["text"] == "</td><script>$title &amp; 東\x1b[2J\u202e\\xff"
    tags, text = parsed(page)
    assert not {"script", "img"} & {tag for tag, _ in tags}
    assert "</td><script>$title &amp; 東\\u001b[2J\\u202e\\xff↵" in text and path.name in text


def test_the_page_shades_by_surprise_and_says_what_it_lacks(tmp_path, monkeypatch, caplog):
    def interrupted():
        yield from [summarise(Line(1, b"abcd", 0), np.array([0, 0.2, 4, 20, 1]), "bits")] * 3
        raise KeyboardInterrupt

    monkeypatch.setattr(byte_views, "PAGE_LINES", 1)
    with pytest.raises(KeyboardInterrupt):
        byte_views.show_lines(interrupted(), False, False, tmp_path / "page", "title")
    tags, text = parsed(tmp_path / "page")
    shades = [(found["class"], found["title"]) for tag, found in tags if tag == "span"]
    assert shades == [("s0", "0.2 bits"), ("s4", "4.0 bits"), ("s8", "20.0 bits"), ("s1", "1.0 bits")]
    assert "page is full: 2." in text and "stopped before the end" in text and "page is full" in caplog.text


@pytest.mark.slow
def test_a_model_trained_on_a_crlf_log_finds_planted_lines_in_an_lf_one(tmp_path):
    normal = [f"job {number} ended well on node {number % 7}" for number in range(100, 520)]
    (tmp_path / "log").write_bytes("".join(f"{line}\r\n" for line in normal[:400]).encode())
    run = RunOptions(max_steps=40, batch_size=4, mixed_precision=False)
    train(tmp_path / "log", tmp_path / "model", recipe=Recipe(preset="tiny", window=64), run=run)
    alert = "job 507 ended PANIC! on node 3"
    today = [*normal[400:410], alert, alert, "", *normal[410:], "job 520 ended we"]
    first, repeat, cut_short = score_lines(tmp_path / "model", today, LineScoring(top=3))
    assert (first.line, repeat.line, cut_short.line) == (11, 12, 24) and first.bits == repeat.bits
    assert "PANIC!" in first.span.text and "job" not in first.span.text and cut_short.span.text.endswith("\n")


def test_with_digits_alike_a_digit_has_the_probability_of_all_ten(tiny):
    lines = [f"job {digit}" for digit in range(10)]
    plain, alike = (
        [line.byte_bits for line in score_lines(tiny["byte-mamba"], lines, LineScoring(digits_alike=flag))]
        for flag in (False, True)
    )
    for one, other in zip(plain, alike):
        assert 2 ** -other[4] == pytest.approx(sum(2 ** -bits[4] for bits in plain), rel=1e-4)
        assert other[:4] == pytest.approx(one[:4])
