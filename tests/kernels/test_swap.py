import tempfile

import numpy as np
import pytest

from nntcli.kernels.swap.schedule import TASK_BYTES
from nntcli.memory.pool import Memory, allocate_each
from nntcli.ops.controls import BAD_TRANSFER
from nntcli.ops.dtypes import FLOAT16, INT32
from nntcli.ops.swap import SwapIn, SwapInRows, SwapOut
from nntcli.ops.tensor import Role, new_tensor
from nntcli.runtime.pools import FilePool


@pytest.mark.parametrize("size", [1, TASK_BYTES // 2, TASK_BYTES + 3])
def test_values_go_to_their_place_in_the_file_and_come_back(bench, size):
    there, back, place = (new_tensor("t", [size], Role.ACTIVATION, None, FLOAT16) for _ in "123")
    with tempfile.TemporaryFile() as file:
        memory = allocate_each(view.tensor for view in (there, back, BAD_TRANSFER))
        memory |= Memory.within(FilePool(file, None), {place.tensor: 10})
        memory.array(there)[:] = values = np.float16(bench.random.normal(size=size))
        bench.engine.load_ops([SwapOut(place, there), SwapIn(back, place, place)], memory).run()
        assert file.read() == bytes(10) + values.tobytes()
        assert (memory.array(back) == values).all()
        assert not memory.array(BAD_TRANSFER)[0]

        file.truncate(2 * size + 9)
        bench.engine.load_ops([SwapIn(back, place)], memory).run()
        assert memory.array(BAD_TRANSFER)[0] == file.fileno()


@pytest.mark.parametrize(("rows", "columns"), [(3, range(2, 7)), (300, range(1, 1000))])
def test_some_columns_of_a_matrix_in_a_file_are_written_and_read(bench, rows, columns):
    matrix = new_tensor("matrix", (rows, columns.stop + 3), Role.SWAPPED)
    place = matrix.slice(1, columns)
    there, back = (place.like(name, Role.ACTIVATION) for name in ("there", "back"))
    expected = np.zeros(matrix.shape, np.float32)
    with tempfile.TemporaryFile() as file:
        file.truncate(expected.nbytes)
        memory = allocate_each(view.tensor for view in (there, back, BAD_TRANSFER))
        memory |= Memory.within(FilePool(file, None), {matrix.tensor: 0})
        expected[:, columns] = memory.array(there)[:] = bench.random.normal(size=place.shape)
        bench.engine.load_ops([SwapOut(place, there), SwapIn(back, place)], memory).run()
        assert file.read() == expected.tobytes()
        assert (memory.array(back) == expected[:, columns]).all()


@pytest.mark.parametrize(("row_entries", "picked"), [(1, [0, 4, 5]), (4, [0, 1, 2])])
def test_only_the_rows_that_an_index_picks_are_read(bench, row_entries, picked):
    out, place = (new_tensor("table", (6, 5), role) for role in (Role.WORKSPACE, Role.SWAPPED))
    index = new_tensor("index", (7,), Role.PLACEHOLDER, dtype=INT32)
    table = np.float32(bench.random.normal(size=out.shape))
    op = SwapInRows(out, place, index=index, first_entry=10, row_entries=row_entries, entries=99)
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(table.tobytes())
        memory = allocate_each(view.tensor for view in (out, index, BAD_TRANSFER))
        memory |= Memory.within(FilePool(file, None), {place.tensor: 0})
        memory.array(index)[:] = 15, 10, 9, -3, 14, 19, 34
        program = bench.engine.load_ops([op], memory)
        program.run()
        expected = np.zeros_like(table)
        expected[picked] = table[picked]
        assert (memory.array(out) == expected).all()
        assert not memory.array(BAD_TRANSFER)[0]

        file.truncate(8)
        program.run()
        assert memory.array(BAD_TRANSFER)[0] == file.fileno()
