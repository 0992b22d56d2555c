"""From a kernel's Python source to an object file with one C entry point."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, get_type_hints

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core.registry import cpu_target

from nntcli.kernels.executor import ENTRY
from nntcli.kernels.language import (
    FLOAT,
    HALVES,
    I64,
    NUMBA_TYPES,
    OPTIONS,
    SUBROUTINES,
    Builder,
    Ints,
    is_record,
)
from nntcli.kernels.target import TARGET
from nntcli.ops.axes import Walk

ENTRY_NAME = "entry"
FROM_EXECUTOR = ("task", "workspace")


def word_parameters(function: Callable[..., None]) -> dict[str, bool]:
    """The parameters that are read from the argument words, and whether each is a float."""
    hints, names = get_type_hints(function), inspect.signature(function).parameters
    return {name: hints[name] is float for name in names if name not in FROM_EXECUTOR}


def compile_object(function: Callable[..., None], halves: list[str]) -> bytes:
    """`halves` are the parameters that point at float16."""
    hints, names = get_type_hints(function), inspect.signature(function).parameters
    kinds = {name: HALVES if name in halves else _numba_type(hints[name]) for name in names}
    signature = types.void(*kinds.values())
    dispatcher = numba.njit(signature, no_cpython_wrapper=True, **OPTIONS)
    (compiled,) = dispatcher(function).overloads.values()

    machine = _target_machine()
    module = llvm.parse_assembly(compiled.library.get_llvm_str())
    module.link_in(llvm.parse_assembly(str(_entry_module(compiled.fndesc, kinds))))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for symbol in (*module.functions, *module.global_variables):
        if symbol.name != ENTRY_NAME and not symbol.is_declaration:
            symbol.linkage = "internal"
    # Only now: Numba would inline a helper whole at each call, before constants can prune it.
    for helper in module.functions:
        if helper.name != ENTRY_NAME and not helper.is_declaration:
            is_apart = any(helper.name.startswith(name) for name in SUBROUTINES)
            helper.add_function_attribute("noinline" if is_apart else "alwaysinline")
    _optimize(module, machine)
    return bytes(machine.emit_object(module))


def _numba_type(annotation: Any) -> Any:
    if is_record(annotation):
        members = [_numba_type(member) for member in get_type_hints(annotation).values()]
        return types.BaseTuple.from_types(members, annotation)
    return NUMBA_TYPES[Ints if annotation in (Any, Walk) else annotation]


def _entry_module(description: Any, kinds: dict[str, Any]) -> Any:
    """Unpacks the words and calls the kernel. Numba's own wrapper would need Python for errors."""
    context = cpu_target.target_context
    module = context.create_module(ENTRY_NAME)
    entry = ir.Function(module, ENTRY, ENTRY_NAME)
    # Otherwise LLVM turns loops into calls of memset and memcpy, or splits 512-bit vectors.
    for attribute in ('"no-builtins"', '"prefer-vector-width"="512"', "nounwind"):
        set.add(entry.attributes, attribute)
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
    if isinstance(kind, types.CPointer) or kind == HALVES:
        return build.inttoptr(next(words), context.get_value_type(kind))
    if isinstance(kind, types.Float):
        return build.fptrunc(build.bitcast(next(words), ir.DoubleType()), FLOAT)
    return build.trunc(next(words), context.get_value_type(kind))


def _target_machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(f"{TARGET.architecture}-unknown-linux-gnu")
    return target.create_target_machine(
        cpu=TARGET.cpu, features=TARGET.features, opt=3, reloc="pic", codemodel="small"
    )


def _optimize(module: Any, machine: Any) -> None:
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    # Kernels say where they want vectors; guessing only makes the code larger.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
