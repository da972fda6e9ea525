"""Finding a supercomputer log's alerts: the byte model beside a byte 5-gram model and xz.

Each method learns from the normal lines of the log's first half, and scores the lines of the second half. The measure
is AUROC: the chance that an alert scores above a normal line.

Settings are chosen in a rehearsal within the first half. There each method learns from the earlier two thirds of the
normal lines, and has to tell the first half's alerts from the later third. So, as in the test, the normal lines come
from a later time than any that the method has seen. The test reports the chosen settings and our defaults.
"""

import lzma
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
from common import arguments, record
from sklearn.metrics import roc_auc_score

from triptych.byte_lm.line_reading import Line
from triptych.byte_lm.lines import SHORT_LINE_BYTES, score_lines, summarise
from triptych.byte_lm.scoring import load_model
from triptych.byte_lm.settings import LINE_DEFAULTS, RANKINGS, LineScoring, Recipe
from triptych.byte_lm.training import train
from triptych.cli.allocator import keep_freed_memory
from triptych.options import RunOptions

MINUTES = 2
ORDER = 5
DISCOUNTS = (0.75, 0.1, 0.3, 0.5, 0.9, 0.98)
# LZMA's bits of literal context and of position. xz's own are (3, 2); the others suit text, which has no alignment.
XZ_BITS = ((3, 2), (3, 0), (4, 0))
XZ_DICTIONARY = 2**20  # holds the whole log
RESAMPLES = 1000

Setting = tuple[str, str]  # how a method gets its bits, and what it ranks by
Scores = dict[Setting, list[float]]  # each line's oddness; of equally good settings, the first is chosen
WAYS = {
    "alone": LineScoring(),
    "in context": LineScoring(in_context=True),
    "alone with digits alike": LineScoring(digits_alike=True),
}
AS_ZEROS, ZEROED = bytes.maketrans(b"123456789", b"0" * 9), " with digits as zeros"
DEFAULTS: Setting = ("alone", LINE_DEFAULTS.rank_by)


class Task(NamedTuple):
    normal: list[bytes]  # to learn from
    lines: list[bytes]  # to score, in the log's order
    is_alert: list[bool]


Method = Callable[[Task, str | None], Scores]  # given a way to get its bits, it may leave the other ways out


def rehearsal_and_test(log: Path) -> tuple[Task, Task]:
    labels, lines = zip(*(line.split(b" ", 1) for line in log.read_bytes().splitlines()))
    is_alert, half = [label != b"-" for label in labels], len(lines) // 2

    def task(learned: Sequence[int], scored: Sequence[int]) -> Task:
        return Task([lines[at] for at in learned], [lines[at] for at in scored], [is_alert[at] for at in scored])

    normal = [at for at in range(half) if not is_alert[at]]
    earlier = normal[: len(normal) * 2 // 3]
    return task(earlier, sorted(set(range(half)) - set(earlier))), task(normal, range(half, len(lines)))


def as_file(lines: Sequence[bytes]) -> bytes:
    return b"".join(line + b"\n" for line in lines)


def ranked(way: str, lines: Sequence[bytes], bits: Sequence[np.ndarray]) -> Scores:
    """Each of the rankings that `score --lines` has."""
    return {
        (way, rank_by): [summarise(Line(0, line, 0), own, rank_by).oddness for line, own in zip(lines, bits)]
        for rank_by in RANKINGS
    }


def byte_model(recipe: Recipe, run: RunOptions, task: Task, _: str | None) -> Scores:
    scores: Scores = {}
    with TemporaryDirectory() as scratch:
        log, folder = Path(scratch) / "normal.log", Path(scratch) / "model"
        log.write_bytes(as_file(task.normal))
        train(log, folder, recipe=recipe, run=run)
        model = load_model(folder)
        for way, settings in WAYS.items():
            scores |= ranked(way, task.lines, [line.byte_bits for line in score_lines(model, task.lines, settings)])
    return scores


class KneserNey:
    """A byte n-gram model with interpolated Kneser-Ney smoothing, down to a uniform choice of byte."""

    def __init__(self, lines: Sequence[bytes]) -> None:
        self.following: dict[bytes, Counter[int]] = defaultdict(Counter)  # by context, of any length
        counts = Counter(gram for line in lines for gram in self.grams(line))
        for _ in range(ORDER):
            for gram, count in counts.items():
                self.following[gram[:-1]][gram[-1]] = count
            # A shorter gram counts once for each distinct byte that has come before it.
            counts = Counter(gram[1:] for gram in counts)

    @staticmethod
    def grams(line: bytes) -> list[bytes]:
        """One that ends at each byte, and one at the line's end."""
        padded = b"\n" * (ORDER - 1) + line + b"\n"
        return [padded[at : at + ORDER] for at in range(len(line) + 1)]

    def probability(self, gram: bytes, discount: float) -> float:
        probability = 1 / 256
        for start in reversed(range(ORDER)):
            if seen := self.following.get(gram[start:-1]):
                own = max(seen[gram[-1]] - discount, 0)
                probability = (own + discount * len(seen) * probability) / seen.total()
        return probability

    def bits(self, line: bytes, discount: float) -> np.ndarray:
        return np.array([-math.log2(self.probability(gram, discount)) for gram in self.grams(line)])


def five_gram(task: Task, only: str | None) -> Scores:
    model = KneserNey(task.normal)
    scores: Scores = {}
    for discount in DISCOUNTS:
        if only in (None, way := f"discount {discount}"):
            scores |= ranked(way, task.lines, [model.bits(line, discount) for line in task.lines])
    return scores


def xz_bits(data: bytes, literal_bits: int, position_bits: int) -> int:
    """Without xz's container, which would round the size up to four bytes."""
    options = {"id": lzma.FILTER_LZMA2, "preset": 9, "dict_size": XZ_DICTIONARY}
    return 8 * len(lzma.compress(data, lzma.FORMAT_RAW, filters=[options | {"lc": literal_bits, "pb": position_bits}]))


def xz(task: Task, only: str | None) -> Scores:
    """How much a line adds to the packed size of the normal lines. That has no figure for each byte, so no span."""
    known = as_file(task.normal)
    scores: Scores = {}
    for lc, pb in XZ_BITS:
        if only in (None, way := f"lc={lc} pb={pb}"):
            before = xz_bits(known, lc, pb)
            added = [float(xz_bits(known + line + b"\n", lc, pb) - before) for line in task.lines]
            lengths = [max(len(line) + 1, SHORT_LINE_BYTES) for line in task.lines]
            scores[way, "bits_per_byte"] = [bits / length for bits, length in zip(added, lengths)]
            scores[way, "bits"] = added
    return scores


def also_with_zeros(method: Method, task: Task, only: str | None) -> Scores:
    """What `--digits-alike` is to us: the baseline may also read every digit as 0."""
    scores = {} if only and only.endswith(ZEROED) else method(task, only)
    if only is None or only.endswith(ZEROED):
        normal, lines = ([line.translate(AS_ZEROS) for line in part] for part in (task.normal, task.lines))
        found = method(Task(normal, lines, task.is_alert), only and only.removesuffix(ZEROED))
        scores |= {(way + ZEROED, rank_by): own for (way, rank_by), own in found.items()}
    return scores


def lead_interval(is_alert: Sequence[bool], ours: Sequence[float], theirs: Sequence[float]) -> list[float]:
    """A 95% bootstrap interval for our lead in AUROC. It takes lines as independent, though alerts come in bursts."""
    labels, generator = np.array(is_alert), np.random.default_rng(0)
    classes, leads = (np.flatnonzero(labels), np.flatnonzero(~labels)), []
    for _ in range(RESAMPLES):
        drawn = np.concatenate([generator.choice(members, len(members)) for members in classes])
        first, second = (roc_auc_score(labels[drawn], np.array(scores)[drawn]) for scores in (ours, theirs))
        leads.append(first - second)
    return np.quantile(leads, [0.025, 0.975]).tolist()


def logs(log: Path, recipe: Recipe, run: RunOptions) -> dict[str, Any]:
    rehearsal, test = rehearsal_and_test(log)
    methods: dict[str, Method] = {
        "byte_model": partial(byte_model, recipe, run),
        "five_gram": partial(also_with_zeros, five_gram),
        "xz": partial(also_with_zeros, xz),
    }
    figures: dict[str, Any] = {
        name: {"learned_lines": len(task.normal), "scored_lines": len(task.lines), "alerts": sum(task.is_alert)}
        for name, task in (("rehearsal", rehearsal), ("test", test))
    }
    chosen_scores = {}
    for name, method in methods.items():
        tried = {setting: roc_auc_score(rehearsal.is_alert, own) for setting, own in method(rehearsal, None).items()}
        chosen = max(tried, key=tried.__getitem__)
        scores = method(test, chosen[0])
        chosen_scores[name] = scores[chosen]
        figures[name] = {
            "auroc": roc_auc_score(test.is_alert, scores[chosen]),
            "chosen": ", ".join(chosen),
            "rehearsal_auroc": {", ".join(setting): auroc for setting, auroc in tried.items()},
        }
        if name == "byte_model":
            figures[name]["auroc_with_defaults"] = roc_auc_score(test.is_alert, scores[DEFAULTS])
        else:
            interval = lead_interval(test.is_alert, chosen_scores["byte_model"], scores[chosen])
            figures[name]["byte_model_lead_interval"] = interval
    return figures


if __name__ == "__main__":
    given = arguments(__doc__, ["logs"])
    keep_freed_memory()  # as `triptych byte-mamba train` does; the steps that fit in the minutes depend on it
    record("byte-logs", logs(given.data / "bgl" / "BGL_2k.log", Recipe(), RunOptions(max_minutes=MINUTES)))
