"""An exported model's type and functions are named after its file."""

import re
from pathlib import Path

from nntcli.errors import InputError

KEYWORDS = (
    "alignas alignof and asm auto bitand bitor bool break case catch char class compl concept "
    "const consteval constexpr constinit continue decltype default delete do double else enum "
    "explicit export extern false float for friend goto if inline int long mutable namespace new "
    "noexcept not nullptr operator or private protected public register requires restrict return "
    "short signed sizeof static struct switch template this throw true try typedef typeid "
    "typename typeof union unsigned using virtual void volatile while xor"
)
"""Of C and C++, as far as a file might be called so."""

TAKEN = "NULL linux main std unix fts iconv mq sem shm"
"""Compilers define the first five. The others' NAME_open would replace that of the C library."""


def prefix_of(path: Path) -> str:
    prefix = re.sub(r"[-. ]", "_", path.stem)
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix):
        problem = "cannot be a name in C"
        hint = "Start with a letter, and use only letters, digits and underscores, as in net.o."
    elif prefix in KEYWORDS.split() + TAKEN.split():
        problem, hint = "has a meaning in C or C++", f"Choose another name, such as {prefix}_net.o."
    else:
        return prefix
    cause = f"the C functions are named after the file, and '{prefix}' {problem}"
    raise InputError(path, cause, hint)
