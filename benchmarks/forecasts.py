"""Score the starter forecast against repeating the last season, and print a Markdown table.

    benchmarks/run forecasts sales.csv:12 load.csv:48,336

Each file has a header, a row for each time, and the series in its last column. After the colon
come the lengths of its seasons, in rows; the baseline is the one that scores best. nntcli is not
told them. `init` and `train` see the file without its last 15%. Every forecast that falls in that
tail is then scored, one row ahead and a whole first season ahead.
"""

import argparse
import csv
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

TAIL = 0.15


def nntcli(folder, *arguments):
    command = [sys.executable, "-m", "nntcli", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)


def starter_forecasts(path, rows, known, steps):
    """Returns the last row that each forecast saw, and its values."""
    with TemporaryDirectory() as folder:
        with Path(folder, "known.csv").open("w", newline="") as file:
            csv.writer(file).writerows(rows[: known + 1])
        options = "--label", rows[0][-1], "--task", "forecast", "--set", f"train_set.steps={steps}"
        nntcli(folder, "init", "known.csv", *options)
        nntcli(folder, "train")
        nntcli(folder, "infer", "--input", path.resolve(), "--output", "forecasts.csv")
        with Path(folder, "forecasts.csv").open(newline="") as file:
            _, *records = csv.reader(file)
    origins = np.array([int(record[0]) - 2 for record in records[::steps]])
    return origins, np.array([float(record[-1]) for record in records]).reshape(-1, steps)


def score(path, seasons, steps):
    """Returns the mean absolute errors of the starter, the last season and the last value."""
    with path.open(newline="") as file:
        rows = list(csv.reader(file))
    values = np.array([float(row[-1] or "nan") for row in rows[1:]])
    known = len(values) - max(round(TAIL * len(values)), seasons[0])
    origins, forecasts = starter_forecasts(path, rows, known, steps)
    is_scored = (origins >= known - 1) & (origins + steps < len(values))
    first, ahead = origins[is_scored, None] + 1, np.arange(steps)
    repeated = [values[first - season + ahead % season] for season in (*seasons, 1)]
    errors = np.abs(np.array([forecasts[is_scored], *repeated]) - values[first + ahead])
    own, *seasonal, last = errors[:, ~np.isnan(errors).any(axis=0)].mean(axis=1)
    return own, min(seasonal), last


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", nargs="+", metavar="FILE:SEASON")
    print("| Series | Steps | Starter's MAE | Last season's | Last value's | Starter / season |")
    print("|---|--:|--:|--:|--:|--:|")
    for series in parser.parse_args().series:
        name, listed = series.rsplit(":", 1)
        path, seasons = Path(name), list(map(int, listed.split(",")))
        for steps in sorted({1, seasons[0]}):
            own, seasonal, last = score(path, seasons, steps)
            cells = f"{own:.4g} | {seasonal:.4g} | {last:.4g} | {own / seasonal:.2f}"
            print(f"| {path.stem} | {steps} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
