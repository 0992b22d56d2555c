"""LoRA while generating. With so few rows, starting two products would take longer than they do."""

from nntcli.ops.op import Input, Op, Output

MAX_ADAPTED_ROWS = 4


class ApplyAdapter(Op, kernel="apply_adapter"):
    """out[rows, outputs] = scale * x[rows, inputs] @ a[inputs, rank] @ b[rank, outputs]

    `a` lies column by column, and the others row by row.
    """

    out: Output
    x: Input
    a: Input
    b: Input
    scale: float

    @property
    def flops(self) -> int:
        return 2 * self.x.shape[0] * (self.a.size + self.b.size)
