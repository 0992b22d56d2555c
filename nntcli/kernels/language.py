"""The Numba dialect that kernels are written in: pointers, vectors and four decorators.

The pointer classes, `Vector` and `Mask` have no instances. They annotate parameters, which tells
both the type checker and Numba what a value is.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.itanium_mangler import mangle_identifier
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AbstractTemplate, infer_global
from numpy import float64

from nntcli.kernels.target import LANES
from nntcli.ops.axes import Float64Table
from nntcli.ops.dtypes import BY_NAME, FLOAT32, INT32, INT64, DType

P = ParamSpec("P")
R = TypeVar("R")
Item = TypeVar("Item")
Builder = Any  # llvmlite's IRBuilder


class Pointer(Protocol[Item]):
    """Has no bounds check. Adding a number moves it by that many items. An absent view is false."""

    def __getitem__(self, index: int) -> Item: ...
    def __setitem__(self, index: int, value: Item) -> None: ...
    def __add__(self, items: int) -> Self: ...


class Floats(Pointer[float], Protocol):
    """Points at any float type that `load` and `store` convert. Only float32 can be indexed.

    A kernel is compiled once for each combination of types that it is used with.
    """


class Ints(Pointer[int], Protocol):
    """Points at int64."""


class Int32s(Pointer[int], Protocol):
    """Points at int32."""


class Indices(Protocol):
    """Points at int32 or at any float type. `index_at` reads it."""

    def __add__(self, items: int) -> Self: ...


class Mask(Protocol):
    """One truth value for each lane."""


class Vector(Protocol):
    """LANES floats in a register. A number that meets a vector is repeated in every lane."""

    def __add__(self, other: "Vector | float") -> "Vector": ...
    def __sub__(self, other: "Vector | float") -> "Vector": ...
    def __mul__(self, other: "Vector | float") -> "Vector": ...
    def __truediv__(self, other: "Vector | float") -> "Vector": ...
    def __radd__(self, other: float) -> "Vector": ...
    def __rsub__(self, other: float) -> "Vector": ...
    def __rmul__(self, other: float) -> "Vector": ...
    def __rtruediv__(self, other: float) -> "Vector": ...
    def __neg__(self) -> "Vector": ...
    def __lt__(self, other: "Vector | float") -> Mask: ...
    def __gt__(self, other: "Vector | float") -> Mask: ...


Lanes = Vector | float

I16, I32, I64, FLOAT = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
VECTOR, INT_VECTOR = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)
MASK = ir.VectorType(ir.IntType(1), LANES)


class RegisterType(types.Type):
    """A Numba type whose values have the given LLVM type."""

    def __init__(self, name: str, llvm_type: Any) -> None:
        self.llvm_type = llvm_type
        super().__init__(name)

    def can_convert_from(self, context: Any, other: Any) -> Any:
        is_repeatable = self.llvm_type == VECTOR and isinstance(other, types.Number)
        return Conversion.safe if is_repeatable else None


@extending.register_model(RegisterType)
class RegisterModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, kind: RegisterType) -> None:
        super().__init__(manager, kind, kind.llvm_type)


class StoredBits(ir.IntType):
    """A value of a type that Numba lacks. LLVM sees an integer, and we remember the type."""

    dtype: DType

    def __new__(cls, dtype: DType) -> Self:
        bits = object.__new__(cls)
        bits.width, bits.dtype = 8 * dtype.block_bytes, dtype
        return bits


def _pointer_type(dtype: DType) -> Any:
    if dtype in NATIVE_TYPES.values():
        return types.CPointer(getattr(types, dtype.name))
    return RegisterType(f"{dtype} pointer", StoredBits(dtype).as_pointer())


def dtype_at(pointer: Any) -> DType:
    """The type of the values that a pointer in LLVM IR points at."""
    item = pointer.type.pointee
    return item.dtype if isinstance(item, StoredBits) else NATIVE_TYPES[item]


NATIVE_TYPES = {FLOAT: FLOAT32, I32: INT32, I64: INT64}
POINTERS = {dtype: _pointer_type(dtype) for dtype in BY_NAME.values()}

USUAL_DTYPES: dict[object, DType] = {
    Floats: FLOAT32,
    Ints: INT64,
    Int32s: INT32,
    Indices: FLOAT32,
}
"""What each kind of pointer points at, unless a kernel's variant names another type."""

NUMBA_TYPES: dict[object, Any] = {
    None: types.void,
    bool: types.boolean,
    int: types.int64,
    float: types.float32,
    float64: types.float64,
    Float64Table: types.CPointer(types.float64),
    **{annotation: POINTERS[dtype] for annotation, dtype in USUAL_DTYPES.items()},
    Mask: RegisterType("Mask", MASK),
    **dict.fromkeys((Vector, Lanes), RegisterType("Vector", VECTOR)),
}

# No fastmath: it would let LLVM reorder sums and assume that NaN never occurs.
OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

KERNELS: dict[str, Callable[..., None]] = {}
SUBROUTINES: set[str] = set()  # the prefixes of their symbols


def kernel(function: Callable[P, None]) -> Callable[P, None]:
    """An entry point. It is called once for each `task`, with the thread's `workspace`."""
    KERNELS.setdefault(function.__name__, function)
    return function


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """A function that kernels call. It is always inlined."""
    return extending.register_jitable(**OPTIONS)(function)


def subroutine(function: Callable[P, R]) -> Callable[P, R]:
    """A helper that is not inlined, so that its loops have all the registers to themselves."""
    SUBROUTINES.add("_Z" + mangle_identifier(f"{function.__module__}.{function.__name__}")[:-1])
    return helper(function)


def is_record(annotation: Any) -> bool:
    """Whether it is a NamedTuple, whose members are passed together as one argument."""
    return hasattr(annotation, "_fields")


def _keeps_type(annotation: Any, given: Any) -> bool:
    """Whether an instruction takes an argument as it is, instead of casting it."""
    if annotation in (Floats, Indices):
        return given in POINTERS.values()
    return is_record(annotation)


def instruction(emit: Callable[Concatenate[Builder, P], R], result: Any = None) -> Callable[P, R]:
    """A primitive whose body writes LLVM IR.

    Its annotations give the types that callers see. A Numba type as `result` overrides the last.
    """
    declared = inspect.signature(emit)
    _, *parameters = declared.parameters.values()

    def annotations_of(args: Any) -> list[Any]:
        annotations = [parameter.annotation for parameter in parameters]
        if parameters and parameters[-1].kind is inspect.Parameter.VAR_POSITIONAL:
            variadic = annotations.pop()
            annotations += [variadic] * (len(args) - len(annotations))
        return annotations

    def primitive(*args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{emit.__name__} can be called only from a kernel")

    class Template(AbstractTemplate):
        key = primitive

        def generic(self, args: Any, kwargs: Any) -> Any:
            pairs = zip(annotations_of(args), args, strict=True)
            kinds = (arg if _keeps_type(p, arg) else NUMBA_TYPES[p] for p, arg in pairs)
            return (result or NUMBA_TYPES[declared.return_annotation])(*kinds)

    @extending.lower_builtin(primitive, types.VarArg(types.Any))
    def lower(context: Any, build: Builder, _: Any, args: Any) -> Any:
        values = (
            kind(*cgutils.unpack_tuple(build, arg)) if is_record(kind) else arg
            for kind, arg in zip(annotations_of(args), args, strict=True)
        )
        value = emit(build, *values)  # type: ignore[call-arg]
        return context.get_dummy_value() if value is None else value

    primitive.__name__ = emit.__name__
    infer_global(primitive, types.Function(Template))
    return primitive


def call_llvm(build: Builder, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return build.call(cgutils.get_or_insert_function(build.module, kind, name), args)


def define_operator(
    function: Callable[..., Any], signature: Any, emit: Callable[..., Any], marker: Any
) -> None:
    """Give a Python operator a meaning wherever one of its operands has the type `marker`."""

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, args: Any, kwargs: Any) -> Any:
            return signature if marker in args else None

    extending.lower_builtin(function, *signature.args)(
        lambda context, build, _, args: emit(build, *args)
    )


def _advance(build: Builder, pointer: Any, items: Any) -> Any:
    return build.gep(pointer, [items])


def _is_given(build: Builder, pointer: Any) -> Any:
    return build.icmp_unsigned("!=", pointer, pointer.type(None))


for _pointer in POINTERS.values():
    define_operator(operator.add, _pointer(_pointer, types.int64), _advance, _pointer)
    define_operator(bool, types.boolean(_pointer), _is_given, _pointer)
