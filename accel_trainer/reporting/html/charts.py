"""Line charts as SVG and as PNG. They are drawn at the end of every run, which importing matplotlib would delay."""

import html
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from accel_trainer.reporting.html.history import Points

COLOURS = ("#3b6fb6", "#e4572e", "#2a9d6f", "#9b5de5", "#c99700", "#17a2b8", "#d6336c", "#6c757d")
MARK_COLOURS = {"resume": "#2a9d6f", "rollback": "#d6336c", "skip": "#c99700"}
GRID, INK = "#e3e3e3", "#555555"
LEFT, RIGHT, TOP, BOTTOM = 54, 18, 10, 24


class Line(NamedTuple):
    label: str
    colour: str
    points: Points
    dotted: bool = False  # With a dot on each point.


class Mark(NamedTuple):
    step: int
    kind: str
    note: str


class Stroke(NamedTuple):
    points: Points
    colour: str
    width: float = 1.0
    dots: bool = False
    note: str = ""


class Label(NamedTuple):
    x: float
    y: float
    text: str
    anchor: str  # "middle" or "end"


@dataclass
class Chart:
    title: str
    lines: Sequence[Line]
    marks: Sequence[Mark]
    last_step: int

    def svg(self, width: int, height: int) -> str:
        parts = []
        for shape in self._shapes(width, height):
            if isinstance(shape, Label):
                parts.append(
                    f'<text x="{shape.x:.0f}" y="{shape.y + 4:.0f}" text-anchor="{shape.anchor}">{shape.text}</text>'
                )
                continue
            places = " ".join(f"{x:.1f},{y:.1f}" for x, y in shape.points)
            note = f"<title>{html.escape(shape.note)}</title>" * bool(shape.note)
            parts.append(
                f'<polyline points="{places}" stroke="{shape.colour}" stroke-width="{shape.width}">{note}</polyline>'
            )
            parts += [
                f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.6" fill="{shape.colour}"/>'
                for x, y in shape.points
                if shape.dots
            ]
        label = html.escape(self.title)
        return f'<svg viewBox="0 0 {width} {height}" role="img" aria-label="{label}">{"".join(parts)}</svg>'

    def png(self, width: int, height: int) -> bytes:
        from PIL import Image, ImageDraw, ImageFont

        fine, heading = 2, 28  # Drawn larger and reduced, for smooth lines.
        image = Image.new("RGB", (fine * width, fine * (height + heading)), "white")
        pen, font, x = ImageDraw.Draw(image), ImageFont.load_default(13 * fine), float(fine * LEFT)
        keys = [(f"{self.title} by update", "black"), *((line.label, line.colour) for line in self.lines)]
        for text, colour in keys + [(f"| {kind}", MARK_COLOURS[kind]) for kind in sorted({m.kind for m in self.marks})]:
            pen.text((x, 8 * fine), text, colour, font)
            x += pen.textlength(text, font) + 20 * fine
        for shape in self._shapes(width, height):
            if isinstance(shape, Label):
                anchor = "mm" if shape.anchor == "middle" else "rm"
                pen.text((fine * shape.x, fine * (shape.y + heading)), shape.text, INK, font, anchor)
                continue
            points = [(fine * x, fine * (y + heading)) for x, y in shape.points]
            pen.line(points, shape.colour, round(fine * shape.width))
            for point in points if shape.dots else ():
                pen.circle(point, 3 * fine, shape.colour)
        image.reduce(fine).save(content := io.BytesIO(), "PNG", compress_level=3)
        return content.getvalue()

    def _shapes(self, width: int, height: int) -> Iterator[Stroke | Label]:
        values = [value for line in self.lines for _, value in line.points] or [0.0]
        low, high, right, bottom = min(values), max(values), width - RIGHT, height - BOTTOM
        if logarithmic := 0 < 10 * low < high and "learning rate" not in self.title:
            powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
            ticks = [
                n * 10.0**p for p in powers[:: len(powers) // 7 + 1] for n in ((1, 2, 5) if len(powers) < 5 else (1,))
            ]
            ticks = [tick for tick in ticks if low <= tick <= high]
        else:
            margin = 0.04 * (high - low) or 0.05 * abs(high) or 1.0
            low, high = low - margin, high + margin
            ticks = _round_numbers(low, high)
        scale = math.log if logarithmic else float

        def place(step: float, value: float) -> tuple[float, float]:
            up = (scale(value) - scale(low)) / (scale(high) - scale(low))
            return LEFT + (right - LEFT) * step / max(1, self.last_step), bottom - (bottom - TOP) * up

        for tick in ticks:
            y = place(0, tick)[1]
            yield from (Stroke([(LEFT, y), (right, y)], GRID), Label(LEFT - 6, y, _short(tick), "end"))
        yield Stroke([(LEFT, TOP), (LEFT, bottom), (right, bottom)], "#aaaaaa")
        for tick in _round_numbers(0, max(1, self.last_step)):
            yield from [Label(place(tick, low)[0], bottom + 13, _short(tick), "middle")] * tick.is_integer()
        for mark in self.marks:
            x = place(mark.step, low)[0]
            yield Stroke(
                [(x, bottom - 10 if mark.kind == "skip" else TOP), (x, bottom)], MARK_COLOURS[mark.kind], note=mark.note
            )
        for line in self.lines:
            dots = len(line.points) == 1 or (line.dotted and len(line.points) <= 50)
            yield Stroke([place(*point) for point in line.points], line.colour, 1.6, dots, line.label)


def _round_numbers(low: float, high: float) -> list[float]:
    if not 1e-300 < high - low < 1e300:
        return []
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(n * power for n in (1, 2, 5, 10) if (high - low) / (n * power) <= 6)
    return [gap * n for n in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _short(value: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if 10 * size <= abs(value) < 1000 * size or (letter == "M" and size <= abs(value) < 1e9):
            return f"{value / size:.5g}{letter}"
    return f"{value:.5g}"
