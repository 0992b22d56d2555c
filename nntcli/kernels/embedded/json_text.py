"""Scans as much of JSON as a safetensors header has. The text must be followed by two zeros.

`cursor` is two words: the address of the next byte, and that of the first zero. Nothing accepts a
zero, so an error moves the cursor to the second one, where it then stays.
"""

from nntcli.executable.image import Span
from nntcli.kernels.language import Ints, helper, subroutine
from nntcli.kernels.libc import byte_at, memcmp

NEXT, END = range(2)
TRAILING_ZEROS = 2
OPEN_OBJECT, CLOSE_OBJECT, OPEN_LIST, CLOSE_LIST, COLON, COMMA = b"{}[]:,"
QUOTE, BACKSLASH, SPACE, ZERO, NINE = b'"\\ 09'
WHITE_SPACE = tuple(b" \t\n\r")
LARGEST_NUMBER = 2**59


@helper
def fail(cursor: Ints) -> None:
    cursor[NEXT] = cursor[END] + 1


@helper
def skip_white_space(cursor: Ints) -> None:
    while byte_at(cursor[NEXT]) in WHITE_SPACE:
        cursor[NEXT] += 1


@helper
def is_at_end(cursor: Ints) -> bool:
    """False after any error."""
    skip_white_space(cursor)
    return cursor[NEXT] == cursor[END]


@subroutine
def accept(cursor: Ints, character: int) -> bool:
    skip_white_space(cursor)
    if byte_at(cursor[NEXT]) != character:
        return False
    cursor[NEXT] += 1
    return True


@helper
def expect(cursor: Ints, character: int) -> None:
    if not accept(cursor, character):
        fail(cursor)


@helper
def has_first(cursor: Ints, opening: int, closing: int) -> bool:
    """Enters an object or a list, and says whether it has a member."""
    expect(cursor, opening)
    return not accept(cursor, closing)


@helper
def has_next(cursor: Ints, closing: int) -> bool:
    if accept(cursor, COMMA):
        return True
    expect(cursor, closing)
    return False


@subroutine
def read_string(cursor: Ints) -> Span:
    """What is between the quotes. Escapes stay as they are."""
    expect(cursor, QUOTE)
    start = end = cursor[NEXT]
    while byte_at(end) >= SPACE and byte_at(end) != QUOTE:
        is_escape = byte_at(end) == BACKSLASH and byte_at(end + 1) >= SPACE
        end += 2 if is_escape else 1
    if byte_at(end) == QUOTE:
        cursor[NEXT] = end + 1
    else:
        fail(cursor)
    return Span(start, end - start)


@helper
def read_key(cursor: Ints) -> Span:
    key = read_string(cursor)
    expect(cursor, COLON)
    return key


@subroutine
def read_number(cursor: Ints) -> int:
    """A whole number from 0 up."""
    skip_white_space(cursor)
    start = cursor[NEXT]
    while ZERO <= byte_at(cursor[NEXT]) <= NINE:
        cursor[NEXT] += 1
    number = number_in(Span(start, cursor[NEXT] - start))
    if number < 0:
        fail(cursor)
    return number


@subroutine
def number_in(digits: Span) -> int:
    """-1 unless the text is a whole number from 0 to about LARGEST_NUMBER."""
    number = 0
    for address in range(digits.address, digits.address + digits.length):
        if not ZERO <= byte_at(address) <= NINE or number > LARGEST_NUMBER // 10:
            return -1
        number = 10 * number + byte_at(address) - ZERO
    return number if digits.length else -1


@helper
def starts_with(libc: Ints, text: Span, start: Span) -> bool:
    return text.length >= start.length and not memcmp(
        libc, text.address, start.address, start.length
    )


@helper
def are_equal(libc: Ints, text: Span, other: Span) -> bool:
    return text.length == other.length and starts_with(libc, text, other)
