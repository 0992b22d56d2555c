from pathlib import Path

import pytest

from nntcli.data.listener import Listener
from nntcli.data.table.description import describe_table
from tests.harness import ROOT


def test_the_penguins():
    table = describe_table(ROOT / "datasets/penguins/penguins.csv", "Species", Listener())
    columns = {column.name: column for column in table.columns}
    assert (table.rows, table.classes) == (344, ["Adelie", "Chinstrap", "Gentoo"])
    assert (columns["sex"].categories, columns["sex"].empty) == (["female", "male"], 11)
    assert (columns["year"].is_numeric, columns["year"].distinct) == (True, 3)
    assert not any(each.is_identifier or each.is_date or each.problem for each in table.columns)


@pytest.fixture
def describe(folder):
    header = "row,name,userId,day,price,level,grade,count\n"
    rows = (
        f"{n + 7},p{n},{n % 3},{n + 1}.2.2024,{'free' if n == 5 else n / 4},"
        f"{n % 2},{n % 3 + 1},{n * n}\n"
        for n in range(12)
    )
    Path("t.csv").write_text(header + "".join(rows))
    return lambda label: describe_table(Path("t.csv"), label, Listener())


def test_columns_that_should_not_be_inputs(describe):
    columns = describe(None).columns
    assert [each.name for each in columns if each.is_identifier] == ["row", "name", "userId"]
    assert [each.name for each in columns if each.is_date] == ["day"]
    assert columns[4].problem.startswith("t.csv, line 7, column 'price': 'free' is not a number")


@pytest.mark.parametrize(
    ("label", "classes", "are_names"),
    [("level", ["0", "1"], False), ("grade", ["1", "2", "3"], True), (None, [], False)],
)
def test_numbers_as_classes_or_targets(describe, label, classes, are_names):
    table = describe(label)
    assert (table.classes, table.numbers_are_names) == (classes, are_names)
