"""`train --eval` scores no byte that the model was trained on."""

import gzip
import random

import pytest

from triptych import UserError
from triptych.byte_lm import trained_bytes
from triptych.byte_lm.corpus import ByteCorpus
from triptych.byte_lm.trained_bytes import BLOCK, TrainedBytes
from triptych.byte_lm.training import train
from triptych.options import RunOptions

TRAINED, NEW, SHORT = (random.Random(size).randbytes(size) for size in (9000, 1500, 50))
RUN = RunOptions(max_steps=1, batch_size=1, mixed_precision=False)


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "long").write_bytes(TRAINED)
    (tmp_path / "data" / "short").write_bytes(SHORT)
    return tmp_path / "data"


def test_an_excerpt_is_found_wherever_it_starts(data, monkeypatch):
    monkeypatch.setattr(trained_bytes, "BYTES_AT_ONCE", 2 * BLOCK)
    digests = TrainedBytes(ByteCorpus([data]))

    def unseen_bytes(text):
        data.with_name("test").write_bytes(text)
        return bytes((digests.unseen_ids(ByteCorpus([data.with_name("test")])) - 4).tolist())

    assert unseen_bytes(NEW) == NEW
    for start in range(0, len(TRAINED) - 2 * BLOCK, 341):
        excerpt = TRAINED[start : start + 2 * BLOCK]
        left = unseen_bytes(NEW + excerpt)
        assert unseen_bytes(excerpt) == b"" and NEW.startswith(left) and len(left) > len(NEW) - BLOCK


@pytest.mark.parametrize(
    ("name", "content"),
    [("data/long", TRAINED), ("copy", SHORT), ("copy.gz", gzip.compress(TRAINED)), ("tail", TRAINED[-2500:])],
    ids=["the file itself", "a copy", "a packed copy", "an excerpt"],
)
def test_trained_bytes_alone_are_refused_before_training(tiny, data, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match="its score would mean nothing"):
        train(data, tmp_path / "out", start=tiny["byte-mamba"], eval_data=tmp_path / name, run=RUN)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.slow
def test_what_an_earlier_run_learned_is_left_out_and_counted(tiny, data, tmp_path):
    (tmp_path / "more").write_bytes(b"other data")
    (tmp_path / "test").write_bytes(NEW + TRAINED)
    train(data, tmp_path / "first", start=tiny["byte-mamba"], run=RUN)
    later = {"start": tmp_path / "first", "eval_data": tmp_path / "test", "run": RUN}
    figures = train(tmp_path / "more", tmp_path / "second", **later)
    assert (figures["bytes"], figures["trained_bytes"]) == (len(NEW) - BLOCK + 1, len(TRAINED) + BLOCK - 1)
    assert "less 10,023 bytes" in (tmp_path / "second" / "README.md").read_text()
    (tmp_path / "first" / trained_bytes.FILE).write_bytes(b"cut")
    with pytest.raises(UserError, match=r"trained_bytes\.safetensors is damaged"):
        train(tmp_path / "more", tmp_path / "third", **later)
