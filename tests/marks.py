"""Marks some of a test's cases as slow, so that the quick tests have only a sample of them."""

import pytest


def slow(*values):
    """One slow case for `parametrize`."""
    return pytest.param(*values, marks=pytest.mark.slow)


def sweep(cases, quick):
    """The first `quick` of the cases are quick, and the others slow. A tuple is several values."""
    cases = list(cases)
    others = [slow(*case) if isinstance(case, tuple) else slow(case) for case in cases[quick:]]
    return cases[:quick] + others
