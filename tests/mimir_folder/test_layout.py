import datetime
import itertools
from decimal import Decimal

import pytest
import torch
from safetensors.torch import load_file
from support import GOLDENS, OptionalModule, given, read_json, st
from transformers import AutoProcessor

from triptych.hub.encoders import published_tokenizer
from triptych.mimir import processing_mimir
from triptych.mimir.configuration_mimir import MimirConfig
from triptych.mimir.modeling_mimir import INPUTS
from triptych.mimir.processing_context import read_date, read_number, read_segments
from triptych.mimir.processing_mimir import MimirProcessor, fill_chunks

pd = OptionalModule("pandas")
GOLDEN = read_json(GOLDENS / "mimir/requests.json")
YES_NO = {"type": "yes_no", "question": "Is it?"}


@pytest.fixture(scope="module")
def processor():
    return MimirProcessor(published_tokenizer(str(GOLDENS / "mimir/tokenizer")), MimirConfig(**GOLDEN["layout"]))


@pytest.mark.parametrize("name", GOLDEN["cases"])
def test_tensors_match_the_goldens(processor, name):
    tensors = processor(GOLDEN["cases"][name])
    assert tuple(tensors) == INPUTS
    torch.testing.assert_close(
        dict(tensors), load_file(GOLDENS / f"mimir/encoded/{name}.safetensors"), atol=0, rtol=0, equal_nan=True
    )


def test_auto_processor_takes_layout_overrides(tiny):
    processor = AutoProcessor.from_pretrained(tiny["mimir"], trust_remote_code=True, chunk_tokens=20, question_cap=4)
    tensors = processor([{"context": "x" * 30, "decision": YES_NO}])
    assert tensors["chunk_ids"].shape == (3, 20) and tensors["question_length"].tolist() == [4, 4, 4]


def test_text_that_spells_a_special_token_stays_text(processor):
    ids = processor({"context": "a [SEP] b [CLS]", "decision": YES_NO})["chunk_ids"][0].tolist()
    assert (ids.count(processor.tokenizer.sep_token_id), ids.count(processor.tokenizer.cls_token_id)) == (2, 1)


@pytest.mark.parametrize(
    ("context", "texts"),
    [
        ({"a": [], "b": {}, "c": [1, "x"], "d": 1e15, "e": None},
         ["a: ", "c[0]: 1", "c[1]: x", "d: 1000000000000000.0", "e: null"]),
        ({"tables": [{"rows": [[Decimal("1.50"), 2.0, datetime.datetime(2020, 1, 2, 3, 4),
                                datetime.date(2020, 1, 2)]]}]},
         ["1.50 | 2 | 2020-01-02 03:04:00 | 2020-01-02"]),
        ("", []),
    ],
)  # fmt: skip
def test_segments(context, texts):
    assert [segment.text for segment in read_segments(context)] == texts


def test_a_dataframes_segments():
    frame = pd.DataFrame({"n": [1, 2], "x": [0.5, None]})
    assert [segment.text for segment in read_segments(frame)] == ["n | x", "1 | 0.5", "2 | "]


def test_spellings():
    assert [read_number(text) for text in ("( -$1,200.5% )", "+7", "1,23", "1.", "١")] == [1200.5, 7, None, None, None]
    assert read_date("4TH  sept., 2026") == datetime.datetime(2026, 9, 4)
    assert [read_date(text) for text in ("March 4 2026", "2026-02-30", "4 Marc 2026")] == [None] * 3


@pytest.mark.parametrize(
    ("context", "decision", "message"),
    [
        ({"x": float("nan")}, YES_NO, "state.x is not a finite"),
        ({"tables": [{"rows": [[float("inf")]]}]}, YES_NO, r"rows\[0\]\[0\]"),
        ({"passages": [{"txt": "a"}]}, YES_NO, r"passages\[0\]"),
        (7, YES_NO, "context must be"),
        ("\ud800", YES_NO, "surrogate"),
        pytest.param("x " * 5_000_000, YES_NO, "max_context_tokens", id="long"),
        ("a", {"type": "choice", "question": "q", "options": ["a", "a"]}, "twice"),
        ("a", {"type": "choice", "question": "q", "options": ["a", " "]}, "blank"),
        ("a", {"type": "choice", "question": "q", "options": [str(n) for n in range(5000)]}, "max_options"),
        ("a", {"type": "rate", "question": "q", "levels": ["a", "b"]}, "at least 3"),
        ("a", {"type": "estimate", "question": "q", "low": 1, "high": 1}, "below high"),
        ("a", {"type": "estimate", "question": "q", "low": -1e308, "high": 1e308}, "must lie within"),
        ("a", {"type": "pick"}, "type is one of"),
    ],
)
def test_bad_requests_name_their_fault(processor, context, decision, message):
    with pytest.raises(ValueError, match=message):
        processor({"context": context, "decision": decision})


def test_the_context_limit_is_exact_and_a_refusal_reads_little(processor, monkeypatch):
    read, tokenize = [], processor._tokenize
    monkeypatch.setattr(processor, "_tokenize", lambda texts: read.extend(texts) or tokenize(texts))
    text = "honey " * 30_000
    monkeypatch.setattr(processor.config, "max_context_tokens", len(tokenize([text])[0]))
    processor.record(text, YES_NO)
    for longer in (text + "x y", text * 4):
        read.clear()
        with pytest.raises(ValueError, match="max_context_tokens"):
            processor.record(longer, YES_NO)
    assert sum(map(len, read)) < 2 * len(text)


@pytest.mark.parametrize(
    ("context", "most_read"),
    [
        ({"state": [7] * 10**6}, 0),
        ({"tables": [{"rows": [[7]] * 10**6}]}, 0),
        ({"state": {"a": {"b": [[12345] * 1000] * 1000}}}, 20_000),
    ],
)
def test_a_million_items_are_refused_after_reading_few(processor, monkeypatch, context, most_read):
    read, read_segments = itertools.count(), processing_mimir.read_segments
    monkeypatch.setattr(processor.config, "max_context_tokens", 20_000)
    monkeypatch.setattr(
        processing_mimir, "read_segments", lambda given: (s for s, _ in zip(read_segments(given), read))
    )
    with pytest.raises(ValueError, match="max_context_tokens"):
        processor.record(context, YES_NO)
    assert next(read) <= most_read


def test_deep_state_is_refused():
    state = 1
    for _ in range(5000):
        state = [state]
    with pytest.raises(ValueError, match="nested"):
        list(read_segments({"state": state}))


@given(st.lists(st.tuples(st.integers(1, 40), st.booleans()), max_size=30), st.integers(1, 25))
def test_every_token_lands_in_a_chunk_and_no_chunk_is_too_long(segments, room):
    lengths = [length for length, _ in segments]
    heads = [0 if is_row and index else None for index, (_, is_row) in enumerate(segments)]
    chunks = fill_chunks(lengths, heads, room)
    assert all(sum(piece.end - piece.start + 1 for piece in chunk) - 1 <= room for chunk in chunks)
    placed = [(piece.segment, token) for chunk in chunks for piece in chunk for token in range(piece.start, piece.end)]
    assert list(dict.fromkeys(placed)) == [
        (index, token) for index, length in enumerate(lengths) for token in range(length)
    ]
    for chunk in chunks:
        inside = {piece.segment for piece in chunk}
        assert all(0 in inside for index in inside if heads[index] == 0 and lengths[0] + 1 + lengths[index] <= room)
