"""Marks some of a test's cases as slow, so that the quick tests have only a sample of them."""

import pytest

SLOW_SEEDS_IN_CI = 8  # of one sweep


def slow(*values, marks=()):
    """One slow case for `parametrize`."""
    return pytest.param(*values, marks=[pytest.mark.slow, *marks])


def sweep(cases, quick):
    """The first `quick` of the cases are quick, and the others slow. A tuple is several values."""
    cases, others = list(cases), []
    for number, case in enumerate(cases[quick:]):
        values = case if isinstance(case, tuple) else (case,)
        is_spare_seed = isinstance(case, int) and number >= SLOW_SEEDS_IN_CI
        others.append(slow(*values, marks=[pytest.mark.exhaustive] if is_spare_seed else []))
    return cases[:quick] + others
