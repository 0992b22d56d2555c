"""Time the first reading of tables with each kind of column, beside pandas.

Each figure is that of a whole process on an empty data cache, less the same for a table of 1,000
rows, so that starting Python does not count.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import click
import numpy as np

NNTCLI = [sys.executable, "-m", "nntcli"]
FEW_ROWS, ROWS_AT_ONCE = 1000, 10_000
YEAR = 365 * 86400

# pandas does the same work as `train`: it parses, fills in, encodes, and measures the quartiles.
PANDAS = """
import sys
import pandas as pd

table = pd.read_csv("table.csv")
if len(sys.argv) > 1:
    times = pd.to_datetime(table.pop("x"), format=sys.argv[1]).dt
    table = table.assign(month=times.month, day=times.day, hour=times.hour)
    table = table.assign(weekday=times.day_of_week)
elif table["x"].dtype.kind != "f":
    table["x"] = table["x"].astype("category").cat.codes
table.fillna(table.median()).quantile([0.25, 0.5, 0.75])
"""


def numbers(random, rows):
    return np.char.mod("%.5f", random.normal(size=rows))


def gaps(random, rows):
    return np.where(random.random(rows) < 0.2, "", numbers(random, rows))


def categories(random, rows):
    return np.char.mod("shop %d", (2000 * random.random(rows) ** 6).astype(int))


def times(form):
    def make(random, rows):
        moments = np.datetime64("2020-01-01T00:00:00") + random.integers(5 * YEAR, size=rows)
        return [f"{moment:{form}}" for moment in moments.tolist()]

    return make


FORMS = {
    "ISO dates": "%Y-%m-%d",
    "ISO times": "%Y-%m-%d %H:%M:%S",
    "Times with the day first": "%d/%m/%Y %H:%M:%S",
    "Times with AM and PM": "%m/%d/%Y %I:%M:%S %p",
}
KINDS = {"Numbers": numbers, "Numbers with gaps": gaps, "2,000 categories": categories}
KINDS |= {name: times(form) for name, form in FORMS.items()}


def write_table(path, make, rows):
    """The column x is of the kind to time. Three more inputs and the label are numbers."""
    random = np.random.default_rng(0)
    with path.open("w") as file:
        file.write("x,a,b,c,y\n")
        for first in range(0, rows, ROWS_AT_ONCE):
            count = min(ROWS_AT_ONCE, rows - first)
            columns = [make(random, count), *(numbers(random, count) for _ in range(4))]
            file.writelines(",".join(row) + "\n" for row in zip(*columns, strict=True))


def cost(folder, *command):
    """The CPU seconds of a command and its children, and the largest one's peak in MiB."""
    shutil.rmtree(folder / "cache" / "data", ignore_errors=True)
    environment = os.environ | {"NNTCLI_CACHE_DIR": str(folder / "cache")}
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL) as job:
        _, status, usage = os.wait4(job.pid, 0)
    if status:
        raise click.ClickException(f"{' '.join(command)} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def costs(folder, kind, rows):
    """Those of `init`, which surveys the table and then reads it as `train` does, and of pandas."""
    write_table(folder / "table.csv", KINDS[kind], rows)
    (folder / "model.yaml").unlink(missing_ok=True)
    form = [FORMS[kind]] if kind in FORMS else []
    return cost(folder, *NNTCLI, "init", "table.csv"), cost(
        folder, sys.executable, "-c", PANDAS, *form
    )


@click.command(help=__doc__)
@click.option("--rows", default=100_000, show_default=True, help="The smaller table's rows.")
def main(rows):
    print("| Column | Rows | `init`, s | MiB | pandas, s | MiB |\n|---|--:|--:|--:|--:|--:|")
    with TemporaryDirectory() as name:
        folder = Path(name)
        runs = [costs(folder, "Numbers", FEW_ROWS) for _ in range(5)]
        starts = [median(seconds for seconds, _ in each) for each in zip(*runs, strict=True)]
        for kind in KINDS:
            for count in (rows, 10 * rows):
                pairs = zip(costs(folder, kind, count), starts, strict=True)
                cells = [f"{seconds - start:.2f} | {peak:.0f}" for (seconds, peak), start in pairs]
                print(f"| {kind} | {count:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
