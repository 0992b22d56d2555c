"""The Numba dialect that kernels are written in: pointers, vectors and four decorators.

`Floats`, `Ints`, `Vector` and `Mask` have no instances. They annotate parameters, which tells both
the type checker and Numba what a value is.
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

from nntcli.kernels.target import LANES

P = ParamSpec("P")
R = TypeVar("R")
Item = TypeVar("Item")
Builder = Any  # llvmlite's IRBuilder


class Pointer(Protocol[Item]):
    """Unchecked. Adding a number moves it by that many items; a view left out is false."""

    def __getitem__(self, index: int) -> Item: ...
    def __setitem__(self, index: int, value: Item) -> None: ...
    def __add__(self, items: int) -> Self: ...


class Floats(Pointer[float], Protocol):
    """In a kernel's variants, some of these point at float16. `load` and `store` convert."""


class Halves(Floats, Protocol): ...


class Ints(Pointer[int], Protocol): ...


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


HALVES = RegisterType("Halves", I16.as_pointer())

NUMBA_TYPES: dict[object, Any] = {
    None: types.void,
    bool: types.boolean,
    int: types.int64,
    float: types.float32,
    Floats: types.CPointer(types.float32),
    Halves: HALVES,
    Ints: types.CPointer(types.int64),
    Mask: RegisterType("Mask", MASK),
    **dict.fromkeys((Vector, Lanes), RegisterType("Vector", VECTOR)),
}

# No fastmath: it would let LLVM reorder sums and assume that NaN never occurs.
OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

KERNELS: dict[str, Callable[..., None]] = {}
SUBROUTINES: set[str] = set()  # how their symbols start


def kernel(function: Callable[P, None]) -> Callable[P, None]:
    """An entry point. It is called once for each `task`, with the thread's `workspace`."""
    KERNELS.setdefault(function.__name__, function)
    return function


def helper(function: Callable[P, R]) -> Callable[P, R]:
    """A function that kernels call. It is always inlined."""
    return extending.register_jitable(**OPTIONS)(function)


def subroutine(function: Callable[P, R]) -> Callable[P, R]:
    """A helper that is not inlined, so that its caller's values never take its loops' registers."""
    SUBROUTINES.add("_Z" + mangle_identifier(f"{function.__module__}.{function.__name__}")[:-1])
    return helper(function)


def is_record(annotation: Any) -> bool:
    """Whether it is a NamedTuple, which is passed whole."""
    return hasattr(annotation, "_fields")


def _keeps_type(annotation: Any, given: Any) -> bool:
    return is_record(annotation) or (annotation, given) == (Floats, HALVES)


def instruction(emit: Callable[Concatenate[Builder, P], R]) -> Callable[P, R]:
    """A primitive whose body writes LLVM IR; its annotations give the types that callers see."""
    declared = inspect.signature(emit)
    parameters = [parameter.annotation for parameter in declared.parameters.values()][1:]

    def primitive(*args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{emit.__name__} can be called only from a kernel")

    class Template(AbstractTemplate):
        key = primitive

        def generic(self, args: Any, kwargs: Any) -> Any:
            pairs = zip(parameters, args, strict=True)
            kinds = (arg if _keeps_type(p, arg) else NUMBA_TYPES[p] for p, arg in pairs)
            return NUMBA_TYPES[declared.return_annotation](*kinds)

    @extending.lower_builtin(primitive, types.VarArg(types.Any))
    def lower(context: Any, build: Builder, _: Any, args: Any) -> Any:
        values = (
            kind(*cgutils.unpack_tuple(build, arg)) if is_record(kind) else arg
            for kind, arg in zip(parameters, args, strict=True)
        )
        result = emit(build, *values)  # type: ignore[call-arg]
        return context.get_dummy_value() if result is None else result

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


for _pointer in (NUMBA_TYPES[Floats], HALVES, NUMBA_TYPES[Ints]):
    define_operator(operator.add, _pointer(_pointer, types.int64), _advance, _pointer)
    define_operator(bool, types.boolean(_pointer), _is_given, _pointer)
