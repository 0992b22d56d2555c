"""What a model gets from dates, gaps and columns of many categories, and how it is scaled."""

from datetime import date

import numpy as np
import pytest

from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from tests.data.reader import network
from tests.harness import dense, model_text, source, write_columns

GAPS = "town,depth,flow,y\nBern,1,5,p\n,3,6,q\nGenf,,7,p\nBern,8,8,\nBern,4,9,q\n"
DAYS = "day,y\n13/01/2024,p\n05/03/2024,q\n01/02/2024,p\n"
SHOPS = "shop,x,y\n" + "a,1,p\nb,2,q\n" * 3 + "rare,3,p\n"


def with_embedding(rows, width=1):
    layers = [
        source(width),
        {"name": "shop", "type": "embedding", "input_shape": 1, "in_dim": rows, "out_dim": 2},
        {"name": "all", "type": "concat", "input_layers": "in, shop"},
        dense("out", 2, activation="softmax"),
    ]
    return model_text(layers, model={"loss": "cross", "batch_size": 3})


def parts(year, month, day):
    moment = date(year, month, day)
    return [(moment - date(1970, 1, 1)).days, month, day, *np.eye(7)[moment.weekday()]]


def test_gaps_are_filled_and_marked(reader):
    loaded = reader.train(GAPS, network(6, 2), missing="mark")
    assert reader.saved.table.features[0].categories == ["Bern", "Genf", "(empty)"]
    rows = [[1, 0, 0, 1, 0, 5], [0, 0, 1, 3, 0, 6], [0, 1, 0, 3, 1, 7], [1, 0, 0, 4, 0, 9]]
    assert loaded.x == rows

    reader.notices.clear()
    assert reader.infer("town,depth,flow\n?,,1\n").x == [[0, 0, 1, 3, 1, 1]]
    assert not reader.notices
    assert reader.infer("town,depth,flow\nChur,,\n").x == [[1, 0, 0, 3, 1, 6.5]]
    assert "1 empty cell(s) and 1 cell(s) with a category" in reader.notices[0]

    grouped = reader.train(GAPS, network(6, 2), missing="mark", group_inputs=True)
    assert grouped.x == np.array(rows)[:, [3, 5, 0, 1, 2, 4]].tolist()


def test_dates_become_the_parts_that_vary(reader):
    loaded = reader.train(DAYS, network(10, 2), dates="day")
    assert loaded.x == [parts(2024, 1, 13), parts(2024, 3, 5), parts(2024, 2, 1)]
    # The order is the training set's, though these rows alone would not show it.
    new = reader.infer("day\n04/05/2025\n2025-05-04 10:00\n")
    assert new.x == [parts(2025, 5, 4)] * 2
    assert new.identifiers[0] == {"day": "04/05/2025"}

    months = reader.train("day,y\n1970-01,p\n1970-03,q\n", network(2, 2), dates="day")
    assert months.x == [[0, 1], [59, 3]]
    hours = reader.train(
        "at,y\n1:30 PM,p\n,q\n00:15,q\n", network(2, 2), dates="at", missing="mark"
    )
    assert hours.x == [[13.5, 0], [6.875, 1], [0.25, 0]]


def test_the_order_of_a_date_is_never_guessed(reader):
    unclear = DAYS.replace("13/", "12/")
    for keys in ({}, {"bad_numbers": "missing", "missing": "mark"}):
        with pytest.raises(InputError, match=r"line 2.*with the day or with the month.*= dmy"):
            reader.train(unclear, network(10, 2), dates="day", **keys)
    loaded = reader.train(unclear, network(10, 2), dates="day", date_order="mdy")
    assert loaded.x[0] == parts(2024, 12, 1)
    with pytest.raises(
        InputError, match=r"line 3.*'13/01/2024' is not a date with the month first"
    ):
        reader.infer("day\n01/01/2024\n13/01/2024\n")

    reader.train("day,y\n2024-01-13,p\n2024-03-05,q\n", network(10, 2), dates="day")
    with pytest.raises(InputError, match="may start with the day or with the month"):
        reader.infer("day\n04/05/2025\n")
    new = reader.infer("day\n04/05/2025\n", settings=["train_set.date_order=dmy"])
    assert new.x == [parts(2025, 5, 4)]


def test_a_cell_that_is_no_date(reader):
    table = DAYS + "30/02/2024,q\n"
    with pytest.raises(InputError, match=r"line 5, column 'day'.*is not a date"):
        reader.train(table, network(10, 2), dates="day")
    loaded = reader.train(table, network(11, 2), dates="day", bad_numbers="missing", missing="mark")
    assert [row[-1] for row in loaded.x] == [0, 0, 0, 1]
    with pytest.raises(InputError, match="'y' is the label, so it cannot be in 'dates'"):
        reader.train(DAYS, network(10, 2), dates="y")


def test_rare_and_new_categories_share_the_last_index(reader):
    loaded = reader.train(SHOPS, with_embedding(3), indices="shop")
    assert loaded.arrays[:2] == [[[1], [2]] * 3 + [[3]], [[0], [1]] * 3 + [[2]]]
    assert reader.infer("shop,x\nB,0\nnew,0\n,0\n").arrays[1] == [[1], [2], [2]]
    with pytest.raises(InputError, match=r"'shop' is in 'indices', but it would go to \[in\]"):
        reader.train(SHOPS, network(2, 2), indices="shop")


@pytest.mark.parametrize(
    ("rows", "keys", "categories"),
    [
        ("(other),1,p\n" * 3, {}, ["a", "b", "(other)"]),
        ("NA,1,p\n", {"na": "name"}, ["a", "b", "NA", "(other)"]),
        (",1,p\n", {"missing": "mark"}, ["a", "b", "(empty)", "(other)"]),
    ],
)
def test_indices_with_unusual_names(reader, rows, keys, categories):
    loaded = reader.train(SHOPS + rows, with_embedding(4), indices="shop", **keys)
    assert reader.saved.table.inputs[1][0].categories == categories
    assert loaded.arrays[1][6:8] == [[len(categories) - 1], [2]]


def test_robust_scaling_is_by_the_quartiles_of_the_filled_cells(reader, random):
    skewed, rows = random.lognormal(size=40), np.arange(40)
    columns = {
        "skewed": [value if row % 2 else "" for row, value in enumerate(skewed)],
        "fee": [5, 6, 900] + [0] * 37,
        "even": rows % 2,
        "constant": [0.1] * 40,
        "y": rows % 2,
    }
    write_columns("t.csv", columns)
    x = np.array(reader.train(None, network(5, 2), standardize="robust", missing="mark").x)
    lower, median, upper = np.quantile(skewed[1::2], [0.25, 0.5, 0.75])
    scaled = np.where(rows % 2, skewed - median, 0) / (upper - lower)
    expected = [scaled, 1 - rows % 2, np.divide(columns["fee"], 6), rows % 2 - 0.5, 0 * rows]
    np.testing.assert_allclose(x.T, expected, rtol=1e-6, atol=1e-12)


def test_robust_scaling_samples_a_long_array_but_sees_its_rare_values(reader, random, monkeypatch):
    monkeypatch.setattr("nntcli.data.sampling.MAX_ROWS", 500)
    x = np.column_stack([random.uniform(10, 30, 5000), np.arange(5000) == 1])
    x[::100, 0] = 1e9
    np.savez("t.npz", x=x, y=np.arange(5000) % 2)
    reader.train(None, network(2, 2), path="t.npz", standardize="robust")
    [scale] = reader.saved.statistics
    np.testing.assert_allclose([scale.mean, scale.std], [[20, 0], [10, 0.5]], rtol=0.1)


def test_a_preparation_that_was_saved_without_parts_still_applies(reader):
    reader.train("a,y\n1,p\n3,q\n", network(1, 2))
    reader.saved = Preparation.from_json(
        """{"classes": ["p", "q"], "table": {"header": ["a", "y"], "missing": "median",
        "inputs": [[{"name": "a", "categories": [], "is_index": false, "fill": 7.0}]],
        "labels": [{"name": "y", "categories": ["p", "q"], "is_index": true, "fill": null}]}}""",
        "weights",
    )
    assert reader.infer("a\n?\n5\n").x == [[7], [5]]
