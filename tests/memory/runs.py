"""Small runs on random data, for comparing the results of different plans."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from nntcli.graph.lowering import Mode
from tests.harness import (
    Runner,
    build,
    trainer_for,
)

BATCH, SAMPLES = 6, 16
SETS = {"train_set": Mode.TRAIN, "valid_set": Mode.EVALUATE}
AVERAGING = "optimizer.average_decay=0.9"
VARIATIONS = [
    ["optimizer.type=adam"],
    ["optimizer.type=sgd", "optimizer.momentum=0.9", "model.clip_grad_by_norm=0.5"],
    ["optimizer.type=adamw", "model.model_tensor_type=fp16-fp16", "model.loss_scale=64"],
]


def with_data(text, *settings, mode=None):
    data = f"train_set.path={Path('data.dat').absolute()}", f"model.batch_size={BATCH}"
    return build(text, *data, "model.epochs=2", *settings, mode=mode)


def write_data(model, engine):
    runner = Runner(model, engine, SAMPLES)
    arrays = [array.reshape(SAMPLES, -1) for array in runner.inputs + runner.labels]
    np.concatenate(arrays, axis=1, dtype=np.float32).tofile("data.dat")


def trained(session, **options):
    """The scores, and all that the saved file holds."""
    path = Path("run.safetensors")
    epochs = trainer_for(session, save_path=path, **options).epochs()
    return [(epoch.train_loss, epoch.valid.loss) for epoch in epochs], load_file(path)


def predictions(session):
    outputs = []
    for batch in session.passes["samples"].batches():
        batch.run()
        outputs += [output.ravel().astype(np.float64) for output in batch.outputs]
    return np.concatenate(outputs)


def assert_same_bits(first, second):
    """Of two results of `trained`."""
    assert first[0] == second[0]
    assert first[1].keys() == second[1].keys()
    for name, array in first[1].items():
        assert second[1][name].tobytes() == array.tobytes(), name
