"""nntcli compile"""

from contextlib import suppress
from typing import Any

from nntcli.api.runs import expect_texts
from nntcli.cli.output import Output
from nntcli.cli.request import Request
from nntcli.data.preparation import Preparation
from nntcli.data.scaling import affines
from nntcli.errors import InputError
from nntcli.executable.target import NATIVE, WIDENING, Target
from nntcli.graph.lowering import Mode
from nntcli.graph.node import LayerNode
from nntcli.kernels.cache import KernelCache, chosen_target
from nntcli.kernels.peak.schedule import PEAKS
from nntcli.kernels.schedule import schedule_of
from nntcli.linker import kernels_of
from nntcli.ops.movement import Transpose
from nntcli.ops.swap import SwapIn, SwapInRows, SwapOut
from nntcli.training.generator import extreme_models
from nntcli.training.instance import kernels_around_steps
from nntcli.training.metrics import Metrics
from nntcli.training.model import Model
from nntcli.training.planning import Planning, usual_jobs
from nntcli.weights.saving import check_format
from nntcli.wording import value_text


def run(request: Request, mode: str | None) -> None:
    model, output = request.load_model(mode), request.output
    cache = KernelCache(chosen_target(), output.notice, output.progress)
    expect_texts(model, request.seed, request.listener)
    names = kernels_of_any_run(model)
    _check_keys(model)
    weights = model.graph.weights
    report = {
        "mode": model.mode,
        "layers": [_describe(node) for node in model.graph.nodes.values()],
        "inputs": [port.layer for port in model.ports.inputs],
        "labels": [node.section.name for node in model.graph.losses],
        "outputs": [model.graph.nodes[name].section.name for name, _ in model.graph.outputs],
        "parameters": sum(weight.view.size for weight in weights),
        "trained_parameters": sum(weight.view.size for weight in weights if weight.is_trained),
        "batch_size": model.spec.model.batch_size,
        "optimizer": {"type": model.optimizer.name, **_optimizer_keys(model)},
    }
    if not output.as_json:
        _show(request, model, report)
    kernels = cache.get(names)
    target = cache.target
    output.line(_instructions_text(target))
    output.line(f"{len(kernels)} kernels are ready in {cache.folder}.")
    output.finish(
        **report,
        target=target.name,
        instructions={"bfloat16": target.bfloat16, "int8": target.int8},
        kernels=list(kernels),
        cache=str(cache.folder),
    )


def _instructions_text(target: Target) -> str:
    cpu = "This CPU" if target.cpu == NATIVE else f"The family {target.family}"
    bfloat16 = (
        "by widening it to float32" if target.bfloat16 == WIDENING else f"with {target.bfloat16}"
    )
    return f"{cpu} multiplies int8 with {target.int8}, and bfloat16 {bfloat16}."


def kernels_of_any_run(model: Model) -> set[str]:
    """For training, scoring, predicting and generating, whatever the data and the memory."""
    keys = model.spec.model
    planning = Planning(usual_jobs(model, keys.batch_size))
    run = planning.choose().run
    steps = list(run.steps)
    models = [(model.mode, model)]
    if model.mode is Mode.TRAIN:
        # A model that only predicts has no loss layers, so its last ops are other ones. Unlike
        # validation, `eval` also packs the trained weights.
        models.append((Mode.EVALUATE, model))
        for mode in (Mode.EVALUATE, Mode.INFER):
            models.append((mode, Model(model.spec, mode, model.threads)))
    # A last batch of another size may need other kernels; the extremes cover them.
    for mode, each in models:
        steps += [each.step(mode, batch) for batch in {1, keys.batch_size}]
        if model.text_lengths and each is not model:  # the planning above covers `model`
            each.text_lengths = model.text_lengths
            jobs = usual_jobs(each, keys.batch_size)
            steps += [job.model.step(job.mode, job.batch) for job in jobs]
    if model.ports.predicts_tokens:
        with suppress(InputError):  # one that looks at later positions cannot generate
            predictor = Model(model.spec, Mode.INFER, model.threads)
            steps += [each.step(Mode.INFER, 1) for each in extreme_models(predictor)]
    names = kernels_of(op for step in steps for op in step.ops)
    # `--profile` measures the peak of each type that the steps multiply in.
    for op in (op for step in steps for op in step.ops if op.flops):
        names |= {PEAKS[dtype.name].kernel for dtype in schedule_of(op).executed_flops}
    names |= kernels_around_steps(needs_initializers=True, has_swap_file=run.swap_file_bytes > 0)
    if keys.memory_budget or keys.fsu:
        # Python takes more or less memory elsewhere, so a run there may have to swap more.
        names |= {SwapIn.kernel, SwapInRows.kernel, SwapOut.kernel, Transpose.kernel}
    return names


def _check_keys(model: Model) -> None:
    """Raises the errors that a run would raise only once it has opened its data."""
    for data in model.spec.data.values():
        affines(data, model.ports)
    check_format(model.spec.save_path)
    if model.mode is Mode.TRAIN:
        # The names of classes come with the data, so the one in `recall[NAME]` is taken on trust.
        name = (model.spec.model.monitor or "").strip().partition("[")[2].removesuffix("]")
        Metrics(model, Preparation(classes=[name]), ["valid_set"]).monitored()


def _optimizer_keys(model: Model) -> dict[str, Any]:
    return model.spec.schedule.unusual() | model.spec.optimizer.values()


def _describe(node: LayerNode) -> dict[str, Any]:
    return {
        "name": node.name,
        "type": node.layer.type,
        "inputs": [str(connection) for connection in node.inputs],
        "output_shapes": [list(shape) for shape in node.output_shapes],
        "parameters": sum(weight.view.size for weight in node.weights.values()),
        "trainable": node.keys.trainable,
        "keys": node.layer.values() | node.settled,
    }


def _show(request: Request, model: Model, report: dict[str, Any]) -> None:
    _show_layers(request.output, model, report)
    line = request.output.line
    line(f"{report['parameters']:,} weights, {report['trained_parameters']:,} of them trained.")
    line(
        "; ".join(
            f"{key}: {', '.join(report[key])}"
            for key in ("inputs", "labels", "outputs")
            if report[key]
        )
    )
    if model.mode is Mode.TRAIN:
        line(f"batch_size={report['batch_size']} optimizer: {_keys_text(report['optimizer'])}")


def _show_layers(output: Output, model: Model, report: dict[str, Any]) -> None:
    """A terminal has no column of inputs: it names them only if they are not the layer above."""
    rows, above = [], ""
    for node, layer in zip(model.graph.nodes.values(), report["layers"], strict=True):
        shapes = ", ".join(map(str, dict.fromkeys(node.output_shapes)))
        weights = f"{layer['parameters']:,}" if node.weights else ""
        row, keys = [node.name, node.layer.type, shapes, weights], _notable_keys(node)
        if output.is_plain:
            row.append(", ".join(layer["inputs"]))
        elif layer["inputs"] not in ([], [above]):
            keys = {"input_layers": tuple(layer["inputs"])} | keys
        rows.append([*row, _keys_text(keys)])
        above = node.name
    reads = ["Reads"] if output.is_plain else []
    output.table(["Layer", "Type", "Output", ">Weights", *reads, "Keys in force"], rows)


def _notable_keys(node: LayerNode) -> dict[str, Any]:
    """The layer's keys. The many that concern its weights are listed only if they were set."""
    values = node.layer.values() | node.settled
    if values.get("weight_regularizer") != "l2norm":
        values.pop("weight_regularizer_constant", None)
    minor = ("_initializer", "_decay", "_regularizer", "disable_bias", "_dimension")
    notable = {
        key: value
        for key, value in values.items()
        if value is not None and (key in node.section.entries or not key.endswith(minor))
    }
    if not node.keys.trainable:
        notable["trainable"] = False
    elif node.weights and node.keys.learning_rate_factor is not None:
        notable["learning_rate_factor"] = node.keys.learning_rate_factor
    return notable


def _keys_text(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={value_text(value)}" for key, value in values.items())
