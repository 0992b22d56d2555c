"""The last stage of every `Product`'s kernel: the epilogue, or the update of a weight."""

from nntcli.kernels.language import Floats, Ints, helper
from nntcli.kernels.map.kernel import Tile, corner_of, evaluate
from nntcli.kernels.map.routine import Routine
from nntcli.kernels.update.kernel import State, update_span


@helper
def finish(
    results: Floats,
    tile: Tile,
    routine: Routine,
    operands: Ints,
    slots: Floats,
    slot_floats: int,
    is_first: bool,
    state: State,
) -> None:
    """results[tile.height, tile.pitch] go through the epilogue, or update the state's weight.

    `is_first` asks the epilogue to fill its slots with constants, which later tiles reuse.
    """
    if state.weight:
        corner = corner_of(operands, tile)
        for row in range(tile.height):
            update_span(results + row * tile.pitch, tile.width, corner + tile.rows[row], state, 1.0)
    else:
        evaluate(routine, operands, tile, results, slots, slot_floats, is_first)
