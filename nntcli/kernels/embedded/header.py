"""Checks the header of a weight file against the model, and finds the model's tensors in it.

`weights/safetensors.py` has the format. The file is not trusted. All that is taken from it is
each tensor's position, once its size is the model's and lies within the file, and the `Contents`.
"""

from typing import NamedTuple

from nntcli.executable.image import Key, Span, State
from nntcli.executable.status import Status
from nntcli.kernels.access import address_of, words_at
from nntcli.kernels.embedded import json_text
from nntcli.kernels.embedded.files import allocate, checksum_of, read_at
from nntcli.kernels.embedded.json_text import (
    CLOSE_LIST,
    CLOSE_OBJECT,
    COMMA,
    OPEN_LIST,
    OPEN_OBJECT,
    are_equal,
    expect,
    has_first,
    has_next,
    number_in,
    read_key,
    read_number,
    read_string,
)
from nntcli.kernels.embedded.records import image_of, libc_of, note_at, tensor_at, words_in
from nntcli.kernels.language import Ints, helper, subroutine
from nntcli.kernels.libc import c_string, munmap, stack_words

LENGTH_BYTES = 8  # the header's length comes first
KEY_COUNT = len(Key)
FIRST_CHECKED_FORMAT = 5  # from this one on, a file must have a checksum
INFINITY_BITS = 0x7F800000  # of a float32
SPARE_HEADER_BYTES = 2**20  # for metadata that the model's own saves do not have

METADATA, DTYPE, SHAPE, OFFSETS = "__metadata__", "dtype", "shape", "data_offsets"
metadata_key, dtype_key, shape_key, offsets_key = map(c_string, (METADATA, DTYPE, SHAPE, OFFSETS))
room_for_length, room_for_cursor, room_for_notes = map(stack_words, (1, 2, 2 * KEY_COUNT))


class Contents(NamedTuple):
    """What a header says of the run that saved it."""

    status: int
    has_state: bool  # of the model's optimizer, and all of it
    iteration: int
    steps_at_scale: int
    loss_scale_bits: int  # each of these three is -1 if the file lacks it


class Parser(NamedTuple):
    net: Ints
    cursor: Ints
    notes: Ints  # [KEY_COUNT, 2]: the Span of each value, which is empty if there is none
    text: int  # the address of the JSON
    data_start: int
    file_size: int


@helper
def refusal(status: Status) -> Contents:
    return Contents(status.value, False, -1, -1, -1)


@helper
def read_header(net: Ints, file_size: int) -> Contents:
    """Fills the instance's `positions`, with 0 for a tensor that the file lacks."""
    libc, file, first_word = libc_of(net), net[State.WEIGHT_FILE.value], room_for_length()
    if file_size < LENGTH_BYTES:
        return refusal(Status.DAMAGED_FILE)
    if not read_at(libc, file, address_of(first_word), LENGTH_BYTES, 0):
        return refusal(Status.CANNOT_READ)
    length = first_word[0]
    if not 0 < length <= file_size - LENGTH_BYTES:
        return refusal(Status.DAMAGED_FILE)
    # A model that only predicts may get a file that lists its optimizer's tensors too.
    if length > 4 * image_of(net).weight_file.header.length + SPARE_HEADER_BYTES:
        return refusal(Status.OTHER_MODEL)
    text = allocate(libc, length + json_text.TRAILING_ZEROS)
    if not text:
        return refusal(Status.NO_MEMORY)
    contents = refusal(Status.CANNOT_READ)
    if read_at(libc, file, text, length, LENGTH_BYTES):
        cursor = room_for_cursor()
        cursor[json_text.NEXT], cursor[json_text.END] = text, text + length
        parser = Parser(net, cursor, room_for_notes(), text, LENGTH_BYTES + length, file_size)
        contents = parse(parser)
    munmap(libc, text, length + json_text.TRAILING_ZEROS)
    return contents


@helper
def parse(parser: Parser) -> Contents:
    for word in range(2 * KEY_COUNT):
        parser.notes[word] = 0
    fits = read_members(parser)
    if not (json_text.is_at_end(parser.cursor) and is_intact(parser)):
        return refusal(Status.DAMAGED_FILE)
    if number_of(parser, Key.FORMAT) > number_in(own_note(parser, Key.FORMAT)):
        return refusal(Status.NEWER_FILE)
    has_weights = has_all(parser.net, of_optimizer=False)
    if not (fits and has_weights and allows(parser, Key.PACKED)):
        return refusal(Status.OTHER_MODEL)
    if not allows(parser, Key.PREPARATION):
        return refusal(Status.OTHER_PREPARATION)
    if number_of(parser, Key.LOSS_SCALE_BITS) >= INFINITY_BITS:  # halving it would never end
        return refusal(Status.DAMAGED_FILE)
    has_optimizer = note_of(parser, Key.OPTIMIZER).length > 0 and allows(parser, Key.OPTIMIZER)
    return Contents(
        Status.OK.value,
        has_optimizer and has_all(parser.net, of_optimizer=True),
        number_of(parser, Key.ITERATION),
        number_of(parser, Key.STEPS_AT_SCALE),
        number_of(parser, Key.LOSS_SCALE_BITS),
    )


@helper
def read_members(parser: Parser) -> bool:
    """False if the file has a weight that the model lacks, or one of another shape or type."""
    libc, own, cursor = libc_of(parser.net), image_of(parser.net).weight_file, parser.cursor
    fits, number = True, -1
    has_member = has_first(cursor, OPEN_OBJECT, CLOSE_OBJECT)
    while has_member:
        name = read_key(cursor)
        if are_equal(libc, name, Span(metadata_key(), len(METADATA))):
            read_metadata(parser)
        else:
            number = find_tensor(parser.net, name, number + 1)
            fits &= read_tensor(parser, number)
            fits &= number >= 0 or json_text.starts_with(libc, name, own.state_prefix)
        has_member = has_next(cursor, CLOSE_OBJECT)
    return fits


@helper
def read_metadata(parser: Parser) -> None:
    libc, notes, cursor = libc_of(parser.net), image_of(parser.net).weight_file.notes, parser.cursor
    has_member = has_first(cursor, OPEN_OBJECT, CLOSE_OBJECT)
    while has_member:
        key, value = read_key(cursor), read_string(cursor)
        for number in range(notes.length):
            if are_equal(libc, key, note_at(notes.address, number).key):
                parser.notes[2 * number], parser.notes[2 * number + 1] = value
        has_member = has_next(cursor, CLOSE_OBJECT)


@helper
def find_tensor(net: Ints, name: Span, likeliest: int) -> int:
    """Its number among the model's, or -1."""
    tensors = image_of(net).weight_file.tensors
    for tried in range(tensors.length):
        number = (likeliest + tried) % tensors.length
        if are_equal(libc_of(net), name, tensor_at(tensors.address, number).name):
            return number
    return -1


@helper
def read_tensor(parser: Parser, number: int) -> bool:
    """Whether the entry has the type and shape of the model's tensor. With -1 it is skipped."""
    libc, image, cursor = libc_of(parser.net), image_of(parser.net), parser.cursor
    type_code, shape, start, end = Span(parser.text, 0), Span(parser.text, 0), -1, -1
    if number >= 0:
        shape = tensor_at(image.weight_file.tensors.address, number).shape
    has_shape = False
    has_member = has_first(cursor, OPEN_OBJECT, CLOSE_OBJECT)
    while has_member:
        key = read_key(cursor)
        if are_equal(libc, key, Span(dtype_key(), len(DTYPE))):
            type_code = read_string(cursor)
        elif are_equal(libc, key, Span(shape_key(), len(SHAPE))):
            has_shape = read_shape(cursor, shape)
        elif are_equal(libc, key, Span(offsets_key(), len(OFFSETS))):
            start, end = read_pair(cursor)
        else:
            json_text.fail(cursor)
        has_member = has_next(cursor, CLOSE_OBJECT)
    if not 0 <= start <= end <= parser.file_size - parser.data_start:
        json_text.fail(cursor)
    if number < 0:
        return True
    tensor = tensor_at(image.weight_file.tensors.address, number)
    words_in(parser.net, image.layout.positions)[number] = parser.data_start + start
    return has_shape and are_equal(libc, type_code, tensor.type_code) and end - start == tensor.size


@helper
def read_shape(cursor: Ints, expected: Span) -> bool:
    axis, is_same = 0, True
    has_size = has_first(cursor, OPEN_LIST, CLOSE_LIST)
    while has_size:
        size = read_number(cursor)
        is_same = is_same and axis < expected.length and size == words_at(expected.address)[axis]
        axis += 1
        has_size = has_next(cursor, CLOSE_LIST)
    return is_same and axis == expected.length


@helper
def read_pair(cursor: Ints) -> tuple[int, int]:
    expect(cursor, OPEN_LIST)
    first = read_number(cursor)
    expect(cursor, COMMA)
    second = read_number(cursor)
    expect(cursor, CLOSE_LIST)
    return first, second


@helper
def note_of(parser: Parser, key: Key) -> Span:
    return Span(parser.notes[2 * key.value], parser.notes[2 * key.value + 1])


@helper
def number_of(parser: Parser, key: Key) -> int:
    return number_in(note_of(parser, key))


@helper
def own_note(parser: Parser, key: Key) -> Span:
    return note_at(image_of(parser.net).weight_file.notes.address, key.value).value


@subroutine
def allows(parser: Parser, key: Key) -> bool:
    """Whether the file has the model's own value for that key, or none."""
    value = note_of(parser, key)
    return value.length == 0 or are_equal(libc_of(parser.net), value, own_note(parser, key))


@helper
def is_intact(parser: Parser) -> bool:
    digits = note_of(parser, Key.CHECKSUM)
    if not digits.length:
        return number_of(parser, Key.FORMAT) < FIRST_CHECKED_FORMAT
    left_out = Span(LENGTH_BYTES + digits.address - parser.text, digits.length)
    file = parser.net[State.WEIGHT_FILE.value]
    return 0 <= checksum_of(parser.net, file, parser.file_size, left_out) == number_in(digits)


@subroutine
def has_all(net: Ints, of_optimizer: bool) -> bool:
    """Whether the file has all of the optimizer's tensors, or all of the others."""
    image = image_of(net)
    tensors, positions = image.weight_file.tensors, words_in(net, image.layout.positions)
    for number in range(tensors.length):
        is_wanted = tensor_at(tensors.address, number).is_optimizer_state == of_optimizer
        if is_wanted and not positions[number]:
            return False
    return True
