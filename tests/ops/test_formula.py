import pytest

from nntcli.ops.formula import Operation, derivatives, value


def test_an_operation_without_a_chain_rule_cannot_be_differentiated():
    with pytest.raises(NotImplementedError, match="GELU_DERIVATIVE has no derivative"):
        derivatives([(Operation.GELU_DERIVATIVE.of(1, 2), value(1))])
