"""How a table is written: delimiters, encodings, quotes and headers, and what is refused."""

import numpy as np
import pytest

from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from tests.data.reader import network
from tests.data.tables.test_meaning import TABLE, X, Y
from tests.marks import sweep

FORMS = {
    "clean": TABLE,
    "windows": "\ufeff" + TABLE.replace("\n", "\r\n"),
    "old mac": TABLE.replace("\n", "\r"),
    "tabs": TABLE.replace(",", "\t"),
    "aligned": "  " + TABLE.replace(",", "   "),
    "spaces after commas": TABLE.replace(",", ", "),
    "decimal commas": TABLE.replace(",", ";").replace(".", ","),
    "quoted": "".join('"' + line.replace(",", '","') + '"\n' for line in TABLE.splitlines()),
    "title": "Animals, weighed\n\n" + TABLE,
    "padded title": "Animals,,,\n,,,\n" + TABLE,
    "empty rows": "\n" + TABLE.replace("dog\n", "dog\n\n,,,\n"),
    "margins": "".join(f",{line},,\n" for line in TABLE.splitlines()),
    "no header": TABLE.split("\n", 1)[1],
    "no last newline": TABLE.strip(),
    "utf-16": TABLE.encode("utf-16"),
    "utf-16, big-endian": f"\ufeff{TABLE}".encode("utf-16-be"),
    "other spellings": TABLE.replace("3.25,red", "3.25, RED ").replace("40,dog", "40,\uff44og"),
    "a full stop": TABLE.replace("40,dog", "40,dog."),
    "bounds": TABLE.replace("1.5", "<1.5").replace("40", "40+").replace("20", "≥ 20"),
    "years": TABLE.replace("size", "2019").replace("mass", "2020"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_alike_however_it_was_saved(reader, form):
    loaded = reader.train(FORMS[form])
    assert (loaded.x, loaded.y) == (X, Y.tolist())
    assert reader.saved.classes == ["ant", "cat", "dog"]
    assert reader.counts == [1, 1, 2]


def test_keys_settle_what_is_ambiguous(reader):
    assert reader.train(TABLE.encode("utf-16-le"), encoding="utf-16-le").x == X
    grouped, one = "a;y\n1.234;1\n2.500;0\n", network(1, 1, "sigmoid")
    with pytest.raises(InputError, match=r"line 2, column 'a'.*between its thousands"):
        reader.train(grouped, one)
    assert reader.train(grouped, one, decimal="comma").x == [[1234], [2500]]
    assert reader.train(grouped.replace(".", ","), one, decimal="comma").x[1] == [2.5]
    with pytest.raises(InputError, match="line 1: this may be the header"):
        reader.train("19,y\n5,1\n6,0\n", one)
    assert reader.train("19,y\n5,1\n6,0\n", one, header=True).x == [[5], [6]]


def test_negative_numbers_as_accountants_write_them(reader):
    assert reader.train("a,y\n(1.5),0\n2.5-,1\n3,2\n", network(1)).x == [[-1.5], [-2.5], [3]]


def test_a_table_is_not_taken_for_raw_records(reader):
    assert reader.train(TABLE, type="file").x == X
    np.float32(np.hstack([X, Y])).tofile("raw.txt")
    assert reader.train(None, path="raw.txt", type="file").x == X
    assert reader.saved == Preparation()


@pytest.mark.parametrize("delimiter", sweep([",", "\t", ";"], quick=1))
@pytest.mark.parametrize(
    "parts",
    [
        ['"wide', "nut", "nut", 'pipe 3"', "nut"],
        ['"wide', 'pipe 3"', "nut", "nut", "nut"],
        ["nut", '"wide', "nut", "nut", "nut"],
        ['"wide', '"wide', '"wide" nut', "nut", '"wide'],
    ],
)
def test_a_stray_quote_swallows_no_row(reader, delimiter, parts):
    rows = [["part", "x", "y"], *([part, f"{n}.5", f"{n % 2}"] for n, part in enumerate(parts))]
    table = "".join(delimiter.join(row) + "\n" for row in rows)
    loaded = reader.train(table, network(len(set(parts)) + 1, 2))
    assert [row[-1] for row in loaded.x] == [0.5, 1.5, 2.5, 3.5, 4.5]
    assert set(reader.saved.table.features[0].categories) == set(parts)
    assert reader.infer(table).names == ["2", "3", "4", "5", "6"]


def test_lines_that_may_be_rows_are_never_joined_in_silence(reader):
    with pytest.raises(InputError, match=r"line 2: cannot read the row: a quote is left open"):
        reader.train('a,b,note\n1,2,"big, heavy\n3,4,ok\n5,6,12"\n')
    with pytest.raises(InputError, match="line 2: cannot read the row: 2 lines may be"):
        reader.train('a,y,note\n0.3,cat,"hello\n12, Main St, Leeds"\n')


def test_a_quoted_cell_may_span_lines(reader):
    table = 'x,address,y\n1,"Hill, 3\nLeeds, UK",a\n2,"Dale\n\nYork",b\n3,Bath,a\n'
    assert reader.train(table, network(1, 2), ignore="address").x == [[1], [2], [3]]
    assert reader.infer(table).names == ["2", "4", "7"]
    words = 'a,b,y\np,"q,r\ns,t",u\np,v,w\n'
    with pytest.raises(InputError, match="line 2: cannot read the row: 2 lines may be a row each"):
        reader.train(words, header=True)
    assert len(reader.train(words, network(3, 2), header=True, quotes=True).x) == 2
    assert len(reader.train(words, network(5, 3), header=True, quotes=False).x) == 3


@pytest.mark.parametrize(
    ("table", "header"),
    [
        ('"a" "y"\n"1" 0.5 "u"\n"2" 0.7 "v"\n', ["1", "a", "y"]),
        ("a,y\nann,0.5,u\nbob,0.7,v\n", ["1", "a", "y"]),
        ("Weights, in kg\nwho,a,y\nann,0.5,u\nbob,0.7,v\n", ["who", "a", "y"]),
        ("2019,2020,y\n3,0.5,u\n4,0.7,v\n", ["2019", "2020", "y"]),
        ("400.5,401.2,402,y\n" + "3,0.5,1,u\n4,0.7,1,v\n" * 3, ["400.5", "401.2", "402", "y"]),
        (",0,1,2,y\n0,0.5,1,1,u\n1,0.7,1,1,v\n", ["column_1", "0", "1", "2", "y"]),
        ("2019,0.5,u\n2020,0.7,v\n", ["1", "2", "3"]),
    ],
)
def test_headers_that_are_short_or_numbers(reader, table, header):
    loaded = reader.train(table, network(1, 2), columns=header[1])
    assert (loaded.x[:2], reader.saved.table.header) == (
        np.float32([[0.5], [0.7]]).tolist(),
        header,
    )


def test_a_row_that_is_too_long_is_not_taken_for_one_with_a_name(reader):
    reader.train("a,b,y\n1,2,p\n3,4,q\n", network(2, 2))
    with pytest.raises(InputError, match="line 1: the row has 2 cell"):
        reader.infer("a,b\n1,2,9\n3,4,9\n")


def test_no_first_row_is_lost_where_training_had_no_header(reader):
    reader.train("2100,1950,u\n2000,1900,v\n1900,2000,w\n", network(2))
    assert len(reader.infer("2019,2020,u\n30,12,v\n15,31,w\n").x) == 3
    assert len(reader.train("1900,2100,u\n30,12,v\n15,31,w\n", network(2)).x) == 3
    assert len(reader.infer("a,b\n30,12\n15,31\n").x) == 2
    reader.train("a,u\nb,v\na,u\n", network(2, 2))
    assert reader.infer("b\na\n").x == [[0, 1], [1, 0]]


@pytest.mark.parametrize(
    ("table", "keys", "message"),
    [
        ("", {}, "t.csv: the file is empty"),
        ("a,b\n", {}, "no row below it"),
        (TABLE + "1,red,2\n", {}, "line 6: the row has 3 cell"),
        (TABLE + "1,red,2,cat,3\n", {}, "line 6: the row has 5 cell"),
        ("1,red\n" + FORMS["no header"], {}, "line 1: the row has 2 cell"),
        (TABLE + '1,red,2,"ca', {}, "line 6: cannot read the row"),
        (TABLE + "1,red,heavy,cat\n", {}, "line 6, column 'mass': 'heavy' is not a number"),
        (TABLE + "1,red,1_0,cat\n", {}, "'1_0' is not a number"),
        (TABLE.replace("0,", "0%,"), {}, "line 2, column 'mass': '10%' is not a number"),
        (TABLE.replace("0,", "0 kg,"), {}, "line 2, column 'mass': '10 kg' is not a number"),
        ("size,kind\ncm,-\n1,a\n2,b\n3,c\n", {}, "line 2: the row below the header.*units"),
        (TABLE.replace("kind\n", "kind\ncm,,g,\n"), {}, "line 2: the row below the header.*units"),
        ("a,y\np,1\nq,2\nTotal,3\n", {}, "line 4: the last row looks like a total"),
        (TABLE + "NaN,red,2,cat\n", {}, "line 6, column 'size': the value is missing"),
        (TABLE + "1e39,red,2,cat\n", {}, "line 6, column 'size': '1e39' is not a finite"),
        (TABLE + "1,red,2,\n", {}, "line 6, column 'kind': the value is missing"),
        ('a,y\n1.5,0\n"1,234",1\n', {"bad_numbers": "missing"}, "line 3.*between its thousands"),
        (TABLE + "1,pink,2,cat\n", {}, "colour as 4 categories.*input_shape = 1:1:6"),
        (TABLE + "1,red,2,eel\n", {}, "there are 4 classes.*unit = 4"),
        ("1,2,3,4,5,0\n\n1,2,3,4,5,3\n", {}, "line 3, column '6': the value 3 is not a class"),
        ("1,2,3,4,5,-1\n", {}, "line 1, column '6': the value -1 is not a class"),
        (TABLE.replace("mass", "size"), {}, "columns 1 and 3 are both named 'size'"),
        (TABLE, {"label": "kinds"}, "no column 'kinds' for 'label'. Did you mean 'kind'"),
        (TABLE, {"columns": "size,kind"}, "'kind' is the label"),
        (TABLE.replace("blue", "blü").encode("cp1252"), {}, "line 3, column 'colour'.*not UTF-8"),
        (TABLE.encode("utf-16-le"), {}, "not UTF-8 text"),
        (TABLE.replace("blue", "b" * 201), {}, "line 3, column 'colour'.*at most 200 characters"),
        ("1," * 2**20, {}, "line 1: a line may have at most"),
        ("1," * 20_000, {}, "at most 16,384 columns"),
        ("a,y\n" + "".join(f"n{n},1\n" for n in range(10_001)), {}, "at most 10,000 categories"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_tables_are_refused_with_their_place(reader, table, keys, message):
    with pytest.raises(InputError, match=message):
        reader.train(table, **keys)


def test_a_long_table_is_read_across_blocks(reader, random):
    values = random.normal(size=(12_000, 6)).astype(np.float32)
    np.savetxt("t.csv", values, delimiter=",")
    model = network(5, 1, "none").replace('"batch_size": 3', '"batch_size": 4000')
    np.testing.assert_array_equal(np.hstack(reader.train(None, model).arrays), values)
