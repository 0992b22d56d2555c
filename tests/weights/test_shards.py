"""Weights in several safetensors files, with an index as Hugging Face's libraries write it."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from nntcli import InputError, Network
from nntcli.ops.dtypes import FLOAT16, FLOAT32
from nntcli.weights.store import open_weights
from tests.harness import dense, model_text, nntcli, report, source

INDEX = Path("big/model.safetensors.index.json")
SHARDS = {"a": "model-00001-of-00002.safetensors", "b": "model-00002-of-00002.safetensors"}


@pytest.fixture
def weights(folder, random):
    np.savez("data.npz", x=random.normal(size=(8, 6)), y=random.normal(size=(8, 2)))
    sections = {"model": {"loss": "mse", "epochs": 1}, "train_set": {"path": "data.npz"}}
    Path("model.yaml").write_text(model_text([source(6), dense("a", 5), dense("b", 2)], **sections))
    shapes = {"a:weight": (6, 5), "a:bias": 5, "b:weight": (5, 2), "b:bias": 2}
    arrays = {name: np.float32(random.normal(size=shape)) for name, shape in shapes.items()}
    arrays["a:weight"] = np.float16(arrays["a:weight"])
    INDEX.parent.mkdir()
    for layer, shard in SHARDS.items():
        own = {name: array for name, array in arrays.items() if name[0] == layer}
        save_file(own, INDEX.parent / shard, {"format": "pt"})
    write_index({name: SHARDS[name[0]] for name in arrays})
    return arrays


def write_index(weight_map):
    INDEX.write_text(json.dumps({"metadata": {"total_size": 128}, "weight_map": weight_map}))


def test_the_store_says_where_each_tensor_is(weights):
    store = open_weights(INDEX)
    for name, array in weights.items():
        file, offset, dtype, shape, *_ = store.tensor(name)
        assert (file.path.name, shape) == (SHARDS[name[0]], array.shape)
        assert dtype is (FLOAT16 if name == "a:weight" else FLOAT32)
        assert file.path.read_bytes()[offset : offset + array.nbytes] == array.tobytes()


@pytest.mark.parametrize("path", [INDEX, INDEX.parent], ids=["index", "folder"])
def test_shards_load(weights, path):
    with Network("model.yaml", path) as network:
        np.testing.assert_equal(network.get_weights(), weights)


def test_the_files_may_be_links_as_in_a_download_cache(weights):
    Path("blobs").mkdir()
    for number, path in enumerate(sorted(INDEX.parent.iterdir())):
        path.rename(f"blobs/{number}")
        path.symlink_to(f"../blobs/{number}")
    assert set(open_weights(INDEX.parent).weight_names) == weights.keys()


@pytest.mark.slow
def test_shards_are_a_base(weights):
    keys = "--set=model.pretrained=big", "--set=model.freeze_before=b", "--set=model.fsu=true"
    assert "would replace" in nntcli("train", *keys, f"--save=big/{SHARDS['a']}", status=2).stderr
    nntcli("train", *keys)
    saved = load_file("model.safetensors")
    assert not any(name.startswith("a:") for name in saved)
    hidden = np.load("data.npz")["x"] @ weights["a:weight"] + weights["a:bias"]
    (predicted,) = report("infer", "--input=data.npz", "--set=model.fsu=true")["predictions"]
    expected = hidden @ saved["b:weight"] + saved["b:bias"]
    np.testing.assert_allclose(np.squeeze(predicted), expected, atol=1e-5)

    Path("big", SHARDS["b"]).unlink()
    with pytest.raises(InputError, match=f"its base .*index.json .*{SHARDS['b']} is missing"):
        Network("model.yaml", "model.safetensors")


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("gone.safetensors", "its shard gone.safetensors is missing"),
        (SHARDS["a"], f"'b:bias' is in {SHARDS['a']}, which has no such tensor"),
        (f"../big/{SHARDS['b']}", "not a file name inside the index's folder"),
        (f"FOLDER/big/{SHARDS['b']}", "not a file name inside the index's folder"),
        (INDEX.name, "not a whole safetensors file"),
    ],
)
def test_an_index_that_is_wrong_about_a_shard_is_refused(folder, weights, shard, message):
    weight_map = {name: SHARDS[name[0]] for name in weights}
    write_index(weight_map | {"b:bias": shard.replace("FOLDER", str(folder))})
    with pytest.raises(InputError, match=message):
        open_weights(INDEX)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"weight_map": {', "index.json:2: this is not valid JSON"),
        ('{"hidden_size": 768}', "no 'weight_map'"),
        ('{"weight_map": {"a:bias": 1}}', "no 'weight_map'"),
        ('{"weight_map": {}}', "no 'weight_map'"),
        ("[]", "no 'weight_map'"),
    ],
)
def test_a_file_that_is_no_index_is_refused(weights, text, message):
    INDEX.write_text(text)
    with pytest.raises(InputError, match=message):
        open_weights(INDEX)


def test_a_folder_without_weights_is_refused(folder):
    with pytest.raises(InputError, match=r"has neither model\.safetensors nor"):
        open_weights(folder)
