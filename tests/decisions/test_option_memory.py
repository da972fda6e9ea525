import pytest
import torch
from safetensors.torch import load_file
from support import close, randomise, write_lines

from triptych.decisions.fitting.option_memory import FEWEST_OPTIONS, PERIOD, OptionMemory
from triptych.decisions.presets import build
from triptych.mimir.processing_mimir import MimirProcessor
from triptych.trainer.workspace import Workspace

MANY = {"type": "choice", "question": "Which?", "options": [f"kind {n}" for n in range(FEWEST_OPTIONS)]}
FEW = {"type": "yes_no", "question": "Late?"}


@pytest.mark.parametrize("step", range(1, PERIOD + 1))
def test_remembered_options_give_the_same_outputs_and_are_not_encoded(step):
    model, tokenizer, _ = build("tiny")
    processor = MimirProcessor(tokenizer, randomise(model).config)
    records = [processor.record(f"note {n}", decision) for n, decision in enumerate([FEW, MANY, MANY])]
    memory = OptionMemory(model, processor, records)
    memory.collate(records, 1)
    inputs = memory.collate(records, step)
    assert inputs["candidate_text_mask"].any(1).sum() == 2 + FEWEST_OPTIONS * (step == PERIOD)
    close(model(**inputs).utilities, model(**processor.collate(records)._asdict()).utilities)


@pytest.mark.slow
def test_a_run_resumes_with_the_vectors_that_it_had(tiny, cli, tmp_path, monkeypatch):
    rows = ({"context": f"note {n}", "decision": MANY, "label": f"kind {n}"} for n in range(8))
    words = ("mimir", "train", write_lines(tmp_path / "rows.jsonl", rows), "--from", tiny["mimir"], "--max-steps", 6)
    words += ("--checkpoint-minutes", 1e-9, "--out")
    assert cli(*words, tmp_path / "whole")[0] == 0
    seal = Workspace.seal

    def interrupt(workspace, step, elapsed):
        seal(workspace, step, elapsed)
        if step == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Workspace, "seal", interrupt)
    assert [cli(*words, tmp_path / "broken")[0] for _ in range(2)] == [130, 0]
    whole, broken = (load_file(tmp_path / name / "model.safetensors") for name in ("whole", "broken"))
    assert all(torch.equal(whole[name], broken[name]) for name in whole)
