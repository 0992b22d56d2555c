"""Reads an Image's records, and finds the parts of an instance. `net` points at its `State`."""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, TypeVar, get_type_hints

from numba import types
from numba.core.registry import cpu_target

from nntcli.executable import image
from nntcli.executable.format import FILE_SPAN, WORD_BYTES, Prefetcher
from nntcli.executable.image import Area, Image, Place, Span, State
from nntcli.kernels.access import address_of, words_at
from nntcli.kernels.language import I64, Builder, Ints, helper, instruction, is_record
from nntcli.kernels.libc import syscall_of

Record = TypeVar("Record")


def _numba_type(kind: Any) -> Any:
    if not is_record(kind):
        return types.int64
    return types.BaseTuple.from_types(list(map(_numba_type, get_type_hints(kind).values())), kind)


def _word_count(kind: Any) -> int:
    return sum(map(_word_count, get_type_hints(kind).values())) if is_record(kind) else 1


def _load(build: Builder, kind: Any, addresses: Iterator[Any]) -> Any:
    def word_at(address: Any) -> Any:
        return build.load(build.inttoptr(address, I64.as_pointer()))

    if not is_record(kind):
        return word_at(next(addresses))
    if kind is Span:
        own = next(addresses)
        members = [build.add(own, word_at(own)), word_at(next(addresses))]
    else:
        members = [_load(build, member, addresses) for member in get_type_hints(kind).values()]
    return cpu_target.target_context.make_tuple(build, _numba_type(kind), members)


def _reader(kind: type[Record]) -> Callable[[int, int], Record]:
    """Makes the instruction that loads record `number` of those that start at an address."""

    def record_at(build: Builder, address: int, number: int) -> Any:
        start = build.add(address, build.mul(number, I64(WORD_BYTES * _word_count(kind))))
        return _load(build, kind, (build.add(start, I64(n)) for n in count(0, WORD_BYTES)))

    return instruction(record_at, _numba_type(kind))


image_at, place_at, entry_at = _reader(Image), _reader(Place), _reader(image.Entry)
array_at, constant_at = _reader(image.Array), _reader(image.Constant)
note_at, tensor_at = _reader(image.Note), _reader(image.SavedTensor)


@helper
def image_of(net: Ints) -> Image:
    return image_at(net[State.IMAGE.value], 0)


@helper
def libc_of(net: Ints) -> Ints:
    return words_at(net[State.LIBC.value])


@helper
def words_in(net: Ints, offset: int) -> Ints:
    return words_at(address_of(net) + offset)


@helper
def address_at(net: Ints, place: Place) -> int:
    """In memory, or in a file as `FILE_SPAN` describes."""
    if place.area == Area.MEMORY:
        return address_of(net) + place.offset
    if place.area == Area.CODE:
        return net[State.CODE.value] + place.offset
    if place.area == Area.SWAP_FILE:
        return net[State.SWAP_FILE.value] * FILE_SPAN + place.offset
    if place.area == Area.WEIGHT_FILE:
        positions = words_in(net, image_of(net).layout.positions)
        return net[State.WEIGHT_FILE.value] * FILE_SPAN + positions[place.offset]
    if place.area == Area.SYSCALL:
        return syscall_of(libc_of(net))
    if place.area == Area.PREFETCHER:
        return net[State.PREFETCHER.value + Prefetcher.WRITER.value]
    return 0  # an argument gets its address in each call
