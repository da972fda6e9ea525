"""Shows a log's findings, in a terminal or as a web page."""

import html
from collections.abc import Iterable
from pathlib import Path
from string import Template
from textwrap import indent

from triptych.byte_lm.findings import Report
from triptych.byte_lm.logs.ranking import Finding
from triptych.cli.terminal import marked, printable

HEADINGS = {
    "new": "new",
    "rare": "rare",
    "value": "unusual value",
    "surge": "much more frequent",
    "stopped": "stopped",
    "usual": "as usual",
}
SHOWN_CHARACTERS = 400  # a terminal shows this much of the marked part, and of the text on either side of it
PAGE_FINDINGS = 1000
STRIP_STEPS = 200  # a strip stands for the whole file


def _counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def summary(report: Report) -> str:
    found = _counted(len(report.findings), "finding") if report.findings else "Nothing found"
    against = "" if report.normal_lines is None else f", against {_counted(report.normal_lines, 'normal line')}"
    below = sum(kind.reason in ("new", "rare") and not kind.is_odd for kind in report.kinds)
    more = f" Below the threshold: {_counted(below, 'more unfamiliar kind')}, which --all lists." * bool(below)
    return f"{found} in {_counted(report.lines, 'line')}{against}.{more}"


def _facts(finding: Finding, has_normal: bool) -> str:
    facts = f"{finding.count:,} here" + f", {finding.normal_count:,} in the normal log" * has_normal
    if finding.first_line is None:
        return facts
    first, last = finding.first_line, finding.last_line
    return f"{facts}; line {first}" if first == last else f"{facts}; lines {first} to {last}"


def _parts(finding: Finding) -> tuple[str, str, str]:
    (start, end), text = finding.span, finding.text
    return text[:start], text[start:end], text[end:]


def _start_of(text: str) -> str:
    return printable(text[:SHOWN_CHARACTERS]) + "…" * (len(text) > SHOWN_CHARACTERS)


def for_terminal(finding: Finding, has_normal: bool, colour: bool) -> str:
    before, span, after = _parts(finding)
    before = "…" * (len(before) > SHOWN_CHARACTERS) + printable(before[-SHOWN_CHARACTERS:])
    text = before + (span and marked(_start_of(span), colour)) + _start_of(after)
    heading = f"{finding.oddness:.1f}  {HEADINGS[finding.reason]}: {_facts(finding, has_normal)}"
    return f"{heading}\n{indent(text, '     ')}"


def _strip(places: Iterable[int], lines: int) -> str:
    steps = sorted({(place - 1) * STRIP_STEPS // lines for place in places})
    ticks = "".join(f"M{step} 0h1v1h-1z" for step in steps)
    return f'<svg viewBox="0 0 {STRIP_STEPS} 1" preserveAspectRatio="none" aria-hidden="true"><path d="{ticks}"/></svg>'


def _section(finding: Finding, report: Report) -> str:
    before, span, after = (html.escape(printable(part)) for part in _parts(finding))
    facts = _facts(finding, report.normal_lines is not None)
    return (
        f'<section class="{"odd" if finding.is_odd else "calm"}">'
        f"<h2><b>{finding.oddness:.1f}</b> {HEADINGS[finding.reason]} <small>{facts}</small></h2>"
        f"{_strip(finding.places, report.lines)}<pre>{before}{span and f'<mark>{span}</mark>'}{after}</pre></section>"
    )


def as_page(report: Report, name: str, every_kind: bool) -> str:
    findings = report.kinds if every_kind else report.findings
    left_out = f" Only the {PAGE_FINDINGS:,} oddest are shown." * (len(findings) > PAGE_FINDINGS)
    return Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8")).substitute(
        title=html.escape(printable(name)),
        summary=summary(report) + left_out,
        overview=_strip((place for finding in report.findings for place in finding.places), report.lines),
        lines=f"{report.lines:,}",
        sections="\n".join(_section(finding, report) for finding in findings[:PAGE_FINDINGS]),
    )
