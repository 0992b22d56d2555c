from contextlib import ExitStack

import pytest

from nntcli.api.weights import saved_weights
from nntcli.data.arrays.source import open_dataset
from nntcli.graph.lowering import Mode
from nntcli.memory import budget, swapping
from nntcli.memory.pool import total_bytes
from nntcli.training.planning import Planning, PlanOptions
from nntcli.training.session import Session
from tests.memory.runs import BATCH


@pytest.fixture
def tiny_tensors_count(monkeypatch):
    monkeypatch.setattr(budget, "MIN_BYTES", 0)
    monkeypatch.setattr(swapping, "STAGED_VALUES", 8)


@pytest.fixture
def squeezed(folder, engine, monkeypatch, tiny_tensors_count):
    """Makes sessions that aim at a share of the plain plan's memory; at all of it, with none."""

    def make(model, sets, share=None, piece=BATCH, weights=None, slice_values=0):
        def decide(planning, use):
            run = planning.plain.run
            room = (share or 0) * (total_bytes(run.lasting) + run.arena_bytes - scratch(run))
            options = PlanOptions(piece, int(room + scratch(run)) if share else 0, slice_values)
            return use((planning.plain if share is None else planning.plan_with(options)).summary)

        monkeypatch.setattr(Planning, "decide", decide)
        spec = model.spec.data["train_set"]
        data = {
            name: (mode, open_dataset(spec, model.ports, files, mode is not Mode.INFER))
            for name, mode in sets.items()
        }
        return Session(model, engine, data, weights and saved_weights(model, weights, print))

    with ExitStack() as files:
        yield make


def scratch(run):
    return run.plans[0].workspace.tensor.bytes
