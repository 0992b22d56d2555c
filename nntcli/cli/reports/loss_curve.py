"""The loss curve at the end of a run, in plain characters."""

import re
from math import exp, log

from nntcli.cli.display.streams import DEFAULT_WIDTH
from nntcli.cli.display.styles import ACCENT, NOTICE, SECOND_ACCENT, Line, Styled
from nntcli.training.epoch_log import Epoch

WIDTH, HEIGHT = 64, 9
MIN_AXIS_WIDTH = 9
MIN_EPOCHS = 3
LOG_SCALE_RATIO = 20  # the axis is logarithmic if the largest loss is this many times the smallest
TRAIN, VALID, BOTH = "*", "o", "@"
MARK_STYLES = {TRAIN: ACCENT, VALID: SECOND_ACCENT, BOTH: NOTICE}
MARK = re.compile(r"([*@]|(?<![a-np-z])o(?![a-np-z]))")  # not the o in a word

Point = tuple[int, list[float]]
"""An epoch's number, its training loss, and its validation loss if it has one."""


class LossCurve:
    """Collects at most WIDTH points. A long run is thinned, but its last epoch is kept."""

    def __init__(self) -> None:
        self._points: list[Point] = []
        self._stride = 1

    def add(self, epoch: Epoch) -> None:
        points = self._points
        if points and (points[-1][0] - points[0][0]) % self._stride:
            points.pop()
        if len(points) == WIDTH:
            points[:], self._stride = points[::2], 2 * self._stride
        valid = [epoch.valid.loss] if epoch.valid else []
        points.append((epoch.number, [epoch.train_loss, *valid]))

    def lines(self, max_width: int = DEFAULT_WIDTH) -> list[str]:
        losses = [loss for _, point_losses in self._points for loss in point_losses]
        if len(self._points) < MIN_EPOCHS:
            return []
        low, high = min(losses), max(losses)
        if low == high:
            return []
        is_logarithmic = 0 < LOG_SCALE_RATIO * low < high
        scale, unscale = (log, exp) if is_logarithmic else (float, float)
        top, step = scale(high), (scale(high) - scale(low)) / (HEIGHT - 1)
        labels = _distinct_texts([high, unscale(top - HEIGHT // 2 * step), low])
        ticks = dict(zip((0, HEIGHT // 2, HEIGHT - 1), labels, strict=True))
        axis = max(MIN_AXIS_WIDTH, *map(len, labels))

        intervals, room = len(self._points) - 1, min(WIDTH, max_width - axis - 2)
        columns_per_interval = min((room - 1) // intervals, 8)
        # With fewer columns than points, neighbours share a column.
        width = columns_per_interval * intervals + 1 if room > intervals else room
        grid = [[" "] * width for _ in range(HEIGHT)]
        for number, (_, point_losses) in enumerate(self._points):
            column = number * (width - 1) // intervals
            for mark, loss in zip((TRAIN, VALID), point_losses, strict=False):
                row = grid[round((top - scale(loss)) / step)]
                row[column] = mark if row[column] in (" ", mark) else BOTH

        (first, point_losses), (last, _) = self._points[0], self._points[-1]
        legend = f"{TRAIN} train"
        if len(point_losses) > 1:
            legend += f"  {VALID} valid  {BOTH} both"
        if is_logarithmic:
            legend += "  (logarithmic)"
        return [
            f"{'loss':>{axis}}  {legend}",
            *(f"{ticks.get(n, ''):>{axis}} |{''.join(row).rstrip()}" for n, row in enumerate(grid)),
            f"{'':{axis}} +{'-' * width}",
            f"{'epoch':>{axis}}  {first}{last:>{width - len(str(first))}}",
        ]


def coloured(line: str) -> Line:
    """A line of the curve, with each mark in its colour."""
    return [Styled(part, MARK_STYLES.get(part, "")) for part in MARK.split(line)]


def _distinct_texts(values: list[float]) -> list[str]:
    """Formats the values with three digits, or with more if needed to tell them apart."""
    for digits in range(3, 10):
        texts = [f"{value:.{digits}g}" for value in values]
        if len(set(texts)) == len(texts):
            break
    return texts
