"""Moves an instance's tensors to and from a weight file, a buffer at a time.

A tensor in the swap file that has another order than the file's passes through the arena whole.
"""

from nntcli.executable.format import FILE_SPAN
from nntcli.executable.image import BUFFER_BYTES, Area, Key, SavedTensor, Span, State
from nntcli.executable.status import Status
from nntcli.kernels.access import address_of, words_at
from nntcli.kernels.embedded.files import buffer_of, checksum_of, read_at, write_at, write_failure
from nntcli.kernels.embedded.json_text import ZERO
from nntcli.kernels.embedded.records import (
    address_at,
    image_of,
    libc_of,
    note_at,
    tensor_at,
    words_in,
)
from nntcli.kernels.language import Ints, helper, subroutine
from nntcli.kernels.libc import byte_at, c_structure, int32s_at, memcpy, set_byte
from nntcli.ops.controls import ITERATION


@helper
def load_tensors(net: Ints, with_state: bool) -> int:
    image = image_of(net)
    tensors, positions = image.weight_file.tensors, words_in(net, image.layout.positions)
    for number in range(tensors.length):
        tensor = tensor_at(tensors.address, number)
        if tensor.is_optimizer_state and not with_state:
            continue
        status = load_tensor(net, tensor, positions[number])
        if status:
            return status
    return Status.OK.value


@helper
def load_tensor(net: Ints, tensor: SavedTensor, position: int) -> int:
    """One that the steps read from the weight file is only checked."""
    libc, buffer, window = libc_of(net), buffer_of(net), window_for(net, tensor)
    for start in range(0, tensor.size, BUFFER_BYTES):
        size = min(BUFFER_BYTES, tensor.size - start)
        if not read_at(libc, net[State.WEIGHT_FILE.value], buffer, size, position + start):
            return Status.CANNOT_READ.value
        if not is_finite(buffer, size, tensor.exponents):
            return Status.DAMAGED_FILE.value
        if window:
            copy_part(libc, tensor, window, buffer, start, size, loads=True)
        elif is_swapped(tensor) and not write_place(net, tensor, buffer, start, size):
            return Status.DISK_FULL.value
    if window and is_swapped(tensor) and not write_place(net, tensor, window, 0, tensor.size):
        return Status.DISK_FULL.value
    return Status.OK.value


@helper
def write_weight_file(net: Ints, file: int) -> int:
    libc, image = libc_of(net), image_of(net)
    own, controls = image.weight_file, image.controls
    if not write_at(libc, file, own.header.address, own.header.length, 0):
        return write_failure(libc)
    position = own.header.length
    for number in range(own.tensors.length):
        tensor = tensor_at(own.tensors.address, number)
        status = save_tensor(net, tensor, file, position)
        if status:
            return status
        position += tensor.size
    loss_scale_bits = int32s_at(address_of(net) + controls.loss_scale)[0]
    is_written = (
        write_number(net, file, Key.ITERATION, words_in(net, controls.clock)[ITERATION])
        and write_number(net, file, Key.STEPS_AT_SCALE, words_in(net, controls.steps_at_scale)[0])
        and write_number(net, file, Key.LOSS_SCALE_BITS, loss_scale_bits)
    )
    if not is_written:
        return write_failure(libc)
    checksum = checksum_of(net, file, own.size, digits_of(net, Key.CHECKSUM))
    if checksum < 0 or not write_number(net, file, Key.CHECKSUM, checksum):
        return write_failure(libc)
    return Status.OK.value


@helper
def save_tensor(net: Ints, tensor: SavedTensor, file: int, position: int) -> int:
    libc, buffer, window = libc_of(net), buffer_of(net), window_for(net, tensor)
    if window and is_swapped(tensor) and not read_place(net, tensor, window, 0, tensor.size):
        return Status.SWAP_FAILED.value
    for start in range(0, tensor.size, BUFFER_BYTES):
        size = min(BUFFER_BYTES, tensor.size - start)
        if window:
            copy_part(libc, tensor, window, buffer, start, size, loads=False)
        elif not read_place(net, tensor, buffer, start, size):
            return Status.SWAP_FAILED.value
        if not is_finite(buffer, size, tensor.exponents):
            return Status.DIVERGED.value
        if not write_at(libc, file, buffer, size, position + start):
            return write_failure(libc)
    return Status.OK.value


@helper
def digits_of(net: Ints, key: Key) -> Span:
    """Where a save has that number."""
    own = image_of(net).weight_file
    value = note_at(own.notes.address, key.value).value
    return Span(value.address - own.header.address, value.length)


@subroutine
def write_number(net: Ints, file: int, key: Key, number: int) -> bool:
    digits, buffer = digits_of(net, key), buffer_of(net)
    for place in range(digits.length - 1, -1, -1):
        set_byte(buffer + place, ZERO + number % 10)
        number //= 10
    return write_at(libc_of(net), file, buffer, digits.length, digits.address)


@helper
def is_swapped(tensor: SavedTensor) -> bool:
    return tensor.place.area == Area.SWAP_FILE


@helper
def window_for(net: Ints, tensor: SavedTensor) -> int:
    """Where the whole tensor is in memory while it is moved, or 0 if it need not be."""
    if tensor.place.area == Area.MEMORY:
        return address_at(net, tensor.place)
    return address_of(net) + image_of(net).layout.arena if tensor.strides.length else 0


@helper
def read_place(net: Ints, tensor: SavedTensor, memory: int, start: int, size: int) -> bool:
    file, position = divmod(address_at(net, tensor.place), FILE_SPAN)
    return read_at(libc_of(net), file, memory, size, position + start)


@helper
def write_place(net: Ints, tensor: SavedTensor, memory: int, start: int, size: int) -> bool:
    file, position = divmod(address_at(net, tensor.place), FILE_SPAN)
    return write_at(libc_of(net), file, memory, size, position + start)


@helper
def copy_part(
    libc: Ints, tensor: SavedTensor, window: int, buffer: int, start: int, size: int, loads: bool
) -> None:
    """Copies between the tensor and a buffer that has `size` of its bytes in the file's order."""
    if not tensor.strides.length:
        target, source = (window + start, buffer) if loads else (buffer, window + start)
        memcpy(libc, target, source, size)
        return
    shape, strides = words_at(tensor.shape.address), words_at(tensor.strides.address)
    last, step = tensor.shape.length - 1, tensor.value_bytes
    index, rest, offset = c_structure(), start // step, 0
    for axis in range(last, -1, -1):
        rest, index[axis] = divmod(rest, shape[axis])
        offset += index[axis] * strides[axis]
    for in_buffer in range(buffer, buffer + size, step):
        in_window = window + offset * step
        copy_value(in_window if loads else in_buffer, in_buffer if loads else in_window, step)
        # The next value in the file: an axis that is at its end carries into the one before it.
        axis = last
        while axis and index[axis] == shape[axis] - 1:
            offset -= index[axis] * strides[axis]
            index[axis] = 0
            axis -= 1
        index[axis] += 1
        offset += strides[axis]


@helper
def copy_value(target: int, source: int, size: int) -> None:
    if size == 4:
        int32s_at(target)[0] = int32s_at(source)[0]
    else:
        for byte in range(size):
            set_byte(target + byte, byte_at(source + byte))


@helper
def is_finite(buffer: int, size: int, exponents: int) -> bool:
    """Adding 1 to an exponent carries into the sign bit only if all of its bits are set."""
    for address in range(buffer + size, buffer + size + -size % 8):
        set_byte(address, 0)
    ones, carries = exponents & ~(exponents << 1), 0
    for word in range((size + 7) // 8):
        carries |= (words_at(buffer)[word] & exponents) + ones
    return carries & (exponents + ones) == 0
