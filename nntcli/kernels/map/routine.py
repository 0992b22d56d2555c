"""What the formula interpreter is given, by a Map or by a product's epilogue. It needs no Numba."""

from nntcli.ops.bytecode import Routine, Word, assemble
from nntcli.ops.map import Field, Source, operand, slot_bytes

__all__ = ["Field", "Routine", "Source", "Word", "assemble", "operand", "slot_bytes"]
