"""Turns an ELF object into a block of code that runs at any page boundary.

Kernels call nothing outside themselves, so the only relocations are to their own constants.
"""

import io
import struct
from typing import Any

from elftools.elf.elffile import ELFFile

# Relocation types, as the two processors' ELF supplements number them.
RELATIVE_32 = (2, 4, 261)  # R_X86_64_PC32, R_X86_64_PLT32, R_AARCH64_PREL32
RELATIVE_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
# R_AARCH64_{ADD,LDST*}_ABS_LO12_NC: an offset within the page, in units of the access's size.
PAGE_OFFSET_UNITS = {277: 1, 278: 1, 284: 2, 285: 4, 286: 8, 299: 16}


def load_object(object_file: bytes, entry_name: str) -> tuple[bytes, int]:
    """The code, and the offset of the entry point in it."""
    elf = ELFFile(io.BytesIO(object_file))
    code, starts = bytearray(), {}
    for index, section in enumerate(elf.iter_sections()):
        if section.name.startswith((".text", ".rodata")):
            code += bytes(-len(code) % 64)
            starts[index] = len(code)
            code += section.data()
    symbols = elf.get_section_by_name(".symtab")

    def address_of(symbol: Any) -> int:
        if symbol["st_shndx"] not in starts:
            raise ValueError(f"the kernel needs '{symbol.name}', which is not in its code")
        return int(starts[symbol["st_shndx"]] + symbol["st_value"])

    for section in elf.iter_sections("SHT_RELA"):
        if section["sh_info"] not in starts:
            continue
        for relocation in section.iter_relocations():
            site = starts[section["sh_info"]] + relocation["r_offset"]
            target = address_of(symbols.get_symbol(relocation["r_info_sym"]))
            (word,) = struct.unpack_from("<I", code, site)
            word |= _reference(relocation["r_info_type"], site, target + relocation["r_addend"])
            struct.pack_into("<I", code, site, word)
    return bytes(code), address_of(symbols.get_symbol_by_name(entry_name)[0])


def _reference(kind: int, site: int, target: int) -> int:
    """The bits that the 32-bit word at `site` needs to refer to `target`."""
    if kind in RELATIVE_32:
        return (target - site) % 2**32
    if kind == RELATIVE_PAGE:
        pages = ((target >> 12) - (site >> 12)) % 2**21
        return (pages & 3) << 29 | (pages >> 2) << 5
    if kind in PAGE_OFFSET_UNITS:
        return (target & 0xFFF) // PAGE_OFFSET_UNITS[kind] << 10
    raise ValueError(f"cannot resolve a relocation of type {kind}")
