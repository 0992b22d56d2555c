"""The base of the ops that sum products: matrix products and convolutions."""

from dataclasses import KW_ONLY, replace
from functools import cached_property
from typing import Annotated, Self

from nntcli.ops.formula import Operation, in_order, substitute, value
from nntcli.ops.map import Map, assign_all
from nntcli.ops.op import MaybeInput, MaybeUpdated, Multiplying
from nntcli.ops.tensor import Tensor, View
from nntcli.ops.update import ApplyGradient


class Product(Multiplying):
    """The sums go through an epilogue, a formula that reads them as `PRODUCT`.

    All the epilogue's views have the same shape and strides. With `coefficients`, the sums are a
    gradient that is applied at once and never stored, and the output is the weight.
    """

    epilogue: Annotated[Map, "read", "write"]

    _: KW_ONLY
    is_batch_invariant: bool = False  # the order of a sum must not depend on the number of rows
    is_split: bool = False  # the sum is cut into parts, and each writes its own copy of the output
    coefficients: MaybeInput = None
    decay: float = 0.0
    first_moment: MaybeUpdated = None  # with the weight's shape and strides
    second_moment: MaybeUpdated = None
    average: MaybeUpdated = None

    @property
    def out(self) -> View:
        return self.epilogue.outputs[0]

    @property
    def weight(self) -> View | None:
        """The weight that the op updates, if any."""
        return self.out if self.coefficients else None

    @property
    def only_stores(self) -> bool:
        """Whether the finished sums go to the output unchanged."""
        is_plain = len(self.epilogue.code.lines) == len(self.epilogue.outputs) == 1
        return is_plain and not (self.is_split or self.coefficients)

    @property
    def label(self) -> str:
        fused = "update" if self.coefficients else self.epilogue.summary
        return f"{self.kernel}({fused})" if fused else self.kernel

    @cached_property
    def reads(self) -> list[View]:
        return self._views("read") + ([self.weight] if self.weight else [])

    @property
    def overwritable(self) -> list[Tensor]:
        """The epilogue's overwritable inputs, unless the product itself reads them too."""
        own = [view.tensor for view in self.epilogue.reads]
        every = [view.tensor for view in self.reads]
        return [t for t in self.epilogue.overwritable if own.count(t) == every.count(t)]

    def epilogue_of(self, sums: View) -> Map:
        """The epilogue as an op of its own, for sums that have been stored."""
        formulas = self.epilogue.formulas
        loads = {f: value(sums) for f in in_order(formulas) if f.operation is Operation.PRODUCT}
        return assign_all(
            dict(zip(self.epilogue.outputs, substitute(formulas, loads), strict=True))
        )

    def with_update(self, update: ApplyGradient) -> Self:
        """The op that applies its sums as the update's gradient, instead of storing them."""

        def like_out(view: View) -> View:
            return self.out._replace(tensor=view.tensor)

        first, second = update.first_moment, update.second_moment
        return replace(
            self,
            site=update.site,
            epilogue=self.epilogue.with_views(lambda _: like_out(update.weight)),
            coefficients=update.coefficients,
            decay=update.decay,
            first_moment=like_out(first) if first else None,
            second_moment=like_out(second) if second else None,
            average=like_out(update.average) if update.average else None,
        )
