"""A language model's files other than chats, and what all files of text have in common."""

import os
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer as Backend

from nntcli.data.text import encoding, store
from nntcli.data.text.tokenizer import Tokenizer
from nntcli.errors import InputError
from tests.data.text.opener import chat, json_lines, language_model
from tests.tiny_tokenizer import CLS, END_OF_TEXT, write_sentencepiece, write_tokenizer

END = "<|endoftext|>"


@pytest.fixture(autouse=True)
def base_model(opener):
    write_tokenizer(opener.tokenizer, template=None)


def prose(random, words):
    choices = ["the", "a", "inner", "é😀", "日本語。", ",", "\n\n", "  ", END]
    return " ".join(random.choice(choices, words))


def test_texts_and_completions_end_with_one_end_token(opener):
    records = {"text": "abc"}, {"text": f"ab{END}"}, {"prompt": "a t", "completion": "he"}
    found = opener.train("t.jsonl", json_lines(*records))
    assert found.texts == [f"a«bc{END}»", f"a«b{END}»", f"a t«he{END}»"]
    assert found.tokens[2][:3] == Tokenizer(opener.tokenizer).encode_prompt("a t")


def test_a_text_has_one_start_token_and_no_closing_one(opener):
    write_tokenizer(opener.tokenizer, template=None, around="[CLS] $A [SEP]")
    records = {"text": "ab"}, {"text": "[CLS]ab"}, {"prompt": "a", "completion": "b"}
    found = opener.train("t.jsonl", json_lines(*records))
    assert found.texts == [f"[CLS]«ab{END}»", f"[CLS]«ab{END}»", f"[CLS]a«b{END}»"]
    assert found.tokens[2][:2] == Tokenizer(opener.tokenizer).encode_prompt("a")
    assert opener.train("t.txt", "ab").texts == [f"[CLS]«ab{END}»"]


@pytest.mark.parametrize(("prompt", "completion"), [("a", "e"), ("a t", "he")])
def test_sentencepiece_puts_no_space_before_a_completion(opener, prompt, completion):
    write_sentencepiece(opener.tokenizer)
    found = opener.train("t.jsonl", json_lines({"prompt": prompt, "completion": completion}))
    tokenizer = Tokenizer(opener.tokenizer)
    assert tokenizer.decode(found.tokens[0]) == prompt + completion
    assert found.tokens[0][: -len(completion)] == tokenizer.encode_prompt(prompt)


def test_tables_and_other_keys(opener):
    assert opener.train("t.csv", 'prompt,completion\na,"b,\nc"\n').texts == [f"a«b,\nc{END}»"]
    assert opener.train("t.csv", "id,story\n1,ab\n").texts == [f"a«b{END}»"]
    content = json_lines({"text": "no", "story": "ab"})
    assert opener.train("t.jsonl", content, columns="story").texts == [f"a«b{END}»"]


@pytest.mark.parametrize("write", [write_tokenizer, write_sentencepiece])
@pytest.mark.parametrize("length", [7, 64])
def test_plain_text_loses_nothing(opener, random, monkeypatch, write, length):
    monkeypatch.setattr(encoding, "BATCH_CHARACTERS", 5000)
    text = prose(random, 4000) + " the"
    tokenizer = Tokenizer(write(opener.tokenizer))
    expected = tokenizer.encode(text) + tokenizer.end_tokens
    found = opener.train("t.txt", text.replace("\n", "\r\n"), language_model(length))
    assert np.concatenate(found.tokens).tolist() == expected[:-1]
    assert np.concatenate(found.targets).tolist() == expected[1:]
    assert set(map(len, found.tokens[:-1])) == {length}
    assert not opener.notices


@pytest.mark.parametrize("write", [write_tokenizer, write_sentencepiece])
def test_a_long_text_is_encoded_as_if_at_once(opener, random, monkeypatch, write):
    monkeypatch.setattr(encoding, "CHUNK_CHARACTERS", 100)
    monkeypatch.setattr(encoding, "CHARACTERS_PER_TOKEN", 0.2)
    texts = [prose(random, words) for words in (3, 100, 2000)]
    tokenizer = Tokenizer(write(opener.tokenizer))
    content = json_lines(*({"text": text} for text in texts))
    opener.train("t.jsonl", content, language_model(1000))
    expected = [tokenizer.encode(text)[:1000] for text in texts]
    assert opener.infer("new.jsonl", content).tokens == expected


def test_every_run_says_what_was_cut_and_left_out(opener, monkeypatch):
    records = {"text": "bcd"}, {"text": ""}, {"text": "bcde"}, {"prompt": "bcde", "completion": "f"}
    found = opener.train("t.jsonl", json_lines(*records), language_model(4))
    assert found.texts == [f"b«cd{END}»", "b«cde»"]
    cut, left_out = opener.notices
    assert "cut 2 of 4 text(s) to 4 tokens, the first on line 3" in cut
    assert "left out 2 text(s) with nothing to score, the first on line 2" in left_out

    monkeypatch.delattr(store, "load_tokenizer")  # so the tokens must come from the cache
    copy = shutil.copytree(opener.tokenizer, opener.folder / "copy")
    assert opener.open(settings=[f"model.tokenizer={copy}"])["train_set"] == found
    assert opener.notices == [cut, left_out] * 2


def test_the_fingerprint_follows_the_tokens_and_what_is_scored(opener):
    def fingerprint(*records):
        return opener.train("t.jsonl", json_lines(*records)).fingerprint

    first = fingerprint({"text": "abcd"}, {"text": "e"})
    assert fingerprint({"text": "abcd", "source": 1}, {"text": "e"}) == first
    assert fingerprint({"text": "abce"}, {"text": "e"}) != first
    assert fingerprint({"prompt": "ab", "completion": "cd"}, {"text": "e"}) != first
    opener.train("t.jsonl", json_lines({"text": "abcd"}, {"text": "e"}))
    write_tokenizer(opener.tokenizer, template=None, around="[CLS] $A")
    assert opener.open()["train_set"].fingerprint != first


@pytest.mark.parametrize("split", ["random", "tail"])
def test_texts_are_held_out(opener, split):
    content = json_lines(*({"text": f"a{n}"} for n in range(10)))
    settings = "model.validation_split=0.3", f"model.split={split}"
    kept = opener.train("t.jsonl", content, None, *settings, standardize=True)
    held_out = opener.sets["valid_set"]
    assert len(held_out.texts) == 3
    assert sorted(kept.texts + held_out.texts) == [f"a«{n}{END}»" for n in range(10)]
    assert opener.open("valid_set")["valid_set"] == held_out


def test_scoring_does_not_read_the_training_set(opener):
    opener.train("t.jsonl", json_lines({"text": "ab"}))
    opener.saved, test = None, opener.write("test.txt", "cd")
    opener.write("t.jsonl", "broken")
    found = opener.open("test_set", settings=[f"test_set.path={test}"])["test_set"]
    assert found.texts == [f"c«d{END}»"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_marks_line_endings_and_blank_lines(opener, encoding):
    content = '{"text": "é\u2028"}\r\n\r\n  \r\n{"text": "ab"}'.encode(encoding)
    opener.train("t.jsonl", content)
    found = opener.infer("new.jsonl", content)
    assert (found.texts, found.names) == (["é\u2028", "ab"], ["1", "4"])


def test_stored_padding_and_truncation_are_ignored(opener):
    backend = Backend.from_file(path := str(opener.tokenizer / "tokenizer.json"))
    backend.enable_truncation(3)
    backend.enable_padding(length=8, pad_id=CLS)
    backend.save(path)
    assert opener.train("t.jsonl", json_lines({"text": "bcdef"})).texts == [f"b«cdef{END}»"]


def test_arrays_of_token_numbers_still_work(opener):
    np.savez("arrays.npz", x=[[5, 6, 7]], y=[[6, 7, END_OF_TEXT]])
    content = (opener.folder / "arrays.npz").read_bytes()
    assert opener.train("t.npz", content, language_model(3)).tokens == [[5, 6, 7]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "a"', "not valid JSON, at character"),
        (b'["a"]', "no JSON object"),
        (b"[" * 5000, "nested too deeply"),
        (b'{"text": 3}', "'text' is 3, which is no text"),
        (b'{"text": "\xe9"}', "not UTF-8"),
        (rb'{"text": "\ud83d"}', r"half a character, \\ud83d"),
        (b'{"story": "a"}', "no text, only: story"),
        (b'{"prompt": "a"}', "there is no 'completion'"),
        (b'{"messages": "a"}', "no list of messages"),
        (b'{"messages": [{"from": "human"}]}', "message 1 has no 'role'"),
        (b'{"messages": [{"role": "user", "content": [{"image": 1}]}]}', "message 1 has no text"),
        (b'{"messages": [{"role": "user", "content": ""}], "tools": "[]"}', "'tools' is no list"),
    ],
    ids=range(12),
)
def test_a_bad_line_is_refused_with_its_number(opener, line, message):
    with pytest.raises(InputError, match=rf"t\.jsonl, line 3: .*{message}") as refusal:
        opener.train("t.jsonl", b'{"text": "ab"}\n\n' + line)
    assert refusal.value.hint


def test_files_and_models_that_do_not_fit(opener):
    def refuses(message, *arguments, **keys):
        with pytest.raises(InputError, match=message):
            opener.train(*arguments, **keys)

    refuses("holds no text", "t.jsonl", "\n")
    refuses("holds no text", "t.txt", "")
    refuses("line 3: this is not UTF-8", "t.txt", b"a\nb\n\xff")
    refuses("it has a 'label', but", "t.csv", "text,y\na,b\n", label="y")
    text = json_lines({"text": "ab"}, {"text": "a the"})
    refuses("line 2: .* has only 100 tokens", "t.jsonl", text, language_model(vocabulary=100))
    refuses("has no tokenizer", "t.jsonl", text, None, "model.tokenizer=")
    write_tokenizer(opener.tokenizer)
    refuses("'role' is 'assistant'", "t.jsonl", json_lines(chat("a", "b", roles=["human", "bot"])))
    refuses("in its first 4 tokens", "t.jsonl", json_lines(chat("a", "b")), language_model(4))


def test_tokenizing_keeps_to_the_threads_of_the_run(opener, monkeypatch):
    def refuse(folder, chat_date):
        raise InputError("", f"{os.environ['RAYON_NUM_THREADS']} threads")

    monkeypatch.setattr(store, "Tokenizer", refuse)
    monkeypatch.setattr(store.system, "usable_cpus", lambda: 8)
    with pytest.raises(InputError, match="3 threads"):  # as many as `build` gives a model
        opener.train("t.txt", "bcd")
