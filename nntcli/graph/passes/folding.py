"""Folds a batch norm into the convolution or dense product before it.

    (sums + bias - mean) * scale + beta  =  sums * scale + ((bias - mean) * scale + beta)

The product applies the two vectors, which each step computes anew. The weights stay as they are, so
they may be trained, quantized or read from a file. What follows the batch norm, such as a residual
addition and a relu, can then join the product's epilogue.
"""

from dataclasses import replace

from nntcli.ops.convolution import Convolve
from nntcli.ops.flow import Flow
from nntcli.ops.map import assign_all
from nntcli.ops.matmul import MatMul
from nntcli.ops.normalization import Normalize
from nntcli.ops.op import Op
from nntcli.ops.step import Step
from nntcli.ops.tensor import Role


def fold_normalizations(step: Step) -> Step:
    """A batch's own statistics are read from the product's output, which rules out folding."""
    replacements: dict[int, list[Op]] = {}
    for position, norm in enumerate(step.ops):
        if isinstance(norm, Normalize) and _can_take_output(norm, position, step.flow):
            (source,) = step.flow.writers[norm.x.tensor]
            product = step.ops[source]
            if isinstance(product, Convolve | MatMul) and _channels(product) == norm.scale.size:
                replacements |= {source: _folded(product, norm), position: []}
    return step.with_ops(
        [new for n, op in enumerate(step.ops) for new in replacements.get(n, [op])]
    )


def _can_take_output(norm: Normalize, position: int, flow: Flow) -> bool:
    """Whether one op writes x for this one alone, and the vectors are ready by then."""
    writers = flow.writers[norm.x.tensor]
    return (
        len(writers) == 1
        and norm.x.is_whole
        and flow.is_private(norm.x.tensor, position)
        and flow.stay_unchanged(norm.reads, writers[0], position)
    )


def _channels(product: Convolve | MatMul) -> int | None:
    """The size of the output's fastest axis, if the product can scale its sums along that."""
    if isinstance(product, Convolve):
        return product.y.shape[1]
    is_projection = product.letters == ("ru", "rw", "wu") and product.out.is_row_major
    return product.out.shape[1] if is_projection and product.only_stores else None


def _folded(product: Convolve | MatMul, norm: Normalize) -> list[Op]:
    shift = norm.scale.like(f"{norm.y.tensor.name}:shift", Role.ACTIVATION)
    bias, scale = product.bias.reshape(*shift.shape) if product.bias else 0, norm.scale_formula
    vectors = assign_all({norm.scale: scale, shift: norm.applied_to(bias, scale)})
    product = replace(product, scale=norm.scale.reshape(-1), bias=shift.reshape(-1))
    return [vectors.placed(norm.site), product.with_tensors({norm.x.tensor: norm.y.tensor})]
