"""Attention layers."""

import numpy as np
import pytest

from nntcli.errors import InputError
from nntcli.graph.lowering import Mode
from nntcli.layers.rotary import RotatingLayer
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
    ("keys", "cause"),
    [
        ({"input_layers": "in,in"}, "takes 1, 3 or 4"),
        ({"num_key_value_heads": 3}, "does not divide 'num_heads'"),
        ({"rotary_base": 10, "projected_key_dim": 3}, "a head's key is 3 wide"),
        ({"rotary_scaling": "linear"}, "needs 'rotary_base'"),
        ({"rotary_base": 10, "rotary_factor": 2}, "'rotary_factor' has no effect"),
        ({"rotary_base": 10, **LLAMA3, "rotary_low_frequency_factor": 4}, "must be below"),
    ],
)
def test_keys_that_do_not_fit_together_are_refused(keys, cause):
    with pytest.raises(InputError, match=cause):
        build(model_text([source("5:8"), {"type": "multi_head_attention", "num_heads": 4, **keys}]))


def test_a_sequence_longer_than_its_learned_positions_is_refused():
    with pytest.raises(InputError, match="has 5 positions, and 'max_timestep' is 4"):
        build(model_text([source("5:8"), {"type": "positional_embedding", "max_timestep": 4}]))


@pytest.mark.slow
@pytest.mark.parametrize(("base", "width"), [(1e4, 64), (1e5, 64), (5e5, 128), (1e6, 80)])
@pytest.mark.parametrize("scaling", ["none", "linear", "llama3"])
def test_rotary_frequencies_are_those_of_transformers(base, width, scaling):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    theirs = {"rope_type": scaling.replace("none", "default"), "rope_theta": base}
    factor = 1.0
    if scaling != "none":
        factor = theirs["factor"] = 6.0
    if scaling == "llama3":
        theirs |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
        theirs["original_max_position_embeddings"] = 8192
    config = llama.LlamaConfig(
        head_dim=width, max_position_embeddings=2**17, rope_parameters=theirs
    )
    expected = llama.LlamaRotaryEmbedding(config).inv_freq.numpy()
    layer = RotatingLayer(rotary_base=base, rotary_scaling=scaling, rotary_factor=factor)
    got = np.float32(layer.frequencies(width))
    np.testing.assert_array_max_ulp(got, expected, 2)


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
