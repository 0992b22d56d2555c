"""The report of a finished epoch: a labelled line for logs, and a table's row for a terminal."""

from nntcli.cli.display.styles import ACCENT, GOOD, STRONG, Fields, Line, Styled
from nntcli.cli.output import Output
from nntcli.cli.reports.scores import brief_metrics, loss_text, metric_text, score_fields
from nntcli.training.epoch_log import Epoch

BEST_MARK = "best"
ROWS_PER_HEADER = 20
TIMING_COLUMNS = ("Samples/s", "Time")
"""A window that is too narrow drops these columns, in this order."""

# Later rows are not known yet, so a column leaves room for the longest usual value.
MIN_WIDTHS = {"Loss": 9, "Time": 7, "MAE": 10, "RMSE": 10}


class EpochLines:
    def __init__(self, output: Output, epochs: int) -> None:
        self._output, self._epochs = output, epochs
        self._widths: dict[str, int] = {}
        self._rows = 0

    def of(self, epoch: Epoch, is_best: bool) -> list[Fields]:
        """Returns the epoch's line, preceded by the table's header when one is due."""
        number = f"{epoch.number:{len(str(self._epochs))}}/{self._epochs}"
        mark = [[Styled(BEST_MARK, GOOD)]] if is_best else []
        if self._output.is_plain:
            return [[*_labelled(number, epoch), *mark]]
        cells, lines = _cells(number, epoch), list[Fields]()
        if self._rows % ROWS_PER_HEADER == 0:
            self._widths = _widths(cells, self._output.width)
            if titles := [title.rjust(width) for title, width in self._widths.items()]:
                lines.append([[Styled("  ".join(titles), STRONG)]])
        self._rows += 1
        if not self._widths:
            return [[*_labelled(number, epoch), *mark]]
        first, *others = (cells[title].rjust(width) for title, width in self._widths.items())
        return [*lines, [[Styled(first, ACCENT)], ["  ".join(others)], *mark]]


def speed_text(samples_per_second: float) -> str:
    return f"{samples_per_second:,.0f}" if samples_per_second >= 10 else f"{samples_per_second:.2g}"


def _labelled(number: str, epoch: Epoch) -> Fields:
    fields: list[Line] = [
        [Styled(f"epoch {number}", ACCENT)],
        [f"loss {loss_text(epoch.train_loss)}"],
    ]
    if epoch.valid:
        loss, *metrics = score_fields(epoch.valid, is_brief=True)
        fields += [["valid ", *loss], *metrics]
    speed = epoch.samples / epoch.seconds
    return [*fields, [f"{epoch.seconds:.1f} s"], [f"{speed_text(speed)} samples/s"]]


def _cells(number: str, epoch: Epoch) -> dict[str, str]:
    cells = {"Epoch": number, "Loss": loss_text(epoch.train_loss)}
    if epoch.valid:
        cells["Valid loss"] = loss_text(epoch.valid.loss)
        for name, value in brief_metrics(epoch.valid).items():
            title = name.upper() if name in ("mae", "rmse") else name.capitalize()
            cells[title] = metric_text(name, value)
    cells["Time"] = f"{epoch.seconds:.1f} s"
    cells["Samples/s"] = speed_text(epoch.samples / epoch.seconds)
    return cells


def _widths(cells: dict[str, str], room: int) -> dict[str, int]:
    """Returns the widths of the columns that fit, or nothing if no table fits in the window."""
    widths = {
        title: max(len(title), len(text), MIN_WIDTHS.get(title, 0)) for title, text in cells.items()
    }

    def fits() -> bool:
        return sum(width + 2 for width in widths.values()) + len(BEST_MARK) <= room

    for title in TIMING_COLUMNS:
        if not fits():
            del widths[title]
    return widths if fits() else {}
