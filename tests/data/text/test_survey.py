import pytest

from nntcli.config.data_sets import DataKeys
from nntcli.data.inspection import find_task
from nntcli.data.listener import Listener
from nntcli.data.task import Target
from nntcli.data.text import survey as survey_module
from nntcli.data.text.survey import survey_text
from nntcli.errors import InputError
from tests.data.text.opener import chat, classifier, json_lines, language_model

REVIEWS = "review_id,author,stars,body\n" + "".join(
    f"{n},name{n},{1 + n % 3},I saw it {n} times\n" for n in range(12)
)


def survey(opener, name, content, is_causal=True, task=None, **keys):
    keys = DataKeys(path=opener.write(name, content), **keys)
    return survey_text(keys, opener.tokenizer, task, is_causal, 100, Listener())


def test_a_length_that_the_survey_finds_cuts_nothing(opener):
    content = json_lines(chat("a", "bcd"), chat("a", "b"))
    found = survey(opener, "t.jsonl", content)
    assert (found.samples, found.target, list(found.roles)) == (2, None, ["messages"])
    opener.train("t.jsonl", content, language_model(found.lengths[-1]))
    assert not opener.notices
    opener.train("t.jsonl", content, language_model(found.lengths[-1] - 1))
    assert "cut 1 of 2" in opener.notices[0]


def test_a_large_file_is_sampled_with_its_longest_text(opener, monkeypatch):
    monkeypatch.setattr(survey_module, "SAMPLED_BYTES", 100)
    content = json_lines(*({"text": "b" * (50 if n == 37 else 4)} for n in range(60)))
    found = survey(opener, "t.jsonl", content)
    assert (found.samples, found.lengths[-1]) == (60, 51)
    assert len(found.lengths) < 10


def test_chats_without_an_answer_are_refused(opener):
    with pytest.raises(InputError, match="'role' is 'assistant'"):
        survey(opener, "t.jsonl", json_lines(chat("a", "b", roles=["human", "bot"])))


@pytest.mark.parametrize("asked", [{"task": "classification"}, {"label": ("topic",)}])
def test_chats_have_no_labels(opener, asked):
    with pytest.raises(InputError, match="these are chats"):
        survey(opener, "t.jsonl", json_lines(chat("a", "b") | {"topic": "x"}), **asked)


def test_plain_text(opener):
    found = survey(opener, "t.txt", "b" * 250)
    assert (found.is_plain, found.samples, found.lengths) == (True, 3, [100])


def test_its_keys_open_the_table(opener):
    found = survey(opener, "t.csv", REVIEWS, task="classification", label=("stars",))
    assert (found.samples, found.target, found.roles["body"]) == (12, Target(3), "input: text")
    keys = {key: value[0] for key, value in found.keys.items() if key != "path"}
    assert keys == {"label": "stars", "categories": "stars", "columns": "body"}
    opened = opener.train("t.csv", REVIEWS, classifier(3), **keys)
    assert (opened.labels, sorted(map(len, opened.tokens))) == ([0, 1, 2] * 4, found.lengths)


@pytest.mark.parametrize(
    ("name", "content", "target"),
    [
        ("t.jsonl", json_lines({"text": "a", "source": "x"}, {"text": "b", "source": "y"}), None),
        ("t.jsonl", json_lines(*({"label": y, "text": "a"} for y in "xyxy")), Target(2)),
        ("t.csv", "prompt,completion\na,b\n", None),
        ("t.csv", "id,text\n1,a\n", None),
        ("t.csv", "score,story\n0.5,a b\n0.7,c d\n", Target(1, has_classes=False)),
        ("t.csv", "mood,story\nx,a b\ny,c d\nx,e f\n", Target(2)),
    ],
    ids=range(6),
)
def test_whether_there_are_labels(opener, name, content, target):
    assert survey(opener, name, content).target == target


def test_an_encoder_needs_labels(opener):
    with pytest.raises(InputError, match="--label"):
        survey(opener, "t.jsonl", json_lines({"text": "a"}), is_causal=False)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", json_lines(chat("a", "b"))),
        ("t.txt", "It was a dark night.\nThe rain fell, and fell, in torrents.\n\nThe end.\n"),
        ("t.txt", "Anna:\nwho is there at the gate\nExit\n" * 3),
        ("t.csv", "text,y\n" + "".join(f"I saw it {n} times,{'ab'[n % 2]}\n" for n in range(30))),
    ],
    ids=range(4),
)
def test_without_a_pretrained_model_the_hint_names_one(opener, name, content):
    with pytest.raises(InputError, match="--from"):
        find_task(DataKeys(path=opener.write(name, content)), None, Listener())


def test_a_table_of_answers_is_told_the_names_that_it_needs(opener):
    rows = "".join(f"what is number {n},it comes after {n - 1}\n" for n in range(100))
    with pytest.raises(InputError, match="named prompt and completion"):
        survey(opener, "t.csv", "question,answer\n" + rows)
