from dataclasses import replace
from itertools import combinations

import pytest

from nntcli.graph.lowering import Mode
from nntcli.memory.planner import lower_bound
from nntcli.memory.verifier import UnsafePlanError, verify
from nntcli.ops.op import Phase
from tests.harness import EXAMPLE, build
from tests.random_graphs import random_model


def coexisting(plan):
    return [
        (a, b) for a, b in combinations(plan.blocks, 2) if a.first <= b.last and b.first <= a.last
    ]


@pytest.mark.parametrize("seed", range(20))
def test_blocks_that_coexist_do_not_overlap(seed):
    plan = build(random_model(seed)).plan(Mode.TRAIN, 5)
    for a, b in coexisting(plan):
        assert (
            plan.blocks[a] + a.bytes <= plan.blocks[b] or plan.blocks[b] + b.bytes <= plan.blocks[a]
        )


def test_reuse_and_inference_shrink_the_arena():
    model, plain = (build(EXAMPLE, f"model.memory_optimization={on}", threads=1) for on in (1, 0))
    train = model.plan(Mode.TRAIN, 32)
    infer = model.plan(Mode.INFER, 32)
    apart = plain.plan(Mode.TRAIN, 32)
    assert train.arena_bytes <= 1.02 * lower_bound(list(train.blocks))
    assert infer.arena_bytes < train.arena_bytes / 2 < apart.arena_bytes / 4
    assert any(len(block.tensors) > 1 for block in train.blocks)
    assert len(set(apart.offsets.values())) == len(apart.offsets)


def test_the_verifier_finds_every_overlap():
    plan = build(EXAMPLE).plan(Mode.TRAIN, 2)
    workspace = plan.workspace.tensor
    pairs = [
        pair for pair in coexisting(plan) if workspace not in (pair[0].tensors + pair[1].tensors)
    ]
    for a, b in pairs[::7]:
        # Out of line by a little, so that no op could count it as working in place.
        offsets = (
            plan.offsets | dict.fromkeys(a.tensors, 2**30) | dict.fromkeys(b.tensors, 2**30 + 1)
        )
        with pytest.raises(UnsafePlanError, match="overlaps"):
            verify(plan.step, offsets, 2**31, workspace)
    assert len(pairs) > 100


def test_the_verifier_finds_a_read_after_the_update():
    plan = build(EXAMPLE, "model.memory_optimization=false").plan(Mode.TRAIN, 2)
    derivative = [op for op in plan.step.ops if op.site == ("classes", Phase.CALC_DERIVATIVE)]
    step = replace(plan.step, ops=plan.step.ops + derivative)
    with pytest.raises(UnsafePlanError, match="classes:weight after its update"):
        verify(step, plan.offsets, plan.arena_bytes, plan.workspace.tensor)


def test_the_verifier_finds_a_tensor_outside_the_arena_or_never_written():
    plan = build(EXAMPLE).plan(Mode.INFER, 2)
    with pytest.raises(UnsafePlanError, match="outside the arena"):
        verify(plan.step, plan.offsets, plan.arena_bytes // 2, plan.workspace.tensor)
    with pytest.raises(UnsafePlanError, match="nothing has written it"):
        step = replace(plan.step, ops=plan.step.ops[1:])
        verify(step, plan.offsets, plan.arena_bytes, plan.workspace.tensor)
