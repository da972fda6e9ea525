import pytest

from triptych.decisions.presets import build
from triptych.mimir.processing_mimir import MimirProcessor


@pytest.mark.parametrize(("limit", "expected"), [(None, [True, True]), (2, [True, False])])
def test_only_a_model_that_states_a_limit_stops_crossing_at_it(limit, expected, tmp_path):
    model, tokenizer, _ = build("tiny", crossing_tokens=2048, crossing_options=limit)
    model.config.save_pretrained(tmp_path)
    processor = MimirProcessor(tokenizer, type(model.config).from_pretrained(tmp_path))
    decisions = ({"type": "choice", "question": "Which?", "options": list(options)} for options in ("ab", "abc"))
    assert [processor.record("A short note.", decision).crossed for decision in decisions] == expected
