"""From a kernel's Python source to an object file with one C entry point."""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_type_hints

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core.codegen import JITCPUCodegen
from numba.core.errors import TypingError
from numba.core.registry import cpu_target

from nntcli.executable.format import FLOAT_PARAMETER, WORD_PARAMETER
from nntcli.kernels.executor import ENTRY
from nntcli.kernels.language import (
    FLOAT,
    I64,
    NUMBA_TYPES,
    OPTIONS,
    POINTERS,
    SUBROUTINES,
    USUAL_DTYPES,
    Builder,
    Floats,
    Indices,
    Ints,
    is_record,
)
from nntcli.kernels.machine import target_machine
from nntcli.kernels.storage import STORAGE
from nntcli.kernels.target import TARGET
from nntcli.ops.axes import Table, Walk
from nntcli.ops.dtypes import BY_NAME, DType, Kind

ENTRY_NAME = "entry"
FROM_EXECUTOR = ("task", "workspace")


def word_parameters(function: Callable[..., None], choices: list[str]) -> dict[str, str]:
    """The parameters that are read from the argument words; see `MachineCode.parameters`."""
    hints, chosen = get_type_hints(function), _chosen_dtypes(function, choices)
    parameters = {}
    for name in inspect.signature(function).parameters:
        if name in FROM_EXECUTOR:
            continue
        if hints[name] in USUAL_DTYPES:
            parameters[name] = chosen.get(name, USUAL_DTYPES[hints[name]]).name
        else:
            parameters[name] = FLOAT_PARAMETER if hints[name] is float else WORD_PARAMETER
    return parameters


class UnsupportedTypeError(TypeError):
    """A kernel was asked for with a type that it cannot load or store."""


def compile_object(function: Callable[..., None], choices: list[str]) -> bytes:
    """Each of `choices` gives the type that one parameter points at, as in `weight=float16`."""
    hints, names = get_type_hints(function), inspect.signature(function).parameters
    kinds = {name: _numba_type(hints[name]) for name in names}
    kinds |= {name: POINTERS[dtype] for name, dtype in _chosen_dtypes(function, choices).items()}
    dispatcher = numba.njit(types.void(*kinds.values()), no_cpython_wrapper=True, **OPTIONS)
    try:
        with _without_host_code():
            (compiled,) = dispatcher(function).overloads.values()
    except TypingError as error:
        if not choices:
            raise
        cause = f"the kernel {function.__name__} does not compile with {', '.join(choices)}"
        hint = "Only float32 can be indexed; other types need `load` and `store`."
        raise UnsupportedTypeError(f"{cause}. {hint}") from error

    machine = target_machine(TARGET)
    module = _parse_with_attributes(compiled.library.get_llvm_str())
    module.link_in(_parse_with_attributes(str(_entry_module(compiled.fndesc, kinds))))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != ENTRY_NAME and not symbol.is_declaration:
            symbol.linkage = "internal"
    # LLVM inlines, since Numba would copy a whole helper to each call before constants prune it.
    for helper in module.functions:
        if helper.name != ENTRY_NAME and not helper.is_declaration:
            is_subroutine = any(helper.name.startswith(name) for name in SUBROUTINES)
            helper.add_function_attribute("noinline" if is_subroutine else "alwaysinline")
    _optimize(module, machine)
    return bytes(machine.emit_object(module))


def _parse_with_attributes(text: str) -> Any:
    """Edits the text of each function, as llvmlite cannot add such attributes to a parsed one."""
    # Otherwise LLVM turns loops into calls of memset and memcpy, or splits 512-bit vectors.
    attributes = '"no-builtins" "prefer-vector-width"="512" nounwind'
    if TARGET.tune:
        attributes += f' "tune-cpu"="{TARGET.tune}"'
    signature = r"(?m)^define .*\)( \w*unnamed_addr)?"
    return llvm.parse_assembly(re.sub(signature, rf"\g<0> {attributes}", text))


@contextmanager
def _without_host_code() -> Iterator[None]:
    """Makes Numba stop at LLVM IR.

    It would also translate each function for this CPU, which fails on another CPU's instructions.
    """
    originals = {name: getattr(JITCPUCodegen, name) for name in ("_add_module", "set_env")}
    for name in originals:
        setattr(JITCPUCodegen, name, lambda *args: None)
    try:
        yield
    finally:
        for name, method in originals.items():
            setattr(JITCPUCodegen, name, method)


def _chosen_dtypes(function: Callable[..., None], choices: list[str]) -> dict[str, DType]:
    hints, chosen = get_type_hints(function), {}
    for choice in choices:
        name, _, type_name = choice.partition("=")
        if name not in hints:
            continue  # the op has a view that this kernel does not take
        supported = [dtype.name for dtype in _supported_dtypes(hints[name])]
        if type_name not in supported:
            raise UnsupportedTypeError(
                f"the kernel {function.__name__} cannot take {type_name} for '{name}', "
                f"only: {', '.join(supported) or 'a number'}"
            )
        chosen[name] = BY_NAME[type_name]
    return chosen


def _supported_dtypes(annotation: Any) -> list[DType]:
    if annotation is Floats:
        return [dtype for dtype in STORAGE if dtype.kind is Kind.FLOAT]
    if annotation is Indices:
        return list(STORAGE)
    return [USUAL_DTYPES[annotation]] if annotation in USUAL_DTYPES else []


def _numba_type(annotation: Any) -> Any:
    if is_record(annotation):
        members = [_numba_type(member) for member in get_type_hints(annotation).values()]
        return types.BaseTuple.from_types(members, annotation)
    return NUMBA_TYPES[Ints if annotation in (Any, Table, Walk) else annotation]


def _entry_module(description: Any, kinds: dict[str, Any]) -> Any:
    """Unpacks the words and calls the kernel. Numba's own wrapper would need Python for errors."""
    context = cpu_target.target_context
    module = context.create_module(ENTRY_NAME)
    entry = ir.Function(module, ENTRY, ENTRY_NAME)
    build = ir.IRBuilder(entry.append_basic_block())
    address, *passed = entry.args
    given = dict(zip(FROM_EXECUTOR, passed, strict=True))
    words = (build.load(build.gep(address, [I64(index)])) for index in range(2**16))
    arguments = [given.get(name) or _unpack(build, kind, words) for name, kind in kinds.items()]
    callee = context.declare_function(module, description)
    context.call_conv.call_function(build, callee, types.void, list(kinds.values()), arguments)
    build.ret_void()
    return module


def _unpack(build: Builder, kind: Any, words: Iterator[Any]) -> Any:
    context = cpu_target.target_context
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(build, kind, [_unpack(build, member, words) for member in kind])
    if isinstance(kind, types.CPointer) or kind in POINTERS.values():
        return build.inttoptr(next(words), context.get_value_type(kind))
    if isinstance(kind, types.Float):
        double = build.bitcast(next(words), ir.DoubleType())
        return double if kind == types.float64 else build.fptrunc(double, FLOAT)
    return build.trunc(next(words), context.get_value_type(kind))


def _optimize(module: Any, machine: Any) -> None:
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels are vectorized by hand. Automatic vectorization would only make the code larger.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
