import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.data.text.opener import chat, json_lines, language_model
from tests.harness import nntcli, report
from tests.tiny_tokenizer import write_tokenizer
from tests.training.test_data_budget import MIB, refused_and_then_held

TRAIN_AND_LIST_LIBRARIES = """
import sys, nntcli
with nntcli.Network("model.yaml") as network:
    network.fit()
print(sorted({"tokenizers", "jinja2"} & set(sys.modules)))
"""


@pytest.fixture
def model(folder):
    write_tokenizer(folder / "tokenizer")
    Path("t.jsonl").write_text(json_lines(chat("a", "b")))
    Path("model.yaml").write_text(language_model(train_set={"path": "t.jsonl"}))


def test_the_training_process_loads_no_tokenizer(model):
    loaded = subprocess.check_output([sys.executable, "-c", TRAIN_AND_LIST_LIBRARIES], text=True)
    assert loaded.strip() == "[]"


def enlarge_vocabulary():
    path = Path("tokenizer/tokenizer.json")
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {f"word{n}": n for n in range(len(vocabulary), 200_000)}
    path.write_text(json.dumps(tokenizer))


def lengthen_a_line():
    Path("t.jsonl").write_text(json_lines(chat("a", "😀" + "word " * 500_000)))


@pytest.mark.slow
@pytest.mark.parametrize("change", [enlarge_vocabulary, lengthen_a_line])
def test_a_budget_holds_while_text_is_tokenized(model, change):
    nntcli("train", "--no-save")  # for its kernels
    change()
    refused, held = refused_and_then_held(70 * MIB, "train", "--no-save")
    smallest = report("plan", "--show-memory")["smallest_budget_bytes"]
    assert "tokenizing it takes" in refused.errors
    assert refused.largest_process < 70 * MIB < held.largest_process < smallest
