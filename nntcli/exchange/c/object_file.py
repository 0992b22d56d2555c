"""Puts machine code and an Image into an ELF object, behind C functions. LLVM writes the file.

The kernels are already linked, and the Image has no addresses. So all that is left to the
application's linker is the table of C_FUNCTIONS.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from nntcli.exchange.c.image import WrittenImage
from nntcli.exchange.c.interface import Function
from nntcli.executable.format import C_FUNCTIONS, CODE_ALIGNMENT, MachineCode
from nntcli.executable.status import MESSAGES, Status
from nntcli.executable.target import Target

UNKNOWN_STATUS = "there is no such status"


class Code(NamedTuple):
    """Kernels, one after another."""

    kernels: Mapping[str, MachineCode]
    offsets: dict[str, int]
    content: bytes


def join_kernels(kernels: Mapping[str, MachineCode]) -> Code:
    offsets, content = {}, bytearray()
    for name, kernel in kernels.items():
        content += bytes(-len(content) % CODE_ALIGNMENT)
        offsets[name] = len(content)
        content += kernel.code
    return Code(kernels, offsets, bytes(content))


def object_file(
    prefix: str, functions: Sequence[Function], code: Code, image: WrittenImage, baseline: Target
) -> bytes:
    import llvmlite.binding as llvm

    from nntcli.kernels.machine import target_machine

    libc = ", ".join(f"ptr @{name}" for name in C_FUNCTIONS)
    # A function's prologue is the one place where LLVM puts given bytes among its code.
    lines = [
        f"define internal void @{prefix}_kernels() naked nounwind",
        f"  align {CODE_ALIGNMENT} prologue {_bytes(code.content)}",
        "  { unreachable }",
        f"@{prefix}_image = internal constant {_bytes(image.content)}, align 64",
        *(f"declare void @{name}()" for name in C_FUNCTIONS),
        f"@{prefix}_libc = internal constant [{len(C_FUNCTIONS)} x ptr] [{libc}]",
        *(line for function in functions for line in _wrapper(prefix, function, code, image)),
        *_error_function(prefix),
    ]
    machine, module = target_machine(baseline), llvm.parse_assembly("\n".join(lines))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    return bytes(machine.emit_object(module))


def _wrapper(prefix: str, function: Function, code: Code, image: WrittenImage) -> Iterator[str]:
    """The C function: it writes its kernel's arguments as words, and calls it."""
    kernel, name = code.kernels[function.name], function.name.replace("net", prefix, 1)
    types = {key: "i32" if kind == "int " else "ptr" for key, kind in function.parameters.items()}
    parameters = ", ".join(f"{kind} %{key}" for key, kind in types.items())
    supplied = {
        "libc": f"@{prefix}_libc",
        "image": f"getelementptr (i8, ptr @{prefix}_image, i64 {image.start})",
        "code": f"@{prefix}_kernels",
    }
    yield f"define {'i32' if function.returns_status else 'void'} @{name}({parameters}) nounwind {{"
    yield "  %status = alloca i64"
    yield f"  %words = alloca i64, i64 {len(kernel.parameters)}"
    for index, key in enumerate(kernel.parameters):
        value = f"ptr {supplied.get(key, f'%{key}')}"
        if types.get(key) == "i32":
            yield f"  %{key}.wide = sext i32 %{key} to i64"
            value = f"i64 %{key}.wide"
        yield f"  %{key}.word = getelementptr i64, ptr %words, i64 {index}"
        yield f"  store {value}, ptr %{key}.word"
    entry = code.offsets[function.name] + kernel.entry
    yield f"  %entry = getelementptr i8, ptr @{prefix}_kernels, i64 {entry}"
    yield "  call void %entry(ptr %words, i64 0, ptr null)"
    yield "  %result = load i32, ptr %status"
    yield "  ret i32 %result\n}" if function.returns_status else "  ret void\n}"


def _error_function(prefix: str) -> Iterator[str]:
    """It picks a row of a table of texts. The last row is for any number that is no status."""
    texts = [*(MESSAGES[status] for status in Status), UNKNOWN_STATUS]
    width = max(map(len, texts)) + 1
    table = b"".join(text.encode().ljust(width, b"\0") for text in texts)
    yield f"@{prefix}_messages = internal constant {_bytes(table)}"
    yield f"define ptr @{prefix}_error(i32 %status) nounwind {{"
    yield f"  %row = call i32 @llvm.umin.i32(i32 %status, i32 {len(Status)})"
    yield f"  %text = getelementptr [{width} x i8], ptr @{prefix}_messages, i32 %row"
    yield "  ret ptr %text\n}"


def _bytes(content: bytes) -> str:
    escaped = content.hex("\\")
    return f'[{len(content)} x i8] c"\\{escaped}"'
