"""Time reading recordings at a usual size and at ten times that, and print a Markdown table.

The times are CPU time, with that of child processes. `init` starts with an empty data cache, and
leaves it filled for the others. `train` runs one epoch, and `infer` predicts every window.
"""

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

ROWS = 100_000
COLUMNS = "time,x,y,z"


def signal(random, rows, kind):
    time = np.arange(rows) / 50
    values = np.sin((3 + kind) * time)[:, None] + random.normal(0, 0.2, (rows, 3))
    return np.column_stack([time, values])


def save(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, rows, "%.8g", ",", header=header, comments="")


def class_folders(folder, rows, random):
    for number in range(rows // 200):
        path = folder / "data" / f"class{number % 4}" / f"{number}.csv"
        save(path, COLUMNS, signal(random, 200, number % 4).round(3))
    return ["data"]


def subjects_in_one_table(folder, rows, random):
    numbers, values = np.arange(rows) // 1000, signal(random, rows, np.arange(rows) // 1000 % 4)
    table = np.column_stack([numbers // 8, values.round(3), numbers % 4])
    save(folder / "data.csv", f"subject,{COLUMNS},activity", table)
    return ["data.csv"]


def series_by_date(folder, rows, random):
    """Each day lists every shop, so all rows have to be sorted."""
    day, shop = np.divmod(np.arange(rows), rows // 1000)
    dates, sales = np.datetime64("2020-01-01") + day, 50 + 5 * (day % 7) + random.normal(size=rows)
    lines = map("{},shop{},{:.1f}\n".format, dates.astype(str), shop, sales)
    (folder / "data.csv").write_text("date,shop,sales\n" + "".join(lines))
    return ["data.csv", "--task", "forecast"]


def measure(folder, *arguments):
    command = [sys.executable, "-m", "nntcli", *arguments]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "log").read_text())
    return f"{usage.ru_utime + usage.ru_stime:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB"


def main():
    print("| Data | Rows | init | train | infer |\n|---|--:|--:|--:|--:|")
    for write in class_folders, subjects_in_one_table, series_by_date:
        for rows in ROWS, 10 * ROWS:
            with TemporaryDirectory() as name:
                folder = Path(name)
                # A command's peak memory would count this process's, so a child writes the data.
                with ProcessPoolExecutor(1) as pool:
                    data = pool.submit(write, folder, rows, np.random.default_rng(0)).result()
                commands = [
                    ("init", *data),
                    ("train", "--threads", "1", "--set", "model.epochs=1"),
                    ("infer", "--threads", "1", "--input", data[0], "--output", "out.csv"),
                ]
                cells = " | ".join(measure(folder, *command) for command in commands)
            print(f"| {write.__name__.replace('_', ' ')} | {rows:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
