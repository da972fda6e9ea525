"""`triptych logs` beside four methods without a model. All get the same kinds of line, and the same other signals.

choosing: each method's settings are chosen on the first half of BGL, and on logs with planted faults.
quality: the chosen settings, on BGL's second half and four failed runs of a build system. Ours are the defaults.
quiet: how many findings a normal day gives.
speed: the whole command, beside Drain3.
"""

import json
import lzma
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from common import RUNS, arguments, record
from drain3 import TemplateMiner
from drain3.template_miner_config import TemplateMinerConfig
from planted_logs import FORMATS, Task, many_kinds, planted
from sklearn.metrics import average_precision_score, roc_auc_score
from timing import apart, peak_mb

from triptych.byte_lm.findings import count_lines, examine
from triptych.byte_lm.logs.folding import WORD, fold, split_values, without_colour
from triptych.byte_lm.logs.line_model import learn_lines
from triptych.byte_lm.logs.novelty import Learn, Surprise, learn_normal, with_repeats
from triptych.byte_lm.logs.ranking import Finding, all_findings
from triptych.byte_lm.logs.records import Joiner
from triptych.byte_lm.logs.tally import Tally
from triptych.byte_lm.sources import as_text
from triptych.cli.allocator import keep_freed_memory

FAILED_RUNS = ("dib-01", "mock-01", "syslog-01", "testr-nodepool-01")
# A method's bits are multiplied by a scale, and by a power of the line's length.
SCALES, LENGTH_POWERS = (1, 4, 16), (0.0, -0.5, 0.5)
DIGIT_TOKEN = re.compile(rb"\S*\d\S*")


def spread(bits: Callable[[str], float]) -> Surprise:
    return lambda names: [np.full(len(name), bits(name) / len(name)) for name in names]


def unseen_words(known: Sequence[str]) -> Surprise:
    words = {word for name in known for word in WORD.findall(name.lower())}
    return spread(lambda name: 1 + 10 * len(set(WORD.findall(name.lower())) - words))


def unseen_trigrams(known: Sequence[str]) -> Surprise:
    def trigrams(name: str) -> set[str]:
        return {name[at : at + 3] for at in range(len(name) - 2)}

    seen = set().union(*map(trigrams, known))
    return spread(lambda name: 1 + 3 * len(trigrams(name) - seen))


def xz(known: Sequence[str]) -> Surprise:
    """How much a line adds to the packed size of the normal kinds."""

    def packed(text: str) -> int:
        filters = [{"id": lzma.FILTER_LZMA2, "preset": 6, "dict_size": 2**20, "pb": 0}]
        return len(lzma.compress(text.encode("utf-8", "replace"), lzma.FORMAT_RAW, filters=filters))

    before = packed(text := "".join(f"{name}\n" for name in known))
    return spread(cache(lambda name: 8 * max(1, packed(f"{text}{name}\n") - before)))


def drain3(similarity: float, known: Sequence[str]) -> Surprise:
    """A line is new if it fits none of the templates that Drain3 has mined."""
    config = TemplateMinerConfig()
    config.drain_sim_th = similarity
    miner = TemplateMiner(config=config)
    for name in known:
        miner.add_log_message(name)
    return spread(lambda name: 1 if miner.match(name, "always") else len(name))


def byte_model(known: Sequence[str]) -> Surprise:
    model, bits = learn_lines(known), dict[str, np.ndarray]()

    def surprise(names: Sequence[str]) -> list[np.ndarray]:
        unscored = [name for name in names if name not in bits]
        bits.update(zip(unscored, model(unscored)))
        return [bits[name] for name in names]

    return surprise


METHODS: dict[str, dict[str, Learn]] = {
    "byte model": {"": byte_model},
    "unseen words": {"": unseen_words},
    "unseen trigrams": {"": unseen_trigrams},
    "xz": {"": xz},
    "Drain3": {str(similarity): partial(drain3, similarity) for similarity in (0.4, 0.7, 0.9)},
    "every new kind alike": {"": lambda _: spread(lambda name: (len(name) + 16) ** 0.75 * 3)},
}


def written(name: str, lines: Sequence[bytes]) -> Path:
    (path := RUNS / "data" / f"{name}.log").write_bytes(b"".join(line + b"\n" for line in lines))
    return path


def bgl(data: Path, split: int, end: int) -> Task:
    """It learns from the normal lines before `split`, and is asked about all lines from there to `end`."""
    rows = [line.split(b" ", 1) for line in (data / "bgl" / "BGL_2k.log").read_bytes().splitlines()]
    normal = [line for label, line in rows[:split] if label == b"-"]
    return Task(normal, [line for _, line in rows[split:end]], [label != b"-" for label, _ in rows[split:end]])


def failed_run(folder: Path) -> Task:
    good, failed = (
        (folder / name).read_bytes().removesuffix(b"\n").split(b"\n") for name in ("good.log", "failed.log")
    )
    odd = set(json.loads((folder / "anomalies.json").read_text()))
    return Task(good, failed, [number in odd for number in range(1, len(failed) + 1)])


def choosing_tasks(data: Path) -> dict[str, list[Task]]:
    return {
        "bgl": [bgl(data, split, 1000) for split in (100, 330, 700)],
        "planted": [planted(form, seed) for form in FORMATS for seed in range(2)],
    }


def places_in_ranking(task: Task, log: Tally, findings: list[Finding]) -> dict[int, int]:
    """For each line that is not blank, the rank of the first finding that stands for it."""
    ranks, joiner = {finding.subject: rank for rank, finding in enumerate(findings)}, Joiner()
    texts = (without_colour(as_text(line)).rstrip() for line in task.lines)
    records = [joiner.add(number, text) for number, text in enumerate(texts) if text] + [joiner.close()]
    places = {}
    for lines in records:
        names = [log.name_of(fold(text)) for _, text in lines]
        whole = ("", *dict.fromkeys(filter(log.is_new, names)))
        for (number, text), name in zip(lines, names):
            subjects = [(name,), *((name, *field) for field in enumerate(split_values(text)[1]))]
            is_in_record = whole in ranks and len(lines) > 1 and log.is_new(name)
            places[number] = (
                ranks[whole] if is_in_record else min(ranks.get(one, len(findings) - 1) for one in subjects)
            )
    return places


def measured(task: Task, log: Tally, findings: list[Finding]) -> dict[str, float]:
    places = places_in_ranking(task, log, findings)
    alerts = {rank for number, rank in places.items() if task.is_alert[number]}
    oddness = [findings[places[number]].oddness if number in places else 0 for number in range(len(task.lines))]
    # A grouping that is not ours: lines are alike if they differ only in the tokens that hold a digit.
    plain: dict[bytes, tuple[bool, float]] = {}
    for line, is_alert, own in zip(task.lines, task.is_alert, oddness):
        was_alert, most = plain.get(key := DIGIT_TOKEN.sub(b"0", line), (False, 0))
        plain[key] = (is_alert or was_alert, max(own, most))
    has_alert = [rank in alerts for rank in range(len(findings))]
    return {
        "average_precision": average_precision_score(has_alert, [finding.oddness for finding in findings]),
        "average_precision_by_digit_tokens": average_precision_score(*zip(*plain.values())),
        "auroc_over_lines": roc_auc_score(task.is_alert, oddness),
        "first_alert": min(alerts) + 1,
        "findings": sum(finding.is_odd for finding in findings),
        "alerts_found": sum(findings[rank].is_odd for rank in alerts),
        "alerts": len(alerts),
    }


def trials(task: Task, learn: Learn, settings: Sequence[Sequence[float]]) -> list[dict[str, float]]:
    """What `examine` does, with `learn` in place of the byte model, for each scale and power."""
    normal = count_lines([written("normal", task.normal)])
    log, learned = count_lines([written("today", task.lines)], normal), cache(learn)
    new = {name: kind for name, kind in log.kinds.items() if log.is_new(name)}

    def rescaled(scale: float, power: float, known: Sequence[str]) -> Surprise:
        return lambda names: [bits * scale * (len(bits) / 60) ** power for bits in learned(tuple(known))(names)]

    judges = (learn_normal(normal, partial(rescaled, scale, power)) for scale, power in settings)
    return [measured(task, log, all_findings(log, with_repeats(judge(new), log))) for judge in judges]


def choosing(data: Path) -> dict[str, Any]:
    settings, figures = list(product(SCALES, LENGTH_POWERS)), {}
    for method, variants in METHODS.items():
        tried: dict[tuple[Any, ...], list[float]] = {}
        for variant, learn in variants.items():
            by_source = [
                np.mean([[own["average_precision"] for own in trials(task, learn, settings)] for task in tasks], axis=0)
                for tasks in choosing_tasks(data).values()
            ]
            tried |= {(variant, *setting): own for setting, own in zip(settings, np.transpose(by_source).tolist())}
        best = max(tried, key=lambda setting: sum(tried[setting]))
        figures[method] = {"chosen": best, "bgl_and_planted": tried[best], "unscaled": tried[best[0], 1, 0.0]}
    return figures


def quality(data: Path) -> dict[str, Any]:
    tasks = {"bgl": bgl(data, 1000, 2000)} | {name: failed_run(data / "failed_runs" / name) for name in FAILED_RUNS}
    chosen, figures = json.loads((RUNS / "byte-logs-choosing.json").read_text()), {}
    for method, variants in METHODS.items():
        variant, *setting = ("", 1, 0.0) if method == "byte model" else chosen[method]["chosen"]
        own = {name: trials(task, variants[variant], [setting])[0] for name, task in tasks.items()}
        means = ("average_precision", "average_precision_by_digit_tokens")
        figures[method] = {f"mean_{name}": statistics.mean(one[name] for one in own.values()) for name in means} | own
    return figures


def quiet(_: Path) -> dict[str, Any]:
    tasks = {f"{form} {seed}": planted(form, seed, faults=0, harmless=0) for form in FORMATS for seed in (10, 11)}
    return {
        name: len(examine(written("today", task.lines), normal=written("normal", task.normal)).findings)
        for name, task in tasks.items()
    }


def drain3_on(paths: list[Path]) -> dict[str, float]:
    """It is given each line without its time and level. With them, it compares a line with every template."""
    miner, started = TemplateMiner(config=TemplateMinerConfig()), time.perf_counter()
    for path in paths:
        with path.open(encoding="utf-8") as file:
            for line in file:
                miner.add_log_message(line.rstrip().split(" ", 3)[3])
    return {"seconds": time.perf_counter() - started, "templates": len(miner.drain.clusters), "peak_mb": peak_mb()}


def speed(_: Path) -> dict[str, Any]:
    program = (
        "import sys; from triptych.cli import main; main(sys.argv[1:]); "
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    figures = {}
    for lines in (5000, 1_000_000):
        paths = [written("normal", many_kinds(1, min(lines, 100_000))), written("today", many_kinds(2, lines))]
        started = time.perf_counter()
        words = [sys.executable, "-c", program, "logs", str(paths[1]), "--normal", str(paths[0]), "--json"]
        *findings, peak = subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout.splitlines()
        ours = {"seconds": time.perf_counter() - started, "findings": len(findings), "peak_mb": int(peak) // 1024}
        figures[f"{lines} lines"] = {"ours": ours, "Drain3": apart(drain3_on, paths)}
    return figures


if __name__ == "__main__":
    parts = {part.__name__: part for part in (choosing, quality, quiet, speed)}
    given = arguments(__doc__, list(parts))
    keep_freed_memory()  # as the command does
    for name in given.only:
        record(f"byte-logs-{name}", parts[name](given.data))
