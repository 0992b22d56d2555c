"""Sets of tables, subjects and times: which rows a window joins, and which are held out."""

from pathlib import Path

import numpy as np
import pytest

from nntcli.errors import InputError
from tests.data.reader import network
from tests.harness import write_columns
from tests.marks import sweep

WINDOW = 3


def regression(width=1, unit=1, window=WINDOW):
    return network(f"1:{window}:{width}", unit, "none")


def split(kind, share=0.3):
    return f"model.validation_split={share}", f"model.split={kind}"


def write_tables(tables):
    for name, text in tables.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


@pytest.mark.parametrize("seed", sweep(range(12), quick=4))
def test_no_window_and_no_split_joins_two_subjects(reader, seed):
    """Each value tells its subject, session and step. The rows are mixed, or spread over files."""
    random, rows = np.random.default_rng(seed), []
    for subject in range(6):
        for session in range(random.integers(1, 4)):
            steps = np.arange(random.integers(WINDOW if session == 0 else 1, 12))
            clock = random.uniform(0, 5) + steps
            rows += [(subject, session, time, 1000 * subject + 100 * session + step)
                     for time, step in zip(clock, steps, strict=True)]  # fmt: skip
    if seed % 2:
        rows.sort(key=lambda row: row[2])
    Path("set").mkdir()
    for part in range(files := 1 + seed // 2 % 2 * 2):
        who, session, time, value = zip(*(r for r in rows if r[1] % files == part), strict=True)
        names = [random.choice([f"s{each}", f"S{each} "]) for each in who]
        columns = {"who": names, "session": session, "t": time, "x": value, "y": value}
        write_columns(f"set/{part}.csv", columns)
    keys = {"subject": "who", "recording": "session", "time": "t", "window": WINDOW}
    reader.train(None, regression(), *split("random"), seed=seed, path="set", **keys)

    kept, held = (np.array(reader.sets[name].x, int) for name in ("train_set", "valid_set"))
    assert not {*(kept // 1000).flat} & {*(held // 1000).flat}
    assert len({*(held // 1000).flat}) == 2
    values = {row[3] for row in rows}
    expected = [[first, first + 1, first + 2] for first in sorted(values) if first + 2 in values]
    assert sorted([*kept.tolist(), *held.tolist()]) == expected
    assert reader.sets["valid_set"].y == held[:, -1:].tolist()


def test_statistics_and_fills_come_from_the_training_subjects(reader):
    who = np.repeat([0, 1, 2, 3], 5)
    x = 10.0**who * np.tile([1, 2, 3, 4, 6], 4)
    write_columns("t.csv", {"who": who, "x": x, "y": who})
    keys = {"subject": "who", "window": WINDOW, "standardize_labels": "false"}
    kept = reader.train(None, regression(), *split("random", 0.25), standardize="true", **keys)
    trained = x[np.isin(who, kept.y)]
    assert len(trained) == 15
    [scale] = reader.saved.statistics
    assert (*scale.mean, *scale.std) == pytest.approx((trained.mean(), trained.std()))
    assert reader.saved.table.features[0].fill == np.median(trained)


def test_single_rows_keep_their_subject_on_one_side(reader, random):
    who = random.integers(10, size=60)
    write_columns("t.csv", {"x": who, "y": who, "patient": who})
    kept = reader.train(None, network(1, 1, "none"), *split("random"), subject="patient")
    held = {*np.ravel(reader.sets["valid_set"].x)}
    assert len(held) == 3 and not held & {*np.ravel(kept.x)}


@pytest.mark.parametrize("window", [1, WINDOW])
@pytest.mark.parametrize(("who", "shared"), [("ANN", 1), ("di", 0)])
def test_subjects_that_another_set_shares_are_pointed_out(reader, window, who, shared):
    for path, names in {"t.csv": ["ann", "bo"], "v.csv": [who, "cy"]}.items():
        write_columns(path, {"who": np.repeat(names, 4), "x": range(8), "y": range(8)})
    model = regression(window=window)
    reader.train(None, model, "valid_set.path=v.csv", subject="who", window=window)
    notice = "valid_set shares 1 of its 2 subject(s) with train_set: 'ANN'."
    assert [each[: len(notice)] for each in reader.notices] == [notice] * shared


def test_folders_are_classes_and_whole_files_of_each_are_held_out(reader):
    names = [f"set/{kind}/{number}.csv" for kind in ("run", "walk") for number in range(3)]
    write_tables({name: "x\n" + f"{number}\n" * 4 for number, name in enumerate(names)})
    model = network(f"1:{WINDOW}:1", 2)
    kept = reader.train(None, model, *split("random"), path="set", label="folder", window=WINDOW)
    held = reader.sets["valid_set"]
    assert reader.saved.classes == ["run", "walk"]
    assert held.y == [[1, 0]] * 2 + [[0, 1]] * 2
    assert sorted(kept.x + held.x) == [[number] * WINDOW for number in range(6) for _ in "ab"]
    assert reader.infer(paths=[Path("set/walk")]).names[1] == "set/walk/0.csv:3-5"
    assert reader.infer("x\n1\n2\n3\n", "x\n4\n5\n6\n").x == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("keys", [{"path": "d/a.csv, d/b.csv"}, {"path": "d", "files": "?.csv"}])
def test_listed_tables_may_be_written_differently(reader, keys):
    write_tables(
        {"d/a.csv": "x,y\n1,5\n2,6\n", "d/b.csv": "Y;X\n7.5;3\n8.5;4\n", "d/no.csv": "z\n1\n"}
    )
    loaded = reader.train(None, regression(window=2), window=2, **keys)
    assert (loaded.x, loaded.y) == ([[1, 2], [3, 4]], [[6], [8.5]])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("x,y\n1,2\n2,3\noops,4\n", r"set/b.csv, line 4, column 'x'"),
        ("x,y\n1,2\n,3\n3,4\n", r"set/b.csv, line 3, column 'x'"),
        ("z,y\n1,2\n", r"set/b.csv: there is no column 'x', which set/a.csv has"),
        ("x,y\n", r"set/b.csv: there is a header, but no row"),
        ("", r"set/b.csv: "),
    ],
)
def test_an_error_names_the_file_in_a_set(reader, second, message):
    write_tables({"set/a.csv": "x,y\n1,2\n3,4\n5,6\n", "set/b.csv": second})
    with pytest.raises(InputError, match=message):
        reader.train(None, regression(), path="set", window=WINDOW)


def test_no_window_crosses_a_gap_in_time(reader):
    table = "t,x,y\n" + "".join(f"{t},{t},0\n" for t in (9, 8, 7, 3, 2, 1))  # the newest first
    assert reader.train(table, regression(), time="t", window=WINDOW).x == [[1, 2, 3], [7, 8, 9]]
    assert "1 gap(s) in time" in reader.notices[-1]
    predicted = reader.infer(table)
    assert (predicted.x, predicted.cells) == ([[1, 2, 3], [7, 8, 9]], [["3"], ["9"]])
    assert len(reader.train(table, regression(), time="t", window=WINDOW, max_gap=4).x) == 4


@pytest.mark.parametrize(("kind", "first_held"), [("tail", 14), ("future", 11)])
def test_no_held_out_row_is_trained_on(reader, kind, first_held):
    days = np.repeat(np.arange(20), 2)
    write_columns("t.csv", {"day": days, "shop": ["a", "b"] * 20, "y": days + [0, 100] * 20})
    keys = {"time": "day", "recording": "shop", "window": WINDOW, "horizon": 1, "steps": 2}
    kept = reader.train(None, regression(unit=2), *split(kind), **keys)
    held = reader.sets["valid_set"]
    for side, firsts in (kept, range(10)), (held, range(first_held, 16)):
        rows = np.array([shop + first for shop in (0, 100) for first in firsts])[:, None]
        assert (side.x, side.y) == ((rows + [0, 1, 2]).tolist(), (rows + [3, 4]).tolist())  # noqa: RUF005


def test_an_empty_cell_repeats_only_its_own_recording(reader):
    table = "r,x,y\na,1,0\na,,0\na,7,0\nb,,0\nb,2,0\nb,,0\n"
    loaded = reader.train(table, regression(), recording="r", window=WINDOW, missing="previous")
    assert loaded.x == [[1, 1, 7], [2, 2, 2]]


WEEKDAYS = np.busday_offset("2024-01-01", np.arange(20)).astype(str).tolist()


@pytest.mark.parametrize(
    ("times", "following"),
    [
        (["2024-02-26", "2024-02-27", "2024-02-28"], ["2024-02-29", "2024-03-01"]),
        (["2023-10", "2023-11", "2023-12"], ["2024-01", "2024-02"]),
        (["31.10.2023", "30.11.2023", "31.12.2023"], ["31.01.2024", "29.02.2024"]),
        (["2023-04-01", "2023-07-01", "2023-10-01"], ["2024-01-01", "2024-04-01"]),
        ([f"2024-01-01T{hour}:00+02:00" for hour in (21, 22, 23)],
         ["2024-01-02T00:00+02:00", "2024-01-02T01:00+02:00"]),
        (["20231229", "20231230", "20231231"], ["20240101", "20240102"]),
        (WEEKDAYS, ["2024-01-29", "2024-01-30"]),
        (["0.1", "0.2", "0.3"], ["0.4", "0.5"]),
    ],
)  # fmt: skip
def test_a_forecast_is_labelled_with_the_times_that_it_is_for(reader, times, following):
    table = "when,y\n" + "".join(f"{time},{number}\n" for number, time in enumerate(times))
    reader.train(table, network(1, 2, "none"), time="when", horizon=1, steps=2)
    cells = reader.infer(table).cells
    assert cells[0] == [times[1], "1", times[2], "2"]
    assert cells[-1] == [following[0], "1", following[1], "2"]


@pytest.mark.parametrize(
    ("table", "settings", "keys", "message"),
    [
        ("s,x,y\n" + "a,1,2\n" * 9, split("random"), {"subject": "s"}, "only one subject"),
        ("s,x,y\n" + "a,1,2\n" * 9, split("tail"), {"subject": "s"}, "each 's' on both sides"),
        ("s,x,y\na,1,2\n,1,2\na,1,2\n", (), {"subject": "s"}, "line 3, column 's'.*empty"),
        ("s,x,y\na,1,2\na,1,2\nb,1,2\n", (), {"recording": "s"}, "a sample takes 3 rows"),
        ("t,x,y\n1,1,2\n1,1,2\n2,1,2\n2,1,2\n", (), {"time": "t"}, "line 3.*repeats or goes back"),
        ("t,x,y\n1,1,2\n,1,2\n3,1,2\n", (), {"time": "t"}, "line 3.*the time is missing"),
        ("x,y\n1,2\n", (), {"steps": 2}, "'horizon' is not set"),
        ("x,y\n1,2\n", (), {"reconstruct": "true", "label": "y"}, "the label is the input"),
    ],
)
def test_what_cannot_work_is_refused(reader, table, settings, keys, message):
    with pytest.raises(InputError, match=message):
        reader.train(table, regression(), *settings, window=WINDOW, **keys)
