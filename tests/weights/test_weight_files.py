import errno
import json
import os
import struct
from collections import namedtuple
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

from nntcli import Network
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError, RunError
from nntcli.ops.dtypes import FLOAT32
from nntcli.weights.atomic import check_writable, replacing
from nntcli.weights.checkpoint import Checkpoint, Progress
from nntcli.weights.loading import find_weights, load
from nntcli.weights.saving import save_weights
from nntcli.weights.store import open_weights
from nntcli.weights.tensor_file import StoredValues
from nntcli.weights.values import ArrayValues, blocks_of
from tests.harness import dense, model_text, nntcli, report, source
from tests.marks import sweep
from tests.project import files_in, write_project

FORMAT_SAMPLES = Path(__file__).parents[1] / "formats"
Loaded = namedtuple("Loaded", "progress has_state")
COUNTERS = Progress(epoch=3, iteration=70)
MID_EPOCH = Progress(3, 70, 512.0, 9, 0.75, 0.5, 2, 0.75, 0.625, samples=64, loss_sum=35.1)


def checkpoint(optimizer="adam", scale=1.0):
    """Its filter is laid out as kernels keep it, not as files do."""
    stored = np.arange(24, dtype=np.float32).reshape(2, 2, 3, 2) * np.float32(scale)
    weights = {"conv:filter": stored.transpose(3, 2, 0, 1), "conv:bias": np.float32([5, 6]) * scale}
    names = {"adam": "mv", "adamw": "mv", "sgd": ""}[optimizer]
    moments = {f"{w}:{m}": a * (n + 2) for w, a in weights.items() for n, m in enumerate(names)}
    return Checkpoint(in_memory(weights), optimizer, in_memory(moments))


def in_memory(arrays):
    return {name: ArrayValues(array) for name, array in arrays.items()}


def overwrite(path, checkpoint, progress):
    save_weights(path, checkpoint, progress, print, with_backup=False)


def load_weights(path, checkpoint, pretrained=None):
    source = find_weights(open_weights(path, pretrained), checkpoint)
    load(source, checkpoint)
    return Loaded(source.progress, source.has_state)


def flat(arrays):
    return b"".join(each.read_all().tobytes() for each in arrays.values())


def contents(checkpoint):
    return flat(checkpoint.weights), flat(checkpoint.moments)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
@pytest.mark.parametrize("name", ["w.bin", "w.safetensors"])
def test_everything_comes_back(folder, optimizer, name):
    saved, loaded = checkpoint(optimizer), checkpoint(optimizer, scale=0)
    overwrite(Path(name), saved, COUNTERS)
    assert load_weights(Path(name), loaded).progress == COUNTERS
    assert contents(loaded) == contents(saved)


@pytest.mark.parametrize(
    "name", ["nntrainer.bin", *(f"version_{n}.safetensors" for n in (1, 2, 3))]
)
def test_every_released_format_still_opens(name):
    """Version 3 takes its filter from its base, which is the file of version 1."""
    path, loaded = FORMAT_SAMPLES / name, checkpoint(scale=0)
    is_mid_epoch = path.stem == "version_2"
    assert load_weights(path, loaded) == (MID_EPOCH if is_mid_epoch else COUNTERS, True)
    assert contents(loaded) == contents(checkpoint())


def test_released_adapters_still_open():
    loaded = Checkpoint(checkpoint(scale=0).weights)
    pretrained = FORMAT_SAMPLES / "version_1.safetensors"
    load_weights(FORMAT_SAMPLES / "adapters.safetensors", loaded, pretrained)
    np.testing.assert_equal(loaded.arrays(), checkpoint().arrays() | {"conv:bias": [7, 8]})


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_a_bin_has_nntrainers_layout(folder, optimizer):
    saved = checkpoint(optimizer)
    overwrite(Path("w.bin"), saved, COUNTERS)
    state = b"adam" + flat(saved.moments) if optimizer == "adam" else b""
    assert Path("w.bin").read_bytes() == flat(saved.weights) + state + struct.pack("<II", 3, 70)


@pytest.mark.parametrize(
    ("trailer", "counters"),
    [
        (b"", (0, 0)),
        (b"adam", (0, 0)),
        (struct.pack("<II", 2, 9), (2, 9)),
        (b"ADAM" + bytes(16) + struct.pack("<II", 2, 9), (2, 9)),  # only the bias was trained
    ],
)
def test_a_bin_with_any_trailer_gives_its_weights(folder, trailer, counters):
    Path("w.bin").write_bytes(flat(checkpoint().weights) + trailer)
    loaded = checkpoint(scale=0)
    assert load_weights(Path("w.bin"), loaded) == (Progress(*counters), False)
    assert flat(loaded.weights) == flat(checkpoint().weights)


@pytest.mark.parametrize(
    ("values", "message"),
    [(25, "ends in 'conv:bias'"), (27, "not end in a trailer"), (28, "not end in a trailer")],
)
def test_a_bin_of_another_size_is_refused(folder, values, message):
    np.ones(values, np.float32).tofile("w.bin")
    with pytest.raises(InputError, match=f"26 weights take 104.*{message}"):
        load_weights(Path("w.bin"), checkpoint())


def test_counters_are_not_taken_for_weights(folder):
    Path("w.bin").write_bytes(bytes(4 * 24) + struct.pack("<II", 2, 9))
    with pytest.raises(InputError, match="not end in a trailer"):
        load_weights(Path("w.bin"), checkpoint())


def test_a_stop_between_a_bin_and_its_companion_loses_nothing(folder):
    path, newer, loaded = Path("w.bin"), checkpoint("adamw", scale=2), checkpoint("adamw", scale=0)
    overwrite(path, checkpoint("adamw"), COUNTERS)
    older = path.read_bytes()
    overwrite(path, newer, Progress(4, 80))
    path.write_bytes(older)
    assert load_weights(path, loaded) == (Progress(4, 80), True)
    assert contents(loaded) == contents(newer)


def test_state_beside_a_bin_that_has_changed_is_not_used(folder):
    overwrite(Path("w.bin"), checkpoint("adamw"), COUNTERS)
    overwrite(Path("w.bin"), checkpoint("sgd", scale=2), COUNTERS)
    assert not load_weights(Path("w.bin"), checkpoint("adamw")).has_state


@pytest.mark.parametrize("most", [1, 2, 5, 12, 24])
def test_a_tensor_is_read_in_blocks_of_any_size(most):
    expected = checkpoint().arrays()["conv:filter"]
    stored = open_weights(FORMAT_SAMPLES / "version_1.safetensors").tensor("conv:filter")
    reader = StoredValues("conv:filter", stored, FLOAT32)
    blocks = [reader.read(block) for block in blocks_of(expected.shape, most)]
    assert max(block.size for block in blocks) <= most
    assert np.concatenate([block.ravel() for block in blocks]).tolist() == list(expected.flat)


def test_the_safetensors_library_reads_ours_and_we_read_its(folder):
    overwrite(Path("ours.safetensors"), checkpoint(), COUNTERS)
    with safe_open("ours.safetensors", "numpy") as file:
        assert file.metadata()["nntcli_format"] == "1"
        theirs = {name: file.get_tensor(name) for name in checkpoint().weights}
    np.testing.assert_equal(theirs, checkpoint().arrays())
    save_file(theirs, "theirs.safetensors")
    loaded = checkpoint(scale=0)
    load_weights(Path("theirs.safetensors"), loaded)
    np.testing.assert_equal(loaded.arrays(), theirs)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"conv:bias": np.ones(3, "f4")},
            r"'conv:bias' has the shape \(3,\), but the model needs \(2,\)",
        ),
        ({"conv:bias": np.ones(2, "i4")}, "'conv:bias' is stored as I32.*F32, F16, BF16"),
        ({"conv:bias": np.ones(2, "f8")}, "'conv:bias' is stored as F64"),
        ({"conv:bias": np.float32([1, np.inf])}, "NaN or infinity"),
        (
            {"conv:bias": None, "conv1:bias": np.ones(2, "f4")},
            "no weight 'conv:bias'. Did you mean",
        ),
        ({"fc:weight": np.ones(2, "f4")}, "no place for its fc:weight"),
    ],
)
def test_safetensors_of_another_model_are_refused(folder, change, message):
    arrays = {
        name: a.copy() for name, a in (checkpoint().arrays() | change).items() if a is not None
    }
    save_file(arrays, "w.safetensors")
    with pytest.raises(InputError, match=message):
        load_weights(Path("w.safetensors"), checkpoint())


@pytest.mark.parametrize("notes", [{"epoch": "2.5"}, {"epoch": "9", "preparation": "resized"}])
def test_another_programs_metadata_is_not_taken_for_ours(folder, notes):
    weights = {name: np.ascontiguousarray(each) for name, each in checkpoint().arrays().items()}
    save_file(weights, "w.safetensors", notes)
    assert load_weights(Path("w.safetensors"), checkpoint()).progress == Progress()
    assert open_weights(Path("w.safetensors")).preparation is None


def test_damaged_or_newer_safetensors_are_refused(folder):
    path = Path("w.safetensors")
    overwrite(path, checkpoint(), COUNTERS)
    whole = path.read_bytes()
    newer = whole.replace(b'format":"1', b'format":"9')
    for content in (b"", whole[:20], whole[:-1], b"\xff" * 99, b"\2" + bytes(7) + b"[]", newer):
        path.write_bytes(content)
        with pytest.raises(InputError, match=r"not a whole safetensors file|Upgrade"):
            load_weights(path, checkpoint())


@pytest.mark.parametrize("name", ["w.bin", "w.safetensors"])
def test_nan_never_replaces_good_weights(folder, name):
    overwrite(Path(name), checkpoint(), COUNTERS)
    good, bad = Path(name).read_bytes(), checkpoint()
    bad.arrays()["conv:bias"][1] = np.nan
    with pytest.raises(RunError, match="'conv:bias' holds NaN"):
        overwrite(Path(name), bad, COUNTERS)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {name: good}


def test_only_the_middle_of_an_epoch_needs_the_second_format(folder):
    for progress, version in ((MID_EPOCH, "2"), (MID_EPOCH._replace(samples=0), "1")):
        overwrite(path := Path("w.safetensors"), checkpoint(), progress)
        assert open_weights(path).progress == progress
        assert open_weights(path).metadata["nntcli_format"] == version


@pytest.mark.parametrize("has_links", [True, False])
def test_an_earlier_file_is_linked_or_else_copied(folder, monkeypatch, has_links):
    def refuse(*arguments):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    overwrite(path := Path("w.bin"), checkpoint("adamw"), COUNTERS)
    inode, loaded = path.stat().st_ino, checkpoint("adamw", scale=0)
    notices, kept = [], Path("w.earlier-1.bin")
    save_weights(path, checkpoint("adamw", scale=2), COUNTERS, notices.append)
    assert notices == [f"The earlier w.bin is kept as {kept}."]
    assert (kept.stat().st_ino == inode) == has_links
    assert load_weights(kept, loaded).has_state
    assert contents(loaded) == contents(checkpoint("adamw"))


def test_a_draft_has_one_writer_and_one_left_by_a_kill_is_used_up(folder):
    Path(".w.part").write_bytes(b"a longer one")
    with replacing(Path("w")) as file:
        file.write(b"new")
        with pytest.raises(InputError, match="another nntcli is writing"), replacing(Path("w")):
            pass
    assert files_in(folder) == {"w": b"new"}


def test_saving_needs_neither_permissions_nor_links(folder, monkeypatch):
    def refuse(*arguments, **options):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    for call in ("chmod", "fchmod", "link", "symlink", "utime"):
        monkeypatch.setattr(os, call, refuse)
    for scale in (1, 2, 3):
        save_weights(Path("w.bin"), checkpoint("adamw", scale), COUNTERS, print)
    for name, scale in {"w.bin": 3, "w.earlier-1.bin": 2, "w.earlier-2.bin": 1}.items():
        load_weights(Path(name), loaded := checkpoint("adamw", scale=0))
        assert contents(loaded) == contents(checkpoint("adamw", scale))


def test_a_replaced_file_keeps_its_permissions(folder):
    overwrite(path := Path("w.safetensors"), checkpoint(), COUNTERS)
    path.chmod(0o600)
    overwrite(path, checkpoint(), COUNTERS)
    assert path.stat().st_mode & 0o777 == 0o600


def test_an_input_is_not_replaced_under_another_spelling(folder):
    for name in ("model.yaml", "Model.yaml"):
        Path(name).write_text("two files")
    check_writable(Path("Model.yaml"), [Path("model.yaml")])
    Path("MODEL.yaml").hardlink_to("model.yaml")  # one file with both names, as on FAT
    with pytest.raises(InputError, match="would replace another file"):
        check_writable(Path("MODEL.yaml"), [Path("model.yaml")])


def test_a_header_of_any_length_opens(folder):
    preparation = Preparation(classes=[f"{number}{'名' * 300}" for number in range(9000)])
    saved = replace(checkpoint(), preparation=preparation.to_json())
    overwrite(path := Path("w.safetensors"), saved, COUNTERS)
    assert path.stat().st_size > 2**24
    assert open_weights(path).preparation == preparation


@pytest.mark.slow
def test_an_exported_bin_keeps_its_scaling_beside_it_and_says_so(folder):
    write_project()
    nntcli("train", "--set=train_set.scale=0.5")
    expected = report("infer")["predictions"]
    assert "w.bin.safetensors: keep the two" in nntcli("export", "--output=w.bin").stderr
    assert report("infer", "--weights=w.bin")["predictions"] == expected
    for files in (
        ("--weights=w.bin.safetensors", "--output=w.bin"),
        ("--output=v.bin", "--output=v.bin.safetensors"),
    ):
        assert "would replace another file" in nntcli("export", *files, status=2).stderr


def test_a_replaced_bin_does_not_lend_its_scaling(folder):
    plain = Checkpoint(checkpoint().weights)
    scaled = replace(plain, preparation=Preparation(classes=["a", "b"]).to_json())
    for saved in (scaled, plain):
        save_weights(Path("w.bin"), saved, Progress(), print)
    assert open_weights(Path("w.bin")).preparation is None
    assert open_weights(Path("w.earlier-1.bin")).preparation.classes == ["a", "b"]


def save_bfloat16(arrays, path):
    """Returns the float32 values that the file holds."""
    header, content = {}, b""
    for name, array in arrays.items():
        halves = np.float32(array).view("<u2")[..., 1::2].tobytes()
        span = len(content), len(content) + len(halves)
        header[name] = {"dtype": "BF16", "shape": array.shape, "data_offsets": span}
        content += halves
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + content)
    return {
        name: (np.float32(array).view("u4") & 0xFFFF0000).view("f4")
        for name, array in arrays.items()
    }


@pytest.mark.parametrize(
    "options", sweep([[], ["--set=model.model_tensor_type=fp16-fp32"]], quick=1)
)
def test_bfloat16_weights_are_widened(folder, random, options):
    Path("model.yaml").write_text(model_text([source(5), dense("y", 3)]))
    arrays = {"y:weight": random.normal(size=(5, 3)), "y:bias": random.normal(size=3)}
    stored = save_bfloat16(arrays, "model.safetensors")
    np.save("x.npy", x := np.float32(random.normal(size=(4, 5))))
    (predicted,) = report("infer", "--input=x.npy", *options)["predictions"]
    expected = x @ stored["y:weight"] + stored["y:bias"]
    np.testing.assert_allclose(np.squeeze(predicted), expected, atol=1e-5)
    with Network("model.yaml", "model.safetensors") as network:
        np.testing.assert_equal(network.get_weights(), stored)


def test_bfloat16_weights_load_when_they_do_not_stay_in_memory(folder, random):
    Path("model.yaml").write_text(model_text([source(200), dense("a", 200), dense("b", 200)]))
    shapes = {"a:weight": (200, 200), "a:bias": 200, "b:weight": (200, 200), "b:bias": 200}
    arrays = {name: random.normal(size=shape) for name, shape in shapes.items()}
    save_bfloat16(arrays, "model.safetensors")
    np.save("x.npy", random.normal(size=(4, 200)))
    expected = report("infer", "--input=x.npy")["predictions"]
    assert report("infer", "--input=x.npy", "--set=model.fsu=true")["predictions"] == expected
