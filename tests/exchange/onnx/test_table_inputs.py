"""An application that has only the ONNX file must be able to make a table's inputs."""

import json
from datetime import datetime

import numpy as np
import onnxruntime
import pytest

from tests.harness import nntcli, write_columns


def part_of(cell, part):
    time = datetime.fromisoformat(cell)
    parts = {"month": time.month, "day": time.day, "hour": time.hour + time.minute / 60}
    return (parts | {"days": (time - datetime(1970, 1, 1)).days, "weekday": f"{time:%A}"})[part]


def encode(feature, cell):
    """Follows docs/tables.md."""
    part, categories = feature["part"], feature["categories"]
    if part == "missing":
        return [not cell]
    if cell and part:
        cell = part_of(cell, part)
    if not categories:
        return [feature["fill"] if cell == "" else float(cell)]
    name = cell or "(empty)"
    place = categories.index(name) if name in categories else feature["fill"]
    return [place] if feature["is_index"] else [n == place for n in range(len(categories))]


@pytest.mark.slow
def test_the_metadata_describes_the_inputs_of_a_starter(folder, random):
    rows = 500
    times = np.datetime64("2023-01-01T00:00") + random.integers(10**6, size=rows)
    columns = {
        "shop": [f"s{n % 110}" for n in range(rows)],
        "kind": random.choice(["a", "b", ""], rows),
        "at": [time if n % 9 else "" for n, time in enumerate(times)],
        "price": random.lognormal(size=rows),
        "y": random.normal(size=rows),
    }
    write_columns("t.csv", columns)
    new = {
        "shop": ["s7", "new", ""],
        "kind": ["b", "new", ""],
        "at": ["2024-02-29 13:30", "2025-01-05 00:00", ""],
        "price": ["2.5", "", "0.1"],
    }
    write_columns("new.csv", new)
    nntcli("init", "t.csv")
    nntcli("train", "--epochs", "1")
    nntcli("infer", "--input", "new.csv", "--output", "y.npy")
    nntcli("export", "--output", "model.onnx")

    session = onnxruntime.InferenceSession("model.onnx")
    table = json.loads(session.get_modelmeta().custom_metadata_map["nntcli_preparation"])["table"]
    inputs = {}
    for port, features in zip(session.get_inputs(), table["inputs"], strict=True):
        values = [[encode(each, cell) for cell in new[each["name"]]] for each in features]
        inputs[port.name] = np.hstack(values).astype(np.float32).reshape(3, 1, 1, -1)
    assert len(inputs) == 2
    [outputs] = session.run(None, inputs)
    np.testing.assert_allclose(outputs.ravel(), np.load("y.npy").ravel(), atol=1e-5)
