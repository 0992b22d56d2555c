"""What `init` makes of a table or of arrays. Each model that it writes has opened its data."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml
from PIL import Image

from nntcli.api.starting import InitRequest, write_starter
from nntcli.config.overrides import parse_override
from nntcli.data.listener import Listener
from nntcli.data.task import Target
from nntcli.errors import InputError
from tests.harness import ROOT, write_columns
from tests.marks import sweep

pytestmark = pytest.mark.usefixtures("folder")

ROWS = 400


def init(data="t.csv", *settings, label=None, job=None, notices=None):
    Path("model.yaml").unlink(missing_ok=True)
    listener = Listener(notices.append) if notices is not None else Listener()
    overrides = list(map(parse_override, settings))
    request = InitRequest.checked(Path(data), label, job, overrides, Path("model.yaml"))
    return write_starter(request, listener).task


def written():
    return yaml.safe_load(Path("model.yaml").read_text())


@pytest.fixture
def noise(random):
    return random.normal(size=ROWS)


def test_the_penguins():
    task = init(ROOT / "datasets/penguins/penguins.csv", label="Species")
    assert (task.samples, task.target) == (344, Target(3))
    assert task.roles["sex"] == "input: 3 categories, NA among them"
    assert task.roles["year"] == "input: a number"
    assert written()["train_set"]["missing"] == "mark"
    roles = init(ROOT / "datasets/penguins/penguins.csv", label="sex").roles
    assert roles["sex"] == "label: 2 classes, 11 row(s) without it left out"


def test_na_may_be_a_region_and_a_missing_label(random):
    labels = random.choice(["yes", "no", "NA"], ROWS)
    write_columns("t.csv", {"region": random.choice(["Asia"] * 20 + ["NA"], ROWS), "y": labels})
    task = init()
    assert (task.roles["region"], task.target) == ("input: 2 categories, NA among them", Target(2))


def test_what_could_give_the_label_away_is_left_out(random, noise):
    order, kind = random.permutation(ROWS), random.choice(["cat", "dog", "eel"], ROWS)
    columns = {
        "": order // 2,
        "Unnamed: 0": 50 * order,
        "place": random.choice(3 * ROWS, ROWS, replace=False),
        "userId": order % 3,
        "name": [f"p{n}" for n in order],
        "day": [f"{1 + n % 28}.2.2024" for n in order],
        "due date": 45_000 + order % 90,
        "code": np.unique(kind, return_inverse=True)[1] * 7 % 3,
        "typed": [name[0] if n else "e" for n, name in enumerate(kind)],
        "kind_dog": kind == "dog",
        "upper": [name.upper() if n % 5 else "" for n, name in enumerate(kind)],
        "income": random.integers(10**6, size=ROWS),
        "is_cat": (kind == "cat") & (noise > -2),
        "noise": noise,
        "kind": kind,
    }
    write_columns("t.csv", columns)
    roles = init(notices=(notices := [])).roles
    inputs = [name for name in roles if roles[name].startswith("input")]
    assert inputs == ["day", "income", "is_cat", "noise"]
    assert written()["train_set"]["identifiers"] == [1, "Unnamed: 0", "place", "name", "due date"]
    assert written()["train_set"]["subject"] == "userId"
    assert written()["train_set"]["ignore"] == ["code", "typed", "kind_dog", "upper"]
    assert "'place' (it numbers the rows), 'code' (a copy of the label)" in notices[0]
    assert init("t.csv", "train_set.columns=place,code").shape.width == 2


@pytest.mark.parametrize(
    ("name", "make", "is_index"),
    sweep(
        [
            ("instant", lambda rows: rows * 0 + np.arange(ROWS), True),
            ("n", lambda rows: ["" if n == 5 else 10 * n for n in range(ROWS)], True),
            ("n", lambda rows: np.arange(ROWS) % 250, True),
            ("X", lambda rows: rows, True),
            ("customerid", lambda rows: rows, True),
            ("Unnamed: 0.1", lambda rows: rows[::-1], True),
            ("area", lambda rows: rows, False),
            ("year", lambda rows: 1600 + np.arange(ROWS), False),
        ],
        quick=3,
    ),
)
def test_row_indexes_as_programs_write_them(random, noise, monkeypatch, name, make, is_index):
    monkeypatch.setattr("nntcli.data.sampling.MAX_ROWS", ROWS if name == "n" else 150)
    rows = np.sort(random.choice(300 * ROWS, ROWS, replace=False))
    write_columns("t.csv", {name: make(rows), "x": random.random(ROWS), "y": noise})
    assert init().roles[name].startswith("left out") == is_index


@pytest.mark.parametrize("deviation", sweep([0.01, 0.3, 1, 2, 2.5, 3, 5], quick=2))
@pytest.mark.parametrize("levels", [4, 40])
def test_a_count_that_predicts_well_is_no_rounded_copy(random, noise, deviation, levels):
    count = random.integers(levels, size=ROWS)
    y = 10 * count + random.normal(0, deviation, ROWS)
    write_columns("t.csv", {"x": noise, "rooms": count, "y": y})
    assert init().roles["rooms"] == "input: a number"


def test_a_number_in_other_units_is_a_copy(random, noise):
    price = np.exp(noise + 5)
    columns = {"same": price, "cents": (price * 92).round(), "log": -np.log(price)}
    columns |= {"hundreds": (price / 100).round(1)}
    others = {"near": price + random.normal(size=ROWS), "root": price**0.5}
    write_columns("t.csv", columns | others | {"price": price.round(2)})
    assert init().shape.width == 2
    assert written()["train_set"]["ignore"] == list(columns)
    write_columns("t.csv", {"celsius": noise, "kelvin": noise + 273})
    assert init().roles["celsius"] == "input: a number"


@pytest.mark.parametrize(
    ("name", "make", "job", "classes"),
    sweep(
        [
            ("y", lambda x, random: np.maximum(np.rint(6 + 2 * x), 0), None, 0),
            ("y", lambda x, random: random.poisson(3, ROWS), None, 0),
            ("visit_count", lambda x, random: random.integers(3, size=ROWS), None, 0),
            (
                "y",
                lambda x, random: np.array([3, 0, 5, 1, 4, 2])[(x * 2 + 3).astype(int) % 6],
                None,
                6,
            ),
            ("y", lambda x, random: random.integers(1, 11, ROWS), None, 10),
            ("class", lambda x, random: random.integers(40, size=ROWS), None, 40),
            ("count", lambda x, random: (x > 0.5) & (x < 1) ^ (random.random(ROWS) < 0.1), None, 2),
            ("y", lambda x, random: random.integers(3, size=ROWS), "regression", 0),
            ("count", lambda x, random: random.integers(4, size=ROWS) / 2, "classification", 4),
        ],
        quick=3,
    ),
)
def test_counts_are_numbers_and_classes_are_not(random, noise, name, make, job, classes):
    labels = make(noise, random) * 1
    write_columns("t.csv", {"x": noise, name: labels})
    assert init(job=job).target == Target(classes or 1, bool(classes))


def test_odd_cells_do_not_cost_a_column(random, noise):
    def with_cell(cell, values):
        return [cell if n % 50 == 7 else value for n, value in enumerate(values)]

    columns = {
        "children": with_cell("3+", random.integers(3, size=ROWS)),
        "level": with_cell("<1.0", random.random(ROWS)),
        "mass": with_cell("unknown", random.random(ROWS)),
        "price": with_cell("$5", random.random(ROWS)),
        "card": with_cell("K", random.integers(2, 6, ROWS)),
        "flag": with_cell(1, [""] * ROWS),
        "depth": [n / 7 if n % 3 else "None" for n in range(ROWS)],
        "ip": [f"10.0.{n % 9}.{n % 99}" for n in range(ROWS)],
        "ticket": [f"T{n}" if n % 3 == 0 else n / 7 for n in range(ROWS)],
        "y": with_cell("?", noise),
    }
    write_columns("t.csv", columns)
    task = init()
    assert (task.shape.width, task.samples) == (4 + 5 + 2 + 1 + 3, ROWS - 8)  # 3 are markers
    assert task.roles["mass"] == "input: a number, 8 empty, counting cells such as 'unknown'"
    assert task.roles["ticket"].startswith("left out: it mixes numbers and text")


def test_a_hint_can_be_followed(noise):
    write_columns("t.csv", {"n": [f"{1000 + n * n:,}" for n in range(ROWS)], "y": noise})
    with pytest.raises(InputError, match=r"line 2, column 'n'.*`--set train_set.decimal=point`"):
        init()
    assert init("t.csv", "train_set.decimal=point").roles["n"] == "input: a number"
    write_columns("t.csv", {"n": [f"{n}%" for n in range(ROWS)], "x": noise**2, "y": noise})
    with pytest.raises(InputError, match=r"'0%' is not a number.*--set train_set.ignore=VALUE"):
        init()
    write_columns("t.csv", {"n": np.where(noise > 1, np.inf, noise**2), "y": noise})
    assert init().roles["n"].startswith("input: a number")
    Path("t.dat").write_bytes("a,y\n1,né\n2,no\n5,né\n".encode("cp1252"))
    with pytest.raises(InputError, match=r"`--set train_set.type=table`"):
        init("t.dat")
    with pytest.raises(InputError, match=r"line 2.*`--set train_set.encoding=cp1252`"):
        init("t.dat", "train_set.type=table")
    assert not Path("model.yaml").exists()
    init("t.dat", "train_set.type=table", "train_set.encoding=cp1252", "model.epochs=7")
    assert (written()["train_set"]["encoding"], written()["model"]["epochs"]) == ("cp1252", 7)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train_set.encodin=x", "--set train_set.encodin=x: .*Did you mean 'encoding'"),
        ("model.epochs=many", "--set model.epochs=many: "),
        ("output.unit=3", "init can set keys of model, optimizer"),
        ("test_set.path=none.csv", "there is no file none.csv"),
        ("model.monitor=accuracy", "no metric 'accuracy'"),
    ],
)
def test_no_model_is_written_that_train_would_refuse(random, noise, setting, message):
    write_columns("t.csv", {"x": random.random(ROWS), "y": noise})
    with pytest.raises(InputError, match=message):
        init("t.csv", setting)
    assert not Path("model.yaml").exists()


@pytest.mark.parametrize(
    "table",
    sweep(
        [
            "a,y\n1,p\n2,q\n",
            "a,y\n1,p\n2,q\n3,r\n7,r\n",
            "a,y\n1,0.5\n2,0.7\n",
            "0,1,2,label\n1,5,3,p\n2,5,7,q\n4,5,1,p\n",
            '"a, b",c [g],: #,null\n1,2,x,p\n2,2,x,q\n5,2,x,p\n',
            "a,y\n" + "".join(f"{n / 7},{['01', '1', '2', '+2'][n % 4]}\n" for n in range(20)),
            "a,b,y\n1,,p\n2,,q\n5,x,\n3,,p\n",
        ],
        quick=2,
    ),
)
def test_tiny_and_odd_tables_get_a_model(table):
    Path("t.csv").write_text(table)
    assert init().roles[table.split("\n")[0].split(",")[-1]].startswith("label")


def test_a_long_name_with_a_space_is_quoted():
    name = "measurements_of_the_first_half_of_the_year (copy 2).csv"
    Path(name).write_text("a,y\n1,p\n2,q\n")
    init(name)
    assert written()["train_set"]["path"] == name


def test_a_forecast(random, noise):
    days = np.datetime64("2022-01-01") + np.arange(ROWS)
    write_columns(
        "t.csv", {"day": days, "demand": ["" if n == 30 else x for n, x in enumerate(noise)]}
    )
    assert init().shape == init(job="forecast").shape == (1, 12, 1)
    assert (written()["model"]["split"], written()["train_set"]["horizon"]) == ("future", 1)
    assert init("t.csv", "train_set.window=7", job="forecast").shape == (1, 7, 1)


def test_arrays_as_keras_saves_them(random):
    x, y = random.integers(255, size=(30, 9, 8, 3), dtype="u1"), np.arange(30)[:, None] % 3
    np.savez("d.npz", x_train=x, y_train=y, X_test=x[:6], y_test=y[:6])
    task = init("d.npz")
    assert (task.shape, task.target, [*task.sets]) == (
        (3, 9, 8),
        Target(3),
        ["train_set", "test_set"],
    )
    assert "augment" not in written()["model"]  # they might be spectrograms


def test_counts_in_arrays(noise):
    np.savez("d.npz", x=noise[:, None], y=np.maximum(np.rint(6 + 2 * noise), 0).astype(int))
    assert init("d.npz").target == Target(1, False)
    assert init("d.npz", job="classification").target.has_classes


def test_folders_of_sets():
    for name in ("all/Train/Train/a", "all/Train/Train/b", "all/valset/a", "all/test/b"):
        Path("photos", name).mkdir(parents=True)
        Image.new("L", (9, 9)).save(f"photos/{name}/0.png")
    assert init("photos").target == Target(2)
    paths = [written()[name]["path"] for name in ("train_set", "valid_set", "test_set")]
    assert paths == ["photos/all/Train/Train", "photos/all/valset", "photos/all/test"]
    assert written()["model"]["augment"] == ["crop", "rotate", "color"]
    shutil.rmtree("photos/all/Train")
    with pytest.raises(InputError, match="none is for training"):
        init("photos")


def test_dates_gaps_and_many_categories(random):
    rows = 6000
    days = np.datetime64("2022-01-01") + random.integers(700, size=rows)
    columns = {
        "shop": [f"s{n % 1200}" for n in range(rows)],
        "note": [f"n{n % 4000}" for n in range(rows)],
        "kind": random.choice(["a", "b"], rows),
        "day": [f"{day:%m/%d/%Y}" if n % 99 else "soon" for n, day in enumerate(days.tolist())],
        "late": [day if n > 5000 else "" for n, day in enumerate(days)],
        "version": [f"1.{n % 9 + 1}.{n % 7 + 10}" for n in range(rows)],
        "y": random.normal(size=rows),
    }
    write_columns("t.csv", columns)
    task, keys = init(), written()["train_set"]
    assert (task.numbers, task.shape.width, task.index_sizes) == (6, 2 * 11 + 2, (1201,))
    assert (keys["dates"], keys["indices"], keys["ignore"]) == (["day", "late"], "shop", "note")
    assert (keys["missing"], keys["standardize"]) == ("mark", "robust")
    assert task.roles["day"].startswith(
        "input: a date with the month first (days, month, day, week"
    )
    assert init("t.csv", "train_set.columns=shop").shape.width == 0


def test_init_asks_for_the_order_of_unclear_dates(noise):
    days = [f"{1 + n % 12}/{1 + n % 11}/2024" for n in range(ROWS)]
    write_columns("t.csv", {"day": days, "x": noise**2, "y": noise})
    with pytest.raises(InputError, match=r"line 13.*--set train_set\.date_order=dmy"):
        init()
    assert "with the day first" in init("t.csv", "train_set.date_order=dmy").roles["day"]
    assert written()["train_set"]["date_order"] == "dmy"


def test_times_and_gaps_that_give_the_label_away_are_left_out(random, noise):
    rows, start = np.arange(ROWS), np.datetime64("2024-01-01T00:00")
    has_left = rows // 50 % 2
    columns = {
        "recorded": start + rows,
        "joined": start + 1440 * random.integers(3, size=ROWS),
        "refund": np.where(has_left & (rows % 5 > 0), noise, np.nan),
        "x": noise,
        "y": has_left,
    }
    write_columns("t.csv", columns)
    init(notices=(notices := []))
    keys = written()["train_set"]
    assert (keys["identifiers"], keys["ignore"], keys["dates"]) == ("recorded", "refund", "joined")
    assert "'recorded' (each class has its own stretches of time)" in notices[0]
    assert init("t.csv", "train_set.dates=recorded").roles["recorded"].startswith("input")
