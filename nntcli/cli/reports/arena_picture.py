"""`plan --output plan.svg`: the arena, address against time."""

from xml.etree.ElementTree import Element, SubElement, tostring

from nntcli.memory.plan import MemoryPlan
from nntcli.training.footprint import PARTS
from nntcli.wording import size_text

WIDTH, HEIGHT = 1100, 560
LEFT, TOP, RIGHT, BOTTOM = 90, 80, 30, 50
TICKS = 4
LETTER_WIDTH, LETTER_HEIGHT = 6.2, 11

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {
    "weights": "#009e73",
    "optimizer_state": "#cc79a7",
    "activations": "#56b4e9",
    "gradients": "#e69f00",
    "workspace": "#bbbbbb",
    "data_buffers": "#f0e442",
}


def draw_arena(plan: MemoryPlan, title: str) -> bytes:
    width, height = LEFT + WIDTH + RIGHT, TOP + HEIGHT + BOTTOM
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.set("style", "font: 12px sans-serif")
    _add(svg, "rect", width=width, height=height, fill="white")
    _add(svg, "text", title, x=LEFT, y=26, font_size=16)
    for number, (part, colour) in enumerate(COLOURS.items()):
        _add(svg, "rect", x=LEFT + 140 * number, y=40, width=12, height=12, fill=colour)
        _add(svg, "text", part.replace("_", " "), x=LEFT + 140 * number + 17, y=50)
    canvas = _Canvas(svg, plan)
    canvas.draw_tensors()
    canvas.draw_axes()
    canvas.mark_peak()
    return bytes(tostring(svg, encoding="utf-8"))


class _Canvas:
    def __init__(self, svg: Element, plan: MemoryPlan) -> None:
        self._svg, self._plan = svg, plan

    def _x(self, step: float) -> float:
        return round(LEFT + WIDTH * step / len(self._plan.live), 2)

    def _y(self, address: float) -> float:
        return round(TOP + HEIGHT * (1 - address / self._plan.arena_bytes), 2)

    def draw_tensors(self) -> None:
        for tensor, offset, steps in self._plan.placements:
            x, y = self._x(steps.start), self._y(offset + tensor.bytes)
            width, height = round(self._x(steps.stop) - x, 2), round(self._y(offset) - y, 2)
            style = {"fill": COLOURS[PARTS[tensor.role]], "stroke": "#333", "stroke_width": 0.3}
            box = _add(self._svg, "rect", x=x, y=y, width=width, height=height, **style)
            life = f"steps {steps[0]}-{steps[-1]}"
            _add(box, "title", f"{tensor.name}, {size_text(tensor.bytes)}, {life}")
            if height >= LETTER_HEIGHT and width >= LETTER_WIDTH * len(tensor.name) + 6:
                _add(self._svg, "text", tensor.name, x=x + 3, y=y + height / 2 + 4, font_size=11)

    def draw_axes(self) -> None:
        svg, steps, bottom = self._svg, len(self._plan.live), TOP + HEIGHT
        _add(svg, "rect", x=LEFT, y=TOP, width=WIDTH, height=HEIGHT, fill="none", stroke="#333")
        for tick in range(TICKS + 1):
            address, step = self._plan.arena_bytes * tick / TICKS, (steps - 1) * tick // TICKS
            _add(
                svg,
                "text",
                size_text(address),
                x=LEFT - 6,
                y=self._y(address) + 4,
                text_anchor="end",
            )
            _add(svg, "text", str(step), x=self._x(step + 0.5), y=bottom + 16, text_anchor="middle")
        middle = LEFT + WIDTH / 2
        _add(
            svg,
            "text",
            "step of the execution order",
            x=middle,
            y=bottom + 38,
            text_anchor="middle",
        )
        _add(svg, "text", "address", x=LEFT - 6, y=TOP - 16, text_anchor="end")

    def mark_peak(self) -> None:
        peak, x = self._plan.peak, self._x(self._plan.peak + 0.5)
        style = {"stroke": "#d00", "stroke_dasharray": "5 3"}
        _add(self._svg, "line", x1=x, x2=x, y1=TOP - 6, y2=TOP + HEIGHT, **style)
        label = f"peak: {size_text(self._plan.live[peak])} alive at step {peak}"
        anchor = "start" if x < LEFT + WIDTH / 2 else "end"
        _add(self._svg, "text", label, x=x, y=TOP - 9, fill="#d00", text_anchor=anchor)


def _add(parent: Element, tag: str, text: str = "", /, **attributes: object) -> Element:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    element = SubElement(parent, tag, named)
    element.text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return element
