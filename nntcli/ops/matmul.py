"""The matrix product, over strided views: dense, convolution and attention layers share it."""

from dataclasses import replace
from math import prod
from typing import Any

from nntcli.ops.formula import PRODUCT
from nntcli.ops.map import assign
from nntcli.ops.op import Input, MaybeInput
from nntcli.ops.product import Product
from nntcli.ops.tensor import View


class MatMul(Product, kernel="matmul"):
    """(a @ b) * scale + bias. Made by `matmul`."""

    letters: tuple[str, ...]  # a letter for each axis of out, of a and of b
    a: Input
    b: Input
    bias: MaybeInput = None
    scale: MaybeInput = None  # float32; it runs along the same axes as a bias
    initial: MaybeInput = None  # float32 sums to start from instead, with the output's strides
    tuning: Any = None  # the back end's notes on how to run it, which no other stage reads

    @property
    def flops(self) -> int:
        out_letters, a_letters, _ = self.letters
        axes = zip(a_letters, self.a.shape, strict=True)
        depth = prod(size for letter, size in axes if letter not in out_letters)
        return 2 * self.out.size * depth

    def with_factors_sliced(self, letter: str, part: range) -> "MatMul":
        """The op on that part of a and b. Slicing the output, if need be, is up to the caller."""
        _, a_letters, b_letters = self.letters
        return replace(
            self,
            a=slice_along(self.a, a_letters, letter, part),
            b=slice_along(self.b, b_letters, letter, part),
        )


def slice_along(view: View, letters: str, letter: str, part: range) -> View:
    """`letters` name the view's axes. A view without that letter stays whole."""
    return view.slice(letters.index(letter), part) if letter in letters else view


def matmul(
    formula: str, out: View, a: View, b: View, bias: View | None = None, accumulate: bool = False
) -> MatMul:
    """Einstein summation such as "ru <- rw, wu", with a letter for each axis of out, a and b.

    `bias` runs along the fastest axes of `out`, which must be those of `b`.
    """
    letters = tuple(formula.replace("<-", " ").replace(",", " ").split())
    epilogue = assign(out, PRODUCT + out if accumulate else PRODUCT)
    return MatMul(epilogue, letters, a, b, bias)


def linear(
    out: View, x: View, weight: View, bias: View | None = None, accumulate: bool = False
) -> MatMul:
    """x @ weight + bias, on the rows of plain views."""
    rows = out.reshape(-1, weight.shape[1]), x.reshape(-1, weight.shape[0])
    return matmul("ru <- rw, wu", *rows, weight, bias, accumulate)
