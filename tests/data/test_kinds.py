import os
from pathlib import Path

import pytest

from nntcli.data import folders
from nntcli.data.kinds import kind_of


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


@pytest.mark.parametrize(
    ("names", "kind"),
    [
        (["a/1.png", "a/1.txt", "a/1.csv", "labels.csv", "README.txt"], "pictures"),
        (["train/a/1.WAV", "train/b/2.flac", "cover.jpg", "speakers.csv"], "sounds"),
        (["a/1.wav", "a/1.png"], "pictures"),
        (["walk/1.csv", "run/1.tsv", "README.md", ".hidden/1.png"], "table"),
        ([f"{number}.csv" for number in range(6)] + ["plot.png"], "table"),
        (["notes.docx"], "pictures"),
    ],
)
def test_a_folder_has_the_kind_of_its_files(folder, names, kind):
    touch(*(f"set/{name}" for name in names))
    assert kind_of(Path("set")) == kind
    assert kind_of(Path("set"), "table") == "table"


def test_a_large_tree_is_not_listed(folder, monkeypatch):
    touch(*(f"set/train/{number}/speaker/1.wav" for number in range(300)))
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    assert kind_of(Path("set")) == "sounds"
    assert len(listed) == folders.GLANCED_FOLDERS
