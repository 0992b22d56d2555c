"""Turns an ELF object into a block of code that runs at any multiple of CODE_ALIGNMENT.

Kernels call nothing outside themselves, so the only relocations are to their own constants.
"""

import io
import struct
from typing import Any

from elftools.elf.elffile import ELFFile

from nntcli.executable.format import CODE_ALIGNMENT

# Relocation types, as the two processors' ELF supplements number them.
RELATIVE_32 = (2, 4, 261)  # R_X86_64_PC32, R_X86_64_PLT32, R_AARCH64_PREL32
RELATIVE_PAGE = 275  # R_AARCH64_ADR_PREL_PG_HI21
# R_AARCH64_{ADD,LDST*}_ABS_LO12_NC: an offset within the page, in units of the access's size.
PAGE_OFFSET_UNITS = {277: 1, 278: 1, 284: 2, 285: 4, 286: 8, 299: 16}
ADRP_BIT = 1 << 31  # without it, the instruction is an ADR
ADR_REACH = 1 << 20


def load_object(object_file: bytes, entry_name: str) -> tuple[bytes, int]:
    """The code, and the offset of the entry point in it."""
    elf = ELFFile(io.BytesIO(object_file))
    code, starts = bytearray(), {}
    for index, section in enumerate(elf.iter_sections()):
        if section.name.startswith((".text", ".rodata")):
            code += bytes(-len(code) % CODE_ALIGNMENT)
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
            word = _patched(word, relocation["r_info_type"], site, target + relocation["r_addend"])
            struct.pack_into("<I", code, site, word)
    return bytes(code), address_of(symbols.get_symbol_by_name(entry_name)[0])


def _patched(word: int, kind: int, site: int, target: int) -> int:
    """The 32-bit word at `site`, made to refer to `target`."""
    if kind in RELATIVE_32:
        return word | (target - site) % 2**32
    if kind == RELATIVE_PAGE:
        return _as_adr(word, (target & ~0xFFF) - site)
    if kind in PAGE_OFFSET_UNITS:
        return word | (target & 0xFFF) // PAGE_OFFSET_UNITS[kind] << 10
    raise ValueError(f"cannot resolve a relocation of type {kind}")


def _as_adr(adrp: int, distance: int) -> int:
    """ADR counts bytes where ADRP counts pages, so the code need not start on a page.

    It also avoids Cortex-A53's erratum 843419, in which an ADRP near a page's end misleads a load.
    """
    if not -ADR_REACH <= distance < ADR_REACH:
        raise ValueError("the kernel is too large to reach its constants")
    bits = distance % (2 * ADR_REACH)
    return adrp & ~ADRP_BIT | (bits & 3) << 29 | (bits >> 2) << 5
