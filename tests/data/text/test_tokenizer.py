import json
from datetime import datetime

import pytest

from nntcli.data.text.tokenizer import Tokenizer
from nntcli.errors import InputError
from tests.data.text.opener import chat, json_lines
from tests.tiny_tokenizer import CHAT_TEMPLATE, END_OF_TURN, write_sentencepiece, write_tokenizer

QUESTION = chat("Hi")["messages"]

# It uses all that Transformers adds to Jinja, or sets differently.
DEMANDING = """\
{% set found = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% set found.turns = found.turns + 1 %}
<|im_start|>{{ message.role }} {{ {'z': '<é>', 'a': found.turns} | tojson if loop.first }}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content + eos_token }}{% endgeneration %}
    {% else %}{{ message.content + eos_token }}{% endif %}
{{ tools is none }}{{ strftime_now('%Y') }}
{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant \n' }}{% endif %}
"""


def settle(folder, name, **settings):
    (folder / name).write_text(json.dumps(settings))


def rendered(folder):
    return Tokenizer(folder).template.render(QUESTION, generation_prompt=False)


def test_a_template_has_the_helpers_of_transformers(folder):
    expected = '<|im_start|>user {"z": "<é>", "a": 1}\nHi<|im_end|>True'
    assert rendered(write_tokenizer(folder, DEMANDING)) == f"{expected}{datetime.now().year}\n"


def test_where_the_template_and_its_tokens_come_from(folder):
    templates = [
        {"name": name, "template": name + "{{ bos_token }}"} for name in ("tool_use", "default")
    ]
    write_tokenizer(folder, templates)
    settle(folder, "special_tokens_map.json", bos_token={"content": "[CLS]"})
    assert rendered(folder) == "default[CLS]"
    assert Tokenizer(folder).tool_template.render([], generation_prompt=True) == "tool_use[CLS]"
    (folder / "chat_template.jinja").write_text("its own")
    assert rendered(folder) == "its own"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception.__globals__.keys() }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
        ("{% if %}", "not valid"),
        ([{"name": "rag", "template": "a"}], "no default template"),
    ],
)
def test_templates_that_are_refused(folder, template, message):
    with pytest.raises(InputError, match=rf"tokenizer_config\.json: .*{message}"):
        rendered(write_tokenizer(folder, template))


def test_the_end_tokens(folder):
    write_tokenizer(folder)
    settle(folder, "config.json", eos_token_id=7)
    assert Tokenizer(folder).end_tokens == [END_OF_TURN, 7]
    settle(folder, "generation_config.json", eos_token_id=[9, END_OF_TURN])
    assert Tokenizer(folder).end_tokens == [END_OF_TURN, 9]
    (folder / "tokenizer_config.json").unlink()
    assert Tokenizer(folder).end_tokens == [9, END_OF_TURN]


@pytest.mark.parametrize("write", [write_tokenizer, write_sentencepiece])
def test_a_stream_has_whole_characters_and_its_first_space(folder, write):
    tokenizer = Tokenizer(write(folder))
    prompt, tokens = tokenizer.encode("a"), tokenizer.encode("a the😀")
    assert list(tokenizer.decode_stream(iter(tokens[len(prompt) :]), prompt)) == [" the", "😀"]


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(folder, name):
    (write_tokenizer(folder) / name).write_text("{")
    with pytest.raises(InputError, match=rf"{name}(:1)?: .* Copy it again"):
        Tokenizer(folder).encode_prompt("a")


def test_a_missing_package_is_named(folder, monkeypatch):
    monkeypatch.setattr("nntcli.errors.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"needs tokenizers and jinja2.*\[hub\]"):
        Tokenizer(write_tokenizer(folder))


def test_a_library_with_another_interface_is_refused(folder, monkeypatch):
    monkeypatch.setattr("tokenizers.__version__", "1.0.1")
    with pytest.raises(InputError, match=r"not 1\.0\.1.*\[hub\]"):
        Tokenizer(write_tokenizer(folder))


@pytest.mark.slow
def test_chats_are_those_of_transformers(opener):
    transformers = pytest.importorskip("transformers")
    record = chat(
        "rules",
        "the é",
        "an answer",
        "more",
        "the end",
        roles=["system", *["user", "assistant"] * 2],
    )
    marked = CHAT_TEMPLATE.replace(
        "' + message.content + '<|im_end|>\n' }}",
        "' }}{% if message.role == 'assistant' %}{% generation %}{{ message.content + eos_token }}"
        "{% endgeneration %}{% else %}{{ message.content + eos_token }}{% endif %}{{ '\n' }}",
    )
    for template in (marked, DEMANDING):
        write_tokenizer(opener.tokenizer, template, around="[CLS] $A")
        theirs = transformers.AutoTokenizer.from_pretrained(opener.tokenizer).apply_chat_template(
            record["messages"], return_dict=True, return_assistant_tokens_mask=True
        )
        pairs = zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)
        labels = [token if is_answer else -100 for token, is_answer in pairs]
        found = opener.train("t.jsonl", json_lines(record))
        (tokens,), (targets,) = found.tokens, found.targets
        assert tokens == theirs["input_ids"][: len(tokens)]
        assert targets + [-100] * (len(labels) - len(targets) - 1) == labels[1:]
