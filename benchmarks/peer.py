"""Run a model with PyTorch or JAX, and report as nntcli does: peer.py PEER train|infer MODEL EPOCHS

Like nntcli, a peer reads each batch from the model's file of raw records.
"""

import json
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from time import perf_counter

import numpy as np

from nntcli.config.load import load_spec
from nntcli.config.optimizers import Sgd
from nntcli.graph.network import compile_graph


def run_graph(graph, functions, x):
    """Runs the layers, and returns the input of the loss. A value is freed after its last use."""
    values = {}
    readers = Counter(source for node in graph.nodes.values() for source, _ in node.inputs)
    for node in graph.nodes.values():
        inputs = [values[source][output] for source, output in node.inputs] or [x]
        for source, _ in node.inputs:
            readers[source] -= 1
            if not readers[source]:
                del values[source]
        if node in graph.losses:
            return inputs[0]
        result = functions[node.name](*inputs)
        values[node.name] = result if isinstance(result, list) else [result]
    raise ValueError("the model has no loss")


def torch_step(spec, graph, variant, training):
    import torch
    from torch_layers import LOSSES, torch_layer

    layout = torch.contiguous_format if variant == "torch" else torch.channels_last
    modules = torch.nn.ModuleList()
    functions = {
        n.name: torch_layer(n, modules) for n in graph.nodes.values() if n not in graph.losses
    }
    for name, node in graph.nodes.items():
        if name.endswith("/activation_realized") and node.layer.activation == "relu":
            functions[name] = torch.relu_
    modules.to(memory_format=layout)

    def forward(x, y):
        result = run_graph(graph, functions, x.contiguous(memory_format=layout))
        return LOSSES[graph.losses[0].layer.type](result, y) if training else result

    if variant == "torch-compile":
        forward = torch.compile(forward)
    elif variant == "torch-bf16":
        forward = torch.autocast("cpu", torch.bfloat16)(forward)
    if not training:
        modules.eval()
        if variant == "torch-bf16":  # or else autocast would round the weights in every call
            for weight in modules.parameters():
                weight.data = weight.data.bfloat16() if weight.dim() > 1 else weight.data
        return torch.inference_mode()(lambda x, y: forward(torch.from_numpy(x), None))
    kind = torch.optim.SGD if isinstance(spec.optimizer, Sgd) else torch.optim.Adam
    optimizer = kind(
        [p for p in modules.parameters() if p.requires_grad],
        spec.schedule.learning_rate,
        fused=True,
    )

    def step(x, y):
        optimizer.zero_grad()
        loss = forward(torch.from_numpy(x), torch.from_numpy(y))
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def jax_step(spec, graph):
    import jax
    from jax_layers import jax_layer

    def initial_value(weight):
        shape = [weight.view.shape[axis] for axis in weight.view.memory_order]
        return jax.numpy.array(random.uniform(-0.05, 0.05, shape), "float32")

    random, rate = np.random.default_rng(0), spec.schedule.learning_rate
    trained, frozen = (
        {w.name: initial_value(w) for w in graph.weights if w.is_trained == kind}
        for kind in (True, False)
    )

    def loss_of(trained, frozen, x, y):
        every = trained | frozen
        functions = {
            name: partial(jax_layer, node, {key: every[w.name] for key, w in node.weights.items()})
            for name, node in graph.nodes.items()
        }
        result, y = run_graph(graph, functions, x).reshape(len(x), -1), y.reshape(len(x), -1)
        return (
            ((result - y) ** 2).mean()
            if spec.model.loss == "mse"
            else -(y * jax.nn.log_softmax(result)).sum(1).mean()
        )

    @partial(jax.jit, donate_argnums=0)
    def update(state, frozen, x, y):
        weights, m, v, t = state
        loss, steps = jax.value_and_grad(loss_of)(weights, frozen, x, y)
        if m is not None:
            m = {name: 0.9 * m[name] + 0.1 * g for name, g in steps.items()}
            v = {name: 0.999 * v[name] + 0.001 * g * g for name, g in steps.items()}
            steps = {
                n: m[n] / (1 - 0.9**t) / ((v[n] / (1 - 0.999**t)) ** 0.5 + 1e-7) for n in steps
            }
        return ({name: w - rate * steps[name] for name, w in weights.items()}, m, v, t + 1), loss

    is_adam = not isinstance(spec.optimizer, Sgd)
    moments = [jax.tree.map(jax.numpy.zeros_like, trained) if is_adam else None for _ in "mv"]
    state = trained, *moments, jax.numpy.float32(1)

    def step(x, y):
        nonlocal state
        state, loss = update(state, frozen, x, y)
        return float(loss)

    return step


def main(peer, command, model, epochs):
    spec = load_spec(Path(model))
    graph, batch = compile_graph(spec), spec.model.batch_size
    step = (
        jax_step(spec, graph)
        if peer == "jax"
        else torch_step(spec, graph, peer, command == "train")
    )
    x = np.empty((batch, *graph.inputs[0].input_shapes[0]), np.float32)
    y = np.empty((batch, *graph.losses[0].output_shapes[0]), np.float32)
    report = []
    for _ in range(int(epochs)):
        start = perf_counter()
        with spec.data["train_set"].keys.path.open("rb") as file:
            while all(file.readinto(x[row]) and file.readinto(y[row]) for row in range(batch)):
                step(x, y)
        report.append({"seconds": perf_counter() - start})
    print(json.dumps({"epochs": report}))


if __name__ == "__main__":
    main(*sys.argv[1:])
