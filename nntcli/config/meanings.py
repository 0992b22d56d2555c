"""Reads what each key means from the string that follows its declaration in the source.

Python discards those strings, so they cost a run no memory. Only the schema and the manual's
reference pages read them.
"""

import ast
import inspect
from functools import cache
from itertools import pairwise
from pathlib import Path

from nntcli.config.keys import Keys


def meanings(keys: type[Keys]) -> dict[str, str]:
    """Returns each key's meaning, on one line. A subclass inherits those that it does not give."""
    found: dict[str, str] = {}
    for base in reversed(keys.__mro__):
        if issubclass(base, Keys):
            found |= _field_docstrings(inspect.getfile(base)).get(base.__name__, {})
    return {name: text for name, text in found.items() if name in keys.declared()}


@cache
def _field_docstrings(file: str) -> dict[str, dict[str, str]]:
    """For each class of a source file, the docstring of each field that has one."""
    statements = ast.parse(Path(file).read_bytes()).body
    return {each.name: _of_class(each) for each in statements if isinstance(each, ast.ClassDef)}


def _of_class(definition: ast.ClassDef) -> dict[str, str]:
    docstrings = {}
    for pair in pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings
