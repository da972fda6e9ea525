"""A text is the same corpus in every container."""

import gzip
import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import write_lines

from triptych.byte_lm.corpus import ByteCorpus
from triptych.byte_lm.scoring import score
from triptych.byte_lm.settings import CorpusOptions
from triptych.byte_lm.trained_bytes import TrainedBytes
from triptych.errors import UserError
from triptych.files.shards import EVALUATION_SPLITS, as_path
from triptych.trainer import batch_order

TEXTS = [" The tide\r\nwas out. ", "東京 <eos> ÿþ", "#N/A"]
ROWS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]


def ids_of(texts):
    return [one for text in texts for one in (1, *(byte + 4 for byte in text.encode()), 2)]


def everything(*paths, **settings):
    corpus = ByteCorpus(paths, **settings)
    return corpus.read(0, len(corpus)).tolist()


def test_each_row_is_a_document_in_every_container(tmp_path):
    lines = write_lines(tmp_path / "a.jsonl", [*ROWS, {"text": None}, {"text": ""}]).read_bytes()
    (tmp_path / "a.jsonl.zst").write_bytes(pa.compress(lines, "zstd", asbytes=True))
    (tmp_path / "c4.00000.json.gz").write_bytes(gzip.compress(lines))
    (tmp_path / "array.json").write_text(json.dumps(ROWS, indent=1))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet", row_group_size=2)
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved", num_shards=2)
    for path in tmp_path.iterdir():
        assert everything(path) == ids_of(TEXTS), path.name
        assert ByteCorpus([path]).bytes == len("".join(TEXTS).encode())
    backwards = datasets.Dataset.from_list(ROWS[::-1]).select([2, 1, 0])
    for given in (backwards, backwards.to_iterable_dataset(), datasets.DatasetDict(train=backwards)):
        with as_path(given, ["train"]) as path:
            assert everything(path) == ids_of(TEXTS)
    assert everything(tmp_path / "a.jsonl", options=CorpusOptions(raw=True)) == ids_of([lines.decode()])


def test_a_folder_gives_one_split_and_names_the_rest(tmp_path, caplog):
    splits = {name: datasets.Dataset.from_list([row]) for name, row in zip(("train", "test", "validation"), ROWS)}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    (tmp_path / "hub/data").mkdir(parents=True)
    (tmp_path / "hub/README.md").write_text("A card")
    for name, split in splits.items():
        split.to_parquet(tmp_path / f"hub/data/{name}-00000-of-00001.parquet")
    for folder in tmp_path.iterdir():
        assert everything(folder) == ids_of(TEXTS[:1])
        assert everything(folder, splits=EVALUATION_SPLITS) == ids_of(TEXTS[2:])
    assert "README.md" in caplog.text and "test-00000" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"body": "x"}', "no column 'text'; it has body.*--text-column.*--raw"),
        ("a.jsonl", '{"text": "x"}\n{"text": 3}', "line 2: the column 'text'"),
        ("a.jsonl", '{"text": "x"}\n{"body": "y"}', "line 2: the column 'text'"),
        ("a.parquet", "not Parquet", "damaged.*--raw"),
        ("a.txt.zst", "not packed", "not a zstd file"),
    ],
)
def test_a_data_set_that_cannot_be_read_says_why(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        ByteCorpus([tmp_path / name])


def test_a_table_is_a_data_set_only_if_it_has_the_column(tmp_path):
    (table := tmp_path / "a.csv").write_text("id,body\n1,hello\n")
    assert everything(table) == ids_of([table.read_text()])
    assert everything(table, options=CorpusOptions(text_column="body")) == ids_of(["hello"])
    with pytest.raises(UserError, match="does not go with"):
        CorpusOptions(text_column="body", raw=True)


def test_score_counts_the_bytes_of_the_texts(tiny, tmp_path):
    (tmp_path / "a.txt").write_bytes(TEXTS[0].encode())
    assert score(tiny["byte-mamba"], write_lines(tmp_path / "a.jsonl", ROWS[:1])) == score(
        tiny["byte-mamba"], tmp_path / "a.txt"
    )
    assert score(tiny["byte-mamba"], write_lines(tmp_path / "b.jsonl", ROWS))["bytes"] == len("".join(TEXTS).encode())


@pytest.mark.parametrize("command", [("pools",), ("score", "--lines")])
def test_a_command_that_reads_no_rows_refuses_a_binary_data_set(tiny, cli, tmp_path, command):
    pq.write_table(pa.Table.from_pylist(ROWS), path := tmp_path / "a.parquet")
    status, out, errors = cli("byte-mamba", *command, tiny["byte-mamba"], path)
    assert (status, out) == (1, "") and "is a data set" in errors


def test_a_short_row_that_was_trained_on_is_left_out_of_the_test(tmp_path):
    trained = TrainedBytes(ByteCorpus([write_lines(tmp_path / "a.jsonl", ROWS[1:])]))
    test = ByteCorpus([write_lines(tmp_path / "b.jsonl", [ROWS[2], ROWS[0], ROWS[1], {"text": "new"}])])
    assert trained.unseen_ids(test).tolist() == ids_of([TEXTS[0], "new"])[1:-1]


def test_a_corpus_too_large_to_shuffle_is_still_met_once_in_each_pass(monkeypatch):
    monkeypatch.setattr(batch_order, "MOST_SHUFFLED", 10)
    first, second = (batch_order.step_indices(360, 360, 0, step) for step in range(2))
    assert first != second and sorted(first) == sorted(second) == list(range(360))
