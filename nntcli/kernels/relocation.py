"""The loader's work: an entry point's offsets become addresses. See `executable/format.py`."""

from nntcli.kernels.language import Int32s, Ints, helper, kernel


@kernel
@helper
def relocate(words: Ints, source: Ints, relocations: Int32s, count: int, bases: Ints) -> None:
    """words[i] = source[i] + bases[pool], for each (i, pool) in relocations[count, 2].

    `words` is a copy of `source`, and may have been relocated before.
    """
    for number in range(count):
        index, pool = relocations[2 * number], relocations[2 * number + 1]
        address = source[index] + bases[pool]
        if words[index] != address:  # writing would take the line from the other threads' caches
            words[index] = address
