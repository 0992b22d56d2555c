"""How a task finds its share of an op."""

from nntcli.kernels.access import as_words
from nntcli.kernels.language import Floats, Int32s, Ints, helper
from nntcli.ops.axes import Walk


@helper
def share(task: int, size: int, total: int) -> tuple[int, int]:
    """Start and end of piece number `task`, when `total` is cut into pieces of `size`."""
    start = task * size
    return start, min(start + size, total)


@helper
def pieces(total: int, size: int) -> int:
    """How many pieces of `size` cover `total`."""
    return (total + size - 1) // size


@helper
def sequence_rows(starts: Int32s, sequence: int, length: int) -> tuple[int, int]:
    """Start and end of a sequence's rows. Without `starts`, each sequence has `length` rows."""
    if starts:
        return starts[sequence], starts[sequence + 1]
    return sequence * length, (sequence + 1) * length


@helper
def offset_of(walk: Ints | Walk, index: int) -> int:
    """The offset of element number `index` of a `Walk`."""
    offset = 0
    last = walk[0] - 1
    for axis in range(last):
        size, stride = walk[1 + 2 * axis], walk[2 + 2 * axis]
        offset += index % size * stride
        index //= size
    return offset + index * walk[2 + 2 * last]


@helper
def list_offsets(offsets: Ints, walk: Ints | Walk, start: int, count: int) -> None:
    """Fills offsets[count] with the offsets of a `Walk`'s elements, from element `start` on."""
    size, stride = walk[1], walk[2]
    done, into_run = 0, start % max(size, 1)
    while done < count:
        first = offset_of(walk, start + done)
        run = min(size - into_run, count - done)
        for i in range(run):
            offsets[done + i] = first + i * stride
        done, into_run = done + run, 0


@helper
def list_multiples(room: Floats, count: int, stride: int) -> Ints:
    """Lists 0, stride, 2 * stride and so on in `room`, where each takes two floats."""
    offsets = as_words(room)
    for i in range(count):
        offsets[i] = i * stride
    return offsets
