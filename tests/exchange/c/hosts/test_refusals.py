"""Bad arguments, data and files get their status, and change nothing."""

import ctypes
import fcntl
import os
import re
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nntcli.executable.status import MESSAGES, Status
from tests.exchange.c.hosts.conftest import FORMS
from tests.exchange.c.hosts.library import Batch, Library, pointers
from tests.exchange.c.programs import export_object, needs

pytestmark = needs("cc")

BAD_VALUES = [
    *(
        (array, value, Status.NOT_FINITE)
        for array in ("words", "pixels", "classes")
        for value in (np.nan, np.inf, -np.inf)
    ),
    *(("words", value, Status.OUT_OF_RANGE) for value in (100000, -1, 2**31, 1e30)),
    *(("classes", value, Status.OUT_OF_RANGE) for value in (-0.5, 2)),
]


@pytest.fixture
def library(place):
    place()
    return Library()


def with_value(array, value, where=(-1, -1)):
    batch = Batch()
    getattr(batch, array)[where] = value
    return batch


def with_checksum(content):
    before, after = re.split(rb'(?<="adler32":")\d{20}', content)
    return before + b"%020d" % zlib.adler32(before + after) + after


def edited(content, old, new):
    assert old in content
    assert len(old) == len(new)
    return with_checksum(content.replace(old, new, 1))


def status_of(library, content):
    Path("given.safetensors").unlink(missing_ok=True)  # ext4 would sync a file that is rewritten
    Path("given.safetensors").write_bytes(content)
    return library.status_of_opening("given.safetensors")


@pytest.mark.parametrize(
    "form", ["plain", "swapping", pytest.param("budget", marks=pytest.mark.slow)]
)
def test_a_refused_batch_changes_nothing(place, form):
    place(form)
    library = Library()
    with library.open() as model, library.open() as undisturbed:
        assert model.train(Batch()) is undisturbed.train(Batch()) is Status.OK
        before = model.state()
        for array, value, status in BAD_VALUES:
            batch = with_value(array, value)
            assert model.train(batch) is status, (array, value)
            assert model.predict(batch) is (Status.OK if array == "classes" else status)
            assert model.state() == before, (array, value)
        # The first makes the loss NaN. The second overflows only batch norm's variance.
        for batch in with_value("pixels", 3e38, where=...), with_value("pixels", 1e25):
            assert model.train(batch) is Status.DIVERGED
            assert model.state() == before
        assert model.train(Batch()) is undisturbed.train(Batch()) is Status.OK
        assert model.state() == undisturbed.state() != before


@pytest.mark.slow
def test_a_float16_step_that_overflows_at_every_scale_changes_nothing(folder):
    Path("model.yaml").write_text(
        "model: {loss: mse, batch_size: 1, model_tensor_type: FP16-FP16, loss_scale: 1024}\n"
        "layers: [{type: fully_connected, input_shape: 2, unit: 2}]"
    )
    export_object()
    library, values, huge = Library(), np.float32([1, 2]), np.float32([1e8, 0])
    with library.open() as model:
        for labels, status in (values, Status.OK), (huge, Status.DIVERGED), (values, Status.OK):
            before, arrays = model.state(), (pointers(values), pointers(labels))
            assert library.c.net_train(model.handle, *arrays, None) == status
            assert (model.state() == before) == (status is Status.DIVERGED)


def test_null_pointers_and_negative_counts_are_refused(library):
    c, batch, handle = library.c, Batch(), ctypes.c_void_p()
    inputs, labels = pointers(batch.words, batch.pixels), pointers(batch.classes)
    outputs = pointers(batch.scores)
    with library.open() as model:
        net, before = model.handle, model.state()
        statuses = [
            c.net_open(None, b"net.safetensors", 1),
            c.net_open(ctypes.byref(handle), None, 1),
            c.net_open(ctypes.byref(handle), b"net.safetensors", -1),
            c.net_train(None, inputs, labels, None),
            c.net_train(net, None, labels, None),
            c.net_train(net, inputs, None, None),
            c.net_train(net, pointers(batch.words, None), labels, None),
            c.net_train(net, inputs, pointers(None), None),
            c.net_predict(None, 1, inputs, outputs),
            c.net_predict(net, -1, inputs, outputs),
            c.net_predict(net, 1, None, outputs),
            c.net_predict(net, 1, inputs, None),
            c.net_predict(net, 1, inputs, pointers(None)),
            c.net_save(None, b"other.safetensors"),
            c.net_save(net, None),
        ]
        assert statuses == [Status.BAD_ARGUMENT] * len(statuses)
        assert c.net_predict(net, 0, None, None) == Status.OK
        assert model.state() == before
    c.net_close(None)


def test_every_number_has_a_message(library):
    assert {status: library.c.net_error(status).decode() for status in Status} == MESSAGES
    for number in (-1, len(Status), 2**31 - 1, -(2**31)):
        assert library.c.net_error(number) == b"there is no such status"


def test_what_is_not_a_file_cannot_be_read(library):
    os.mkfifo("pipe")
    for path in ("missing.safetensors", ".", "pipe", "x" * 5000):
        assert library.status_of_opening(path) is Status.CANNOT_READ, path


def test_a_file_with_a_wrong_bit_or_length_is_damaged(library):
    content = Path("net.safetensors").read_bytes()
    assert status_of(library, content) is Status.OK
    data_start = 8 + int.from_bytes(content[:8], "little")
    for at in (*range(data_start), *range(data_start, len(content), 13)):
        flipped = content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :]
        assert status_of(library, flipped) is Status.DAMAGED_FILE, at
    for length in (*range(10), *range(10, len(content), 97), len(content) - 1):
        assert status_of(library, content[:length]) is Status.DAMAGED_FILE, length
    assert status_of(library, content + b"\0") is Status.DAMAGED_FILE


def test_an_intact_file_must_suit_the_model(library):
    with library.open() as model:
        content = model.state()
    scale = b'"loss_scale_bits":"%020d"'
    for old, new, status in [
        (b'"nntcli_format":"5"', b'"nntcli_format":"6"', Status.NEWER_FILE),
        (b'"out:bias"', b'"own:bias"', Status.OTHER_MODEL),
        (b'"shape":[8,3]', b'"shape":[3,8]', Status.OTHER_MODEL),
        (b'"F32"', b'"I32"', Status.OTHER_MODEL),
        (b"0.5", b"0.7", Status.OTHER_PREPARATION),
        (scale % 0, scale % 0x7F800000, Status.DAMAGED_FILE),
    ]:
        assert status_of(library, edited(content, old, new)) is status, new
    with_nan = with_checksum(content[:-4] + np.float32(np.nan).tobytes())
    assert status_of(library, with_nan) is Status.DAMAGED_FILE


def test_a_save_that_is_refused_leaves_the_folder_as_it_was(library):
    os.mkfifo("pipe")
    Path("folder").mkdir()
    Path("protected").write_text("old")
    Path("protected").chmod(0o444)
    Path("linked").write_text("old")
    Path(".linked.part").symlink_to("protected")
    with library.open() as model:
        before, names = model.state(), sorted(Path().rglob("*"))
        paths = "missing/net", "protected/net", "folder", "pipe", "protected", "linked"
        for path in (*paths, "x" * 255, "x/" * 3000):
            assert model.save(path) is Status.CANNOT_WRITE, path
        assert library.c.net_save(model.handle, b"") == Status.CANNOT_WRITE
        assert sorted(Path().rglob("*")) == names
        assert Path("protected").read_text() == Path("linked").read_text() == "old"
        assert model.state() == before


def test_a_save_waits_for_nobody_and_keeps_links_and_permissions(library):
    Path("private").write_text("old")
    Path("private").chmod(0o600)
    Path("link").symlink_to("private")
    with library.open() as model:
        with Path(".private.part").open("wb", buffering=0) as draft:
            draft.write(bytes(10**5))  # longer than a save
            fcntl.flock(draft, fcntl.LOCK_EX)
            assert model.save("link") is Status.BUSY
            assert Path("private").read_text() == "old"
        assert model.save("link") is Status.OK
        assert Path("private").read_bytes() == model.state()
    assert Path("private").stat().st_mode & 0o777 == 0o600
    assert not Path(".private.part").exists()


def test_a_state_that_overflowed_never_replaces_a_save(library):
    weights, content = load_file("net.safetensors"), Path("net.safetensors").read_bytes()
    for name, factor in ("table:Embedding", 1e25), ("hidden:weight", 1e-25):
        content = edited(content, weights[name].tobytes(), (factor * weights[name]).tobytes())
    assert status_of(library, content) is Status.OK
    with library.open("given.safetensors") as model:
        before = model.state()
        model.train(Batch())  # the loss is small, but Adam squares the gradient
        assert model.save("state.safetensors") is Status.DIVERGED
    assert Path("state.safetensors").read_bytes() == before
    assert not Path(".state.safetensors.part").exists()


def test_a_second_thread_is_turned_away(library):
    with library.open(threads=1) as model, library.open() as alone, ThreadPoolExecutor(2) as pool:
        statuses, batch = [], Batch()

        def train():
            while statuses.count(Status.BUSY) < 20 and len(statuses) < 20000:
                statuses.append(model.train(batch))

        for future in [pool.submit(train), pool.submit(train)]:
            future.result()
        assert set(statuses) == {Status.OK, Status.BUSY}
        for _ in range(statuses.count(Status.OK)):
            alone.train(batch)
        assert model.state() == alone.state()


def test_a_weight_file_in_use_may_be_replaced_but_not_cut_short(place):
    place("swapping")
    library = Library()
    with library.open() as model:
        assert model.train(Batch()) is model.save("net.safetensors") is Status.OK
        assert model.train(Batch()) is Status.OK
        expected = model.state()
    with library.open() as model:
        assert model.train(Batch()) is Status.OK
        assert model.state() == expected
        os.truncate("net.safetensors", 0)
        assert model.train(Batch()) is model.predict(Batch()) is Status.SWAP_FAILED
        assert model.save("state.safetensors") is Status.SWAP_FAILED
    assert Path("state.safetensors").read_bytes() == expected


def test_the_swap_file_needs_its_folder_and_has_no_name(place):
    place()
    Path("swap").mkdir()
    export_object("model.yaml", *FORMS["swapping"], "model.fsu_path=swap")
    library = Library()
    with library.open() as model:
        Path("swap").rmdir()
        assert model.train(Batch()) is Status.OK
    assert library.status_of_opening("net.safetensors") is Status.NO_SWAP_FILE
