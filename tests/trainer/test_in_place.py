"""Windows cannot rename a folder while a file in it is mapped into memory. Linux can, but it lists what is mapped."""

import shutil
import sys
from pathlib import Path

import pytest
from support import write_lines

from triptych.files import writing

ROWS = [{"text": f"Note {n} is about bees and nothing else."} for n in range(24)]
PAIRS = [{"query": f"note {n}", "positive": row["text"]} for n, row in enumerate(ROWS)]
ODD = {"type": "yes_no", "question": "Odd?"}
REQUESTS = [{"context": f"{n}", "decision": ODD, "label": n % 2 == 1} for n in range(12)]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("words", "rows"),
    [
        ("mimir train DATA --from MODEL --max-steps 1", REQUESTS),
        ("dpr train DATA --from MODEL --max-steps 1", PAIRS),
        ("dpr adapt MODEL DATA --overwrite --max-steps 1", ROWS),
        ("byte-mamba train DATA --from MODEL --max-steps 1 --window 16", ROWS),
    ],
)
def test_no_file_is_mapped_when_its_folder_is_replaced(words, rows, tiny, cli, tmp_path, monkeypatch):
    model, mapped = shutil.copytree(tiny[words.split()[0]], tmp_path / "model"), []

    def swap(draft, folder, swap=writing._swap):
        if folder == model:
            mapped.append([line for line in Path("/proc/self/maps").read_text().splitlines() if f"{model}/" in line])
        swap(draft, folder)

    monkeypatch.setattr(writing, "_swap", swap)
    names = {"MODEL": model, "DATA": write_lines(tmp_path / "rows.jsonl", rows)}
    status, _, err = cli(*(names.get(word, word) for word in words.split()), "--out", model)
    assert status == 0 and mapped == [[]], err
