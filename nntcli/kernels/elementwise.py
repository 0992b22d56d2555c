"""Activations and sums, element by element. All views hold `count` floats."""

from nntcli.kernels.functions import sigmoid, tanh
from nntcli.kernels.language import Floats, helper, kernel
from nntcli.kernels.target import LANES
from nntcli.kernels.tasks import flat_share
from nntcli.kernels.vector import load, maximum, store, where
from nntcli.ops.elementwise import Activation

NONE, RELU, SIGMOID, TANH = map(int, Activation)


@helper
def activate_span(y: Floats, x: Floats, count: int, function: int) -> None:
    """Other kernels end with this, on results that are still in the cache."""
    if function == RELU:
        for i in range(0, count, LANES):
            store(y + i, maximum(0, load(x + i, count - i)), count - i)
    elif function != NONE:
        for i in range(0, count, LANES):
            value = load(x + i, count - i)
            store(y + i, sigmoid(value) if function == SIGMOID else tanh(value), count - i)


@kernel
def fill(task: int, out: Floats, count: int, value: float) -> None:
    start, end = flat_share(task, count)
    for i in range(start, end, LANES):
        store(out + i, value, end - i)


@kernel
def activate(task: int, y: Floats, x: Floats, count: int, function: int) -> None:
    """y = function(x)"""
    start, end = flat_share(task, count)
    activate_span(y + start, x + start, end - start, function)


@kernel
def activation_derivative(
    task: int, dx: Floats, dy: Floats, y: Floats, count: int, function: int
) -> None:
    """dx = dy * the slope of the function where its value is y"""
    start, end = flat_share(task, count)
    for i in range(start, end, LANES):
        value, incoming = load(y + i, end - i), load(dy + i, end - i)
        if function == RELU:
            outgoing = where(value > 0, incoming, 0)
        elif function == SIGMOID:
            outgoing = incoming * (value * (1 - value))
        else:
            outgoing = incoming * (1 - value * value)
        store(dx + i, outgoing, end - i)


@kernel
def add(
    task: int,
    out: Floats,
    a: Floats,
    b: Floats,
    count: int,
    b_factor: float,
    factor: float,
    activation: int,
) -> None:
    """out = activation((a + b_factor * b) * factor)"""
    start, end = flat_share(task, count)
    for i in range(start, end, LANES):
        store(out + i, (load(a + i, end - i) + b_factor * load(b + i, end - i)) * factor, end - i)
    activate_span(out + start, out + start, end - start, activation)
