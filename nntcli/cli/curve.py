"""The loss curve at the end of a run, in plain characters."""

from math import exp, log

from nntcli.training.epoch_log import Epoch

WIDTH, HEIGHT = 64, 9
LEAST_EPOCHS = 3
LOGARITHMIC_FROM = 20  # the ratio of the largest loss to the smallest
TRAIN, VALID, BOTH = "*", "o", "@"

Point = tuple[int, list[float]]
"""An epoch's number, its training loss, and its validation loss if it has one."""


class LossCurve:
    """Of a long run it keeps every second epoch, then every fourth, and always the last."""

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

    def lines(self) -> list[str]:
        losses = [loss for _, own in self._points for loss in own]
        if len(self._points) < LEAST_EPOCHS or (low := min(losses)) == (high := max(losses)):
            return []
        is_logarithmic = 0 < LOGARITHMIC_FROM * low < high
        scale, unscale = (log, exp) if is_logarithmic else (float, float)
        top, step = scale(high), (scale(high) - scale(low)) / (HEIGHT - 1)
        spacing = min((WIDTH - 1) // (len(self._points) - 1), 8)
        width = spacing * (len(self._points) - 1) + 1
        grid = [[" "] * width for _ in range(HEIGHT)]
        for number, (_, own) in enumerate(self._points):
            for mark, loss in zip((TRAIN, VALID), own, strict=False):
                row, column = grid[round((top - scale(loss)) / step)], number * spacing
                row[column] = mark if row[column] == " " else BOTH
        ticks = {n: f"{unscale(top - n * step):.3g}" for n in (0, HEIGHT // 2)}
        ticks[HEIGHT - 1] = f"{low:.3g}"
        (first, own), (last, _) = self._points[0], self._points[-1]
        legend = f"{TRAIN} train" + f"  {VALID} valid  {BOTH} both" * (len(own) > 1)
        return [
            f"{'loss':>9}  {legend}{'  (logarithmic)' * is_logarithmic}",
            *(f"{ticks.get(n, ''):>9} |{''.join(row).rstrip()}" for n, row in enumerate(grid)),
            f"{'':9} +{'-' * width}",
            f"{'epoch':>9}  {first}{last:>{width - len(str(first))}}",
        ]
