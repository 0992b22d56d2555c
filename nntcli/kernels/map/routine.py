"""What the formula interpreter is given, by a Map or by a product's epilogue. It needs no Numba."""

from nntcli.ops.bytecode import Routine, Word, assemble
from nntcli.ops.map import TYPE_CODES, Field, operand, slot_bytes

__all__ = ["TYPE_CODES", "Field", "Routine", "Word", "assemble", "operand", "slot_bytes"]
