import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from triptych.decisions.data.rows import Row
from triptych.decisions.fitting.encoded_rows import observe, register
from triptych.decisions.fitting.linear_fit import fit_weights
from triptych.decisions.fitting.summaries import summarise
from triptych.decisions.folder import onnx_export
from triptych.decisions.presets import build
from triptych.mimir.extra_match import level_thresholds
from triptych.mimir.modeling_mimir import MimirModel, ordinal_log_probs
from triptych.mimir.pipeline_mimir import ZeroShotPipeline
from triptych.mimir.processing_mimir import MimirProcessor

CHOICE = onnx_export.CHOICE
REQUESTS = [
    {"context": onnx_export.STATE, "decision": CHOICE},
    {"context": ["one text", "another"], "decision": onnx_export.RATING},
    {"context": "late", "decision": CHOICE | {"options": ["account", "never seen", "billing"]}},
]


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    model, tokenizer, _ = build("tiny", match_path=True)
    model.config.tasks = {"team": {"decision": CHOICE, "varying": []}}
    processor = MimirProcessor(tokenizer, model.config)
    states = [{"kg": n % 3 + n / 50, "sent": f"2026-03-{n + 1:02}"} for n in range(5)]
    examples = [
        Row(processor.record(state, CHOICE), CHOICE, "team", CHOICE["options"][n % 3]) for n, state in enumerate(states)
    ]
    register(model, processor, examples)
    fit_weights(model.match, observed := observe(model, processor, examples))
    summarise(model.match, observed)
    return model, processor


def test_options_are_found_by_their_text_in_any_order(fitted):
    model, processor = fitted
    found = model.match.find(processor.collate([processor.record(**request) for request in REQUESTS]))
    assert found.tasks.tolist() == [1, 0, 1]
    assert found.options[:, :3].tolist() == [[1, 2, 3], [0, 0, 0], [3, 0, 1]]


def test_a_new_head_adds_nothing(fitted):
    model, processor = fitted
    inputs = processor(REQUESTS)
    assert torch.equal(model(**inputs).utilities, model(**inputs, with_head=False).utilities)


def test_a_record_is_scored_alike_alone_in_a_batch_and_on_the_padded_path(fitted):
    model, processor = fitted
    together = model(**processor(REQUESTS)).utilities
    padded = model.forward_padded(processor.collate([processor.record(**request) for request in REQUESTS])).utilities
    for index, request in enumerate(REQUESTS):
        alone = model(**processor(request)).utilities[:, 0]
        for batch in (together, padded):
            torch.testing.assert_close(alone, batch[:, index, : alone.shape[1]], atol=5e-3, rtol=0)


def test_thresholds_give_a_rating_the_softmax_of_its_levels():
    utilities, present = torch.tensor([[0.5, 2.0, -1.0, 9.0]]), torch.tensor([[True, True, True, False]])
    chances = ordinal_log_probs(level_thresholds(utilities, present), torch.zeros(1), present).exp()
    np.testing.assert_allclose(chances[0, :3], utilities[0, :3].softmax(0), atol=1e-4)


def test_the_tables_stay_exact_in_bfloat16(fitted, tmp_path):
    model, processor = fitted
    model.save_pretrained(tmp_path)
    loaded = MimirModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    for narrow in (loaded, MimirModel.from_pretrained(tmp_path).to(torch.bfloat16)):
        assert all(torch.equal(a, b) for a, b in zip(narrow.match.buffers(), model.match.buffers(), strict=True))
        assert [table.dtype for table in narrow.match.buffers()] == [table.dtype for table in model.match.buffers()]
        assert narrow(**processor(REQUESTS)).utilities.isfinite().all()


def test_rows_past_the_256th_are_found_when_products_are_rounded():
    model, tokenizer, _ = build("tiny", match_path=True)
    decision = CHOICE | {"options": [f"kind {n}" for n in range(600)]}
    model.config.tasks = {"many": {"decision": decision, "varying": []}}
    processor = MimirProcessor(tokenizer, model.config)
    record = processor.record("late", decision)
    register(model, processor, [Row(record, decision, "many")])
    with FlopCounterMode(display=False) as products:  # only some CPUs round them, so none may be used at all
        found = model.match.find(processor.collate([record]))
    assert found.options[0].tolist() == list(range(1, 601)) and not products.get_total_flops()


def test_zero_shot_scores_labels_by_their_names(fitted):
    model, processor = fitted
    classify = ZeroShotPipeline(model, processor.tokenizer)
    assert classify("x" * 20, candidate_labels=["aaaaaa", "xxxxxx"])["labels"][0] == "xxxxxx"
    with pytest.raises(ValueError, match="similarity cannot answer it"):
        classify("x" * 20, ["aaaaaa", "xxxxxx"], multi_label=True)


@pytest.mark.slow
def test_the_exported_graph_agrees(fitted, tmp_path):
    from triptych.decisions.kind import MIMIR
    from triptych.exporting import export
    from triptych.hub import checkpoints
    from triptych.hub.cards import Provenance

    pytest.importorskip("onnxscript")
    model, processor = fitted
    checkpoints.save(MIMIR, checkpoints.Checkpoint(model, processor.tokenizer, Provenance()), tmp_path, "fitted")
    export(tmp_path, tmp_path / "onnx")  # it refuses a graph whose outputs differ from the model's
    assert (tmp_path / "onnx/model.onnx").is_file()
