import io
import json
import math
import shutil
from contextlib import redirect_stdout
from html.parser import HTMLParser

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from triptych.byte_lm import scoring
from triptych.byte_lm.corpus import ByteCorpus
from triptych.byte_lm.sampling import as_characters, generate_bytes
from triptych.byte_lm.settings import Recipe, Sampling
from triptych.byte_lm.training import train
from triptych.catalog import BYTE_MAMBA
from triptych.hub import checkpoints
from triptych.options import RunOptions

SENTENCE = "春眠不觉晓，处处闻啼鸟。"


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    for name, repeats in (("train", 300), ("test", 20)):
        (folder / name).write_text(SENTENCE * repeats, encoding="utf-8")
    run = RunOptions(max_steps=60, batch_size=4, mixed_precision=False, gradient_checkpointing=True)
    train(
        folder / "train",
        folder / "model",
        start=tiny["byte-mamba"],
        eval_data=folder / "test",
        recipe=Recipe(window=64),
        run=run,
    )
    return folder / "model"


def test_a_corpus_is_a_ring_of_files_between_bos_and_eos(tmp_path):
    for name, content in {"a": b"\x00\xff", "b": b"", "c": b"x", ".hidden": b"no"}.items():
        (tmp_path / name).write_bytes(content)
    corpus, ring = ByteCorpus([tmp_path, tmp_path / "a"]), [1, 4, 259, 2, 1, 124, 2] * 5
    assert all(corpus.read(start, n).tolist() == ring[start:][:n] for start in range(15) for n in range(1, 16))


@pytest.mark.slow
def test_it_learns_text_without_spaces_and_streams_whole_characters(trained, cli):
    status, out, _ = cli("byte-mamba", "generate", trained, SENTENCE, "--temperature", 0, "--max-bytes", 37)
    assert (status, out) == (0, SENTENCE * 2 + "\n")


@pytest.mark.slow
def test_a_trained_folder_passes_check_and_its_card_has_the_score(trained, cli):
    assert cli("check", trained)[0] == 0 and "bits&#95;per&#95;byte" in (trained / "README.md").read_text()


def test_greedy_sampling_equals_transformers_generate_and_a_seed_repeats(trained):
    model, tokenizer, _ = checkpoints.load(BYTE_MAMBA, trained)
    ids = model.generate(**tokenizer("春", return_tensors="pt"), max_new_tokens=20, do_sample=False)[0, 4:]
    assert b"".join(generate_bytes(model, "春".encode(), Sampling(max_bytes=20, temperature=0))) == bytes(
        (ids - 4).tolist()
    )
    hot = {"max_bytes": 20, "temperature": 3, "top_k": 50, "top_p": 0.99, "repetition_penalty": 1.2, "ignore_eos": True}
    first, again, other = (list(generate_bytes(model, b"", Sampling(seed=seed, **hot))) for seed in (0, 0, 1))
    assert first == again != other


@given(st.text(st.characters(codec="utf-8", exclude_characters="\r")))
def test_characters_are_never_split(text):
    assert list(as_characters(bytes([byte]) for byte in text.encode())) == list(text)


def test_any_line_end_is_shown_as_a_line_feed():
    assert "".join(as_characters(bytes([byte]) for byte in b"a\r\n\r\nb\rc\n")) == "a\n\nb\nc\n"


def test_a_score_in_blocks_equals_one_pass(trained, cli, monkeypatch):
    path = trained.with_name("test")
    monkeypatch.setattr(scoring, "BLOCK_BYTES", 100)
    figures = json.loads(cli("byte-mamba", "score", trained, path, "--json")[1])
    model, tokenizer, _ = checkpoints.load(BYTE_MAMBA, trained)
    ids = tokenizer(path.read_text(encoding="utf-8"), return_tensors="pt").input_ids
    with torch.no_grad():
        bits = F.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:]).item() / math.log(2)
    assert figures["bits_per_byte"] == pytest.approx(bits, abs=1e-4) and bits < figures["xz_bits_per_byte"]


def test_text_stays_text_in_the_page_and_the_terminal(trained, cli, tmp_path):
    (tmp_path / "text").write_bytes("<script>$text & 東\x1b[2J".encode() + b"\xff")
    status, out, _ = cli("byte-mamba", "pools", trained, tmp_path / "text", "--html", tmp_path / "page.html")
    assert status == 0 and "\x1b" not in out and "bits per byte" in out
    parser, tags, texts = HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "script" not in tags and "<script>$text & 東\\u001b[2J\\xff" in "".join(texts)


def test_output_is_utf8_whatever_the_locale(trained, cli):
    with redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)) as out:
        assert cli("byte-mamba", "pools", trained, "東")[0] == 0
    assert "東" in out.buffer.getvalue().decode()


@pytest.mark.parametrize("command", [("pools",), ("score", "--lines")])
def test_a_page_replaces_a_file_only_under_overwrite(trained, cli, tmp_path, command):
    text, page = tmp_path / "text", tmp_path / "page.html"
    text.write_text("a line")
    page.write_text("mine")
    words = ("byte-mamba", *command, trained, text, "--html")
    status, out, errors = cli(*words, page)
    assert (status, out, page.read_text()) == (1, "", "mine") and "--overwrite" in errors
    assert cli(*words, page, "--overwrite")[0] == 0 and "<html" in page.read_text()
    assert "would replace" in cli(*words, text, "--overwrite")[2] and text.read_text() == "a line"


@pytest.mark.slow
def test_a_rerun_replaces_a_model_only_when_told_to(trained, cli, tmp_path):
    out = shutil.copytree(trained, tmp_path / "out")
    words, weights = ("byte-mamba", "train", trained.with_name("test"), "--out", out), out / "model.safetensors"
    before = weights.read_bytes()
    status, _, errors = cli(*words, "--from", trained, "--max-steps", 1)
    assert status == 1 and "--overwrite" in errors and weights.read_bytes() == before
    assert cli(*words, "--from", out, "--max-steps", 2)[0] == 0 and weights.read_bytes() != before


def test_mean_pool_lengths_leave_out_the_open_pools():
    closes = torch.zeros(20, 3, dtype=torch.bool)
    closes[[1, 5, 11], 0] = closes[5, 1] = True
    assert scoring.PoolTally().add(closes[:4]).add(closes[4:13]).add(closes[13:]).mean_lengths() == [4, 2, None]
