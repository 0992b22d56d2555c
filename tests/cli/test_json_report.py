import json

import pytest

from nntcli.cli.display.json_report import BUFFER_CHARACTERS, Rows


@pytest.mark.parametrize("count", [3, BUFFER_CHARACTERS])
def test_rows_are_the_same_in_memory_and_in_a_file(count):
    rows = Rows()
    for number in range(count):
        rows.append(number)
    rows.append_in_pieces([[1, 2], [3]])
    assert json.loads("".join(rows.pieces())) == [*range(count), [1, 2, 3]]
