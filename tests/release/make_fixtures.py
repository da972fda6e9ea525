"""Makes this folder's archive, results and interface list, with the code of the release.

    git worktree add ../release cf78d2a
    python tests/release/make_fixtures.py ../release

It needs running only to add a fixture. It calls the release's private functions too, which is safe: they never change.
All data is made up here, and all weights are random or trained on that data for a few seconds.
"""

import csv
import json
import lzma
import os
import random
import shutil
import sys
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

TOPICS = {"billing": "charged twice", "security": "card stolen", "delivery": "parcel late"}
TRADES = ("miller", "baker", "smith", "weaver", "potter", "keeper", "sailor", "farmer", "tanner")
GOODS = ("flour", "bread", "nails", "cloth", "jugs", "honey", "fish", "barley", "boots", "rope")


def import_release_from(checkout, site):
    """Lays the checkout out as the package that it installs as, ahead of today's on the import path."""
    shutil.copytree(checkout / "scripts", site / "triptych")
    for folder in ("mimir", "dpr", "byte_mamba"):
        shutil.copytree(checkout / folder, site / "triptych" / folder)
    os.environ["HF_MODULES_CACHE"] = str(site / "modules")
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    sys.path[:0] = [str(site), str(Path(__file__).resolve().parents[1])]
    import triptych

    assert Path(triptych.__file__).is_relative_to(site)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def write_tickets(path, count, seed):
    """A third of the messages say nothing of the team, so that a calibrated model defers some and decides others."""
    draw = random.Random(seed)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "message", "amount", "born", "sent", "team"])
        for number in range(count):
            team = draw.choice(list(TOPICS))
            born = f"{draw.randint(13, 28)}/{draw.randint(1, 12):02}/{draw.choice([45, 65, 68, 69, 70, 99])}"
            sent = f"2026-03-{draw.randint(1, 28):02}T{draw.randint(0, 23):02}:00:00"
            zone = draw.choice(["Z", "-08:00", "+05:30"])
            message = TOPICS[team] if number % 3 else "please help"
            writer.writerow([number, message, f"{draw.uniform(1, 3000):,.2f}", born, sent + zone, team])


def write_data(folder):
    from release.observations import REQUESTS

    folder.mkdir()
    for seed, (name, count) in enumerate({"tickets": 90, "calibration": 150, "unseen": 40}.items()):
        write_tickets(folder / f"{name}.csv", count, seed)
    (folder / "requests.csv").write_text(
        "id,message,amount,born,sent\n"
        "a,charged twice,12.50,15/03/65,2026-03-04T23:00:00-08:00\n"
        'b,card stolen,"1,200.00",16/04/70,2026-03-05T07:00:00Z\n'
        "c,please help,7,26-03-15,2026-03-05 07:00\n"
        'd,parcel late,,4 March 1998,"Wed, 04 Mar 2026 23:00:00 +0530"\n',
        encoding="utf-8",
    )
    write_lines(folder / "requests.jsonl", REQUESTS)
    others = [request | {"context": "Tea was spilt."} for request in REQUESTS]
    others[-2]["label"], others[-1]["label"] = "calm", 30
    write_lines(folder / "labelled.jsonl", [*REQUESTS, *others])

    sales = [(trade, goods) for trade in TRADES for goods in GOODS]
    corpus = [
        {"_id": f"doc-{number}", "title": trade.title(), "text": f"The {trade} sells {goods}."}
        for number, (trade, goods) in enumerate(sales)
    ]
    write_lines(folder / "corpus.jsonl", corpus)
    changed = [corpus[0], corpus[1] | {"text": "Bees live in hives."}, {"_id": "new", "text": "7 ferries"}]
    write_lines(folder / "new-corpus.jsonl", changed)
    pairs = [
        {"query": f"Who sells {goods}?", "pos": [f"The {trade} sells {goods}."], "neg": ["No."], "answers": [trade]}
        for trade, goods in zip(TRADES, GOODS)
    ]
    write_lines(folder / "pairs.jsonl", pairs)
    (folder / "prose.txt").write_bytes(" ".join(row["text"] for row in corpus[::3]).encode())


def nudge(tensors, scale):
    """Moves every weight, so that layers which start at zero take part. Rounded weights compress well."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for tensor in tensors:
        moved = tensor.data + scale * torch.randn(tensor.shape, generator=generator)
        tensor.data.copy_((moved * 128).round() / 128)


def save_model(checkpoint, folder):
    from triptych import checkpoints
    from triptych.outputs import replacing_folder

    nudge(checkpoint.model.parameters(), 0.05)
    with replacing_folder(folder, "init") as draft:
        checkpoints.save(checkpoint, draft, folder.name)


def make_models(root):
    from release.observations import BYTE_MAMBA, DPR, MIMIR, command
    from transformers import set_seed

    from triptych.byte_lm.building import build as build_bytes
    from triptych.decisions.building import build as build_mimir
    from triptych.retrieval.building import TINY_ENCODER
    from triptych.retrieval.building import build as build_dpr

    set_seed(0)
    runs, data = root / "runs", root / "data"
    small = {"hidden_size": 16, "intermediate_size": 32}
    save_model(build_mimir("tiny", width=16, head_size=8, feedforward_hidden=32, **small), runs / "mimir-start")
    with patch.dict(TINY_ENCODER, num_hidden_layers=1, max_position_embeddings=64, **small):
        save_model(build_dpr("tiny"), runs / "dpr-start")
    # int8 leaves a layer of under 65,536 weights exact, so this model needs a wide one.
    with patch.dict(TINY_ENCODER, num_hidden_layers=1, max_position_embeddings=64, intermediate_size=2048):
        save_model(build_dpr("tiny", use_biencoder=True, question_prefix="query: "), root / DPR)
    sizes = {"hidden_size": 16, "headdim": 16, "d_state": 8, "position_period": 64}
    save_model(build_bytes("tiny", **sizes), runs / "byte-mamba-start")
    save_model(build_bytes("tiny", **sizes), root / BYTE_MAMBA)

    table = ["--label", "team", "--text", "message", "--holdout", 0, "--from", runs / "mimir-start"]
    pace = ["--max-steps", 400, "--learning-rate", 0.003, "--encoder-learning-rate", 0.003, "--no-mixed-precision"]
    command("mimir", "train", data / "tickets.csv", "--out", root / MIMIR, *table, *pace)
    command("mimir", "calibrate", root / MIMIR, data / "calibration.csv", "--risk", 0.2)


def make_indexes(root):
    from release.observations import DPR, INDEXES, command

    # An index records where its model lies. A relative path keeps this machine's folders out of it.
    with patch("triptych.retrieval.indexing.model_name", return_value=DPR):
        for name, (kind, precision) in INDEXES.items():
            where = [root / DPR, root / "data" / "corpus.jsonl", "--out", root / "indexes" / name]
            command("dpr", "index", *where, "--kind", kind, "--precision", precision)


def make_unfinished_runs(root):
    from release.observations import RUNS, STOPPED_AT, command, training_command
    from safetensors.torch import load_file, save_file

    from triptych.workspace import Workspace

    def seal_and_stop(workspace, step, elapsed, seal=Workspace.seal):
        seal(workspace, step, elapsed)
        if step == STOPPED_AT:
            raise KeyboardInterrupt

    for name in RUNS:
        with patch.object(Workspace, "seal", seal_and_stop):
            command(*training_command(root, name), "--checkpoint-minutes", 1e-9, status=130)
        checkpoint = root / "runs" / f"{name}.unfinished" / f"checkpoint-{STOPPED_AT}"
        (checkpoint / "training_args.bin").unlink()  # it names this machine's folders, and resuming never reads it
        # Training repeats exactly, so a run that started afresh would end with the same weights, but for this mark.
        weights = {key: tensor.clone() for key, tensor in load_file(checkpoint / "model.safetensors").items()}
        nudge([tensor for tensor in weights.values() if tensor.dim() > 1], 0.02)
        save_file(weights, checkpoint / "model.safetensors", {"format": "pt"})


def record_results(root, scratch):
    """Observes a copy of the fixtures, since resuming a run and updating an index change them."""
    import transformers
    from release import interface
    from release import observations as seen

    copy = shutil.copytree(root, scratch / "copy")
    results = {
        "transformers": transformers.__version__,
        "table_decisions": seen.table_decisions(copy),
        "request_decisions": seen.request_decisions(copy),
        "table_figures": seen.table_figures(copy),
        "byte_score": seen.byte_score(copy),
        "outputs": {name: seen.outputs_of_remote_code(copy, name) for name in seen.OUTPUTS},
        "hits": {name: seen.hits(copy, name) for name in seen.INDEXES},
        "updates": {name: seen.index_update(copy, name) for name in seen.INDEXES},
        "hits_after_update": {name: seen.hits(copy, name) for name in seen.INDEXES},
    }
    rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 6))
    seen.RESULTS.write_text(json.dumps(rounded, indent=1) + "\n", encoding="utf-8")
    for name in seen.RUNS:
        seen.command(*seen.training_command(copy, name))
        shutil.copyfile(copy / "runs" / name / "model.safetensors", root / "runs" / f"{name}-final.safetensors")
    listed = interface.python_interface() | interface.command_interface() | interface.output_interface(copy)
    seen.INTERFACE.write_text(interface.as_text(listed), encoding="utf-8")


def pack(root, private_paths):
    from release.observations import ARCHIVE

    # Sorted by name, the copies of a model's code lie side by side, where they compress to almost nothing.
    files = sorted((path for path in root.rglob("*") if path.is_file()), key=lambda path: (path.name, path))
    with closing(lzma.open(ARCHIVE, "wb", preset=9)) as packed, tarfile.open(fileobj=packed, mode="w") as archive:
        for path in files:
            content = path.read_bytes()
            assert not any(bytes(private) in content for private in private_paths), f"{path} names this machine"
            entry = tarfile.TarInfo(path.relative_to(root).as_posix())  # with no owner and no time
            entry.size = len(content)
            with path.open("rb") as file:
                archive.addfile(entry, file)


def main(checkout):
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary).resolve()
        import_release_from(checkout, scratch / "site")
        root = scratch / "fixtures"
        root.mkdir()
        write_data(root / "data")
        make_models(root)
        make_indexes(root)
        make_unfinished_runs(root)
        record_results(root, scratch)
        pack(root, [scratch, checkout, Path(sys.prefix)])


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
