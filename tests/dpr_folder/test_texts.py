"""What `encode_questions` and `encode_passages` take, and what a very long text costs."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import OptionalModule, close, given, settings, st
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from triptych.dpr import processing_dpr
from triptych.dpr.configuration_dpr import DPRConfig
from triptych.hub.encoders import offline_tokenizer

pd = OptionalModule("pandas")
pa = OptionalModule("pyarrow")
ROWS = [{"title": "Bees", "text": "honey"}, {"title": "", "text": "milk"}, {"title": "Sheep", "text": "wool"}]
CSV = "id,Title,Text\n1,Bees,honey\n2,,milk\n3,Sheep,wool\n"


def dataset(rows):
    return pytest.importorskip("datasets", exc_type=ImportError).Dataset.from_list(rows)


TABLES = {
    "DataFrame": lambda: pd.read_csv(io.StringIO(CSV)).set_index(pd.Index([7, 7, 0])),
    "nullable DataFrame": lambda: pd.read_csv(io.StringIO(CSV)).convert_dtypes(),
    "Dataset": lambda: dataset(ROWS),
    "streamed Dataset": lambda: dataset(ROWS).to_iterable_dataset(),
    "slice of a Dataset": lambda: dataset(ROWS)[:3],
    "Arrow": lambda: pa.Table.from_pylist(ROWS),
    "generator": lambda: (row for row in ROWS),
    "Series": lambda: pd.Series(["Bees honey", "milk", "Sheep wool"], index=[5, 3, 1]),
    "array": lambda: np.array(["Bees honey", "milk", "Sheep wool"]),
    "one column": lambda: pd.DataFrame({"anything": ["Bees honey", "milk", "Sheep wool"]}),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_one_vector_for_each_row(name, retriever):
    model, tokenizer = retriever
    for encode in (model.encode_passages, model.encode_questions):
        close(encode(TABLES[name](), tokenizer), encode(["Bees honey", "milk", "Sheep wool"], tokenizer), 0)


def test_each_side_takes_its_own_columns_and_names_the_others(retriever, monkeypatch):
    (model, tokenizer), said = retriever, []
    monkeypatch.setattr(processing_dpr, "warn_once", said.append)
    table = pd.DataFrame({"title": ["Bees"], "context": ["honey"], "question": ["who?"]})
    close(model.encode_questions(table, tokenizer), model.encode_questions("who?", tokenizer), 0)
    close(model.encode_passages(table, tokenizer), model.encode_passages("Bees honey", tokenizer), 0)
    close(model.encode_passages(table.iloc[0], tokenizer), model.encode_passages("Bees honey", tokenizer), 0)
    assert [line.partition("Not used: ")[2] for line in said] == ["title, context.", "question."]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (lambda: pd.DataFrame({"a": ["x"], "b": ["y"]}), "it has a, b"),
        (lambda: pd.DataFrame({"text": ["x", None]}), "passage 1: expected a text"),
        (lambda: b"bytes", "passage 0: expected a text"),
        (lambda: None, "passage 0: expected a text"),
    ],
)
def test_what_is_no_text_is_refused(texts, message, retriever):
    with pytest.raises(ValueError, match=message):
        retriever[0].encode_passages(texts(), retriever[1])


def test_vectors_that_are_not_finite_are_refused(retriever):
    model, tokenizer = retriever
    with torch.no_grad():
        model.ctx_encoder.embeddings.LayerNorm.weight.fill_(1e30)
    with pytest.raises(ValueError, match="passage is not finite"):
        model.encode_passages("honey", tokenizer)


def test_threads_can_encode_both_sides_with_their_own_limits(retriever):
    model, tokenizer = retriever
    model.config.max_question_length, model.config.max_passage_length = 10, 30
    calls = [model.encode_questions, model.encode_passages] * 20
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(lambda encode: encode("bees and honey " * 80, tokenizer), calls))
    close(together, [encode("bees and honey " * 80, tokenizer) for encode in calls[:2]] * 20, 1e-6)


def trained(model, trainer, pre_tokenizer, normalizer):
    backend = Tokenizer(model)
    backend.pre_tokenizer, backend.normalizer = pre_tokenizer, normalizer
    backend.train_from_iterator(["aa ab  abba, baab 青岛 é aaaa   bb"] * 5, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


QUIET = {"show_progress": False, "special_tokens": ["[UNK]"], "vocab_size": 40}
TOKENIZERS = {
    "bytes": offline_tokenizer(),
    "WordPiece": trained(
        models.WordPiece(unk_token="[UNK]", max_input_chars_per_word=10),
        trainers.WordPieceTrainer(**QUIET),
        pre_tokenizers.BertPreTokenizer(),
        normalizers.BertNormalizer(),
    ),
    "BPE": trained(models.BPE(), trainers.BpeTrainer(**QUIET), pre_tokenizers.ByteLevel(), normalizers.NFC()),
    "Unigram": trained(
        models.Unigram(),
        trainers.UnigramTrainer(unk_token="[UNK]", **QUIET),
        pre_tokenizers.Metaspace(),
        normalizers.NFKC(),
    ),
}
RUNS = st.lists(st.tuples(st.sampled_from(["a", "ab ", " ", "b,", "青", "e\u0301", "\x00", "z"]), st.integers(1, 90)))
LONG_TEXTS = RUNS.map(lambda runs: "".join(piece * count for piece, count in runs))
CONFIG = DPRConfig(title_format="separator")


@pytest.mark.slow
@pytest.mark.parametrize("name", TOKENIZERS)
@settings(max_examples=30)
@given(st.just("") | LONG_TEXTS, LONG_TEXTS, st.integers(6, 30))
def test_a_shortened_text_has_the_tokens_of_the_whole_one(name, title, text, limit):
    tokenizer = TOKENIZERS[name]
    with pytest.MonkeyPatch.context() as patch:
        for constant, value in {"AMPLE_TOKEN": 1, "READ_AT_ONCE": 16, "MARGIN": 12}.items():
            patch.setattr(processing_dpr, constant, value)
        rows, cut = processing_dpr.tokenize({"title": title, "text": text}, tokenizer, CONFIG, "passage", "", limit)
    whole = tokenizer(*([[title], [text]] if title else [[text.strip()]]), truncation=True, max_length=limit)
    assert (rows, cut) == (whole.input_ids, bool(whole.encodings[0].overflowing))


@pytest.mark.parametrize(
    ("name", "unit", "count", "most"),
    [
        ("WordPiece", "abba ", 3_200_000, 20_000),
        ("bytes", "a", 16_000_000, 600_000),
    ],
)
def test_the_tokenizer_never_sees_a_huge_text_whole(name, unit, count, most, monkeypatch):
    tokenizer, run, lengths = TOKENIZERS[name], processing_dpr._run, []

    def counting(tokenizer, texts, *limit):
        lengths.append(len("".join(texts)))
        return run(tokenizer, texts, *limit)

    monkeypatch.setattr(processing_dpr, "_run", counting)
    rows = processing_dpr.tokenize(f"ab {unit * count} bb", tokenizer, CONFIG, "passage", "", 512).rows
    assert rows == [tokenizer(f"ab {unit * 1000} bb", truncation=True, max_length=512).input_ids]
    assert max(lengths) < most
