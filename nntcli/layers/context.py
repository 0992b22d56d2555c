"""What a layer is given: an InitLayerContext in `finalize`, and a RunLayerContext for its ops."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from nntcli.config.source import Section
from nntcli.config.values import Shape
from nntcli.errors import InputError
from nntcli.layers.weight import FROZEN_DTYPES, Initializer, Use, Weight
from nntcli.ops.autodiff import differentiate
from nntcli.ops.dtypes import BFLOAT16, FLOAT32, DType
from nntcli.ops.formula import Term
from nntcli.ops.map import noise
from nntcli.ops.op import Op
from nntcli.ops.tensor import Layout, Role, View, new_tensor


@dataclass
class InitLayerContext:
    """A layer may set the layouts, the types and `function`, and add to the dictionaries.

    Shapes are C:H:W, without the batch.
    """

    section: Section
    name: str
    weight_scope: str  # the prefix of its weights' names
    inputs: list[Shape]
    used_outputs: int  # one past the highest output that another layer reads
    batch_size: int
    trainable: bool
    clip_norm: float
    rate_factor: float | None
    weight_type: DType  # as the model file names it
    weight_dtype: DType  # of the weights while they are trained
    activation_dtype: DType
    input_function: str  # the last activation function that was applied to the first input
    position_axes: list[int | None]  # of each input, in incremental inference or if `Packed`
    capacity: int  # in incremental inference, the positions that caches must hold; otherwise 0
    cached_samples: int  # and the samples that they must hold
    lasting: dict[str, View]  # the whole model's weights and caches, by name
    earlier_weights: Mapping[str, Mapping[str, Weight]]  # of the layers that run before it
    layout: Layout  # of all inputs, outputs and derivatives; at first, the first input's
    slots: int = 0  # the most sequences in the inputs, if they are `Packed`; otherwise 0
    input_layout: Layout | None = None  # of the inputs and their derivatives, if it differs
    dtype: DType | None = None  # of the outputs; graph/finalize.py has the default
    function: str = "none"  # the activation function that the layer applies last
    weights: dict[str, Weight] = field(default_factory=dict)
    caches: dict[str, View] = field(default_factory=dict)
    limits: dict[int, float] = field(default_factory=dict)
    """By input number: the exclusive limit of an input of indices, or infinity for a mask."""
    settled: dict[str, object] = field(default_factory=dict)
    """The actual values of keys whose defaults depend on the input."""

    @property
    def input(self) -> Shape:
        return self.inputs[0]

    def request_weight(
        self,
        name: str,
        shape: Sequence[int],
        initializer: Initializer,
        *,
        layout: Layout | None = None,
        dtype: DType | None = None,
        bin_dtype: DType | None = None,
        regularizer: float = 0.0,
        decay: float | None = None,
        default_decay: float | None = None,
        has_gradient: bool = True,
        use: Use = Use.EXACT,
    ) -> None:
        """Weights are requested in the order that a .bin file holds them."""
        full_name = f"{self.weight_scope}:{name}"
        dtype = dtype or self.weight_dtype
        if self.weight_type in FROZEN_DTYPES:  # a .bin has none of those types
            bin_dtype = FLOAT32
        # No weight starts as bfloat16: graph/rounding.py rounds those that the run never changes.
        if dtype is BFLOAT16 or (use is Use.EXACT and self.weight_type in FROZEN_DTYPES):
            dtype = FLOAT32
        view = self._lasting(new_tensor(full_name, shape, Role.WEIGHT, layout, dtype))
        is_trained = self.trainable and has_gradient
        self.weights[name] = Weight(
            view,
            initializer,
            is_trained,
            regularizer,
            decay,
            default_decay,
            self.clip_norm,
            bin_dtype or dtype,
            use,
            self.rate_factor,
            has_gradient,
        )

    def request_cache(self, name: str, shape: Sequence[int], dtype: DType = FLOAT32) -> None:
        """Memory for each sample that lasts between incremental steps. It starts as zeros."""
        full_shape = (self.cached_samples, *shape)
        # The sizes are in the name, so that one model can be compiled with caches of several.
        full_name = f"{self.name}:{name}_cache{'x'.join(map(str, full_shape))}"
        view = new_tensor(full_name, full_shape, Role.CACHE, dtype=dtype)
        self.caches[name] = self._lasting(view)

    def expect(self, number: int, what: str, *sizes: int | None) -> None:
        """Refuses input `number` unless its C, H and W are the `sizes`. None allows any size."""
        shape = self.inputs[number]
        if any(size not in (None, own) for size, own in zip(sizes, shape, strict=True)):
            wanted = ":".join(
                str(size or letter) for size, letter in zip(sizes, "CHW", strict=True)
            )
            raise self.error("input_layers", f"{what} is {shape}, but must be {wanted}")

    def error(self, key: str, cause: str, hint: str = "") -> InputError:
        return self.section.error(key, cause, hint)

    def cannot_increment(self, reason: str, hint: str = "") -> InputError:
        return self.error("type", f"cannot run a few positions at a time: {reason}", hint)

    def cannot_pack(self, reason: str, hint: str = "") -> InputError:
        return self.error("type", f"cannot take texts of different lengths: {reason}", hint)

    def _lasting(self, view: View) -> View:
        """Registers a weight or a cache. If its name is taken, the earlier one is shared."""
        first = self.lasting.setdefault(view.tensor.name, view)
        if not first.walks_like(view) or first.tensor.dtype != view.tensor.dtype:
            have, need = (f"{each.tensor.dtype} {each.shape}" for each in (first, view))
            cause = f"needs '{view.tensor.name}' as {need}, but it is {have}"
            raise self.error("shared_from", cause, "A shared weight has one shape and type.")
        return first


class ClassWeights(NamedTuple):
    """What a loss is multiplied by, for each class along W."""

    present: View
    absent: View | None  # only after a sigmoid, where each class is present or absent by itself


class TokenMean(NamedTuple):
    """The whole batch's results of a loss that is a mean over the scored tokens."""

    loss: View
    tokens: View  # how many are scored


class ClassNumbers(NamedTuple):
    """What a loss gets if its labels are class numbers. Its output is then the predicted ones."""

    whole_batch: View  # int32, with one value for each row along W
    token_mean: TokenMean | None


class Packed(NamedTuple):
    """Several sequences lie end to end along H of one sample, and must not see each other."""

    starts: View
    """int32 [slots + 1]. Sequence n has the rows from starts[n] up to starts[n + 1], so an unused
    slot has none. The rows from starts[slots] on belong to no sequence, but must stay finite."""
    positions: View  # int32 [rows]: each row's position within its sequence; 0 for the spare rows


@dataclass
class RunLayerContext:
    """Views are B:C:H:W. A layer may emit ops whose results are not needed; those are dropped."""

    name: str
    training: bool
    trainable: bool
    samples: range  # the part of the batch that the views hold
    whole_batch: int
    inputs: list[View]
    stored_inputs: list[View]  # the inputs before any transposition to the layer's layout
    outputs: list[View]
    weights: dict[str, View]
    caches: dict[str, View]
    wants_derivatives: list[bool]  # by input
    label: View | None  # shaped like the output
    class_numbers: ClassNumbers | None
    class_weights: ClassWeights | None
    loss_weight: float  # for a distributed loss, the rows in a sample; otherwise 1
    loss_scale: Term  # a loss multiplies its derivative by it
    first_position: Term  # in incremental inference, where the inputs start in their sequence
    packed: Packed | None = None  # if the inputs' rows are the positions of several sequences
    slot_weights: View | None = None
    """For a loss after pooling, a factor for each row along W that leaves out the empty slots."""
    forward_ops: list[Op] = field(default_factory=list)
    input_grads: list[View] = field(default_factory=list)
    output_grads: list[View] = field(default_factory=list)
    gradients: dict[str, View] = field(default_factory=dict)
    _kept: dict[str, View] = field(default_factory=dict)

    @property
    def input(self) -> View:
        return self.inputs[0]

    @property
    def output(self) -> View:
        return self.outputs[0]

    @property
    def input_grad(self) -> View:
        return self.input_grads[0]

    @property
    def output_grad(self) -> View:
        return self.output_grads[0]

    @property
    def dtype(self) -> DType:
        """The type of the outputs."""
        return self.output.tensor.dtype

    @property
    def batch(self) -> int:
        return self.output.shape[0]

    @property
    def share(self) -> float:
        """The fraction of the whole batch that the views hold."""
        return len(self.samples) / self.whole_batch

    def tensor(
        self, name: str, shape: Sequence[int], layout: Layout | None = None, dtype: DType = FLOAT32
    ) -> View:
        """An intermediate tensor of the layer. The same name, here or in `kept`, returns it again.

        Pass `run.dtype` for a large one that needs no more precision than the outputs.
        """
        if name not in self._kept:
            self._kept[name] = new_tensor(
                f"{self.name}:{name}", shape, Role.ACTIVATION, layout, dtype
            )
        return self._kept[name]

    def noise(self, name: str, like: View, batch_axis: int = 0) -> View:
        """Uniform in [0, 1). A sample draws the same values however the batch is split."""
        shape, rows = list(like.shape), like.shape[batch_axis] // len(self.samples)
        shape[batch_axis] = rows * self.whole_batch
        whole = noise(f"{self.name}:{name}", shape, like.memory_order)
        own = range(rows * self.samples.start, rows * self.samples.stop)
        return whole.slice(batch_axis, own)

    def keep(self, name: str, like: View, role: Role) -> View:
        """A new intermediate tensor with that view's shape, layout and type."""
        self._kept[name] = like.like(f"{self.name}:{name}", role)
        return self._kept[name]

    def kept(self, name: str) -> View:
        return self._kept[name]

    @cached_property
    def derived_backward(self) -> tuple[list[Op], list[Op]]:
        """The ops of `calc_gradient` and of `calc_derivative`, derived from the forward ops.

        The first list ends with the last op that writes a weight's gradient.
        """
        inputs = zip(self.inputs, self.input_grads, self.wants_derivatives, strict=False)
        gradients = {
            self.weights[name].tensor: view.tensor for name, view in self.gradients.items()
        }
        ops = differentiate(
            self.forward_ops,
            known={
                y.tensor: dy.tensor for y, dy in zip(self.outputs, self.output_grads, strict=True)
            },
            wanted=gradients | {x.tensor: dx.tensor for x, dx, is_wanted in inputs if is_wanted},
        )
        end = 0
        for position, op in enumerate(ops):
            if any(view.tensor.role is Role.GRADIENT for view in op.writes):
                end = position + 1
        return ops[:end], ops[end:]


def rows_of(view: View) -> View:
    """A plain view as a matrix with a column for each position along W."""
    return view.reshape(-1, view.shape[-1])


def along(axis: int, vector: View) -> View:
    """A vector as B:C:H:W, ready to be broadcast."""
    return vector.reshape(*(vector.size if other == axis else 1 for other in range(4)))
