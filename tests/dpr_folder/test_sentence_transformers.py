import json

import pytest
import torch
from support import OptionalModule, close, randomise, write_lines
from transformers import BertConfig, BertModel

from triptych.hub import checkpoints
from triptych.hub.encoders import offline_tokenizer
from triptych.retrieval.kind import DPR
from triptych.retrieval.presets import build
from triptych.retrieval.settings import Indexing

indexing, searching = OptionalModule("triptych.retrieval.indexing"), OptionalModule("triptych.retrieval.searching")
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


QUESTIONS = ["bees", "who gives milk?", "WOOL", "7"]
PASSAGES = ["honey", "cows give milk", "Sheep", "zzzz", "1984", "a", "the moon moves the sea", "Q & A", "éé", "xyz?"]


def their_folder(folder, similarity, normalize, truncate_dim):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=260, initializer_range=0.2, **sizes)).save_pretrained(folder)
    offline_tokenizer().save_pretrained(folder)
    modules = sentence_transformers.sentence_transformer.modules
    layers = [modules.Transformer(str(folder)), modules.Pooling(16), *[modules.Normalize()] * normalize]
    theirs = sentence_transformers.SentenceTransformer(
        modules=layers, similarity_fn_name=similarity, truncate_dim=truncate_dim, device="cpu"
    )
    theirs.save(str(folder), create_model_card=False)
    if similarity is None:  # older folders do not state it
        (folder / "config_sentence_transformers.json").write_text(json.dumps({"truncate_dim": truncate_dim}))


def rankings(folder):
    loaded = sentence_transformers.SentenceTransformer(str(folder), trust_remote_code=True, device="cpu")
    scores = loaded.similarity(loaded.encode_query(QUESTIONS), loaded.encode_document(PASSAGES))
    return scores.argsort(descending=True).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("truncate_dim", [None, 6])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("similarity", [None, "cosine", "dot", "euclidean", "manhattan"])
def test_their_folder_ranks_as_it_does_for_them(similarity, normalize, truncate_dim, tmp_path):
    their_folder(tmp_path / "theirs", similarity, normalize, truncate_dim)
    expected, checkpoint = rankings(tmp_path / "theirs"), build("small", str(tmp_path / "theirs"))
    is_bounded = normalize or similarity in (None, "cosine")
    assert checkpoint.model.config.softmax_temperature == (0.05 if is_bounded else 1)
    checkpoints.save(DPR, checkpoint, tmp_path / "ours", "ours")
    assert rankings(tmp_path / "ours") == expected
    corpus = write_lines(tmp_path / "corpus.jsonl", [{"id": n, "text": text} for n, text in enumerate(PASSAGES)])
    for kind in ("exact", "approximate"):
        if (similarity, kind) == ("manhattan", "approximate"):
            with pytest.raises(ValueError, match="Manhattan"):
                indexing.build_index(tmp_path / "ours", corpus, tmp_path / "index", indexing=Indexing(kind=kind))
            continue
        indexing.build_index(
            tmp_path / "ours", corpus, tmp_path / "index", indexing=Indexing(kind=kind), precision="float32"
        )
        found = searching.Index(tmp_path / "index", precision="float32").search_all(
            QUESTIONS, hybrid=False
        )  # as they rank
        assert [[int(hit.passage.id) for hit in hits] for hits in found] == expected


@pytest.mark.slow
def test_their_trainer_trains_both_towers_or_says_what_to_pass(tmp_path):
    rows = pytest.importorskip("datasets").Dataset.from_dict({"anchor": QUESTIONS, "positive": PASSAGES[:4]})
    checkpoints.save(DPR, build("tiny", use_biencoder=True), tmp_path / "ours", "ours")
    loaded = sentence_transformers.SentenceTransformer(str(tmp_path / "ours"), trust_remote_code=True, device="cpu")
    loss = sentence_transformers.sentence_transformer.losses.MultipleNegativesRankingLoss(loaded)
    tables = [loaded[0].model.tower(side).get_input_embeddings().weight for side in ("question", "passage")]
    before = [table.detach().clone() for table in tables]

    def train(**settings):
        arguments = sentence_transformers.SentenceTransformerTrainingArguments(
            str(tmp_path), max_steps=1, save_strategy="no", use_cpu=True, **settings
        )
        sentence_transformers.SentenceTransformerTrainer(loaded, arguments, rows, loss=loss).train()

    with pytest.raises(ValueError, match="router_mapping"):
        train()
    train(router_mapping={"anchor": "query", "positive": "document"})
    assert not any(map(torch.equal, tables, before))
