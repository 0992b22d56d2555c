"""What the passes make of a transformer's block with LoRA."""

from collections import Counter

import pytest

from nntcli.graph.lowering import Mode
from nntcli.graph.passes import recomputing
from nntcli.graph.passes.views import share_results
from nntcli.kernels.packed.schedule import Quantize, quantized
from nntcli.ops.map import assign
from nntcli.ops.op import Phase
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role, new_tensor
from tests.harness import build, check_against_reference, dense, model_text, runner_for, source

LAYERS = [
    source("9:32"),
    dense("start", 32),
    {"name": "attention", "type": "multi_head_attention", "num_heads": 2, "disable_bias": True},
    {"name": "norm", "type": "rms_normalization"},
    dense("gate", 48, activation="swish"),
    dense("up", 48, "norm"),
    {"name": "gated", "type": "multiply", "input_layers": "gate,up"},
    dense("down", 32),
    dense("head", 3),
]


@pytest.fixture
def recomputing_everything(monkeypatch):
    monkeypatch.setattr(recomputing, "MIN_BYTES", 0)


def test_an_input_is_quantized_once_for_all_of_its_products():
    model = build(model_text(LAYERS, model={"model_tensor_type": "QINT8-FP32"}))
    ops = model.step(Mode.INFER, 2).ops
    counts = Counter(op.site.layer for op in ops if isinstance(op, Quantize))
    assert counts["attention"] == 2  # its input, and the joined heads
    assert counts["gate"] + counts["up"] == 1


def test_a_result_is_not_shared_once_its_input_has_changed():
    x = new_tensor("x", (4, 32), Role.ACTIVATION)
    first, second, third = (quantized(x, 32, None, name) for name in "abc")
    other_block, change = quantized(x, 16, None, "d"), assign(x, 1)
    step = share_results(Step([first, second, other_block, change, third], [], [], []))
    assert step.ops == [first, other_block, change, third]


def test_a_norm_and_a_gated_product_are_computed_again(recomputing_everything):
    step = build(model_text(LAYERS, model={"loss": "mse", "lora_rank": 4})).step(Mode.TRAIN, 2)
    again = Counter(op.site.layer for op in step.ops if op.site.phase is Phase.RECOMPUTE)
    assert again["norm"] == again["gated"] == 1


def test_recomputing_them_leaves_the_gradients_right(engine, recomputing_everything):
    check_against_reference(runner_for(engine, *LAYERS), directions=1)
