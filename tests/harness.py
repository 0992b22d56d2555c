"""Builds models from text, and runs their steps on arrays."""

import csv
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from nntcli.config.load import load_spec
from nntcli.config.overrides import parse_override
from nntcli.graph.lowering import Mode
from nntcli.kernels.schedule import schedule_of
from nntcli.memory.manager import Manager, PoolLayout
from nntcli.memory.plan import RunPlan
from nntcli.ops.controls import LOSS, LOSS_SCALE
from nntcli.ops.loss import UNSCORED
from nntcli.training.model import Model
from nntcli.training.start import Start, TrainOptions
from nntcli.training.trainer import Trainer
from tests.reference import run_graph

ROOT = Path(__file__).parents[1]
EXAMPLE = (ROOT / "configs" / "fashion.yaml").read_text()
PLAIN_SGD = {"type": "sgd", "learning_rate": 1}


def dense(name, unit, source=None, **keys):
    wiring = {"input_layers": source} if source else {}
    return {"name": name, "type": "fully_connected", "unit": unit, **wiring, **keys}


def source(shape, name="in"):
    return {"name": name, "type": "input", "input_shape": shape}


def model_text(layers, **sections):
    """YAML with each layer on its own line, the first on line 2."""
    lines = ["layers:", *(f"- {json.dumps(layer)}" for layer in layers)]
    return "\n".join(lines + [f"{name}: {json.dumps(keys)}" for name, keys in sections.items()])


def write_columns(path, columns):
    with Path(path).open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


def build(text, *settings, suffix=".yaml", mode=None, threads=3):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"model{suffix}")
        path.write_text(text)
        return Model(load_spec(path, map(parse_override, settings)), mode, threads)


def trainer_for(session, **options):
    """For a session that was made without weights. The run's files are not kept locked."""
    with ExitStack() as files:
        start = Start(session.model, TrainOptions(**options), print, files)
    if start.weights:
        session.load_weights(start.weights)
    return Trainer(session, start, print)


def nntcli(*arguments, status=0, **environment):
    command = [sys.executable, "-m", "nntcli", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def report(*arguments, **options):
    return json.loads(nntcli(*arguments, "--json", **options).stdout)


class Runner:
    """Steps of one model, on random weights and a random batch."""

    def __init__(self, model, engine, batch, seed=0, class_numbers=False):
        """With `class_numbers`, the labels are one-hot, and a row of zeros is not scored."""
        ports = model.ports.labels
        model = model.for_labels([p.compact_size if class_numbers else p.shape.size for p in ports])
        self.model, self.engine, self.batch = model, engine, batch
        modes = list(Mode) if model.mode is Mode.TRAIN else [Mode.INFER]
        self.plans = {mode: model.plan(mode, batch) for mode in modes}
        self.manager = Manager(
            PoolLayout(RunPlan(list(self.plans.values()), model.lasting_tensors)),
            model.lasting_tensors,
        )
        self.array = self.manager.weight_pool.array
        random = np.random.default_rng(seed)
        for weight in model.graph.weights:
            values = random.normal(0, 0.5, weight.view.shape)
            self.array(weight.view)[...] = (
                0.5 + abs(values) if "variance" in weight.name else values
            )
        self.inputs = [exact(random.normal(size=(batch, *p.shape))) for p in model.ports.inputs]
        self.labels = [random.random((batch, *port.shape)) for port in model.ports.labels]
        self.labels = [exact(label / label.sum(-1, keepdims=True)) for label in self.labels]
        for label in self.labels if class_numbers else ():
            label[...] = label == label.max(-1, keepdims=True)
        for values, port in zip(self.inputs, model.ports.inputs, strict=True):
            if port.limits is not None and np.isfinite(port.limits).all():
                values[...] = random.integers(port.limits.min(), size=values.shape)
        for copy, view in model.optimizer.copies.items():
            self.array(copy)[...] = self.array(view)
        self.array(LOSS_SCALE)[0] = 1

    @property
    def weights(self):
        return {w.name: exact(self.array(w.view)) for w in self.model.graph.weights}

    def step(self, mode=Mode.TRAIN, poison=False):
        """The loss and the outputs. `poison` fills dead memory with NaN before every op."""
        plan = self.plans[mode]
        memory, step = self.manager.memory_at(self.manager.layout.of_step(plan)), plan.step
        self.array(LOSS)[0] = 0
        for view, values in zip(step.placeholders, self.inputs + self.labels, strict=False):
            if view.shape[-1] < values.shape[-1]:
                numbers = np.where(values.any(-1), values.argmax(-1), UNSCORED)
                memory.array(view)[..., 0] = numbers
            else:
                memory.array(view)[...] = values
        self.engine.require_kernels(
            variant for op in step.ops for variant in schedule_of(op).variants
        )
        for index, ops in enumerate([[op] for op in step.ops] if poison else [step.ops]):
            if poison:
                self._poison(plan, index)
            self.engine.load_ops(ops, memory, plan.workspace).run()
        return float(self.array(LOSS)[0]), [memory.array(view).copy() for view in step.outputs]

    def _poison(self, plan, index):
        arena = np.frombuffer(self.manager.tensor_pool.pages, np.uint8)
        given = {view.tensor for view in plan.step.placeholders}
        is_dead = np.ones(arena.size, bool)
        for block, offset in plan.blocks.items():
            has_value = block.first < index or block.tensors[0] in given
            if has_value and index <= block.last and block.tensors[0] is not plan.workspace.tensor:
                is_dead[offset : offset + block.tensors[0].bytes] = False
        arena[is_dead] = 0xFF


def exact(values):
    """In float64, but unchanged by float32."""
    return np.asarray(values, np.float32).astype(np.float64)


def runner_for(engine, *layers, batch=3, loss="mse", class_numbers=False, **model):
    text = model_text(
        layers, model={"loss": loss, "batch_size": batch, **model}, optimizer=PLAIN_SGD
    )
    return Runner(build(text), engine, batch, class_numbers=class_numbers)


def check_against_reference(runner, directions=2):
    """Predictions and loss against float64, and every gradient against finite differences."""
    graph, before = runner.model.graph, runner.weights

    def reference(changed=(), training=True):
        return run_graph(graph, before | dict(changed), runner.inputs, runner.labels, training)

    expected_loss, expected_outputs = reference(training=False)
    assert runner.step(Mode.EVALUATE, poison=True)[0] == pytest.approx(expected_loss, rel=1e-4)
    for got, expected in zip(
        runner.step(Mode.INFER, poison=True)[1], expected_outputs, strict=True
    ):
        np.testing.assert_allclose(got, expected, atol=1e-4 * max(1, abs(expected).max()))

    assert runner.step(poison=True)[0] == pytest.approx(reference()[0], rel=1e-4)
    check_gradients(runner, before, lambda changed: reference(changed)[0], directions)


def check_gradients(runner, before, loss_with, directions=2):
    """The change of each weight in one step, against finite differences of the loss."""
    random, after, step = np.random.default_rng(0), runner.weights, 1e-7
    for weight in runner.model.graph.weights:
        name, gradient = weight.name, before[weight.name] - after[weight.name]
        if not weight.is_trained:
            assert "moving" in name or not gradient.any()
            continue
        for direction in random.normal(size=(directions, *gradient.shape)):
            up, down = (loss_with({name: before[name] + h * direction}) for h in (step, -step))
            allowed = 2e-4 * np.linalg.norm(gradient) + 2e-6 * gradient.size**0.5
            assert np.sum(gradient * direction) == pytest.approx(
                (up - down) / (2 * step), abs=allowed
            ), name
