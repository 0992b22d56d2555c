import pytest

from nntcli.errors import InputError
from tests.data.text.opener import classifier, json_lines
from tests.tiny_tokenizer import write_encoder_tokenizer, write_tokenizer

TEXTS = ["good, very good", 'a "bad" one', "two,\nlines, here", "so so"]
TABLE = (
    'id,text,mood\n7,"good, very good",yes\n8,"a ""bad"" one",no\n\n'
    '9,"two,\nlines, here",yes\n10,so so,no\n'
)
ROWS = zip(range(7, 11), TEXTS, ["yes", "no"] * 2, strict=True)
LINES = json_lines(*({"id": n, "text": text, "mood": mood, "tags": []} for n, text, mood in ROWS))


@pytest.fixture(autouse=True)
def encoder(opener):
    write_encoder_tokenizer(opener.tokenizer)


def framed(*texts):
    return [f"[CLS]{text}[SEP]" for text in texts]


@pytest.mark.parametrize(("name", "content"), [("t.csv", TABLE), ("t.jsonl", LINES)])
def test_texts_with_classes(opener, name, content):
    found = opener.train(name, content, classifier())
    assert (found.texts, found.labels) == (framed(*TEXTS), [1, 0, 1, 0])
    assert opener.saved.classes == ["no", "yes"]
    for new in (("new.csv", TABLE), ("new.jsonl", LINES)):
        found = opener.infer(*new)
        assert (found.texts, found.labels) == (framed(*TEXTS), [])
        assert [row["id"] for row in found.identifiers] == ["7", "8", "9", "10"]


def test_other_sets_follow_the_training_set_s_classes_and_columns(opener):
    opener.train("t.csv", TABLE, classifier())
    test = opener.write("test.jsonl", json_lines({"mood": "yes", "text": "a"}))
    assert opener.open("test_set", settings=[f"test_set.path={test}"])["test_set"].labels == [1]
    opener.write("test.jsonl", json_lines({"mood": "yes", "text": "a"}, {"mood": "eh", "text": ""}))
    with pytest.raises(InputError, match="line 2, column 'mood': 'eh' is unknown"):
        opener.open("test_set", settings=[f"test_set.path={test}"])
    with pytest.raises(InputError, match="'label' is not as it was"):
        opener.open(settings=["train_set.label=id"])


@pytest.mark.parametrize(
    ("name", "content", "lines"),
    [
        ("new.csv", "text\none, two three\nfour, five six\n", ["2", "3"]),
        ("new.csv", 'text\n"one, two three"\n"four, five six"\n', ["2", "3"]),
        ("new.txt", "one, two three\r\n\r\nfour, five six", ["1", "3"]),
        ("new.txt", "text\tmood\none, two three\tno\nfour, five six\tno", ["2", "3"]),
    ],
)
def test_texts_alone_to_predict(opener, name, content, lines):
    opener.train("t.csv", TABLE, classifier())
    found = opener.infer(name, content)
    assert (found.texts, found.names) == (framed("one, two three", "four, five six"), lines)


def test_a_table_without_a_header_keeps_its_first_row(opener):
    found = opener.train("t.txt", 'It is "fine", I think\t1\nNo good\t0\nYes\t1\n', classifier())
    assert (found.texts[0], found.labels) == ('[CLS]It is "fine", I think[SEP]', [1, 0, 1])
    assert opener.infer("new.tsv", "one\ntwo\n").texts == framed("one", "two")


def test_rows_without_a_label_are_refused_or_dropped(opener):
    table = "text,label\na,x\nb,\nc,y\n"
    with pytest.raises(InputError, match="line 3, column 'label': the value is missing"):
        opener.train("t.csv", table, classifier())
    found = opener.train("t.csv", table, classifier(), missing="drop")
    assert (found.texts, found.labels) == (framed("a", "c"), [0, 1])


def test_a_regression_may_standardize_its_labels(opener):
    table = "stars,review\n1.5,poor\n4.5,fine\n"
    found = opener.train("t.csv", table, classifier(1), standardize=True)
    assert (found.texts, found.labels) == (framed("poor", "fine"), [1.5, 4.5])
    assert [scale.mean for scale in opener.saved.label_statistics.values()] == [[3.0]]
    assert opener.saved.targets == ["stars"]


def test_the_split_is_stratified(opener):
    table = "text,label\n" + "".join(f"text {n},{'ab'[n < 10]}\n" for n in range(40))
    kept = opener.train("t.csv", table, classifier(), "model.validation_split=0.2")
    held_out = opener.sets["valid_set"]
    assert sorted(held_out.labels) == [0] * 6 + [1] * 2
    pairs = zip(kept.texts + held_out.texts, kept.labels + held_out.labels, strict=True)
    assert dict(pairs) == {f"[CLS]text {n}[SEP]": n < 10 for n in range(40)}


def test_a_cut_text_keeps_its_closing_token(opener):
    found = opener.train("t.csv", "text,label\nabcd,x\nabcde,y\n", classifier(length=6))
    assert found.texts == framed("abcd", "abcd")
    assert "cut 1 of 2 text(s) to 6 tokens, the first on line 3" in opener.notices[0]


def test_a_cell_may_be_a_long_document(opener):
    table = 'label,story\nx,"' + "ab, cd " * 30_000 + '"\ny,b\n'
    assert opener.train("t.csv", table, classifier(length=4)).texts == framed("ab", "b")


def test_an_empty_text_has_a_token(opener):
    write_tokenizer(opener.tokenizer, template=None)
    found = opener.train("t.csv", "text,label\n,x\nb,y\n", classifier())
    assert found.texts == ["<|endoftext|>", "b"]


@pytest.mark.parametrize("delimiter", [",", " "])
def test_a_table_of_token_numbers_is_not_tokenized(opener, delimiter):
    table = "5,6,7,1\n8,9,10,0\n".replace(",", delimiter)
    found = opener.train("t.csv", table, classifier(length=3))
    assert (found.tokens, found.labels) == ([[5, 6, 7], [8, 9, 10]], [1, 0])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "a,b,c\nd,e,f\ng,h,i\n", "cannot tell which of its columns .* 'columns'"),
        ("t.csv", b"text,label\na,x\n\xe9,y\n", "line 3: this is not UTF-8"),
        ("t.csv", 'text,label\na,x\n"b,y\nc,x\n', "line 3: cannot read the row"),
        ("t.jsonl", '{"messages": []}', "only lists and objects"),
        ("t.jsonl", '{"text": "a"}', "the texts have no label"),
        ("t.jsonl", '{"text": "a", "label": 0}\n{"label": 1}', "line 2: there is no 'text'"),
        ("t.jsonl", '{"text": "a", "label": 0}\n{"text": "b"}', "line 2, column 'label'"),
        ("t.jsonl", '{"text": "a", "label": 0}\n{"text": "b", "label": 2}', "line 2.*not a class"),
        ("t.jsonl", '{"text": "a", "label": "x"}\n{"text": "b", "label": ["y"]}', "line 2"),
    ],
)
def test_refusals(opener, name, content, message):
    with pytest.raises(InputError, match=message):
        opener.train(name, content, classifier())
