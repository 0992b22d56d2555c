"""Assigns a table's columns to a model's inputs and outputs, and checks that their sizes fit."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from nntcli.config.values import Shape
from nntcli.data.checks import FLATTEN_HINT, check_class_names, fit_label, fits
from nntcli.data.ports import Port, Ports
from nntcli.data.preparation import Feature
from nntcli.data.stored import StoredArray
from nntcli.errors import InputError
from nntcli.wording import listed


def row_port(port: Port, window: int) -> Port:
    """Returns the part of a port that one row fills, when a sample is a window of rows."""
    if window == 1:
        return port
    width = max(port.shape.size // window, 1)
    limits = None if port.limits is None else np.fmin.reduce(port.limits.reshape(-1, width))
    return port._replace(shape=Shape(1, 1, width), limits=limits)


def assign_inputs(
    features: Sequence[Feature], ports: Sequence[Port], window: int, path: Path
) -> list[list[Feature]]:
    """Gives each input the next columns until it is full. The last input gets the rest."""
    remaining, groups = list(reversed(features)), []
    for port in ports:
        limits = row_port(port, window).limits if port.shape.size % window == 0 else None
        group, filled = [], 0
        while remaining and (filled * window < port.shape.size or port is ports[-1]):
            is_index = limits is not None and np.isfinite(limits[filled : filled + 1]).any()
            if remaining[-1].is_index and not is_index:
                cause = f"'{remaining[-1].name}' is in 'indices', but it would go to [{port.layer}]"
                hint = "Give it an `embedding` with `input_shape = 1:1:1`, after the other inputs."
                raise InputError(path, cause, hint)
            group.append(replace(remaining.pop(), is_index=bool(is_index)))
            filled += group[-1].width
        check_input(group, port, window, path)
        groups.append(group)
    return groups


def check_input(features: Sequence[Feature], port: Port, window: int, path: Path) -> None:
    width = sum(feature.width for feature in features)
    if not width:
        raise InputError(path, f"no column is left for [{port.layer}]")
    if window * width == port.shape.size and (window == 1 or fits((window, width), port.shape)):
        return
    widest = sorted(features, key=lambda feature: -feature.width)
    shown = listed(map(_with_width, widest), 12)
    cause = f"its columns ({shown}) give {width} value(s), but [{port.layer}] takes {port.shape}"
    hint = (
        f"Write `input_shape = 1:{window}:{width}`, or choose columns with 'columns' or 'ignore'."
    )
    raise InputError(path, cause, hint)


def _with_width(feature: Feature) -> str:
    name = f"{feature.name} ({feature.part})" if feature.part else feature.name
    return f"{name} as {feature.width} categories" if feature.width > 1 else name


def assign_labels(labels: list[Feature], ports: Sequence[Port], path: str) -> list[list[Feature]]:
    """Divides the label columns among the outputs.

    An output takes a column for each of its values, or a column of classes for each softmax. If the
    number of columns fits neither way, every output gets all of them.
    """
    counts = [port.shape.size for port in ports]
    by_class = [
        port.shape.size // (port.shape.width if port.takes_classes else 1) for port in ports
    ]
    groups = [labels] * len(ports)
    for each in (by_class, counts):
        if sum(each) == len(labels):
            groups = [labels[start:end] for start, end in pairwise([0, *accumulate(each)])]
    for group, port, *allowed in zip(groups, ports, counts, by_class, strict=True):
        for label in group:
            if label.categories and len(group) > 1:
                cause = f"'{label.name}' holds text, but a label of several columns needs numbers"
                raise InputError(path, cause)
            if label.categories:
                check_class_names(label.categories, port, f"{path}, column '{label.name}'")
        if len(group) not in allowed:
            shown = listed((label.name for label in group), 12)
            cause = f"the label is {shown}, but [{port.layer}] outputs {port.shape}"
            hint = f"Give it `unit = {len(group)}`, or a softmax for classes; or change 'label'."
            if port.shape.size > port.shape.width:
                hint = FLATTEN_HINT
            raise InputError(path, cause, port.unread_hint or hint)
    return groups


def check_steps(labels: list[Feature], steps: int, ports: Sequence[Port], path: str) -> None:
    """Refuses an output that does not divide into a row for each step of a forecast."""
    for port in ports:
        is_flat = port.shape.size == port.shape.width and not port.takes_classes
        if port.shape.size % steps or not (is_flat or port.shape[:2] == (1, steps)):
            cause = f"the forecast has {steps} steps, but [{port.layer}] outputs {port.shape}"
            width = len(labels[0].categories) or len(labels)
            raise InputError(path, cause, f"Make it output 1:{steps}:{width}.")


def fit_reconstruction(inputs: Sequence[StoredArray], ports: Ports) -> StoredArray:
    """Returns the label of an autoencoder, which is its input."""
    if len(inputs) > 1 or len(ports.labels) > 1:
        raise InputError(inputs[0].name, "'reconstruct' needs a model of one input and one output")
    wanted, output = ports.inputs[0].shape, ports.labels[0]
    if not fits(inputs[0].shape, output.shape):
        cause = f"[{output.layer}] outputs {output.shape}, but must reconstruct the input {wanted}"
        raise InputError(inputs[0].name, cause, f"Give it `unit = {wanted.size}`.")
    return fit_label(inputs[0], output)
