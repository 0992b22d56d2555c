"""Attention layers."""

import numpy as np
import pytest

from nntcli.graph.lowering import Mode
from tests.harness import (
    build,
    check_against_reference,
    dense,
    model_text,
    runner_for,
    source,
)
from tests.marks import slow


@pytest.mark.parametrize(
    "layers",
    [
        [
            source("75:3"),
            dense("a", 5),
            {"type": "attention", "input_layers": "a,a", "causal_mask": True},
        ],
        [
            source("9:3"),
            dense("a", 6),
            source("80:2", "memory"),
            source("9:80", "mask"),
            {
                "type": "multi_head_attention",
                "input_layers": "a,memory,memory,mask",
                "num_heads": 2,
            },
        ],
    ],
)
def test_sequences_of_several_tiles(engine, layers):
    check_against_reference(runner_for(engine, *layers, batch=37))


LLAMA3 = {"rotary_scaling": "llama3", "rotary_factor": 8, "rotary_original_length": 16}
HEAD_KEYS = [
    {"num_key_value_heads": 2, "rotary_base": 100, "causal_mask": True, "disable_bias": True},
    {"num_key_value_heads": 1, "rotary_base": 20, "projected_key_dim": 40, **LLAMA3},
    {"rotary_base": 100, "rotary_scaling": "linear", "rotary_factor": 4, "score_scale": 0.1},
    {"query_key_norm": True, "epsilon": 0.1, "rotary_base": 100, "disable_output_bias": True},
    {"query_key_norm": True, "num_key_value_heads": 2, "lora_rank": 2},
]


@pytest.mark.parametrize("length", [5, 70])
@pytest.mark.parametrize("keys", HEAD_KEYS)
def test_self_attention_with_grouped_heads_norms_and_rotation(engine, keys, length):
    attend = {"type": "multi_head_attention", "num_heads": 4, **keys}
    check_against_reference(runner_for(engine, source(f"{length}:3"), dense("a", 16), attend))


@pytest.mark.parametrize(
    ("types", "tolerance"),
    [("fp32-fp32", 1e-5), slow("fp16-fp16", 1e-2)],
)
def test_attention_in_tiles_trains_like_that_with_stored_weights(
    engine, monkeypatch, types, tolerance
):
    attend = {"type": "multi_head_attention", "input_layers": "a,a,a", "num_heads": 2}
    layers = source("70:3"), dense("a", 6), attend | {"dropout_rate": 0.4}
    tiled = runner_for(engine, *layers, model_tensor_type=types)
    monkeypatch.setattr("nntcli.layers.attention.MIN_QUERIES", 71)
    stored = runner_for(engine, *layers, model_tensor_type=types)
    kernels = ({op.kernel for op in each.plans[Mode.TRAIN].step.ops} for each in (tiled, stored))
    assert ["attend" in each for each in kernels] == [True, False]
    assert tiled.step(poison=True)[0] == pytest.approx(stored.step()[0], rel=tolerance)
    for name, weight in stored.weights.items():
        np.testing.assert_allclose(tiled.weights[name], weight, atol=tolerance * abs(weight).max())


def test_attention_takes_memory_in_proportion_to_the_length():
    def arena(length):
        layers = [
            source(f"{length}:64"),
            {"type": "multi_head_attention", "input_layers": "in,in,in"},
        ]
        return build(model_text(layers, model={"loss": "mse"})).plan(Mode.TRAIN, 8).arena_bytes

    assert arena(8000) <= 8 * arena(1000)


def test_mol_attention_stops_at_each_samples_length(engine):
    inputs = [source(4, "q"), source("6:3", "v"), source(2, "s"), source(1, "n")]
    layer = {"type": "mol_attention", "unit": 5, "mol_k": 2, "input_layers": "q,v,s,n"}
    runner = runner_for(engine, *inputs, layer)
    runner.inputs[3][...] = np.reshape([6, 2, 4], (3, 1, 1, 1))
    check_against_reference(runner)
