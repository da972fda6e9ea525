"""Shows where the three levels closed their pools, and how surprising each byte was."""

import html
from collections.abc import Iterator, Sequence
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from triptych.byte_lm.scoring import PoolTally, read_blocks
from triptych.cli.terminal import printable
from triptych.errors import UserError

MOST_BYTES = 100_000
MARKS = ("", "|", "‖", "█")  # by how many levels closed
FULL_SHADE_BITS = 8.0
TERMINAL_SHADES = (0, 224, 217, 210, 203)  # of 256 colours; 0 is none


class Character(NamedTuple):
    text: str
    bits: list[float]  # of each of its bytes
    closed: int  # the most levels that closed after any of its bytes


class Pools(NamedTuple):
    characters: list[Character]
    bits_per_byte: float
    lengths: list[float | None]

    def summary(self) -> str:
        units = ("bytes", "fine pools", "second-level pools")
        means = [f"{length:.1f} {unit}" for length, unit in zip(self.lengths, units) if length is not None]
        return f"{self.bits_per_byte:.2f} bits per byte. Mean pools, by level: {'; '.join(means) or 'none closed'}."


def _characters(data: bytes, bits: Sequence[float], closed: Sequence[int]) -> Iterator[Character]:
    start = 0
    for character in data.decode("utf-8", "surrogateescape"):
        own = character.encode("utf-8", "surrogateescape")
        span, start = slice(start, start + len(own)), start + len(own)
        yield Character(printable(own.decode("utf-8", "backslashreplace")), list(bits[span]), max(closed[span]))


def find_pools(model: Any, data: bytes) -> Pools:
    if not 0 < len(data) <= MOST_BYTES:
        raise UserError(f"pools are shown for 1 to {MOST_BYTES:,} bytes; `score` takes a file of any size")
    ((_, bits, closes),) = read_blocks(model, [data])
    characters = list(_characters(data, bits.tolist(), closes.sum(1).tolist()))
    return Pools(characters, bits.mean().item(), PoolTally().add(closes).mean_lengths())


def _shade(character: Character) -> float:
    return min(1.0, max(character.bits) / FULL_SHADE_BITS)


def for_terminal(pools: Pools, colour: bool) -> str:
    parts = []
    for character in pools.characters:
        shade = TERMINAL_SHADES[round(_shade(character) * (len(TERMINAL_SHADES) - 1))]
        shaded = colour and shade and character.text != "\n"
        parts += [
            f"\x1b[30;48;5;{shade}m{character.text}\x1b[0m" if shaded else character.text,
            MARKS[character.closed],
        ]
    legend = f"{MARKS[1]} ends a fine pool, {MARKS[2]} a second-level one, {MARKS[3]} a third-level one."
    return f"{''.join(parts)}\n\n{legend}{' Red is surprise.' * colour}\n{pools.summary()}"


def as_page(pools: Pools) -> str:
    spans = (
        f'<span class="level{character.closed}" style="--surprise:{_shade(character):.2f}" '
        f'title="{" + ".join(f"{bits:.1f}" for bits in character.bits)} bits">{html.escape(character.text)}</span>'
        for character in pools.characters
    )
    page = Template(Path(__file__).with_name("pools.html").read_text(encoding="utf-8"))
    return page.substitute(summary=pools.summary(), text="".join(spans))
