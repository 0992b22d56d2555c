import json
from datetime import date
from types import SimpleNamespace

import pytest

from nntcli.data.text import source
from nntcli.data.text.tokenizer import Tokenizer
from nntcli.errors import InputError
from tests.data.text.opener import chat, json_lines, language_model
from tests.tiny_tokenizer import CHAT_TEMPLATE, CLS, write_tokenizer

START, END = "<|im_start|>", "<|im_end|>"
USER, ASSISTANT = f"{START}user\n", f"{START}assistant\n"
PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"

# As Qwen3's: only the last answer keeps its thoughts.
THINKING = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{% if m.role == 'assistant' and loop.last %}<think>{{ m.thought }}</think>{% endif %}"
    "{{ m.content + '<|im_end|>\n' }}{% endfor %}" + PROMPT
)
# As Mistral's: the system message moves to the last question.
MOVING = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "[{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}]"
    "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
)


def rendered(opener, record, template=CHAT_TEMPLATE, around=None):
    write_tokenizer(opener.tokenizer, template, around)
    (text,) = opener.train("t.jsonl", json_lines(record)).texts
    return text


def test_every_answer_is_scored_through_its_end_token(opener):
    text = rendered(opener, chat("a", "b", "c", "d", "unanswered"))
    assert text == f"{USER}a{END}\n{ASSISTANT}«b{END}»\n{USER}c{END}\n{ASSISTANT}«d{END}»"


def test_an_answer_may_hold_the_end_token_and_repeat_the_question(opener):
    text = rendered(opener, chat(f"a{END}", f"a{END}a", "a", "a"))
    assert (
        text == f"{USER}a{END}{END}\n{ASSISTANT}«a{END}a{END}»\n{USER}a{END}\n{ASSISTANT}«a{END}»"
    )


def test_an_answer_does_not_merge_with_the_prompt(opener):
    """Two line breaks are one token, but generating starts after the first."""
    found = opener.train("t.jsonl", json_lines({"prompt": "a", "completion": "\n"}))
    tokenizer = Tokenizer(opener.tokenizer)
    assert found.tokens == [tokenizer.encode_prompt("a") + tokenizer.encode("\n")]
    assert found.texts == [f"{USER}a{END}\n{ASSISTANT}«\n{END}»"]


def test_earlier_answers_that_are_written_differently(opener):
    text = rendered(opener, chat("a", "b", "c", "d"), THINKING)
    last = f"{ASSISTANT}«<think></think>d{END}»"
    assert text == f"{USER}a{END}\n{ASSISTANT}«b{END}»\n{USER}c{END}\n{last}"


def test_answers_that_open_the_chat_or_follow_each_other(opener):
    text = rendered(opener, chat("a", "b", roles=["assistant"]), THINKING)
    assert text == f"{ASSISTANT}«a{END}»\n{ASSISTANT}«<think></think>b{END}»"


@pytest.mark.parametrize(
    ("template", "record"),
    [
        (MOVING, chat("s", "a", "b", "c", "d", roles=["system", *["user", "assistant"] * 2])),
        (THINKING, chat("a", f"b{END}b", "c", "d")),
        (CHAT_TEMPLATE + "{{ '<think>' if add_generation_prompt }}", chat("a", "b")),
    ],
)
def test_an_answer_that_cannot_be_found_is_refused(opener, template, record):
    with pytest.raises(InputError, match=r"t\.jsonl, line 1: cannot tell where the answer"):
        rendered(opener, record, template)


@pytest.mark.parametrize(
    ("closing", "last", "expected"),
    [
        (" [SEP]\n", "{{ eos_token if not add_generation_prompt }}", "a [SEP]\n:«b [SEP]»\n"),
        (" END\n", "", "a END\n:«b END»\n"),
        ("\n", "", "a\n:«b\n»"),
    ],
)
def test_a_turn_may_end_in_something_else_than_the_end_token(opener, closing, last, expected):
    turn = "{{ ':' if m.role == 'assistant' }}{{ m.content + " + json.dumps(closing) + " }}"
    template = "{% for m in messages %}" + turn + "{% endfor %}{{ ':' if add_generation_prompt }}"
    text = rendered(opener, chat("a", "b", "a", "b"), template + last)
    assert text == expected + expected[: expected.index("»") + 1]


def test_the_template_alone_writes_the_start_token(opener):
    write_tokenizer(opener.tokenizer, "[CLS]" + CHAT_TEMPLATE, around="[CLS] $A")
    (tokens,) = opener.train("t.jsonl", json_lines(chat("a", "b"))).tokens
    assert tokens.count(CLS) == 1


def test_only_a_completion_is_scored_and_no_answer_of_weight_0(opener):
    messages = chat("a", "b", "c", "d")["messages"]
    expected = f"{USER}a{END}\n{ASSISTANT}b{END}\n{USER}c{END}\n{ASSISTANT}«d{END}»"
    assert rendered(opener, {"prompt": messages[:3], "completion": messages[3:]}) == expected
    messages[1]["weight"] = 0
    assert rendered(opener, {"messages": messages}) == expected


def test_content_in_blocks_and_calls_of_tools(opener):
    template = (
        "{{ tools | tojson }}{% for m in messages %}{{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}{{ eos_token }}{% endfor %}"
    )
    blocks = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    call = {"role": "assistant", "content": None, "tool_calls": [{"z": "<é>", "a": 1}]}
    record = {"messages": [{"role": "user", "content": blocks}, call], "tools": ["f"]}
    assert rendered(opener, record, template) == f'["f"]ab{END}«[{{"z": "<é>", "a": 1}}]{END}»'


def test_a_chat_to_predict_ends_where_its_last_answer_starts(opener):
    opener.train("t.jsonl", json_lines(chat("a", "b")))
    found = opener.infer("new.jsonl", json_lines(chat("a", "b"), chat("a"), {"prompt": "a"}))
    assert found.tokens == [Tokenizer(opener.tokenizer).encode_prompt("a")] * 3
    assert found.names == ["1", "2", "3"]


def test_a_long_chat_is_rendered_only_as_far_as_it_is_kept(opener):
    refusal = "{{ raise_exception('too far') if 20 < messages | length < 1000 }}"
    write_tokenizer(opener.tokenizer, refusal + CHAT_TEMPLATE)
    found = opener.train("t.jsonl", json_lines(chat(*"ab" * 500)), language_model(length=24))
    assert found.texts == [f"{USER}a{END}\n{ASSISTANT}«b{END}»"]


def test_a_run_keeps_the_date_that_its_template_writes(opener, monkeypatch):
    def pretend(day):
        monkeypatch.setattr(source, "date", SimpleNamespace(today=lambda: date(2024, 7, day)))

    write_tokenizer(opener.tokenizer, "{{ strftime_now('%d %b ') }}" + CHAT_TEMPLATE)
    lines = json_lines(chat("a", "b"))
    pretend(26)
    first = opener.train("t.jsonl", lines)
    assert first.texts[0].startswith("26 Jul ")
    pretend(27)
    opener.write("t.jsonl", lines + "\n")  # so that the cache does not have it
    assert opener.open()["train_set"].fingerprint == first.fingerprint
    assert opener.train("t.jsonl", lines).texts[0].startswith("27 Jul ")


def test_a_chat_needs_a_template(opener):
    with pytest.raises(InputError, match=r"line 1: this is a chat, but .* has no chat template"):
        rendered(opener, chat("a", "b"), template=None)


def test_the_template_s_refusal_has_the_line(opener):
    template = "{{ raise_exception('No c.') if messages[0].content == 'c' }}" + CHAT_TEMPLATE
    write_tokenizer(opener.tokenizer, template)
    with pytest.raises(InputError, match=r"line 2: the chat template refuses the messages: No c\."):
        opener.train("t.jsonl", json_lines(chat("a", "b"), chat("c", "d")))
