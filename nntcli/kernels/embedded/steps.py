"""Runs an instance's entry points on the caller's arrays."""

from nntcli.executable.format import WORD_BYTES
from nntcli.executable.image import Array, Entry, Span, State
from nntcli.executable.status import Status
from nntcli.kernels.access import address_of, words_at
from nntcli.kernels.embedded.records import array_at, image_of, libc_of, words_in
from nntcli.kernels.executor import CALL_WORDS, run_calls
from nntcli.kernels.language import Ints, helper, subroutine
from nntcli.kernels.libc import int32s_at, memcpy, stack_words, syscall_of
from nntcli.kernels.relocation import relocate

room_for_faults = stack_words(4)


@helper
def are_given(addresses: Ints, arrays: Span) -> bool:
    if not addresses:
        return arrays.length == 0
    for number in range(arrays.length):  # noqa: SIM110 - Numba has no generator expressions
        if not addresses[number]:
            return False
    return True


@helper
def bind_array(net: Ints, array: Array, address: int, first_sample: int) -> None:
    bases = words_in(net, image_of(net).layout.bases)
    bases[array.pool] = address + first_sample * array.sample_bytes


@helper
def bind_arrays(net: Ints, arrays: Span, addresses: Ints, first_sample: int) -> None:
    for number in range(arrays.length):
        bind_array(net, array_at(arrays.address, number), addresses[number], first_sample)


@subroutine
def run_entry(net: Ints, entry: Entry) -> int:
    """Returns a Status. All entry points take turns in one block of words, to save memory."""
    if not entry.call_count:
        return Status.OK.value
    libc, image = libc_of(net), image_of(net)
    words, source = words_in(net, image.layout.words), entry.words
    if net[State.LINKED.value] != source.address:
        memcpy(libc, address_of(words), source.address, WORD_BYTES * source.length)
        net[State.LINKED.value] = source.address
    relocations, bases = entry.relocations, words_in(net, image.layout.bases)
    relocate(
        words, words_at(source.address), int32s_at(relocations.address), relocations.length, bases
    )

    bad_value = words_in(net, image.controls.bad_value)
    bad_index = words_in(net, image.controls.bad_index)
    bad_transfer = words_in(net, image.controls.bad_transfer)
    bad_value[0] = bad_index[0] = 0
    faults = room_for_faults()  # the words at which `run_calls` stops, and a null to end the list
    faults[0], faults[1] = address_of(bad_value), address_of(bad_index)
    faults[2], faults[3] = address_of(bad_transfer), 0
    calls = address_of(words + (source.length - CALL_WORDS * entry.call_count))
    team, untimed = net + State.TEAM.value, words_at(0)
    run_calls(syscall_of(libc), team, calls, entry.call_count, faults, untimed)

    if bad_transfer[0]:  # it stays set: only some weights may have been updated
        return Status.SWAP_FAILED.value
    return Status.OUT_OF_RANGE.value if bad_index[0] else bad_value[0]
