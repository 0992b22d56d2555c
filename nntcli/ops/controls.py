"""Small tensors through which Python and a step exchange values. Every run has all of them."""

from nntcli.ops.dtypes import INT64
from nntcli.ops.tensor import Role, new_tensor

CLOCK = new_tensor("clock", (2,), Role.CONTROL, dtype=INT64)
"""The seed and the iteration, which random numbers depend on. A training step counts itself."""
ITERATION = 1  # its index in the clock

LEARNING_RATE = new_tensor("learning_rate", (1,), Role.CONTROL)
"""The rate that the last training step used, for reports."""

STEP_OUTCOME = new_tensor("step_outcome", (1,), Role.CONTROL, dtype=INT64)
"""The last training step's `StepOutcome`."""

LOSS = new_tensor("loss", (1,), Role.CONTROL)
"""Each term of the loss is added to it."""

LOSS_SCALE = new_tensor("loss_scale", (1,), Role.CONTROL)
"""What derivatives are multiplied by, so that float16 can hold them."""

STEPS_AT_SCALE = new_tensor("steps_at_scale", (1,), Role.CONTROL, dtype=INT64)
"""The training steps since the loss scale last changed."""

GRADIENT_NORM = new_tensor("gradient_norm", (1,), Role.CONTROL)
"""The norm of the scaled gradients. If it is not finite, the step has changed nothing."""

FIRST_POSITION = new_tensor("first_position", (1,), Role.CONTROL)
"""Where in their sequence the inputs of an incremental step start."""

BAD_INDEX = new_tensor("bad_index", (2,), Role.CONTROL, dtype=INT64)
"""Set if an index was out of range: to its limit, and to its sample's number in the batch."""

BAD_TRANSFER = new_tensor("bad_transfer", (1,), Role.CONTROL, dtype=INT64)
"""Set to the file's descriptor if a tensor could not be swapped."""

CONTROLS = (
    CLOCK,
    LEARNING_RATE,
    STEP_OUTCOME,
    LOSS,
    LOSS_SCALE,
    STEPS_AT_SCALE,
    GRADIENT_NORM,
    FIRST_POSITION,
    BAD_INDEX,
    BAD_TRANSFER,
)
