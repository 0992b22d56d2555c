"""Winograd's transforms. Each multiplies a tile by a constant matrix, along its rows and then its
columns. The matrices are worked out here, and the products are unrolled as LLVM IR.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba.core import cgutils

from nntcli.kernels.access import emit_load, emit_store
from nntcli.kernels.language import I64, VECTOR, Builder, Floats, helper, instruction
from nntcli.kernels.target import LANES
from nntcli.kernels.winograd.schedule import METHODS

# Where polynomials are evaluated, besides infinity. Magnitudes near 1 keep rounding errors small.
POINTS = {4: (0, 1, -1), 6: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}


class Grid(NamedTuple):
    """Point (i, j) has its channels from corner[i * down + j * across] on."""

    corner: Floats
    down: int
    across: int


class Scratch(NamedTuple):
    """What every transform needs besides its source and its result."""

    method: int  # the index in METHODS
    halfway: Grid  # for a tile that has been transformed along its rows
    zeros: Floats  # are read in place of the padding


Extent = tuple[int, int]
"""The start and end of a range of rows or columns."""


def matrices(size: int, taps: int) -> dict[str, Any]:
    """For `size` outputs: y = to_outputs @ ((from_taps @ taps) * (from_inputs @ inputs)).

    Correlation is the transpose of multiplying polynomials by evaluation and interpolation.
    """

    def evaluation(terms: int) -> Any:
        return np.vstack(
            [np.vander(POINTS[size + taps - 1], terms, increasing=True), np.eye(terms)[-1]]
        )

    interpolation = np.linalg.inv(evaluation(size + taps - 1)).T.round(14)
    # Each row of the inputs' matrix gets a coefficient of 1, which saves a multiplication.
    scales = np.array([[row[row.nonzero()][-1]] for row in interpolation])
    from_taps, from_outputs = evaluation(taps) * scales, evaluation(size)
    return {
        "from_inputs": interpolation / scales,
        "from_taps": from_taps,
        "to_taps": from_taps.T,
        "from_outputs": from_outputs,
        "to_outputs": from_outputs.T,
    }


def _multiply(build: Builder, matrix: Any, lines: list[Any]) -> list[Any]:
    """matrix @ lines, for a constant matrix and a vector in each line. Zeros cost nothing."""
    results = []
    for row in matrix:
        # A factor of 1 goes first, so that every other term is one fused multiply-add.
        pairs = sorted(zip(map(float, row), lines, strict=True), key=lambda pair: abs(pair[0] - 1))
        terms = []
        for factor, line in pairs:
            if np.isclose(factor, 1):
                terms.append(line)
            elif factor:
                terms.append(build.fmul(line, VECTOR([factor] * LANES), flags=["contract"]))
        total = terms[0]
        for term in terms[1:]:
            total = build.fadd(total, term, flags=["contract"])
        results.append(total)
    return results


def _along_one_axis(name: str) -> Callable[..., None]:
    """The instruction that multiplies by the matrix of that name, for any of the METHODS."""

    def transform(
        build: Builder,
        method: int,
        out: Floats,
        out_stride: int,
        source: Floats,
        source_stride: int,
        first: int,
        end: int,
        zeros: Floats,
        width: int,
    ) -> None:
        """out[lines, width] = matrix @ source[lines, width], written as whole vectors.

        Only the source's lines from `first` to `end` exist; `zeros` stands in for the others.
        """

        def source_line(index: int) -> Any:
            is_after_first = build.icmp_signed(">=", I64(index), first)
            exists = build.and_(is_after_first, build.icmp_signed("<", I64(index), end))
            address = build.gep(source, [build.mul(source_stride, I64(index))])
            return build.select(exists, address, build.bitcast(zeros, address.type))

        for number, (size, taps) in enumerate(METHODS):
            matrix = matrices(size, taps)[name]
            with build.if_then(build.icmp_signed("==", method, I64(number))):
                sources = [source_line(index) for index in range(matrix.shape[1])]
                with cgutils.for_range_slice(build, I64(0), width, I64(LANES)) as (at, _):
                    lines = [
                        emit_load(build, build.gep(s, [at]), build.sub(width, at)) for s in sources
                    ]
                    for index, line in enumerate(_multiply(build, matrix, lines)):
                        place = build.add(build.mul(out_stride, I64(index)), at)
                        emit_store(build, build.gep(out, [place]), line, I64(LANES))

    return instruction(transform)


def _transform(name: str) -> Callable[[Grid, int, Grid, Extent, Extent, int, Scratch], None]:
    along = _along_one_axis(name)

    def transform(
        out: Grid,
        out_columns: int,
        source: Grid,
        rows: Extent,
        columns: Extent,
        width: int,
        scratch: Scratch,
    ) -> None:
        """out = matrix @ source @ matrix.T, for `width` channels, written as whole vectors.

        The source is taken as zero outside its `rows` and `columns`.
        """
        method, halfway, zeros = scratch
        for i in range(*rows):
            row, values = halfway.corner + i * halfway.down, source.corner + i * source.down
            along(method, row, halfway.across, values, source.across, *columns, zeros, width)
        for j in range(out_columns):
            column, values = out.corner + j * out.across, halfway.corner + j * halfway.across
            along(method, column, out.down, values, halfway.down, *rows, zeros, width)

    transform.__qualname__ = name  # Numba's symbol for it
    return helper(transform)


from_inputs, from_taps, to_taps = map(_transform, ("from_inputs", "from_taps", "to_taps"))
from_outputs, to_outputs = map(_transform, ("from_outputs", "to_outputs"))
