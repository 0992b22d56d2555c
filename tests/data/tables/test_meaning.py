"""What a table's columns and cells mean to a model."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from tests.data.reader import network
from tests.harness import ROOT, model_text, report

TABLE = """size,colour,mass,kind
1.5,red,10,cat
2.5,blue,20,dog
3.25,red,30,ant
4,green,40,dog
"""
X = [[1.5, 0, 0, 1, 10], [2.5, 1, 0, 0, 20], [3.25, 0, 0, 1, 30], [4, 0, 1, 0, 40]]
Y = np.eye(3)[[1, 2, 0, 2]]


def test_columns_are_chosen_by_name_or_number(reader):
    loaded = reader.train(TABLE, network(2), label="COLOUR", columns="Mass, 1")
    assert (loaded.x[0], loaded.y[0]) == ([10, 1.5], [0, 0, 1])
    loaded = reader.train(TABLE, network(3, 2, "none"), label="mass,size", ignore="kind")
    assert (loaded.x[1], loaded.y[1]) == ([1, 0, 0], [20, 2.5])
    assert (reader.saved.classes, reader.saved.targets) == ([], ["mass", "size"])
    assert (
        reader.train(TABLE, network(4), columns="mass", categories="mass").x == np.eye(4).tolist()
    )


def test_class_numbers_keep_their_numbers(reader):
    assert reader.train("a,y\n1,2\n2,0.0\n", network(1)).y == [[0, 0, 1], [1, 0, 0]]
    assert reader.saved.classes == []
    reader.train("a,y\n1,10\n2,-1\n3,9\n", network(1), categories="y")
    assert reader.saved.classes == ["9", "10", "-1"]


def test_a_category_goes_by_its_commonest_spelling(reader):
    table = "a,y\nx,True\nX,TRUE\nx,TRUE\nz,false\n"
    assert reader.train(table, network(2, 2)).x == [[1, 0], [1, 0], [1, 0], [0, 1]]
    assert reader.saved.classes == ["false", "TRUE"]
    assert "'x' and 'X' in 'a'; 'TRUE' and 'True' in 'y'" in reader.notices[0]
    assert reader.train(table, network(3, 3), case_sensitive=True).x[:2] == [[0, 1, 0], [1, 0, 0]]
    assert reader.infer("a\nX\nx\nZ\n").x == np.eye(3).tolist()
    reader.train("a,y\n1,7\n2,7.0\n3,9\n4,7\n5,07\n6,7.00e+00\n", network(1, 2), categories="y")
    assert reader.saved.classes == ["7", "9"]


@pytest.mark.parametrize(
    ("cells", "number", "keys", "is_name"),
    [
        (["US", "DE"] * 10 + ["NA"], "NA", {}, True),
        (["Europe", "Asia", "NA"], "1", {}, True),
        (["Europe", "Asia", "NA"], "NA", {}, False),  # as R writes a table
        (["Europe", "Asia"] * 10 + ["NA"], "1", {}, False),
        (["YES", "NO", "NA"], "1", {}, False),
        (["YES", "NO", "NA"], "1", {"na": "name"}, True),
        (["US", "DE", "NA"], "1", {"na": "missing"}, False),
    ],
)
def test_na_is_a_name_or_a_missing_value(reader, cells, number, keys, is_name):
    rows = [f"{number if n == 1 else 1},{cell},{cell}\n" for n, cell in enumerate(cells)]
    model = network(3 + is_name, 2 + is_name)
    loaded = reader.train("n,a,y\n" + "".join(rows), model, missing="median", **keys)
    assert ("NA" in reader.saved.classes) == is_name
    assert len(loaded.x) == len(cells) - (not is_name)
    names = reader.saved.table.features[1].categories
    assert names[np.argmax(reader.infer("n,a\n1,NA\n").x[0][1:])] == ("NA" if is_name else names[0])


def test_a_row_of_empty_cells_is_answered(reader):
    reader.train(TABLE)
    assert reader.infer("size,colour,mass\n1,red,2\n,,\n\n1,red,2\n,,\n").names == ["2", "3", "5"]


def test_a_flag_that_is_set_or_blank(reader):
    assert reader.train("n,a,y\n1,Y,p\n1,,q\n1,y,p\n", network(3, 2)).x == [
        [1, 0, 1],
        [1, 1, 0],
        [1, 0, 1],
    ]


@pytest.mark.parametrize("groups", [["<30", ">30"], ["<5", "5", ">5"], ["<18", "18-65", "65+"]])
def test_bounds_that_name_groups_are_categories(reader, groups):
    table = "n,a,y\n" + "".join(f"1,{group},{group}\n" for group in groups)
    reader.train(table, network(1 + len(groups), len(groups)))
    assert sorted(reader.saved.classes) == sorted(groups)


def test_two_classes_need_only_one_unit(reader):
    assert reader.train("a,y\n1,yes\n2,no\n3,no\n", network(1, 1, "sigmoid")).y == [[1], [0], [0]]
    assert (reader.saved.classes, reader.counts) == (["no", "yes"], [2, 1])


def test_other_sets_use_the_training_set_s_names(reader):
    Path("v.csv").write_text("KIND,mass,note,colour,size\ndog,7,x,red,8\n")
    reader.train(TABLE, None, "valid_set.path=v.csv")
    assert reader.sets["valid_set"].arrays == [[[8, 0, 0, 1, 7]], [[0, 0, 1]]]
    reader.saved = None  # as for weights from elsewhere
    assert reader.open("valid_set")["valid_set"].y == [[0, 0, 1]]
    Path("v.csv").write_text(TABLE + "1,red,1,dogs\n")
    with pytest.raises(InputError, match=r"v.csv, line 6, column 'kind': 'dogs' is unknown.*'dog'"):
        reader.open()


def test_new_rows_need_only_the_saved_preparation(reader):
    reader.train(TABLE)
    Path("t.csv").unlink()
    found = reader.infer("id,Mass,colour,size\n\na,20,blue,2.5\nb,40,Green,4\n")
    assert (found.x, found.names) == ([X[1], X[3]], ["3", "4"])
    assert reader.infer("2.5,blue,20\n").x == reader.infer("2.5,blue,20,dog\n").x == [X[1]]
    for table, message in {
        "size,color,mass\n1,red,2\n": "no column 'colour'.*Did you mean 'color'",
        "1,2\n": "it has 2 column.s., but 3 or 4 are expected",
    }.items():
        with pytest.raises(InputError, match=message):
            reader.infer(table)


GAPS = TABLE + ",red,NA,cat\n9,?,100,cat\n"


def test_missing_values_are_filled_or_dropped_only_on_request(reader):
    with pytest.raises(InputError, match="line 6, column 'size': the value is missing"):
        reader.train(GAPS)
    assert reader.train(GAPS, missing="median").x == [*X, [3.25, 0, 0, 1, 30], [9, 0, 0, 1, 100]]
    assert reader.infer("size,colour,mass\n1,blue,\n").x == [[1, 1, 0, 0, 30]]
    reader.notices.clear()
    assert reader.train(GAPS, missing="drop").x == X
    reader.open()  # from the cache
    assert reader.notices == ["t.csv: dropped 2 row(s) that lack a value, the first on line 6."] * 2


def test_only_rows_without_a_label_are_dropped_beside_medians(reader):
    assert reader.train(TABLE + "9,red,9,\n", missing="median").x == X
    assert reader.notices == ["t.csv: dropped 1 row(s) that lack a label, the first on line 6."]


def test_a_window_without_a_label_is_skipped_but_its_rows_stay(reader):
    loaded = reader.train(
        "v\n1\n2\n3\nNA\n9\n6\n", network("1:2:1", 1, "none"), window=2, horizon=1, missing="median"
    )
    assert loaded.arrays == [[[1, 2], [3, 2.5], [2.5, 9]], [[3], [9], [6]]]


def test_words_among_numbers_may_count_as_missing(reader):
    loaded = reader.train(TABLE + "inf,red,heavy,cat\n", bad_numbers="missing", missing="median")
    assert loaded.x[-1] == [2.875, 0, 0, 1, 25]
    assert (
        "2 cell(s) that are not numbers count as missing, the first on line 6" in reader.notices[0]
    )


NEW = "size,colour,mass,kind\n1,pink,2,cat\n,,,cat\n3,blue,NA,cat\n"


@pytest.mark.parametrize("keys", [{}, {"missing": "median"}, {"missing": "drop"}])
def test_every_row_to_predict_is_answered(reader, keys):
    reader.train(TABLE, **keys)
    found = reader.infer(NEW)
    assert found.x == [[1, 0, 0, 1, 2], [2.875, 0, 0, 1, 25], [3, 1, 0, 0, 25]]
    [notice] = reader.notices
    assert notice.startswith("Filled in 4 empty cell(s) and 1 cell(s) with a category")
    assert notice.endswith("new0.csv, line 2, column 'colour' ('pink').")
    Path("other.csv").write_text(f"\n{NEW}")
    reader.infer(paths=[Path("other.csv")])
    assert "other.csv, line 3" in reader.notices[1]


def test_a_test_set_is_filled_in_too_unless_that_is_refused(reader):
    Path("v.csv").write_text(NEW)
    reader.train(TABLE, None, "test_set.path=v.csv")
    assert reader.sets["test_set"].x == reader.infer(NEW).x
    with pytest.raises(InputError, match="line 2, column 'colour': 'pink' is unknown"):
        reader.infer(NEW, settings=["train_set.missing=refuse"])


def test_weights_that_record_no_fills_answer_every_row(reader):
    reader.train(TABLE, standardize=True)
    inputs = [[replace(feature, fill=None) for feature in reader.saved.table.features]]
    reader.saved = replace(reader.saved, table=replace(reader.saved.table, inputs=inputs))
    assert reader.infer(NEW).x[1] == pytest.approx([0, 1, 0, 0, 0], abs=1e-6)


def test_rows_to_predict_come_with_their_identifiers(reader):
    rows = [f"{name},{line}\n" for name, line in zip("nabcd", TABLE.splitlines(), strict=True)]
    reader.train("".join(rows), identifiers="n")
    found = reader.infer("note,N,size,colour,mass,orderId\nx,007,1,red,2,1e3\n\ny,,1,red,2,b\n")
    assert found.identifiers == [{"N": "007", "orderId": "1e3"}, {"N": "", "orderId": "b"}]
    assert reader.infer("e,1,red,2\n").identifiers == [{"n": "e"}]
    assert reader.infer("1,red,2\n").identifiers == []


def test_the_median_of_a_long_table_is_that_of_a_fair_sample(reader, monkeypatch):
    monkeypatch.setattr("nntcli.data.sampling.MAX_ROWS", 250)
    monkeypatch.setattr("nntcli.data.sampling.VALUES_AT_ONCE", 300)
    rows = [f"{n},{'' if n % 4 == 0 else n % 4},0.5\n" for n in range(1000)]
    model = network(2, 1, "none").replace('"batch_size": 3', '"batch_size": 1000')
    reader.train("a,b,y\n" + "".join(rows), model, missing="median")
    fills = [feature.fill for feature in reader.saved.table.features]
    assert fills == [pytest.approx(500, abs=10), 2]


EMBEDDED = model_text(
    [
        {"name": "who", "type": "input", "input_shape": 2},
        {"name": "embed", "type": "embedding", "in_dim": 4, "out_dim": 2, "flatten": True},
        {"name": "how", "type": "input", "input_shape": 1},
        {"name": "both", "type": "concat", "input_layers": "embed,how"},
        {"name": "out", "type": "fully_connected", "unit": 1},
    ],
    model={"loss": "mse"},
)


def test_a_table_feeds_several_inputs_and_indices_stay_as_they_are(reader):
    table = "user,item,price,stars\nbob,3,10,1\nann,0,30,5\n"
    expected = [[[1, 3], [0, 0]], [[-1], [1]]]
    assert reader.train(table, EMBEDDED, standardize=True).arrays == [*expected, [[-1], [1]]]
    assert reader.infer(table).arrays == expected
    assert reader.infer("item,user\n3,bob\n0,ann\n", "price\n10\n30\n").arrays == expected
    with pytest.raises(InputError, match="line 4, column 'item': the value 4 is not an index"):
        reader.train(table + "ann,4,1,1\n", EMBEDDED)


def test_the_fingerprint_follows_the_content(reader):
    Path("copy.csv").write_text(TABLE)
    first = reader.train(TABLE).fingerprint
    assert reader.train(None, path="copy.csv").fingerprint == first
    assert reader.train(TABLE.replace("40", "41")).fingerprint != first
    assert reader.train(TABLE.replace("4,green,40,dog", "4,green,40,cat")).fingerprint != first


def test_fingerprints_are_those_that_saved_runs_hold(reader):
    """Otherwise a run of 0.1.0 could neither be resumed nor be scored on its held-out rows."""
    table = TABLE.replace("1.5", "1.1").replace("3.25", "3.3")
    assert reader.train(table, scale=0.1).fingerprint == "4:f6e04e6d"
    np.savez("a", x=np.arange(20).reshape(4, 5) / 10, y=[0, 1, 2, 0])
    assert reader.train(None, path="a.npz").fingerprint == "4:a3713828"


def test_keys_that_contradict_the_weights_or_the_training_set_are_refused(reader):
    reader.train(TABLE)
    for settings, message in {
        ("train_set.ignore=mass",): "'ignore' is not as it was",
        ("test_set.path=t.csv", "test_set.label=colour"): "'label' differs from the training",
        ("train_set.standardize=true", "train_set.mean=1"): "but 'mean' is also set",
    }.items():
        with pytest.raises(InputError, match=message):
            reader.open(settings=settings)


@pytest.mark.parametrize(
    "damage",
    [
        *("", "[]", "[" * 10**5, '{"classes": "ab"}', '{"classes": [1]}', '{"other": 1}'),
        '{"scale": {"scale": NaN, "mean": [0], "std": [1]}}',
        '{"scale": {"scale": 1, "mean": [0], "std": [0]}}',
        '{"scale": {"scale": 1, "mean": [0], "std": []}}',
        '{"split": {"share": 2, "kind": "tail", "seed": 0}}',
        '{"split": {"share": 0.5, "kind": "tail"}}',
        json.dumps({"table": {"header": [], "inputs": [[{"name": "a"}]], "labels": []}}),
        json.dumps(
            {"table": {"header": ["a"], "inputs": [[{"name": "a"}]], "labels": [], "hop": 0}}
        ),
    ],
    ids=lambda text: text[:40],
)
def test_a_damaged_preparation_is_refused(damage):
    with pytest.raises(InputError, match=r"weights: .* is damaged"):
        Preparation.from_json(damage, "weights")


def test_the_penguins_are_told_apart(folder):
    config = ROOT / "configs" / "penguins.yaml"
    report("train", config, "--seed", 3, "--save", "w.bin")
    scored = report("eval", config, "--weights", "w.bin")
    assert scored["samples"] == 69
    assert scored["accuracy"] > 0.95
