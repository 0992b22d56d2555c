"""Generating with caches, against the same model on whole sequences."""

from itertools import pairwise

import numpy as np
import pytest

from nntcli.graph.lowering import Mode
from nntcli.training.generator import Generator, runs_for
from nntcli.training.incremental import Incremental
from nntcli.training.instance import Instance
from nntcli.training.jobs import Job
from nntcli.training.sampling import Sampling
from nntcli.training.start import initialize_fresh
from nntcli.weights.values import ArrayValues
from tests.harness import build, dense, model_text, source
from tests.marks import slow

LENGTH, VOCABULARY = 90, 50
EMBEDDING = {"name": "e", "type": "embedding", "in_dim": VOCABULARY, "out_dim": 32}
ATTENTION = {"type": "multi_head_attention", "num_heads": 4, "causal_mask": True}
ROTARY = ATTENTION | {"num_key_value_heads": 2, "rotary_base": 100, "query_key_norm": True}
ADAPTER = {"lora_rank": 3, "lora_alpha": 5}
MIXERS = {
    "rotary": [ROTARY, ROTARY],
    "learned": [{"type": "positional_embedding", "max_timestep": LENGTH}, ATTENTION, ATTENTION],
    "adapted": [ROTARY | ADAPTER, dense("up", 200, **ADAPTER), dense("down", 32, **ADAPTER)],
    "recurrent": [{"type": "gru", "unit": 32, "return_sequences": True}],
    "none": [],
}


def model_of(mixer, types="FP32-FP32"):
    layers = [source(LENGTH), EMBEDDING, *MIXERS[mixer], dense("head", VOCABULARY)]
    layers[1:] = [layer | {"weight_initializer": "he_normal"} for layer in layers[1:]]
    return build(model_text(layers), f"model.model_tensor_type={types}", mode=Mode.INFER)


def initialize(instance):
    initialize_fresh(instance, None, 0, print)
    for weight in instance.model.graph.weights:
        if weight.name.endswith("loraA"):  # it starts at zero
            values = np.random.default_rng(0).normal(0, 0.1, weight.view.shape)
            instance.values_of(weight.view).copy_from(ArrayValues(np.float32(values)))


def uncached_scores(model, engine, tokens):
    job = Job(model, Mode.INFER, len(tokens))
    instance = Instance(engine, [job])
    initialize(instance)
    step = instance.bind(job)
    step.inputs[0][:, 0, 0] = tokens
    step.run()
    return step.outputs[0][:, 0].astype(np.float64)


@pytest.mark.parametrize(
    ("mixer", "types", "tolerance"),
    [
        ("rotary", "FP32-FP32", 1e-5),
        ("learned", "FP32-FP32", 1e-5),
        ("adapted", "FP32-FP32", 1e-5),
        # A difference in the last bit may round an activation the other way, by 2^-8 or 2^-11.
        slow("rotary", "QINT8-FP32", 2**-8),
        slow("rotary", "Q4_0-FP32", 2**-8),
        slow("rotary", "FP16-FP16", 2**-10),
        # Few queries attend in float32, and many round their factors to bfloat16.
        slow("rotary", "BF16-BF16", 2**-6),
        # Each path then rounds to int8 in its own way, and is 2% from float32.
        slow("adapted", "QINT8-BF16", 2**0.5 * 0.02),
    ],
)
def test_cached_scores_are_those_of_the_whole_sequence(engine, random, mixer, types, tolerance):
    model, tokens = model_of(mixer, types), random.integers(VOCABULARY, size=(2, LENGTH))
    expected = uncached_scores(model, engine, tokens)
    cuts = [0, 9, 10, 13, 88, 89, 90]
    run = Incremental(model, engine, LENGTH, set(np.diff(cuts).tolist()), [2])
    initialize(run)
    for start, end in pairwise(cuts):
        (scores,) = run.run(start, [tokens[:, None, None, start:end]])
        wanted = expected[:, start:end]
        assert np.linalg.norm(scores[:, 0] - wanted) <= tolerance * np.linalg.norm(wanted)


@pytest.mark.parametrize("mixer", MIXERS)
def test_each_token_is_the_likeliest_after_those_before_it(engine, random, mixer):
    model = model_of(mixer)
    generator = Generator(model, engine, LENGTH, [32, 4], [2])
    initialize(generator)
    for length in (75, 1, 2):  # each over the caches of the one before
        prompts = random.integers(VOCABULARY, size=(2, length))
        new = np.transpose(list(generator.generate(prompts, LENGTH - length, Sampling())))
        scores = uncached_scores(model, engine, np.hstack([prompts, new]))
        np.testing.assert_array_equal(new, scores[:, length - 1 : -1].argmax(axis=-1))


def test_a_prompt_stores_no_scores_and_skips_the_output_layer(engine):
    generator = Generator(model_of("rotary"), engine, LENGTH, runs_for(41), [1])
    token_ops, prompt_ops = (job.model.step(job.mode, 1).ops for job in generator.entry_points)
    assert "head" in {op.site.layer for op in token_ops} - {op.site.layer for op in prompt_ops}
    kernels = {op.kernel for op in prompt_ops}
    assert kernels & {"attend", "attend_to_cache", "softmax"} == {"attend"}


def test_a_long_prompt_is_read_in_equal_runs():
    assert [runs_for(length) for length in (1, 2, 513, 514, 1501)] == [[], [1], [512], [256], [500]]
