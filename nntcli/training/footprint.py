"""What a run will keep resident, worked out from its plans."""

from typing import NamedTuple

from nntcli.graph.lowering import Mode
from nntcli.memory.plan import MemoryPlan
from nntcli.memory.pool import aligned
from nntcli.ops.tensor import Role
from nntcli.training.model import Model

RUNTIME_BYTES = 36 * 2**20
"""Python, NumPy, nntcli and its kernels, as measured with CPython 3.11 on x86-64."""


class Footprint(NamedTuple):
    runtime: int
    weights: int
    optimizer_state: int
    arena: int


def plans_of(model: Model) -> list[MemoryPlan]:
    """The plan of a full batch in the model's own mode, then that of validation if it has any."""
    validates = model.mode is Mode.TRAIN and model.spec.data.keys() - {"train_set"}
    modes = [model.mode, Mode.EVALUATE] if validates else [model.mode]
    return [model.plan(mode, model.spec.model.batch_size) for mode in modes]


def predict_footprint(model: Model) -> Footprint:
    def lasting(role: Role) -> int:
        return sum(aligned(tensor.bytes) for tensor in model.lasting_tensors if tensor.role is role)

    arena = max(plan.arena_bytes for plan in plans_of(model))
    return Footprint(RUNTIME_BYTES, lasting(Role.WEIGHT), lasting(Role.OPTIMIZER_STATE), arena)
