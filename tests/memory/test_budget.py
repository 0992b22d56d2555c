"""Recomputing, swapping and splitting change no result, however far they are taken."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nntcli.errors import RunError
from nntcli.graph.lowering import Mode, can_split
from nntcli.graph.passes import recomputing
from nntcli.kernels.swap import schedule as transfers
from nntcli.memory.cover import Saving, cover
from nntcli.memory.pool import total_bytes
from nntcli.memory.swapping import look_ahead
from nntcli.memory.verifier import UnsafePlanError, verify, verify_swap_file
from nntcli.ops.op import Phase
from nntcli.ops.step import Step
from nntcli.ops.swap import SwapIn, SwapOut
from nntcli.ops.tensor import Role, new_tensor
from nntcli.training.planning import Planning, PlanOptions, usual_jobs
from nntcli.training.scoring import score
from tests.harness import (
    EXAMPLE,
    PLAIN_SGD,
    Runner,
    build,
    check_against_reference,
    dense,
    model_text,
    source,
    trainer_for,
)
from tests.layers.test_ensembles import TABLE_MODEL
from tests.marks import sweep
from tests.memory.runs import (
    AVERAGING,
    BATCH,
    SETS,
    VARIATIONS,
    assert_same_bits,
    predictions,
    trained,
    with_data,
    write_data,
)
from tests.random_graphs import random_model


def reads_from_files(session):
    return "swap_in" in session.executable.kernels


# Every tenth seed is in float16, whose kernels take long to compile.
@pytest.mark.parametrize("seed", sweep([*range(2001, 2040), 2000], quick=4))
def test_recomputing_and_swapping_change_no_bit(squeezed, engine, monkeypatch, seed):
    if seed % 4 < 2:  # a slow disk, so that whatever can be recomputed is
        monkeypatch.setattr(transfers, "WRITTEN_BYTES_PER_SECOND", 1e3)
    variation = VARIATIONS[2 if seed % 10 == 0 else seed % 3 % 2]
    if seed % 7 < 2:
        variation = [*variation, AVERAGING]
    model = with_data(random_model(seed, dropout_rate=0.3), *variation)
    write_data(model, engine)
    expected = trained(squeezed(model, SETS))
    for share in (0.8, 0.5, 0):
        session = squeezed(model, SETS, share)
        assert_same_bits(expected, trained(session))
    assert reads_from_files(session)


def test_an_ensemble_can_be_swapped_sliced_and_split(squeezed, engine):
    model = with_data(model_text(TABLE_MODEL, model={"loss": "cross"}), AVERAGING)
    write_data(model, engine)
    expected = trained(squeezed(model, SETS))
    assert_same_bits(expected, trained(squeezed(model, SETS, 0, slice_values=2000)))
    scores, weights = trained(squeezed(model, SETS, 0, piece=4))
    np.testing.assert_allclose(scores, expected[0], rtol=1e-5)
    for name, values in weights.items():
        np.testing.assert_allclose(values, expected[1][name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("seed", sweep(range(3000, 3030), quick=1))
def test_a_split_batch_changes_only_the_rounding(squeezed, engine, seed):
    text = random_model(seed, dropout_rate=0.3, optimizer={"type": "sgd", "learning_rate": 0.01})
    graph = build(text).graph
    norms = [n.name for n in graph.nodes.values() if n.layer.type == "batch_normalization"]
    assert can_split(graph, Mode.TRAIN) != any(graph.nodes[n].keys.trainable for n in norms)
    model = with_data(text, *(f"{name}.trainable=false" for name in norms))
    write_data(model, engine)
    losses, arrays = trained(squeezed(model, SETS))
    for piece, share in ((4, 1), (1, 0)):
        other_losses, others = trained(squeezed(model, SETS, share, piece))
        np.testing.assert_allclose(other_losses, losses, rtol=1e-5)
        for name, array in arrays.items():
            np.testing.assert_allclose(others[name], array, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize(
    "layers",
    [
        [{"type": "preprocess_flip"}, {"type": "preprocess_translate", "random_translate": 0.4}],
        [{"type": "lstm", "unit": 4, "bidirectional": True, "dropout_rate": 0.5}],
        [{"type": "dropout", "dropout_rate": 0.5, "distribute": True}],
        [{"type": "multi_head_attention", "input_layers": "x,x,x", "dropout_rate": 0.5}],
        [
            {"name": "rows", "type": "reshape", "target_shape": "10:2"},
            {"type": "multi_head_attention", "input_layers": "rows,rows,rows", "dropout_rate": 0.5},
        ],
        [
            {"name": "flat", "type": "flatten"},
            {
                "type": "zoneout_lstmcell",
                "input_layers": "flat,flat,flat",
                "unit": 20,
                "cell_state_zoneout_rate": 0.5,
            },
        ],
    ],
    ids=lambda layers: layers[-1]["type"],
)
def test_each_sample_draws_the_same_numbers_in_a_split_batch(squeezed, engine, layers):
    first = {"name": "x", "type": "input", "input_shape": "1:4:5"}
    last = {"type": "fully_connected", "unit": 2}
    model = with_data(model_text([first, *layers, last], model={"loss": "mse"}))
    write_data(model, engine)
    whole, split = (trained(squeezed(model, SETS, 1, piece))[0] for piece in (BATCH, 4))
    np.testing.assert_allclose(split, whole, rtol=1e-5)


def test_a_sum_that_is_kept_beside_its_fused_loss_is_not_overwritten():
    layer = {"type": "fully_connected", "unit": 4096, "lora_rank": 4, "input_shape": 64}
    text = model_text([layer], model={"loss": "mse", "batch_size": 512, "memory_budget": "55MiB"})
    planning = Planning(usual_jobs(build(text), 512))
    smallest = planning.plan_with(PlanOptions(512, 0)).run.arena_bytes
    assert smallest <= planning.plain.run.arena_bytes
    assert planning.best_within(0).peak < planning.plain.summary.peak


@pytest.mark.parametrize("seed", sweep([*range(4001, 4020), 4000], quick=3))
def test_streamed_weights_give_the_same_predictions(squeezed, engine, seed):
    text, path = random_model(seed), Path(f"run.{['safetensors', 'bin'][seed % 4 // 2]}")
    write_data(model := with_data(text), engine)
    list(trainer_for(squeezed(model, SETS), save_path=path).epochs())
    types = f"model.model_tensor_type={'fp16-fp32' if seed % 10 == 0 else 'fp32-fp32'}"
    model, sets = with_data(text, types, mode=Mode.INFER), {"samples": Mode.INFER}
    expected = predictions(squeezed(model, sets, weights=path))
    streaming = squeezed(model, sets, 0, weights=path)
    assert not any(t.role == "weight" for t in streaming.manager.weight_pool.places)
    assert (predictions(streaming) == expected).all()
    split = predictions(squeezed(model, sets, 0.5, 4, path))
    np.testing.assert_allclose(split, expected, atol=1e-5 * abs(expected).max())


@pytest.mark.parametrize("variation", sweep(VARIATIONS, quick=2))
def test_a_run_resumes_under_another_budget(squeezed, engine, variation):
    text, path = random_model(2000, dropout_rate=0.3), Path("run.safetensors")
    write_data(model := with_data(text, *variation), engine)
    _, expected = trained(squeezed(model, SETS))
    trained(squeezed(with_data(text, *variation, "model.epochs=1"), SETS, 0.5))
    _, arrays = trained(squeezed(model, SETS, 0), resume_from=path)
    assert all(arrays[name].tobytes() == array.tobytes() for name, array in expected.items())


def test_a_weight_file_that_shrinks_while_it_streams_is_an_error(squeezed, engine):
    write_data(model := with_data(random_model(2000)), engine)
    trained(squeezed(model, SETS))
    model = with_data(random_model(2000), mode=Mode.EVALUATE)
    session = squeezed(model, {"set": Mode.EVALUATE}, 0, weights=Path("run.safetensors"))
    Path("run.safetensors").write_bytes(b"")
    with pytest.raises(RunError, match="the weights cannot be read"):
        score(session, "set")


@pytest.mark.parametrize("seed", sweep(range(5000, 5040), quick=6))
def test_formulas_recomputed_by_default_match_the_reference(engine, monkeypatch, seed):
    monkeypatch.setattr(recomputing, "MIN_BYTES", 0)
    check_against_reference(Runner(build(random_model(seed, optimizer=PLAIN_SGD)), engine, 5), 1)


def test_batch_norm_is_recomputed_by_default(monkeypatch):
    block = [
        {"type": "conv2d", "filters": 32, "kernel_size": 3, "padding": 1},
        {"type": "batch_normalization", "activation": "relu"},
    ]
    text = model_text(
        [{"type": "input", "input_shape": "3:32:32"}, *block * 8], model={"loss": "mse"}
    )
    lean = build(text, threads=1).plan(Mode.TRAIN, 32)
    monkeypatch.setattr(recomputing, "MIN_BYTES", 2**40)
    assert lean.arena_bytes < 0.7 * build(text, threads=1).plan(Mode.TRAIN, 32).arena_bytes
    assert not any(op.flops for op in lean.step.ops if op.site.phase is Phase.RECOMPUTE)


def test_less_room_never_takes_less_time_or_more_memory():
    model = build(EXAMPLE, "model.batch_size=256")
    planning = Planning(usual_jobs(model, 256))
    most, least = planning.plain.summary.peak, planning.smallest_budget
    budgets = np.linspace(most, least, 5, dtype=int)
    summaries = [planning.best_within(budget) for budget in budgets]
    assert all(summary.peak <= budget for summary, budget in zip(summaries, budgets, strict=True))
    assert summaries[0].options is None
    assert 1 < summaries[1].slowdown <= summaries[2].slowdown < summaries[4].slowdown


def test_cover_takes_the_cheapest_and_nothing_needless():
    savings = [
        Saving("dear", 10, [slice(0, 4)], 9.0),
        Saving("left", 10, [slice(0, 2)], 1.0),
        Saving("right", 10, [slice(2, 4)], 2.0),
        Saving("small", 3, [slice(0, 4)], 0.1),
        Saving("beside", 10, [slice(4, 5)], 0.1),
    ]
    assert cover(np.array([10, 5, 10, 10, 0]), savings) == ["left", "right"]


def test_the_verifier_finds_a_missing_write_to_the_file(tiny_tensors_count):
    plan = Planning(usual_jobs(build(EXAMPLE), 4)).plan_with(PlanOptions(4, 0)).run.plans[0]
    writes = [op for op in plan.step.ops if isinstance(op, SwapOut)]
    for write in writes:
        step = replace(plan.step, ops=[op for op in plan.step.ops if op is not write])
        with pytest.raises(UnsafePlanError, match="the file"):
            verify(step, plan.offsets, plan.arena_bytes, plan.workspace.tensor)
    assert len(writes) > 20


@pytest.mark.parametrize(
    ("distance", "expected"),
    [(0, [None, None, None]), (1, ["b", None, "a"]), (2, [None, "a", "b"]), (9, [None, "a", "b"])],
)
def test_a_read_asks_ahead_except_for_what_is_written_meanwhile(distance, expected):
    a, b, c, copy = (new_tensor(name, (4,), Role.SWAPPED) for name in ("a", "b", "c", "copy"))
    ops = [SwapIn(copy, a), SwapIn(copy, b), SwapOut(c, copy), SwapIn(copy, c)]
    reads = [op for op in look_ahead(Step(ops, [], [], []), distance).ops if isinstance(op, SwapIn)]
    assert [read.upcoming and read.upcoming.tensor.name for read in reads] == expected


def test_places_in_the_swap_file_are_used_again():
    softmaxes = [{"type": "activation", "activation": "softmax"}] * 6
    model = build(model_text([source(8), dense("x", 4096), *softmaxes], model={"loss": "mse"}))
    plan = Planning(usual_jobs(model, 64)).plan_with(PlanOptions(8, 0)).run.plans[0]
    assert 0 < plan.file_bytes < total_bytes(plan.file_offsets) / 4


def test_the_verifier_finds_an_overlap_in_the_swap_file():
    plan = Planning(usual_jobs(build(EXAMPLE), 32)).plan_with(PlanOptions(32, 0)).run.plans[0]
    with pytest.raises(UnsafePlanError, match="overlaps"):
        verify_swap_file(plan.step, dict.fromkeys(plan.file_offsets, 0))


def test_a_split_batch_holds_one_piece_of_its_inputs(squeezed, engine):
    model = with_data(model_text([source(50), dense("y", 3)], model={"loss": "mse"}))
    write_data(model, engine)
    passes = squeezed(model, SETS, 1, piece=4).passes
    training, scoring = (passes[name].by_size[BATCH] for name in SETS)
    assert [len(array) for array in training.inputs + training.labels] == [4, 4]
    assert [len(array) for array in scoring.inputs + scoring.labels] == [4, BATCH]
