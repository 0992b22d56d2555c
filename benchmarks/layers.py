"""Time each layer alone, forward and backward, at a small and a large size, beside PyTorch.

Prints PyTorch's time over nntcli's. Each side gets its input in the layout that suits it best.
"""

import json
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter, sleep

import numpy as np
import torch
from torch_layers import ACTIVATIONS, LOSSES, torch_layer

from nntcli.compiler import optimize
from nntcli.config.load import load_spec
from nntcli.engine import Engine
from nntcli.graph.lowering import Lowering, Mode
from nntcli.memory.plan import plan_memory
from nntcli.memory.pool import Memory, allocate_each
from nntcli.ops.op import Phase
from nntcli.ops.step import Step
from nntcli.runtime.pools import TensorPool
from nntcli.system import usable_cpus
from nntcli.training.model import Model

# For each kind of input, the small and the large batch and shape.
IMAGE, ROWS = [(4, "12:14:14"), (32, "60:56:56")], [(4, "1:12:20"), (32, "1:200:260")]
VECTOR, SIGNAL = [(4, "20"), (256, "1000")], [(4, "12:1:50"), (32, "60:1:3000")]
SQUARE, PICTURE = [(4, "2:20:20"), (32, "6:200:200")], [(4, "3:14:14"), (32, "3:224:224")]
TOKENS = [(4, "12"), (64, "500")]


def conv(filters, size, **keys):
    return {"type": "conv2d", "filters": filters, "kernel_size": size, "padding": size // 2, **keys}


# A name, the sizes, the number of inputs and the keys. The name is also the default `type`.
# The values "W" and "C" stand for the input's width and channels.
CASES = [
    *(
        (name, IMAGE, 1, {"type": "activation", "activation": name})
        for name in ACTIVATIONS
        if name != "none"
    ),
    *(
        (kind, IMAGE, 2, {})
        for kind in ("add", "subtract", "multiply", "divide", "addition", "concat")
    ),
    *(
        (kind, IMAGE, 1, {})
        for kind in ("negative", "sqrt", "sin", "cos", "tan", "batch_normalization")
    ),
    *((kind, VECTOR, 1, {}) for kind in ("preprocess_l2norm", "log_softmax", *LOSSES)),
    *(
        (f"{kind} pooling", IMAGE, 1, {"type": "pooling2d", "pooling": kind, "pool_size": 2})
        for kind in ("max", "average", "global_max", "global_average")
    ),
    *(
        (f"{kind} upsampling", IMAGE, 1, {"type": "upsample2d", "upsample": kind, "kernel_size": 2})
        for kind in ("nearest", "bilinear")
    ),
    *(
        (f"{kind} {axis}", IMAGE, 1, {"type": kind, "axis": axis})
        for kind in ("reduce_sum", "reduce_mean")
        for axis in (1, 3)
    ),
    *((kind, ROWS, 1, {"unit": "W", "return_sequences": True}) for kind in ("rnn", "gru", "lstm")),
    *(
        (kind, VECTOR, 3 if kind == "lstmcell" else 2, {"unit": "W"})
        for kind in ("rnncell", "grucell", "lstmcell")
    ),
    *(
        (f"conv2d {k}x{k}/{s}", IMAGE, 1, conv(40, k, stride=s))
        for k, s in ((1, 1), (3, 1), (3, 2), (5, 1))
    ),
    ("conv2d depthwise", IMAGE, 1, conv("C", 3, groups="C")),
    ("conv2d depthwise 5x5/2", IMAGE, 1, conv("C", 5, groups="C", stride=2)),
    ("conv2d grouped", IMAGE, 1, conv(48, 3, groups=2)),
    ("conv2d 12 groups", IMAGE, 1, conv("C", 3, groups=12)),
    ("conv2d 120 filters in C groups", IMAGE, 1, conv(120, 3, groups="C")),
    ("conv1d", SIGNAL, 1, {"filters": 40, "kernel_size": 5, "padding": "same"}),
    ("conv2dtranspose", IMAGE, 1, {"filters": 20, "kernel_size": 4, "stride": 2}),
    (
        "conv2dtranspose to 1",
        IMAGE,
        1,
        {"type": "conv2dtranspose", "filters": 1, "kernel_size": 4, "stride": 2},
    ),
    ("fully_connected", VECTOR, 1, {"unit": "W"}),
    ("embedding", TOKENS, 1, {"in_dim": 3000, "out_dim": 100}),
    ("layer_normalization", ROWS, 1, {"axis": 3}),
    ("attention", ROWS, 2, {"scaled_dot_product": True}),
    ("multi_head_attention", ROWS, 3, {"num_heads": 4}),
    ("mol_attention", ROWS, 3, {"unit": 64, "mol_k": 5}),
    ("zoneout_lstmcell", VECTOR, 3, {"unit": "W", "hidden_state_zoneout_rate": 0.1}),
    ("positional_encoding", ROWS, 1, {"max_timestep": 200}),
    ("matmul", SQUARE, 2, {}),
    ("matmul 8x8", [(4, "2:8:8"), (256, "16:8:8")], 2, {"type": "matmul"}),
    (
        "max pooling 3x3/2",
        IMAGE,
        1,
        {"type": "pooling2d", "pooling": "max", "pool_size": 3, "stride": 2},
    ),
    (
        "max pooling of pictures",
        PICTURE,
        1,
        {"type": "pooling2d", "pooling": "max", "pool_size": 2},
    ),
    *((f"gather {axis}", SQUARE, 2, {"type": "gather", "axis": axis}) for axis in (2, 3)),
    ("pow", IMAGE, 1, {"exponent": 1.7}),
    ("dropout", IMAGE, 1, {"dropout_rate": 0.3}),
    ("split", IMAGE, 1, {"axis": 1, "split_number": 2}),
    ("slice", IMAGE, 1, {"axis": 3, "start_index": 2, "end_index": 12}),
    # 2,3,1 and 3,1,2 cost nothing in one of the layouts.
    *((f"permute {d}", IMAGE, 1, {"type": "permute", "direction": d}) for d in ("1,3,2", "3,2,1")),
    ("channel_shuffle", IMAGE, 1, {"split_number": 3}),
    ("preprocess_flip", PICTURE, 1, {}),
    ("preprocess_translate", PICTURE, 1, {"random_translate": 0.1}),
    ("centroid_knn", VECTOR, 1, {"num_class": 20}),
]
LAYOUTS = torch.contiguous_format, torch.channels_last
TO_CHANNELS_LAST = {"type": "pooling2d", "pooling": "max", "pool_size": 1}  # changes no value
WITHOUT_BACKWARD = ("preprocess_flip", "preprocess_translate", "centroid_knn")


def compile_case(keys, shape, inputs, is_channels_last):
    """A model around one layer. Its inputs are trained weights, so that it computes derivatives."""
    sizes = shape.split(":")
    keys = {key: {"W": sizes[-1], "C": sizes[0]}.get(value, value) for key, value in keys.items()}
    shapes = [sizes[-1], shape, "5"] if keys["type"] == "mol_attention" else [shape] * inputs
    layers = [{"name": "unused", "type": "input", "input_shape": 1}]
    for number, each in enumerate(shapes):
        is_index = keys["type"] == "embedding" or (keys["type"] == "gather" and number == 1)
        is_data = is_index or keys["type"] in WITHOUT_BACKWARD
        source = (
            {"type": "input", "input_shape": each} if is_data else {"type": "weight", "dim": each}
        )
        adapter = TO_CHANNELS_LAST if is_channels_last else {"type": "identity"}
        layers += [source, {"name": f"x{number}", **adapter}]
    layers.append({"name": "layer", "input_layers": [f"x{n}" for n in range(len(shapes))], **keys})
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.yaml")
        path.write_text(
            json.dumps(
                {"model": {"loss": "mse"}, "layers": [*layers, {"type": "weight", "dim": 1}]}
            )
        )
        model = Model(load_spec(path), Mode.TRAIN, usable_cpus())
    # PyTorch's side gets a probability for each class too.
    return model.for_labels([port.shape.size for port in model.ports.labels])


def seconds(run):
    """The median time of a call."""
    sleep(0.02)  # lets the other side's threads go to sleep
    times, end = [], perf_counter() + 0.08
    while perf_counter() < end or len(times) < 6:
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return median(times[1:])


def is_signed(node):
    """Activations must see both signs; roots, powers and probabilities need positive values."""
    return node.layer.type == "activation"


def values_for(shape, limit, signed=False):
    """Random values, or with a `limit` random indices below it."""
    values = np.random.default_rng(0).uniform(-1 if signed else 0.1, 1, shape).astype(np.float32)
    return np.floor(values * (limit - 1)) if limit else values


def time_nntcli(engine, model, batch):
    """The seconds of the forward and the backward ops of the layer named "layer"."""
    lowering = Lowering(model.graph, Mode.TRAIN, batch, lambda *update: ())
    ops = [op for op in lowering.step().ops if op.site.layer == "layer"]
    run, node = lowering.runs["layer"], model.graph.nodes["layer"]
    sources = (*run.inputs, *run.stored_inputs, *run.output_grads, *filter(None, [run.label]))
    given = {view.tensor: view for view in sources}
    ops = [op for op in ops if op.writes[0].tensor not in given]  # those only transpose the inputs
    wanted = [
        dx
        for dx, is_wanted in zip(run.input_grads, run.wants_derivatives, strict=False)
        if is_wanted
    ]
    step = optimize(
        Step(ops, [], list(given.values()), [*run.outputs, *wanted, *run.gradients.values()])
    )
    forward = [op for op in step.ops if op.site.phase is Phase.FORWARD]
    phases = forward, step.ops[len(forward) :]
    # Each phase is repeated alone, so tensors that both use need memory that is never reused.
    touched = [{view.tensor for op in ops for view in op.views} for ops in phases]
    kept = {*model.lasting_tensors, *given, *step.results, *(touched[0] & touched[1])}
    memory = allocate_each(kept)
    limits = {run.inputs[number].tensor: limit for number, limit in node.limits.items()}
    for view in given.values():
        memory.array(view)[...] = values_for(view.shape, limits.get(view.tensor), is_signed(node))
    for view in run.weights.values():
        memory.array(view)[...] = (values_for(view.shape, None) - 0.5) * 0.05
    plan = plan_memory(step, model.threads, reuse=True)
    memory = Memory.within(TensorPool(plan.arena_bytes), plan.offsets) | memory
    return [
        seconds(engine.load_ops(ops, memory, plan.workspace).run) if ops else 0 for ops in phases
    ]


def time_torch(node, batch, layout):
    """The same for PyTorch."""
    modules, kind = torch.nn.ModuleList(), node.layer.type
    inputs = [
        torch.from_numpy(
            values_for((batch, *shape), node.limits.get(number), is_signed(node))
        ).contiguous(memory_format=layout)
        for number, shape in enumerate(node.input_shapes)
    ]
    function = (
        (lambda x: LOSSES[kind](x, inputs[0].detach()))
        if kind in LOSSES
        else torch_layer(node, modules)
    )
    modules.to(memory_format=layout)
    if kind in WITHOUT_BACKWARD:
        return seconds(lambda: function(*inputs)), 0
    leaves = [x.requires_grad_() for n, x in enumerate(inputs) if n not in node.limits]
    outputs = result if isinstance(result := function(*inputs), list) else [result]
    seeds, leaves = list(map(torch.rand_like, outputs)), [*leaves, *modules.parameters()]

    def backward():
        # Both sides must leave dense gradients; a mere view would be copied by the next layer.
        for gradient in torch.autograd.grad(outputs, leaves, seeds, retain_graph=True):
            if gradient.dim() == 4 and not gradient.is_contiguous():
                gradient.contiguous(memory_format=layout)

    return seconds(lambda: function(*inputs)), seconds(backward)


def main(wanted):
    print(
        "| Layer | Small forward | Small backward | Large forward | Large backward |",
        "|---|--:|--:|--:|--:|",
        sep="\n",
    )
    worst = []
    with Engine(usable_cpus()) as engine:
        for name, sizes, inputs, keys in CASES:
            if wanted and not any(word in name for word in wanted):
                continue
            ratios = []
            for batch, shape in sizes:
                layouts = LAYOUTS if sizes in (IMAGE, SIGNAL) or "pooling" in name else LAYOUTS[:1]
                models = [
                    compile_case({"type": name} | keys, shape, inputs, each is LAYOUTS[1])
                    for each in layouts
                ]
                node = models[0].graph.nodes["layer"]
                # The host's speed varies, so the sides take turns and each one's best time counts.
                turns = [
                    (time_torch(node, batch, layout), time_nntcli(engine, model, batch))
                    for _ in range(2)
                    for layout, model in zip(layouts, models, strict=True)
                ]
                theirs, ours = np.min(turns, axis=0)
                ratios += [
                    a / b if a and b > 1e-9 else None for a, b in zip(theirs, ours, strict=True)
                ]
            worst.append((min(filter(None, ratios)), name))
            print(
                f"| {name} | {' | '.join(f'{r:.2f}' if r else '-' for r in ratios)} |", flush=True
            )
    print("\nWorst:", ", ".join(f"{name} {ratio:.2f}x" for ratio, name in sorted(worst)[:5]))


if __name__ == "__main__":
    main(sys.argv[1:])
