"""Shows a text with its pools marked and its surprising characters shaded, in a terminal or as a web page."""

import html
from pathlib import Path
from string import Template

from triptych.byte_lm.pools import Character, Pools
from triptych.cli.terminal import printable

MARKS = ("", "|", "‖", "█")  # by how many levels closed a pool
FULL_SHADE_BITS = 8.0
TERMINAL_SHADES = (0, 224, 217, 210, 203)  # ever deeper reds of the 256-colour palette; 0 stands for no shade


def _summary(pools: Pools) -> str:
    units = ("bytes", "fine pools", "second-level pools")
    means = [f"{length:.1f} {unit}" for length, unit in zip(pools.lengths, units) if length is not None]
    return f"{pools.bits_per_byte:.2f} bits per byte. Mean pools, by level: {'; '.join(means) or 'none closed'}."


def shade(bits: list[float]) -> float:
    """From 0 to 1, for a character whose bytes have these bits."""
    return min(1.0, max(bits) / FULL_SHADE_BITS)


def for_terminal(pools: Pools, colour: bool) -> str:
    parts = []
    for character in pools.characters:
        text = printable(character.text)
        red = TERMINAL_SHADES[round(shade(character.bits) * (len(TERMINAL_SHADES) - 1))]
        if colour and red and text != "\n":
            text = f"\x1b[30;48;5;{red}m{text}\x1b[0m"
        parts.append(text + MARKS[character.closed])
    legend = f"{MARKS[1]} ends a fine pool, {MARKS[2]} a second-level one, {MARKS[3]} a third-level one."
    return f"{''.join(parts)}\n\n{legend}{' Red is surprise.' if colour else ''}\n{_summary(pools)}"


def _span(character: Character) -> str:
    bits = " + ".join(f"{bits:.1f}" for bits in character.bits)
    attributes = f'class="level{character.closed}" style="--surprise:{shade(character.bits):.2f}" title="{bits} bits"'
    return f"<span {attributes}>{html.escape(printable(character.text))}</span>"


def as_page(pools: Pools) -> str:
    page = Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    return page.substitute(summary=_summary(pools), text="".join(map(_span, pools.characters)))
