import json
import re
import runpy
import shutil
from itertools import product
from pathlib import Path

import pytest
from PIL import Image

from nntcli import Network
from tests import pretrained_models
from tests.harness import ROOT
from tests.marks import slow
from tests.pages import PAGES, follow, steps_of


def penguin_model(path):
    path.write_text((ROOT / "configs" / "penguins.yaml").read_text().replace("../", ""))


def small_network(path):
    """Stands in for ResNet-18, with the names that the tutorial uses."""
    layers = [
        {"name": "x", "type": "input", "input_shape": "3:8:8"},
        {"name": "conv1", "type": "conv2d", "filters": 4, "kernel_size": 3},
        {"name": "layer4.0.conv1", "type": "conv2d", "filters": 4, "kernel_size": 3},
        {"name": "pool", "type": "pooling2d", "pooling": "global_average", "flatten": True},
        {"name": "fc", "type": "fully_connected", "unit": 1000},
    ]
    Path("small.yaml").write_text(json.dumps({"layers": layers}))
    with Network("small.yaml") as network:
        network.export(path)


def photo(path, shade=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (12, 9), (shade, 0, 99)).save(path)


def picture_folders(path):
    for part, kind in product(("train", "test"), range(10)):
        photo(path / part / f"kind {kind}" / "a.png", 25 * kind)


def questions(path):
    pretrained_models.labelled_texts(path, label="category")


WHAT_READERS_HAVE = {
    # A folder takes the place of the hub's model of that name.
    "docs/tutorials/chat.md": {
        "HuggingFaceTB/SmolLM2-135M-Instruct": pretrained_models.language_model
    },
    "docs/tutorials/text.md": {
        "sentence-transformers/all-MiniLM-L6-v2": pretrained_models.encoder,
        "train.csv": questions,
        "test.csv": questions,
    },
    "docs/pretrained.md": {"checkpoint": pretrained_models.language_model},
    "docs/tutorials/ci.md": {"model.yaml": penguin_model},
    "docs/pictures.md": {"pictures": picture_folders},
    "docs/tutorials/photos.md": {
        "resnet18.onnx": small_network,
        "pictures": picture_folders,
        "photo.jpg": photo,
        "facebook/dinov2-small": pretrained_models.vision_model,
    },
}


QUICK_PAGES = "python.md", "data.md"
PAGES_TO_RUN = [
    page if page.name in QUICK_PAGES else slow(page) for page in PAGES if any(steps_of(page))
]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("script", ["make_layer_reference.py", "make_keras_pytorch.py"])
def test_the_generated_pages_are_current(script):
    for name, text in runpy.run_path(ROOT / "docs" / script)["pages"]().items():
        assert (ROOT / "docs" / name).read_text() == text, f"run docs/{script}"


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\(([^):#]*)(?:#([^)]*))?\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [text.lower().replace(" ", "-") for text in headings], page


@pytest.mark.parametrize("page", PAGES_TO_RUN, ids=name_of)
def test_what_a_page_shows_can_be_run(folder, page):
    for name in "configs", "examples":
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("*.safetensors"))
    Path("datasets").symlink_to(ROOT / "datasets")
    for name, make in WHAT_READERS_HAVE.get(name_of(page), {}).items():
        Path(name).parent.mkdir(exist_ok=True)
        make(Path(name))
    follow(page)
