from collections import Counter

import pytest
from support import write_lines

from triptych.decisions.data.holdout import split
from triptych.decisions.data.training_rows import open_table, read_labelled
from triptych.decisions.settings import Recipe, TableTask
from triptych.mimir.processing_mimir import MimirProcessor
from triptych.options import FileOptions


@pytest.fixture
def processor(tiny):
    return MimirProcessor.from_pretrained(tiny["mimir"])


@pytest.fixture
def read(processor, tmp_path):
    def examples(notes, **recipe):
        rows = (f"{note},customer {n % 100},2026-01-{1 + n % 25:02},{'ab'[n % 2]}\n" for n, note in enumerate(notes))
        (tmp_path / "rows.csv").write_text("text,customer,day,label\n" + "".join(rows))
        task = TableTask(label="label", text=("text",), ignore=("customer", "day"))
        table = open_table(tmp_path / "rows.csv", task, Recipe(**recipe), FileOptions())
        return read_labelled(table, processor, None, task, Recipe(**recipe), FileOptions())

    return examples


def texts(examples):
    return Counter(example.record.segments[0].text for example in examples)


@pytest.mark.slow
def test_a_rare_texts_copies_never_train_the_model_that_it_tests(read):
    training, held_out = split(read(f"note {n % 200}" for n in range(1000)), None, 40, 0, set())
    assert len(held_out) == 40 and not texts(training).keys() & texts(held_out).keys()
    assert len(training) == 1000 - 5 * len(texts(held_out))


@pytest.mark.parametrize("learned_before", [False, True])
def test_a_frequent_text_has_its_share_of_both_sides(read, learned_before):
    examples = read("often" if n % 5 == 0 else f"note {n}" for n in range(1000))
    training, held_out = split(examples, 0.3, 0, 0, {examples[0].digest} if learned_before else set())
    for side in (training, held_out):
        assert texts(side)["often"] / len(side) == pytest.approx(0.2, abs=0.05)


def test_rows_that_the_starting_model_learned_are_not_held_out(read):
    examples = read(f"note {n}" for n in range(100))
    held_out = split(examples, 0.2, 0, 0, {example.digest for example in examples[:70]})[1]
    assert len(held_out) == 20 and texts(held_out).keys() <= texts(examples[70:]).keys()


def test_whole_groups_are_held_out_until_there_are_enough_of_them(read):
    training, held_out = split(read(map(str, range(500)), group="customer"), None, 20, 0, set())
    groups = {example.group for example in held_out}
    assert (len(groups), len(held_out)) == (20, 100) and not groups & {example.group for example in training}


def test_the_latest_rows_are_kept_back(read):
    training, held_out = split(read(map(str, range(100)), time="day"), 0.2, 0, 0, set())
    assert len(held_out) == 20 and max(e.time for e in training) < min(e.time for e in held_out)


def test_times_in_different_zones_are_ordered_as_instants(processor, tmp_path):
    row = {"context": "x", "decision": {"type": "yes_no", "question": "So?"}, "label": True}
    path = write_lines(
        tmp_path / "rows.jsonl", [row | {"at": at} for at in ("2026-03-04T23:00-08:00", "2026-03-05T06:00Z")]
    )
    first, second = read_labelled(path, processor, None, TableTask(), Recipe(time="at"), FileOptions())
    assert first.time - second.time == 3600
