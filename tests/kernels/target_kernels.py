"""Kernels for test_targets.py. Only the compiler imports this."""

from nntcli.kernels.embedded.cpu import has_features
from nntcli.kernels.language import Floats, Ints, kernel, subroutine


@kernel
def check(found: Ints, getauxval: int, features: Ints, count: int) -> None:
    found[0] = int(has_features(getauxval, features, count))


@kernel
def clear(values: Floats, count: int) -> None:
    fill_with_zeros(values, count)


@subroutine
def fill_with_zeros(values: Floats, count: int) -> None:
    for index in range(count):
        values[index] = 0
