"""A picture of a plan: each buffer is a box as wide as its life and as tall as its bytes.

It is drawn with Pillow, which is needed anyway: a plotting library would be the core's largest dependency.
"""

import math
from dataclasses import dataclass

from PIL import Image, ImageDraw, ImageFont

from impasto._units import format_bytes
from impasto.graph.placement import Buffer
from impasto.graph.plan import Plan, Routine
from impasto.graph.ring import SLOT_NAME

_WIDTH, _HEIGHT = 1600, 900
_LEFT, _TOP, _RIGHT, _BOTTOM = 100, 150, 1560, 770
_INK, _FAINT, _GRID, _PEAK = "#1c2128", "#59636e", "#e4e7eb", "#c62828"
_CAPTION_PIXELS = 14
_HEADROOM = 1.06
_BRIEF_CALLS = 12  # about one block of a network
_COLOURS = {
    "Activation": "#7fb0de",
    "Long-lived activation": "#f0b45a",
    "Kernel scratch": "#b28bd0",
    "Streamed weights": "#e08f8f",
    "Conditioning": "#7cc29a",
    "Inputs and outputs": "#aab2bb",
}


@dataclass(frozen=True)
class _Canvas:
    draw: ImageDraw.ImageDraw
    calls: int
    top_bytes: float

    def x(self, call: float) -> int:
        return round(_LEFT + call / self.calls * (_RIGHT - _LEFT))

    def y(self, nbytes: float) -> int:
        return round(_BOTTOM - nbytes / self.top_bytes * (_BOTTOM - _TOP))

    def text(self, x: float, y: float, text: str, anchor: str, size: int = 17, colour: str = _FAINT) -> float:
        """Draw text, and return its width in pixels."""
        font = ImageFont.load_default(size)
        self.draw.text((x, y), text, colour, font, anchor)
        return self.draw.textlength(text, font)

    def box(self, first: int, last: int, low: int, high: int, colour: str) -> None:
        left, top, right, bottom = self.x(first), self.y(high), self.x(last + 1), self.y(low)
        # An edge keeps neighbours apart, but would swallow a thin box.
        self.draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), colour)
        if right - left > 3 and bottom - top > 3:
            self.draw.line((left, top, right - 1, top, right - 1, bottom - 1), "white")

    def caption(self, buffer: Buffer) -> None:
        """Label a buffer with its size and the op that first writes it, as far as there is room."""
        left, right, top, bottom = (
            self.x(buffer.first),
            self.x(buffer.last + 1),
            self.y(buffer.end),
            self.y(buffer.offset),
        )
        size, font = format_bytes(buffer.nbytes), ImageFont.load_default(_CAPTION_PIXELS)
        for text in (f"{size}  {buffer.name}", size):
            if self.draw.textlength(text, font) + 8 <= right - left and bottom - top >= _CAPTION_PIXELS + 2:
                self.text(left + 4, min(top + _CAPTION_PIXELS, (top + bottom) / 2), text, "lm", _CAPTION_PIXELS, _INK)
                return


def draw_lifetimes(plan: Plan, title: str, subtitle: str) -> Image.Image:
    """Draw the buffers of the routine in which the plan's memory peaks."""
    routine = next(r for r in plan.routines.values() if any(call is plan.peak for call in r.calls))
    ports = min((buffer.offset for buffer in routine.buffers), default=plan.arena_bytes)
    live = [ports + nbytes for nbytes in routine.live_bytes()]
    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    canvas = _Canvas(ImageDraw.Draw(image), len(routine.calls), _HEADROOM * plan.arena_bytes)

    canvas.text(_LEFT, 48, f"Buffer lifetimes: {title}", "ls", 28, _INK)
    canvas.text(_LEFT, 78, subtitle, "ls")
    _draw_axes(canvas)
    image.paste(_vertical_label("Offset in the arena, MiB"), (12, _TOP))
    # The ports are interleaved in the arena; their two kinds are drawn as two bands.
    bands = {"Conditioning": (0, plan.conditioning_bytes), "Inputs and outputs": (plan.conditioning_bytes, ports)}
    for kind, (low, high) in bands.items():
        if high > low:
            canvas.box(0, canvas.calls - 1, low, high, _COLOURS[kind])
    # Buffers of less than a pixel, such as a norm's statistics, would only be specks.
    visible = [buffer for buffer in routine.buffers if buffer.nbytes * (_BOTTOM - _TOP) >= canvas.top_bytes]
    for buffer in visible:
        canvas.box(buffer.first, buffer.last, buffer.offset, buffer.end, _COLOURS[_kind(buffer)])
    _draw_arena_line(canvas, plan.arena_bytes)
    _draw_peak(canvas, routine, live, plan.arena_bytes)
    for buffer in visible:
        canvas.caption(buffer)
    _draw_legend(canvas, {*map(_kind, visible), *(kind for kind, (low, high) in bands.items() if high > low)})
    return image


def _kind(buffer: Buffer) -> str:
    if buffer.name.endswith(" scratch"):
        return "Kernel scratch"
    if buffer.name == SLOT_NAME:
        return "Streamed weights"
    return "Activation" if buffer.last - buffer.first <= _BRIEF_CALLS else "Long-lived activation"


def _ticks(top: float, most: int) -> list[float]:
    """Round numbers from 0 to `top`."""
    decade = 10.0 ** math.floor(math.log10(top / most))
    step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor * most >= top)
    return [index * step for index in range(int(top / step) + 1)]


def _draw_axes(canvas: _Canvas) -> None:
    for mebibytes in _ticks(canvas.top_bytes / (1 << 20), 10):
        y = canvas.y(mebibytes * (1 << 20))
        canvas.draw.line((_LEFT - 6, y, _RIGHT, y), _GRID)
        canvas.text(_LEFT - 12, y, f"{mebibytes:g}", "rm")
    for call in _ticks(canvas.calls, min(16, canvas.calls)):
        canvas.draw.line((canvas.x(call), _BOTTOM, canvas.x(call), _BOTTOM + 6), _FAINT)
        canvas.text(canvas.x(call), _BOTTOM + 12, f"{call:g}", "mt")
    canvas.draw.line((_LEFT - 1, _TOP, _LEFT - 1, _BOTTOM, _RIGHT, _BOTTOM), _FAINT)
    canvas.text((_LEFT + _RIGHT) / 2, _BOTTOM + 56, "Kernel calls, in order", "ms", colour=_INK)


def _vertical_label(text: str) -> Image.Image:
    label = Image.new("RGB", (_BOTTOM - _TOP, 30), "white")
    ImageDraw.Draw(label).text((label.width / 2, 15), text, _INK, ImageFont.load_default(17), "mm")
    return label.rotate(90, expand=True)


def _draw_arena_line(canvas: _Canvas, nbytes: int) -> None:
    y = canvas.y(nbytes) - 1
    for x in range(_LEFT, _RIGHT, 12):
        canvas.draw.line((x, y, min(x + 6, _RIGHT), y), _INK)


def _draw_peak(canvas: _Canvas, routine: Routine, live: list[int], arena: int) -> None:
    index = live.index(max(live))
    x = canvas.x(index + 0.5)
    canvas.draw.line((x, _TOP - 12, x, _BOTTOM), _PEAK, 2)
    canvas.draw.polygon((x - 6, _TOP - 16, x + 7, _TOP - 16, x, _TOP - 4), _PEAK)
    label = f"Peak: {format_bytes(live[index])} in use at call {index}, {routine.calls[index].op.name}"
    half = canvas.draw.textlength(label, ImageFont.load_default(18)) / 2
    canvas.text(min(max(x, _LEFT + half), _RIGHT - half), _TOP - 24, label, "ms", 18, _PEAK)
    side, anchor = (_LEFT + 8, "ls") if x > _WIDTH / 2 else (_RIGHT, "rs")
    canvas.text(side, canvas.y(arena) - 8, f"Arena: {format_bytes(arena)}", anchor, 18, _INK)


def _draw_legend(canvas: _Canvas, kinds: set[str]) -> None:
    x, y = float(_LEFT), _HEIGHT - 34
    for kind in (kind for kind in _COLOURS if kind in kinds):
        canvas.draw.rectangle((x, y - 8, x + 24, y + 8), _COLOURS[kind])
        x += 64 + canvas.text(x + 32, y, kind, "lm", colour=_INK)
