"""`triptych logs` beside grep and Drain3.

choosing: BGL's first half, and logs with planted faults. Settings were chosen on these too.
builds: failed builds against good ones. Settings were chosen on every second project, and the others are held out.
earlier: how the kinds of line rank in BGL's second half and in four failed runs of a build system.
programs: real programs, and nginx: a good run against another, and a failed one against a good one.
speed: the whole command.
byte_model: beside release 0.3.0, whose byte model judged the new kinds, on as many builds as fit in --minutes.
"""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from common import RUNS, arguments, record
from planted_logs import FORMATS, Task, many_kinds, planted
from program_logs import make_logs
from sklearn.metrics import average_precision_score

from triptych.byte_lm.findings import count_lines, examine
from triptych.logs.folding import QUICK_VALUE, split_lines
from triptych.logs.tally import Tally

FAILED_RUNS = ("dib-01", "mock-01", "syslog-01", "testr-nodepool-01")
DIGIT_TOKEN = re.compile(r"\S*\d\S*")
PEAK = "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
OURS = "import sys; from triptych.cli import main; main(['logs', sys.argv[2], '--normal', sys.argv[1], '--json'])"
# It is given each line without its time and level. With them, it compares a line with every template.
DRAIN3 = """import sys; from drain3 import TemplateMiner; from drain3.template_miner_config import TemplateMinerConfig
miner = TemplateMiner(config=TemplateMinerConfig())
for path in sys.argv[1:]:
    for line in open(path): miner.add_log_message(line.rstrip().split(" ", 3)[3])"""
KINDS = """import sys, json; from triptych.byte_lm.findings import examine
kinds = examine(sys.argv[2], normal=sys.argv[1]).kinds
print(json.dumps([(kind.first_line, kind.text.count("\\n"), kind.oddness) for kind in kinds if kind.first_line]))"""

Method = Callable[[Path, Path], list[int | None]]  # for a log and a normal one, the line of each thing reported


def lines_of(path: Path) -> list[str]:
    return [line for _, lines in split_lines([path.read_bytes()]) for line in lines]


def written(name: str, lines: list[str]) -> Path:
    (path := RUNS / "data" / f"{name}.log").write_text("".join(f"{line}\n" for line in lines), newline="")
    return path


def ours(log: Path, normal: Path) -> list[int | None]:
    """The line of a record is the one that is marked."""
    leads = [incident.lead for incident in examine(log, normal=normal).incidents]
    return [lead.first_line and lead.first_line + lead.text.count("\n", 0, lead.span[0]) for lead in leads]


def grep(log: Path, _: Path) -> list[int | None]:
    return [number for number, line in enumerate(lines_of(log), 1) if re.search("error|fail", line, re.IGNORECASE)]


def drain3(similarity: float, only_errors: bool, log: Path, normal: Path) -> list[int | None]:
    """Each line that starts a template which the normal log lacks. Words with a digit are masked first."""
    from drain3 import TemplateMiner
    from drain3.template_miner_config import TemplateMinerConfig

    config = TemplateMinerConfig()
    config.drain_sim_th = similarity
    miner, errors = TemplateMiner(config=config), set(grep(log, normal))
    for line in lines_of(normal):
        miner.add_log_message(DIGIT_TOKEN.sub("0", line))
    changes = (miner.add_log_message(DIGIT_TOKEN.sub("0", line))["change_type"] for line in lines_of(log))
    new = [number for number, change in enumerate(changes, 1) if change == "cluster_created"]
    return [number for number in new if number in errors or not only_errors]


METHODS: dict[str, Method] = {"ours": ours, "grep": grep} | {
    f"Drain3 at {similarity}{', then grep' * only_errors}": partial(drain3, similarity, only_errors)
    for similarity in (0.2, 0.4, 0.7)
    for only_errors in (False, True)
}


def halves(data: Path) -> dict[str, list[Path]]:
    folders = sorted((data / "failed_builds").iterdir())
    projects = sorted({folder.name.split("_")[0] for folder in folders})
    return {
        half: [folder for folder in folders if folder.name.split("_")[0] in projects[start::2]]
        for start, half in enumerate(("choosing", "held out"))
    }


def on_builds(method: Method, folders: list[Path]) -> dict[str, Any]:
    found = {folder: method(folder / "failed.log", folder / "good.log") for folder in folders}
    right = [bool(own) and own[0] in json.loads((at / "anomalies.json").read_text()) for at, own in found.items()]
    return {"first_in_error": sum(right), "of": len(right), "median": statistics.median(map(len, found.values()))}


def builds(data: Path) -> dict[str, Any]:
    return {name: {half: on_builds(own, at) for half, at in halves(data).items()} for name, own in METHODS.items()}


def ranking(log: Path, normal: Path, alerts: set[int]) -> dict[str, float]:
    """A finding is right if a line that it stands for is an alert."""
    report, tally = examine(log, normal=normal), count_lines([log], Tally("", count_lines([normal], Tally())))
    ranks = {name: rank for rank, kind in reversed(list(enumerate(report.kinds))) for name in kind.subject}
    values = {
        (tally.name_of(kind.text), kind.text[slice(*kind.span)]): rank
        for rank, kind in enumerate(report.kinds)
        if kind.reason == "value"
    }
    right, plain = set(), dict[str, tuple[bool, float]]()
    for number, line in enumerate(lines_of(log), 1):
        name, last = tally.name_of(line.strip().rpartition("\r")[2]), len(report.kinds) - 1
        rank = min([ranks.get(name, last), *(values.get((name, own), last) for own in QUICK_VALUE.findall(line))])
        right |= {rank} if number in alerts and name else set()
        # A grouping that is not ours: lines are alike if they differ only in the tokens that hold a digit.
        was_alert, most = plain.get(key := DIGIT_TOKEN.sub("0", line), (False, 0))
        plain[key] = (number in alerts or was_alert, max(report.kinds[rank].oddness, most))
    oddness = [kind.oddness for kind in report.kinds]
    return {
        "average_precision": average_precision_score([rank in right for rank in range(len(oddness))], oddness),
        "by_digit_tokens": average_precision_score(*zip(*plain.values())),
        "incidents": len(report.incidents),
    }


def on_task(task: Task) -> dict[str, float]:
    alerts = {number for number, is_alert in enumerate(task.is_alert, 1) if is_alert}
    return ranking(written("today", task.lines), written("normal", task.normal), alerts)


def bgl(data: Path, split: int, end: int) -> Task:
    """It learns from the normal lines before `split`, and is asked about all lines from there to `end`."""
    rows = [line.split(" ", 1) for line in lines_of(data / "bgl" / "BGL_2k.log")]
    normal = [line for label, line in rows[:split] if label == "-"]
    return Task(normal, [line for _, line in rows[split:end]], [label != "-" for label, _ in rows[split:end]])


def choosing(data: Path) -> dict[str, Any]:
    tasks = {f"bgl from {split}": bgl(data, split, 1000) for split in (100, 330, 700)}
    tasks |= {f"{form} {seed}": planted(form, seed) for form in FORMATS for seed in range(2)}
    return {name: on_task(task) for name, task in tasks.items()}


def earlier(data: Path) -> dict[str, Any]:
    figures = {"bgl": on_task(bgl(data, 1000, 2000))}
    for at in (data / "failed_runs" / name for name in FAILED_RUNS):
        figures[at.name] = ranking(
            at / "failed.log", at / "good.log", set(json.loads((at / "anomalies.json").read_text()))
        )
    return figures | {"mean": {name: statistics.mean(own[name] for own in figures.values()) for name in figures["bgl"]}}


def programs(_: Path) -> dict[str, Any]:
    make_logs(folder := RUNS / "program-logs")
    return {
        log.stem: {name: len(own(log, folder / f"{log.name.split('.')[0]}.good.log")) for name, own in METHODS.items()}
        for log in sorted(set(folder.iterdir()) - set(folder.glob("*.good.log")))
    }


def whole_program(program: str, paths: list[Path]) -> dict[str, float]:
    started, before = time.perf_counter(), sum(os.times()[2:4])
    done = subprocess.run([sys.executable, "-c", f"{program}\n{PEAK}", *paths], capture_output=True, check=True)
    times = {"seconds": time.perf_counter() - started, "cpu_seconds": sum(os.times()[2:4]) - before}
    return times | {"peak_mb": int(done.stdout.splitlines()[-1]) // 1024}


def in_turns(lines: int, repeats: int) -> dict[str, dict[str, float]]:
    paths = [written("normal", many_kinds(1, min(lines, 100_000))), written("today", many_kinds(2, lines))]
    turns = [[whole_program(program, paths) for program in (OURS, DRAIN3)] for _ in range(repeats)]
    return {
        name: {figure: statistics.median(run[figure] for run in runs) for figure in runs[0]}
        for name, runs in zip(("ours", "Drain3"), zip(*turns))
    }


def speed(_: Path) -> dict[str, Any]:
    return {"5,000 lines": in_turns(5000, 9), "a million lines": in_turns(1_000_000, 1)}


def kinds_by(python: str, folder: Path) -> dict[str, float]:
    """Both releases list their kinds alike. One is right if its first example holds a line of the error."""
    started, alerts = time.perf_counter(), set(json.loads((folder / "anomalies.json").read_text()))
    kinds = json.loads(subprocess.check_output([python, "-P", "-c", KINDS, folder / "good.log", folder / "failed.log"]))
    right = [not alerts.isdisjoint(range(first, first + more + 1)) for first, more, _ in kinds]
    return {
        "average_precision": average_precision_score(right, [oddness for *_, oddness in kinds]),
        "first_in_error": right[0],
        "findings": sum(oddness >= 1 for *_, oddness in kinds),
        "seconds": time.perf_counter() - started,
    }


def byte_model(data: Path, python: str, minutes: float) -> dict[str, Any]:
    """The held-out builds come first, and in each half the smallest."""
    end, figures = time.monotonic() + 60 * minutes, {}
    for folders in reversed(halves(data).values()):
        for at in sorted(folders, key=lambda at: sum(log.stat().st_size for log in at.iterdir())):
            if time.monotonic() < end:
                figures[at.name] = {"ours": kinds_by(sys.executable, at), "0.3.0": kinds_by(python, at)}
    return figures


if __name__ == "__main__":
    parts = {part.__name__: part for part in (choosing, builds, earlier, programs, speed)}
    given = arguments(__doc__, [*parts, "byte_model"], earlier="the Python of release 0.3.0", minutes="default: 60")
    for name in given.only:
        if name in parts:
            record(f"logs-{name}", parts[name](given.data))
        elif given.earlier:
            record(f"logs-{name}", byte_model(given.data, given.earlier, float(given.minutes or 60)))
