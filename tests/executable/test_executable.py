import gc
import pickle
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

from nntcli.compiler import build_executable
from nntcli.errors import InputError
from nntcli.executable.target import FAMILIES, native_target
from nntcli.graph.lowering import Mode
from nntcli.ops.controls import CLOCK, LOSS
from nntcli.runtime.loading import Runtime
from nntcli.training.instance import Instance
from nntcli.training.planning import Job
from tests.harness import build, dense, model_text, source

SEED, STEPS = 7, 4
DENSE = [source(96), dense("a", 128, activation="tanh"), dense("b", 3)]
DROPOUT = [*DENSE[:2], {"type": "dropout", "dropout_rate": 0.3}, DENSE[2]]
RECURRENT = [source("1:5:4"), {"name": "a", "type": "lstm", "unit": 6}, dense("b", 3)]


def instance_of(engine, layers, batch=4, **keys):
    text = model_text(layers, model={"loss": "mse", **keys}, optimizer={"type": "adam"})
    job = Job(build(text), Mode.TRAIN, batch)
    return Instance(engine, [job]), job


def weights_of(instance):
    return instance.checkpoint(with_state=False).arrays()


@pytest.mark.parametrize(
    ("layers", "batch", "keys", "kernel"),
    [
        (DROPOUT, 4, {}, "map_tiles"),
        (RECURRENT, 2, {}, "advance"),
        (RECURRENT, 16, {}, "run_serially"),
        (DENSE, 64, {"fsu": True}, "swap_out"),
    ],
    ids=["dropout", "recurrent", "recurrent in groups", "swapping"],
)
def test_another_process_trains_to_the_same_bits(
    folder, engine, random, layers, batch, keys, kernel
):
    instance, job = instance_of(engine, layers, batch, **keys)
    assert kernel in [pool.name for pool in instance.executable.pools]
    Path("net").write_bytes(pickle.dumps(instance.executable))
    step = instance.bind(job)
    inputs = random.normal(size=(STEPS, *step.inputs[0].shape))
    labels = random.normal(size=(STEPS, *step.labels[0].shape))
    np.savez("batches", seed=SEED, inputs=inputs, labels=labels)

    instance.array(CLOCK)[0] = SEED
    instance.initialize_weights()
    initial, losses = weights_of(instance), []
    for number in range(STEPS):
        step.inputs[0][...], step.labels[0][...] = inputs[number], labels[number]
        step.run()
        losses.append(instance.array(LOSS)[0])

    script = Path(__file__).with_name("run_from_file.py")
    modules = subprocess.check_output([sys.executable, script, "net", "batches.npz", "result"])
    packages = {name.split(".")[1] for name in modules.decode().split()}
    assert packages <= {"errors", "wording", "cpu_features", "system", "executable", "runtime"}
    result = np.load("result.npz")
    assert list(result["losses"]) == losses
    for name, trained in weights_of(instance).items():
        assert (trained != initial[name]).any()
        assert result[name].tobytes() == trained.tobytes()


def test_it_does_not_depend_on_where_things_are_in_the_process(folder, engine):
    first, second = (instance_of(engine, DENSE, fsu=True)[0] for _ in range(2))
    assert first.executable == second.executable


def test_the_runtime_refuses_what_it_cannot_run(folder, engine):
    executable, native = instance_of(engine, DENSE, fsu=True)[0].executable, native_target()
    foreign = FAMILIES["neon" if native.architecture == "x86_64" else "avx2"]
    with Runtime(threads=1) as runtime:
        with pytest.raises(InputError, match=f"this CPU cannot run '{foreign.name}'"):
            runtime.load(executable._replace(target=foreign))
        with pytest.raises(InputError, match="another model of CPU"):
            runtime.load(executable._replace(target=native._replace(features="other")))
        with pytest.raises(InputError, match="its swap file was not given"):
            runtime.load(executable)
    with Runtime(executable.threads + 1) as runtime, pytest.raises(InputError, match="at most 3"):
        runtime.load(executable)


@pytest.mark.parametrize("keys", [{}, {"fsu": True}], ids=["resident", "swapped"])
def test_a_segment_runs_only_its_own_calls(folder, engine, keys):
    whole, part = (instance_of(engine, DENSE, **keys)[0] for _ in range(2))
    whole.initialize_weights()
    part.initialize_weights(["a:weight"])
    assert weights_of(whole)["b:weight"].any()
    assert not weights_of(part)["b:weight"].any()
    assert (weights_of(part)["a:weight"] == weights_of(whole)["a:weight"]).all()


def test_an_instance_keeps_no_op(engine, monkeypatch):
    ops = []

    def remember_ops(run, *arguments, **options):
        ops.extend(weakref.ref(op) for plan in run.plans for op in plan.step.ops)
        return build_executable(run, *arguments, **options)

    monkeypatch.setattr("nntcli.training.instance.build_executable", remember_ops)
    instance, job = instance_of(engine, RECURRENT)
    instance.bind(job).run()
    gc.collect()
    assert ops
    assert not any(op() for op in ops)
