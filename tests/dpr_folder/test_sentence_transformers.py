import pytest
from support import close, randomise

from triptych.catalog import DPR
from triptych.hub import checkpoints
from triptych.retrieval.presets import build

sentence_transformers = pytest.importorskip("sentence_transformers")
TEXTS = ["bees", "a longer text that spells [SEP]"]


def test_queries_and_documents_take_their_own_towers_also_after_a_save(tmp_path):
    model, tokenizer, _ = checkpoint = build(
        "tiny", use_biencoder=True, question_prefix="ask: ", passage_prefix="read: "
    )
    randomise(model)
    checkpoints.save(DPR, checkpoint, tmp_path / "ours", "ours")
    for folder in ("ours", "theirs"):
        loaded = sentence_transformers.SentenceTransformer(str(tmp_path / folder), trust_remote_code=True)
        close(loaded.encode_query(TEXTS, convert_to_tensor=True), model.encode_questions(TEXTS, tokenizer))
        close(loaded.encode_document(TEXTS, convert_to_tensor=True), model.encode_passages(TEXTS, tokenizer))
        loaded.save(str(tmp_path / "theirs"), create_model_card=False)
