"""Shows how surprising bytes are, in a terminal or on a web page: a text with its pools, or lines with their scores."""

import html
import logging
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path
from string import Template

from triptych.byte_lm.lines import LineScore, whole_characters
from triptych.byte_lm.pools import Character, Pools
from triptych.byte_lm.sources import as_text, characters_of
from triptych.cli.terminal import marked, print_json, printable
from triptych.files.writing import write_text

MARKS = ("", "|", "‖", "█")  # by how many levels closed a pool
FULL_SHADE_BITS = 8.0
TERMINAL_SHADES = (0, 224, 217, 210, 203)  # ever deeper reds of the 256-colour palette; 0 stands for no shade
HEADER = f"{'line':>7}  {'bits':>8}  {'per byte':>8}  text, with its most surprising span marked"
LINE_END = "↵"
SHOWN_BYTES = 200  # a terminal shows this much of a span, and of the text on either side of it
SHADES = 8  # the page's style has a class for each, from 1 up; 0 is no shade
PAGE_BYTES = 1_000_000  # the page takes no more lines once it has this much of their text, or this many of them
PAGE_LINES = 10_000

logger = logging.getLogger(__name__)


def _shade(bits: list[float]) -> float:
    """From 0 to 1, for a character whose bytes have these bits."""
    return min(1.0, max(bits) / FULL_SHADE_BITS)


def _page(template: str, **parts: str) -> str:
    return Template(Path(__file__).with_name(template).read_text(encoding="utf-8")).substitute(parts)


def _summary(pools: Pools) -> str:
    units = ("bytes", "fine pools", "second-level pools")
    means = [f"{length:.1f} {unit}" for length, unit in zip(pools.lengths, units) if length is not None]
    return f"{pools.bits_per_byte:.2f} bits per byte. Mean pools, by level: {'; '.join(means) or 'none closed'}."


def pools_for_terminal(pools: Pools, colour: bool) -> str:
    parts = []
    for character in pools.characters:
        text = printable(character.text)
        red = TERMINAL_SHADES[round(_shade(character.bits) * (len(TERMINAL_SHADES) - 1))]
        if colour and red and text != "\n":
            text = f"\x1b[30;48;5;{red}m{text}\x1b[0m"
        parts.append(text + MARKS[character.closed])
    legend = f"{MARKS[1]} ends a fine pool, {MARKS[2]} a second-level one, {MARKS[3]} a third-level one."
    return f"{''.join(parts)}\n\n{legend}{' Red is surprise.' if colour else ''}\n{_summary(pools)}"


def _span(character: Character) -> str:
    bits = " + ".join(f"{bits:.1f}" for bits in character.bits)
    attributes = f'class="level{character.closed}" style="--surprise:{_shade(character.bits):.2f}" title="{bits} bits"'
    return f"<span {attributes}>{html.escape(printable(character.text))}</span>"


def pools_page(pools: Pools) -> str:
    return _page("byte_pools.html", summary=_summary(pools), text="".join(map(_span, pools.characters)))


def _visible(text: str) -> str:
    return printable(text).replace("\n", LINE_END)


def line_for_terminal(score: LineScore, colour: bool) -> str:
    data, start, end = score.data, score.span.start, score.span.end
    first, last = whole_characters(data, max(0, start - SHOWN_BYTES), end + SHOWN_BYTES)
    _, span_cut = whole_characters(data, start, min(end, start + SHOWN_BYTES))
    before = "…" * (first > 0) + as_text(data[first:start])
    span = as_text(data[start:span_cut]) + "…" * (span_cut < end)
    after = as_text(data[end:last]).removesuffix("\n") + "…" * (last < len(data) - 1 or score.unscored_bytes > 0)
    text = f"{_visible(before)}{marked(_visible(span), colour)}{_visible(after)}"
    return f"{score.line:7}  {score.bits:8.1f}  {score.bits_per_byte:8.2f}  {text}"


def _shaded(score: LineScore, start: int, end: int) -> str:
    """Neighbours of the same shade share an element, which keeps the page small."""
    bits = score.byte_bits[start:end].tolist()
    characters = ((text, bits[own]) for text, own in characters_of(score.data[start:end]))
    parts = []
    for level, neighbours in groupby(characters, lambda character: round(SHADES * _shade(character[1]))):
        texts, own_bits = zip(*neighbours)
        text = html.escape(_visible("".join(texts)))
        parts.append(f'<span class="s{level}" title="{sum(map(sum, own_bits)):.1f} bits">{text}</span>')
    return "".join(parts)


def _row(score: LineScore) -> str:
    start, end = score.span.start, score.span.end
    text = f"{_shaded(score, 0, start)}<u>{_shaded(score, start, end)}</u>{_shaded(score, end, len(score.data))}"
    if score.unscored_bytes:
        text += f" <em>and {score.unscored_bytes:,} bytes that were not scored</em>"
    cells = (score.line, f"{score.bits:.1f}", f"{score.bits_per_byte:.2f}", text)
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _write_page(path: str, title: str, rows: list[str], lines: int, remark: str = "") -> None:
    left_out = f" Left out, since the page is full: {lines - len(rows):,}." if lines > len(rows) else ""
    title, summary = html.escape(printable(title)), f"Lines shown: {len(rows):,}.{left_out}{remark}"
    write_text(path, _page("byte_lines.html", title=title, summary=summary, rows="\n".join(rows)))


def show_lines(scores: Iterable[LineScore], as_json: bool, colour: bool, page: str | None, title: str) -> None:
    """Prints each score as it comes, and at the end writes the file `page`."""
    rows, size, lines = list[str](), 0, 0
    try:
        for lines, score in enumerate(scores, 1):
            if page and size < PAGE_BYTES and len(rows) < PAGE_LINES:
                rows.append(_row(score))
                size += len(score.data)
            elif page and lines == len(rows) + 1:
                logger.warning("The page is full after %d lines; use --top to fill it with the oddest.", len(rows))
            if lines == 1 and not as_json:
                print(HEADER)
            print_json(score.as_json()) if as_json else print(line_for_terminal(score, colour), flush=True)
    except (KeyboardInterrupt, BrokenPipeError):  # the usual ends of a stream that has none of its own
        if page and rows:
            _write_page(page, title, rows, lines, " Scoring was stopped before the end of the input.")
        raise
    if page:
        _write_page(page, title, rows, lines)
