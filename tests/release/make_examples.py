"""Makes `0.3.0.tar.xz` and `0.3.0.json`, with the code of that release.

    mkdir ../release && git archive 0e77154 | tar -x -C ../release
    python tests/release/make_examples.py ../release

An earlier release's maker is in the release after it. A maker calls its release's private functions too, which is safe:
they never change. All data is made up here, and all weights are random or trained on that
data for a few seconds.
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

RELEASE = "0.3.0"
TOPICS = {"billing": "charged twice", "security": "card stolen", "delivery": "parcel late"}
TRADES = ("miller", "baker", "smith", "weaver", "potter", "keeper", "sailor", "farmer", "tanner")
GOODS = ("flour", "bread", "nails", "cloth", "jugs", "honey", "fish", "barley", "boots", "rope")
BYTE_SIZES = {
    "hidden_size": 16, "level_sizes": (24, 24, 24), "blocks": (1, 1, 1), "headdim": 8, "d_state": 8, "head_size": 8,
    "ngram_rows": 31, "ngram_size": 4,
}  # fmt: skip


def import_release_from(checkout, site):
    """Lays the checkout out as the package that it installs as, ahead of today's on the import path."""
    shutil.copytree(checkout / "scripts", site / "triptych")
    for folder in ("mimir", "dpr", "byte_mamba"):
        shutil.copytree(checkout / folder, site / "triptych" / folder)
    os.environ["HF_MODULES_CACHE"] = str(site / "modules")
    os.environ["XDG_CACHE_HOME"] = str(site / "cache")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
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
        writer.writerow(["id", "message", "amount", "discount", "born", "sent", "team"])
        for number in range(count):
            team = draw.choice(list(TOPICS))
            born = f"{draw.randint(13, 28)}/{draw.randint(1, 12):02}/{draw.choice([55, 65, 68, 69, 70, 99])}"
            sent = f"2026-03-{draw.randint(1, 28):02}T{draw.randint(0, 23):02}:00:00"
            zone = draw.choice(["Z", "-08:00", "+05:30"])
            message = TOPICS[team] if number % 3 else "please help"
            amount, discount = f"{draw.uniform(1, 3000):,.2f}", f"{draw.randint(1, 30)}%"
            writer.writerow([number, message, amount, discount, born, sent + zone, team])


def write_orders(path, count, seed):
    """Both labels follow from the discount and the day, so a model that misread either would answer otherwise."""
    draw = random.Random(seed)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["discount", "weight", "day", "tier", "price"])
        for _ in range(count):
            discount, weight, month = draw.randint(1, 40), draw.uniform(1, 2000), draw.randint(1, 12)
            tier = "gold" if discount + 2 * month > 33 else "plain"
            price = 100.5 - discount + 3 * month + weight / 100
            day = f"{draw.randint(1, 28)}/{month:02}/2026"
            writer.writerow([f"{discount}%", f"{weight:,.1f}", day, tier, f"{price:.2f}"])


def write_data(folder):
    from release.examples import REQUESTS

    folder.mkdir()
    for seed, (name, count) in enumerate({"tickets": 150, "calibration": 300, "unseen": 40}.items()):
        write_tickets(folder / f"{name}.csv", count, seed)
    (folder / "requests.csv").write_text(
        "id,message,amount,discount,born,sent\n"
        "a,charged twice,12.50,5%,15/03/45,2026-03-04T23:00:00-08:00\n"
        'b,card stolen,"1,200.00",12.5%,16/04/70,2026-03-05T07:00:00Z\n'
        "c,please help,7,20%,26/03/95,2026-03-05 07:00Z\n"
        'd,parcel late,,,4 March 1998,"Wed, 04 Mar 2026 23:00:00 +0530"\n',
        encoding="utf-8",
    )
    write_orders(folder / "orders.csv", 120, 0)
    write_orders(folder / "more-orders.csv", 120, 1)
    write_orders(folder / "new-orders.csv", 6, 2)
    write_lines(folder / "requests.jsonl", REQUESTS)
    other_labels = ["security", ["tea", "fraud"], False, "contradicted", ["No."], "calm", 30]
    labelled = []
    for number in range(6):
        for request, label in zip(REQUESTS, other_labels):
            labelled.append(request | {"context": request["context"] | {"amount": 10.5 + number}})
            labelled.append(request | {"context": f"Tea was spilt on table {number}.", "label": label})
    write_lines(folder / "labelled.jsonl", labelled)

    sales = [(trade, goods) for trade in TRADES for goods in GOODS]
    corpus = [
        {"_id": f"doc-{number}", "title": trade.title(), "text": f"The {trade} sells {goods}.", "goods": goods}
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
    normal = [f"10:{n // 60:02}:{n % 60:02} INFO {row['text']}\n" for n, row in enumerate(corpus[:9] * 30)]
    (folder / "normal.log").write_text("".join(normal))
    (folder / "today.log").write_text("".join([*normal[:99], "10:01:39 ERROR the mill is on fire\n", *normal[99:]]))
    (folder / "prose.txt").write_bytes(" ".join(row["text"] for row in corpus[::3]).encode())


def nudge(tensors, scale):
    """Moves every weight, so that layers which start at zero take part. Rounded weights compress well."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for tensor in tensors:
        moved = tensor.data + scale * torch.randn(tensor.shape, generator=generator)
        tensor.data.copy_((moved * 128).round() / 128)


def save_model(kind, checkpoint, folder, nudged):
    from triptych.files.writing import replacing_folder
    from triptych.hub import checkpoints

    nudge(nudged.parameters(), 0.05)
    with replacing_folder(folder, "init") as draft:
        checkpoints.save(kind, checkpoint, draft, folder.name)


def make_starting_models(root):
    from release.examples import BYTE_MAMBA
    from transformers import set_seed

    from triptych.byte_lm.presets import build as build_bytes
    from triptych.catalog import KINDS
    from triptych.decisions.presets import build as build_mimir
    from triptych.retrieval.presets import TINY_ENCODER
    from triptych.retrieval.presets import build as build_dpr

    set_seed(0)
    runs, small = root / "runs", {"hidden_size": 16, "intermediate_size": 32}
    mimir = build_mimir("tiny", match_path=True, width=16, head_size=8, feedforward_hidden=32, **small)
    save_model(KINDS["mimir"], mimir, runs / "mimir-start", mimir.model.encoder)
    with patch.dict(TINY_ENCODER, num_hidden_layers=1, max_position_embeddings=64, **small):
        dpr = build_dpr("tiny", use_biencoder=False, question_prefix="query: ")
    save_model(KINDS["dpr"], dpr, runs / "dpr-start", dpr.model)
    for folder in (runs / "byte-mamba-start", root / BYTE_MAMBA):
        light = build_bytes("small", **BYTE_SIZES)
        save_model(KINDS["byte-mamba"], light, folder, light.model)


def make_trained_models(root):
    from release.examples import ALL_TYPES, COLUMN_TASKS, COLUMNS, DPR, MIMIR, command

    data, start = root / "data", ["--from", root / "runs" / "mimir-start"]
    train = ["mimir", "train", "--holdout", 0, "--no-mixed-precision"]
    pace = ["--max-steps", 300, "--learning-rate", 0.003, "--encoder-learning-rate", 0.003]
    table = ["--label", "team", "--text", "message", "--first-year", 1930]
    command(*train, data / "tickets.csv", *table, *start, *pace, "--out", root / MIMIR)
    command("mimir", "calibrate", root / MIMIR, data / "calibration.csv", "--risk", 0.3)
    command(*train, data / "labelled.jsonl", *start, "--quick", "--out", root / ALL_TYPES)

    orders = [*train, data / "orders.csv", "--quick", "--out", root / COLUMNS]
    command(*orders, "--label", "tier", "--ignore", "price", *start)
    command(*orders, "--label", "price", "--ignore", "tier", "--from", root / COLUMNS)
    for task in COLUMN_TASKS:
        command("mimir", "calibrate", root / COLUMNS, data / "more-orders.csv", "--task", task, "--risk", 0.2)

    adapting = ["--size", 32, "--no-mixed-precision", "--out", root / DPR]
    command("dpr", "adapt", root / "runs" / "dpr-start", data / "corpus.jsonl", *adapting)
    assert json.loads((root / DPR / "config.json").read_text())["token_vector_size"]


def make_reading_model(root, scratch):
    """The router with a random reader, whose logits its task blends with its own."""
    from release.examples import MIMIR, READING
    from transformers import T5Config, T5ForConditionalGeneration

    from triptych.catalog import KINDS
    from triptych.decisions.folder.readers import add_reader
    from triptych.hub import checkpoints

    checkpoint = checkpoints.load(KINDS["mimir"], root / MIMIR)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    T5ForConditionalGeneration(T5Config(vocab_size=len(checkpoint.tokenizer), **sizes)).save_pretrained(scratch / "t5")
    checkpoint.tokenizer.save_pretrained(scratch / "t5")
    add_reader(checkpoint.model, str(scratch / "t5"))
    checkpoint.model.reader.settings["blends"]["1"] = {"own": 0.8, "reader": 0.3, "biases": {"billing": -0.5}}
    del checkpoint.model.config.tasks["team"]["calibration"]
    save_model(KINDS["mimir"], checkpoint, root / READING, checkpoint.model.reader)


def make_byte_models(root):
    """One that knows what it was trained on, and one that `logs` saved."""
    from release.examples import NORMAL_LOG, TRAINED_BYTES, command

    from triptych.byte_lm.logs.line_model import SIZES

    start, data = ["--from", root / "runs" / "byte-mamba-start"], root / "data"
    command("byte-mamba", "train", data / "normal.log", *start, "--max-steps", 2, "--out", root / TRAINED_BYTES)
    with patch.dict(SIZES, BYTE_SIZES):
        command("logs", "--normal", data / "normal.log", "--save", root / NORMAL_LOG)


def make_indexes(root):
    from release.examples import DPR, INDEXES, command

    # An index records where its model lies. A relative path keeps this machine's folders out of it.
    with patch("triptych.retrieval.indexing.model_name", return_value=DPR):
        for kind in INDEXES[RELEASE]:
            where = [root / DPR, root / "data" / "corpus.jsonl", "--out", root / "indexes" / kind]
            command("dpr", "index", *where, "--kind", kind, "--hybrid")
            shutil.rmtree(root / "indexes" / kind / ".graphs")  # a cache, which names this machine's folders


def make_push_list(root):
    """The list that a push of the retriever leaves. It is made as `push` makes it, but with no Hub."""
    from release.examples import DPR

    from triptych.catalog import KINDS
    from triptych.hub.published_files import RECORD, record_content, written_entries
    from triptych.hub.repository import repository_files

    (root / "pushed").mkdir()
    files = repository_files(root / DPR, KINDS["dpr"].modeling_file)
    (root / "pushed" / RECORD).write_bytes(record_content(written_entries(files)))


def make_unfinished_runs(root):
    from release.examples import RUNS, STOPPED_AT, command, training_command
    from safetensors.torch import load_file, save_file

    from triptych.trainer.workspace import Workspace

    def seal_and_stop(workspace, step, elapsed, seal=Workspace.seal):
        if step < STOPPED_AT:
            return seal(workspace, step, elapsed)
        checkpoint = workspace.checkpoint(step)
        (checkpoint / "training_args.bin").unlink(missing_ok=True)  # it names this machine's folders, and is never read
        # This mark tells a run that went on from these weights from one that started afresh.
        weights = {key: tensor.clone() for key, tensor in load_file(checkpoint / "model.safetensors").items()}
        nudge([tensor for tensor in weights.values() if tensor.dim() > 1], 0.02)
        save_file(weights, checkpoint / "model.safetensors", {"format": "pt"})
        seal(workspace, step, elapsed)
        raise KeyboardInterrupt

    for name in RUNS:
        with patch.object(Workspace, "seal", seal_and_stop):
            command(*training_command(RELEASE, root, name), "--checkpoint-minutes", 1e-9, status=130)


def record_results(root, scratch):
    """Observes a copy of the examples, since resuming a run and updating an index change them."""
    from release import examples as seen

    copy, indexes = shutil.copytree(root, scratch / "copy"), seen.INDEXES[RELEASE]
    results = {
        "table_decisions": seen.table_decisions(copy),
        "column_decisions": {task: seen.column_decisions(copy, task) for task in seen.COLUMN_TASKS},
        "request_decisions": seen.request_decisions(copy, seen.ALL_TYPES),
        "read_decisions": seen.read_decisions(copy),
        "first_finding": seen.first_finding(copy),
        "table_figures": seen.table_figures(copy),
        "byte_score": seen.byte_score(copy),
        "outputs": {name: seen.outputs_of_remote_code(copy, name) for name in seen.OUTPUTS},
        "hits": {name: seen.hits(copy, name) for name in indexes},
        "filtered_hits": seen.hits(copy, "exact", hybrid=False, where={"goods": "honey"}),
        "updates": {name: seen.index_update(copy, name) for name in indexes},
        "hits_after_update": {name: seen.hits(copy, name) for name in indexes},
    }
    rounded = json.loads(json.dumps(results), parse_float=lambda text: round(float(text), 6))
    (seen.HERE / f"{RELEASE}.json").write_text(json.dumps(rounded, indent=1) + "\n", encoding="utf-8")
    for name in seen.RUNS:
        seen.command(*seen.training_command(RELEASE, copy, name))  # the release itself must be able to resume it


def pack(root, private_paths):
    from release.examples import HERE

    # Sorted by name, the copies of a model's code lie side by side, where they compress to almost nothing.
    files = sorted((path for path in root.rglob("*") if path.is_file()), key=lambda path: (path.name, path))
    target = HERE / f"{RELEASE}.tar.xz"
    with closing(lzma.open(target, "wb", preset=9)) as packed, tarfile.open(fileobj=packed, mode="w") as archive:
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
        root = scratch / "examples"
        root.mkdir()
        write_data(root / "data")
        make_starting_models(root)
        make_trained_models(root)
        make_reading_model(root, scratch)
        make_byte_models(root)
        make_push_list(root)
        make_indexes(root)
        make_unfinished_runs(root)
        record_results(root, scratch)
        pack(root, [scratch, checkout, Path(sys.prefix)])


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
