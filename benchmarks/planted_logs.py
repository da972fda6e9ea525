"""Made-up logs with planted faults, on which the settings of `triptych logs` are chosen. All are model-written.

A faulty day also has harmless messages that the normal day lacks, and both days have errors that are routine.
"""

import json
import random
import re
import string
from collections.abc import Callable
from typing import NamedTuple

ROUTINE = """INFO GET /api/orders/{n} answered 200 in {n} ms
INFO POST /api/baskets/{id}/items answered 201 in {n} ms
INFO user {name} signed in from {ip}
INFO user {name} signed out after {n} s
DEBUG cache lookup for key {id} took {n} us
INFO job {n} of queue {word} started on host web{n}
INFO job {n} finished with exit status 0
DEBUG pool has {n} idle and {n} busy connections
INFO wrote {n} bytes to /var/lib/app/{word}/{word}.dat
INFO heartbeat sent to coordinator {ip}
WARN slow query on table {word} took {n} ms
INFO sent message {id} to {name}@example.org
ERROR payment of {name} was declined: card expired
WARN retrying upload {id} after timeout
INFO compacted segment {n}, removed {n} tombstones
INFO health check passed with 0 errors
DEBUG created temporary folder /tmp/tmp{letters}
INFO loaded plugin {word} from /opt/app/plugins
INFO installing package lib{word}-{n}.{n} from mirror
ERROR client {ip} closed the connection before the reply
INFO checkpoint complete: wrote {n} buffers
INFO renewed lease on volume {id}
DEBUG scheduler picked node {id} for task {word}
INFO certificate for {word}.example.org is valid for {n} days
WARN option {word} is deprecated and will be removed
INFO index {word} was rebuilt in {n} s
INFO listening on port {n}
INFO configuration was read from /etc/app/{word}.toml
INFO leader for partition {n} is broker {n}
DEBUG garbage collection freed {n} MB""".splitlines()
HARMLESS = """INFO GET /api/invoices/{n} answered 200 in {n} ms
INFO user {name} changed the display language
INFO job {n} was moved to the front of the queue
DEBUG pool has grown to {n} connections
INFO monthly report for region {word} is ready
INFO rotated the log file, keeping {n} old ones
INFO feature flag dark_mode was switched on by {name}
INFO loaded plugin {word} from /opt/app/contrib/plugins
INFO checkpoint starting: time
INFO installing package libgpg-error-{n}.{n} from updates
WARN option {word} has been renamed
DEBUG cache warm-up read {n} keys
INFO sent digest {id} to {n} subscribers
INFO backup verified, no errors found
INFO copying /usr/share/doc/{word}/README.txt to the staging area
INFO collecting artefacts and uploading them to the archive server
INFO index {word} was analysed in {n} s
INFO error reporting is enabled
DEBUG scheduler rebalanced {n} tasks across {n} nodes
INFO joined consumer group {word} with generation {n}""".splitlines()
FAULTS = """ERROR job {n} ran out of memory and was killed
ERROR could not connect to database at {ip}: connection refused
FATAL write to /var/lib/app/{word}.dat failed: No space left on device
INFO GET /api/orders/../../etc/passwd answered 200 in {n} ms
WARN replica is {n} s behind and was removed from the quorum
INFO job {n} finished with exit status 137
INFO GET /api/orders/{n} answered 500 in {n} ms
ERROR certificate for {word}.example.org has been revoked
WARN clock jumped backwards by {n} s
INFO remounting filesystem read-only
ERROR checksum of segment {n} differs from its header
DEBUG pool has NaN idle and NaN busy connections
WARN authentication failure for root from {ip}
ERROR request failed\\nTraceback (most recent call last):\\n  File "app/views.py", line {n}, in show\\nKeyError: 'total'
INFO watchdog: task {word} blocked for more than {n} seconds
ERROR lease on volume {id} was lost""".splitlines()
WORDS = [
    "orders",
    "stock",
    "prices",
    "search",
    "images",
    "mail",
    "billing",
    "audit",
    "events",
    "reviews",
    "coupons",
    "tax",
    "routes",
    "maps",
    "video",
    "chat",
]
MONTHS = ("Jan", "Feb")
FORMATS: dict[str, Callable[[int, str, str, str], str]] = {
    "plain": lambda day, time, level, text: f"2026-0{day + 1}-11 {time},412 {level:5} {text}",
    "syslog": lambda day, time, _, text: f"{MONTHS[day]} 11 {time} web{day} app[{812 + day}]: {text}",
    "json": lambda day, time, level, text: json.dumps(
        {"at": f"2026-0{day + 1}-11T{time}Z", "level": level, "msg": text}
    ),
}


class Task(NamedTuple):
    normal: list[str]
    lines: list[str]
    is_alert: list[bool]


def _filled(message: str, draw: random.Random) -> str:
    def letters() -> str:
        return "".join(draw.choices(string.ascii_lowercase, k=6))

    fillers: dict[str, Callable[[], object]] = {
        "n": lambda: draw.randrange(5000),
        "id": lambda: f"{draw.getrandbits(48):012x}",
        "ip": lambda: f"10.0.{draw.randrange(256)}.{draw.randrange(256)}",
        "word": lambda: draw.choice(WORDS),
        "name": letters,
        "letters": letters,
    }
    return re.sub(r"{(\w+)}", lambda found: str(fillers[found[1]]()), message)


def _day(day: int, form: str, extra: list[str], lines: int, draw: random.Random) -> list[tuple[str, bool]]:
    messages = draw.choices(ROUTINE, [1 / rank**1.5 for rank in range(1, len(ROUTINE) + 1)], k=lines)
    for message in extra:
        for _ in range(draw.choice([1, 1, 1, 2, 5])):
            messages.insert(draw.randrange(lines), message)
    written = []
    for number, message in enumerate(messages):
        level, text = _filled(message, draw).replace("\\n", "\n").split(" ", 1)
        time = f"{number // 3600 % 24:02}:{number // 60 % 60:02}:{number % 60:02}"
        written += [(line, message in FAULTS) for line in FORMATS[form](day, time, level, text).split("\n")]
    return written


def planted(form: str, seed: int, faults: int = 6, harmless: int = 12, lines: int = 5000) -> Task:
    draw = random.Random(f"{form} {seed}")
    normal = _day(0, form, [], lines, draw)
    today = _day(1, form, draw.sample(FAULTS, faults) + draw.sample(HARMLESS, harmless), lines, draw)
    return Task([line for line, _ in normal], [line for line, _ in today], [is_alert for _, is_alert in today])


def many_kinds(seed: int, lines: int, kinds: int = 1000) -> list[str]:
    """Every seed has the same kinds, but for five."""
    words = sorted(set(re.findall(r"\b[a-z]{4,}\b(?!})", " ".join(ROUTINE + HARMLESS))))
    draw = random.Random(0)
    messages = [f"{' '.join(draw.sample(words, 6))} {{}} from {{}} in {{}} ms" for _ in range(kinds - 5)]
    draw = random.Random(seed)
    messages += [f"{' '.join(draw.sample(words, 5))} failed {{}} {{}} {{}}" for _ in range(5)]
    return [
        f"2026-01-11 {at // 3600 % 24:02}:{at // 60 % 60:02}:{at % 60:02} INFO "
        f"{message.format(f'{draw.getrandbits(48):x}', f'10.0.0.{at % 250}', draw.randrange(900))}"
        for at, message in enumerate(draw.choices(messages, k=lines))
    ]
