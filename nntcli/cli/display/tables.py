"""Fits a table into a terminal's width without dropping any of its text.

rich.table takes seconds for some thousand rows and keeps them all rendered in memory. This measures
the rows once, and then lays out one at a time.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, zip_longest

from rich.cells import cell_len, chop_cells

from nntcli.cli.display.plain import Rows
from nntcli.cli.display.styles import ACCENT, FAINT, STRONG, Styled, style_of

GAP = INDENT = 2
MIN_COLUMN_WIDTH = 4
MIN_WRAPPING_WIDTH = 20

AFTER_WORD = re.compile(r"(?<= )(?! )|(?<=,)(?![ \d])")
WITHIN_WORD = re.compile(r"(?<=[/_,.=:(])")


def cell_width(text: str) -> int:
    """The width in terminal cells. ASCII bypasses Rich, which would cache every string."""
    return len(text) if text.isascii() else cell_len(text)


def table_lines(
    headers: Sequence[str], rows: Rows, cell_text: Callable[[object], str], width: int, rule: str
) -> Iterator[list[Styled]]:
    """Yields the table's lines. A header that starts with > marks a right-aligned column."""
    titles = [Styled(header.removeprefix(">"), STRONG) for header in headers]
    is_number = [header.startswith(">") for header in headers]

    def texts_in(column: int) -> Iterator[str]:
        return (cell_text(row[column]) for row in chain([titles], rows))

    widths = [max(map(cell_width, texts_in(column))) for column in range(len(headers))]
    note_column = _note_column(widths, is_number, width)
    columns = [column for column in range(len(headers)) if column != note_column]
    widths, is_number = [widths[c] for c in columns], [is_number[c] for c in columns]
    if _total(widths) > width:
        words = [_longest_word(texts_in(column)) for column in columns]
        widths = _narrowed(widths, words, is_number, width)

    def lines_of(row: Sequence[object]) -> Iterator[list[Styled]]:
        cells = [
            Styled(cell_text(row[column]), style_of(row[column], ACCENT if column == 0 else ""))
            for column in columns
        ]
        yield from _row_lines(cells, widths, is_number)
        if note_column is not None and (note := cell_text(row[note_column])):
            for line in _wrapped(note, width - INDENT):
                yield [Styled(" " * INDENT + line, style_of(row[note_column], FAINT))]

    yield from lines_of(titles)
    yield [Styled(rule * (min(_total(widths), width) if note_column is None else width), FAINT)]
    for row in rows:
        yield from lines_of(row)


def _total(widths: Sequence[int]) -> int:
    return sum(widths) + GAP * (len(widths) - 1)


def _note_column(widths: Sequence[int], is_number: Sequence[bool], room: int) -> int | None:
    """Returns the last text column if it has so little room that it should go below each row."""
    texts = [column for column in range(1, len(widths)) if not is_number[column]]
    if len(widths) < 3 or not texts:
        return None
    wanted = widths[texts[-1]]
    left_for_it = room - (_total(widths) - wanted)
    return texts[-1] if left_for_it < min(wanted, MIN_WRAPPING_WIDTH) else None


def _longest_word(texts: Iterator[str]) -> int:
    return max(cell_width(word.rstrip()) for text in texts for word in AFTER_WORD.split(text))


def _narrowed(
    widths: Sequence[int], longest_words: Sequence[int], is_number: Sequence[bool], room: int
) -> list[int]:
    """Shrinks the widest column, one cell at a time, until the table fits.

    It first wraps only between words, then within words, and only then within numbers.
    """
    narrowed = [min(width, room) for width in widths]
    minimums = [MIN_COLUMN_WIDTH] * len(widths)
    number_widths = [w if number else 0 for w, number in zip(widths, is_number, strict=True)]
    keeping_words = list(map(max, number_widths, longest_words))
    keeping_numbers = list(map(max, number_widths, minimums))
    for floors in (keeping_words, keeping_numbers, minimums):
        while _total(narrowed) > room:
            columns = [column for column, floor in enumerate(floors) if narrowed[column] > floor]
            if not columns:
                break
            narrowed[max(columns, key=narrowed.__getitem__)] -= 1
    return narrowed


def _row_lines(
    cells: Sequence[Styled], widths: Sequence[int], is_number: Sequence[bool]
) -> Iterator[list[Styled]]:
    wrapped = [_wrapped(cell.text, width) for cell, width in zip(cells, widths, strict=True)]
    for texts in zip_longest(*wrapped, fillvalue=""):
        line, blanks = [], 0
        for column, text in enumerate(texts):
            padding = widths[column] - cell_width(text)
            if is_number[column]:
                blanks, padding = blanks + padding, 0
            if text:
                line += [Styled(" " * blanks), Styled(text, cells[column].style)]
                blanks = 0
            blanks += padding + GAP
        yield line


def _wrapped(text: str, width: int) -> list[str]:
    if cell_width(text) <= width:
        return [text]
    lines = [""]
    for piece in _pieces(text, width):
        if cell_width(lines[-1] + piece.rstrip()) <= width:
            lines[-1] += piece
        else:
            lines.append(piece)
    return [line.rstrip() for line in lines]


def _pieces(text: str, width: int) -> Iterator[str]:
    """Yields the words. One that is too long is split at punctuation, or else anywhere."""
    for word in AFTER_WORD.split(text):
        if cell_width(word.rstrip()) <= width:
            yield word
        else:
            for part in WITHIN_WORD.split(word):
                yield from chop_cells(part, width)
