import pytest
from transformers import AutoProcessor

from triptych.decisions.examples import read_training_examples
from triptych.decisions.holdout import split
from triptych.decisions.settings import TableTask
from triptych.options import FileOptions


@pytest.fixture
def parts(tiny, tmp_path):
    path = tmp_path / "rows.csv"
    rows = (f"note {n % 50},customer {n % 10},2026-01-{1 + n % 25:02},{'ab'[n % 2]}\n" for n in range(100))
    path.write_text("text,customer,day,label\n" + "".join(rows))

    def read(group=None, time=None):
        processor = AutoProcessor.from_pretrained(tiny["mimir"], trust_remote_code=True)
        task = TableTask(label="label", text=("text",))
        return split(
            read_training_examples(path, processor, None, task, FileOptions(), group, time)[0], 0.2, 0, 0, set()
        )

    return read


@pytest.mark.parametrize(("settings", "key"), [({}, "digest"), ({"group": "customer"}, "group")])
def test_equal_rows_and_groups_stay_on_one_side(settings, key, parts):
    training, held_out = parts(**settings)
    assert len(held_out) == 20 and not {getattr(e, key) for e in training} & {getattr(e, key) for e in held_out}


def test_the_latest_rows_are_kept_back(parts):
    training, held_out = parts(time="day")
    assert max(example.time for example in training) < min(example.time for example in held_out)
