"""Shows a log's incidents, in a terminal or as a web page."""

import html
import sys
from collections.abc import Callable, Iterable
from functools import partial
from heapq import nlargest
from pathlib import Path
from string import Template

from triptych.byte_lm.findings import Report
from triptych.cli.terminal import marked, printable
from triptych.logs.incidents import Finding, Incident

HEADINGS = {"value": "unusual value", "surge": "much more frequent", "usual": "as usual"}
SHOWN_END = 150  # a long line is shown by its marked part, and so many characters at each end of the rest
SHOWN_OTHERS = 5  # in a terminal
PAGE_INCIDENTS = 1000
STRIP_STEPS = 200  # a strip stands for the whole file


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def summary(report: Report) -> str:
    found = _counted(len(report.incidents), "incident") if report.findings else "Nothing found"
    against = "" if report.normal_lines is None else f", against {_counted(report.normal_lines, 'normal line')}"
    below = sum(kind.reason in ("new", "rare") and not kind.is_odd for kind in report.kinds)
    more = f" Below the threshold: {_counted(below, 'more unfamiliar kind')}, which --all lists." * bool(below)
    return f"{found} in {_counted(report.lines, 'line')}{against}.{more}"


def _heading(incident: Incident, has_normal: bool, with_log: bool) -> str:
    lead, first, last = incident.lead, incident.lead.first_line, incident.lead.last_line
    facts = f"{lead.count:,} here" + f", {lead.normal_count:,} in the normal log" * has_normal
    if lead.reason == "unfinished":
        facts = "it lacks its usual last line" if lead.text else "the log is empty"
    lines = first and (f"line {first}" if first == last else f"lines {first} to {last}")
    parts = (f"{HEADINGS.get(lead.reason, lead.reason)}: {facts}", with_log and lead.log, lines, incident.time)
    return printable(f"{lead.oddness:.1f}  {'; '.join(part for part in parts if part)}")


def _shortened(text: str) -> str:
    return printable(text if len(text) <= 2 * SHOWN_END else f"{text[:SHOWN_END]}…{text[-SHOWN_END:]}")


def _excerpt(finding: Finding, mark: Callable[[str], str], plain: Callable[[str], str], alone: bool = False) -> str:
    """The finding's marked part in its own line. Unless it is `alone`, the rest of its record and its context too."""
    (start, end), first = finding.span, finding.first_line or 0
    (*above, before), (after, *below) = finding.text[:start].split("\n"), finding.text[end:].split("\n")
    own = _shortened(finding.text[start:end])
    own = plain(_shortened(before)) + (own and mark(own)) + plain(_shortened(after))
    if alone:
        return f"{first + len(above) or '':7} + {own}"
    record = [*(plain(_shortened(line)) for line in above), own, *(plain(_shortened(line)) for line in below)]
    lines = [(number, f"{number:7} | {plain(_shortened(line))}") for number, line in finding.context]
    lines += [(at, f"{at if first else '':7} > {line}") for at, line in enumerate(record, first or sys.maxsize)]
    return "\n".join(line for _, line in sorted(lines))


def for_terminal(incident: Incident, has_normal: bool, with_log: bool, colour: bool) -> str:
    mark, shown = partial(marked, colour=colour), nlargest(SHOWN_OTHERS, incident.others, key=lambda own: own.oddness)
    others = [_excerpt(own, mark, str, alone=True) for own in incident.others if own in shown]
    others += [f"{'':7} + {len(incident.others) - len(shown):,} more"] * (len(incident.others) > len(shown))
    return "\n".join([_heading(incident, has_normal, with_log), _excerpt(incident.lead, mark, str), *others])


def _strip(findings: Iterable[Finding]) -> str:
    steps = sorted({int(place * STRIP_STEPS) for finding in findings for place in finding.places})
    ticks = "".join(f"M{step} 0h1v1h-1z" for step in steps)
    return f'<svg viewBox="0 0 {STRIP_STEPS} 1" preserveAspectRatio="none" aria-hidden="true"><path d="{ticks}"/></svg>'


def _section(incident: Incident, has_normal: bool, with_log: bool) -> str:
    excerpt = partial(_excerpt, mark=lambda text: f"<mark>{html.escape(text)}</mark>", plain=html.escape)
    others = "\n".join(excerpt(own, alone=True) for own in incident.others)
    folded = (
        f"<details><summary>{_counted(len(incident.others), 'more finding')}</summary><pre>{others}</pre></details>"
    )
    return (
        f'<section class="{"odd" if incident.lead.is_odd else "calm"}">'
        f"<h2>{html.escape(_heading(incident, has_normal, with_log))}</h2>{_strip([incident.lead, *incident.others])}"
        f"<pre>{excerpt(incident.lead)}</pre>{others and folded}</section>"
    )


def as_page(report: Report, incidents: list[Incident], title: str, with_log: bool) -> str:
    left_out = f" Only the {PAGE_INCIDENTS:,} oddest are shown." * (len(incidents) > PAGE_INCIDENTS)
    sections = (_section(own, report.normal_lines is not None, with_log) for own in incidents[:PAGE_INCIDENTS])
    return Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).substitute(
        title=html.escape(printable(title)),
        summary=summary(report) + left_out,
        overview=_strip(report.findings),
        sections="\n".join(sections),
    )
