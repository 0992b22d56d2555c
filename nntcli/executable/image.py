"""An Image is an Executable in the form that an exported object holds: read-only 64-bit words.

`exchange/c/image.py` writes these records, and the kernels in `kernels/embedded/` read them. They
hold no address, so that they need no relocation and all instances of a model share them.
"""

from enum import IntEnum
from typing import NamedTuple

BUFFER_BYTES = 2**16
"""Files are read and written this much at a time."""

MAX_THREADS = 256


class Span(NamedTuple):
    """A list of bytes, words or records. In an image, `address` counts from its own word."""

    address: int
    length: int


class Area(IntEnum):
    MEMORY = 0  # the instance's
    CODE = 1
    SWAP_FILE = 2
    WEIGHT_FILE = 3  # the offset is the number of the `SavedTensor` that starts there
    SYSCALL = 4
    PREFETCHER = 5
    ARGUMENT = 6  # an `Array`


class Place(NamedTuple):
    area: int
    offset: int


class Entry(NamedTuple):
    """An `EntryPoint`. One that a model lacks has no calls."""

    words: Span
    relocations: Span
    call_count: int
    samples: int  # or positions of a sequence


class Array(NamedTuple):
    """One of the caller's arrays of floats."""

    pool: int
    sample_bytes: int  # or those of a position


class SavedTensor(NamedTuple):
    name: Span  # as JSON spells it, without the quotes
    type_code: Span
    shape: Span
    strides: Span  # in values; empty if it is in the file's own order
    size: int  # bytes
    value_bytes: int
    exponents: int  # the exponent bits of the floats in a word; 0 for integers
    is_optimizer_state: int
    place: Place


class Key(IntEnum):
    """The metadata of a weight file that an object reads. Those before OPTIMIZER are numbers."""

    FORMAT = 0
    CHECKSUM = 1
    ITERATION = 2
    STEPS_AT_SCALE = 3
    LOSS_SCALE_BITS = 4
    OPTIMIZER = 5
    PREPARATION = 6
    PACKED = 7


class Note(NamedTuple):
    key: Span
    value: Span  # within `WeightFile.header`; empty if that has none


class WeightFile(NamedTuple):
    """What the model saves, and so what it expects of a file."""

    header: Span  # numbers are left as zeros
    notes: Span  # a Note for each Key
    tensors: Span  # of SavedTensor, in the order of the file
    state_prefix: Span  # of the names of the optimizer's tensors
    size: int


class Constant(NamedTuple):
    """Bytes that an instance's memory starts with."""

    offset: int
    content: Span


class State(IntEnum):
    """The first words of an instance's memory. A C program's handle points at them."""

    LIBC = 0
    IMAGE = 1
    CODE = 2
    SIZE = 3  # bytes of memory
    WEIGHT_FILE = 4  # descriptors, or -1
    SWAP_FILE = 5
    LINKED = 6  # the address in the image from which `Layout.words` was copied
    NEXT_POSITION = 7  # of the sequence in the caches
    IS_BUSY = 8
    PREFETCHER = 16
    TEAM = 32


class Layout(NamedTuple):
    """Offsets in an instance's memory."""

    bases: int  # a word for each pool
    positions: int  # a word for each SavedTensor: where it starts in the open weight file
    words: int  # of the entry point that ran last
    buffer: int
    arena: int
    workspaces: int  # one for each thread, and so at the end
    workspace_bytes: int


class Controls(NamedTuple):
    """The offsets in an instance's memory of the tensors in `ops/controls.py`."""

    clock: int
    loss: int
    step_outcome: int
    loss_scale: int
    steps_at_scale: int
    first_position: int
    bad_index: int
    bad_transfer: int
    bad_value: int


class Image(NamedTuple):
    features: Span  # of Feature
    max_threads: int
    run_worker: int  # offsets in the code
    run_prefetcher: int
    layout: Layout
    controls: Controls
    constants: Span  # of Constant
    pools: Span  # of Place
    uses_files: int  # in its steps
    swap_file_bytes: int
    swap_folder: Span  # with a zero after it; empty for that of the weight file
    weight_file: WeightFile

    inputs: Span  # of Array
    labels: Span
    outputs: Span
    predictions: Span  # of Entry: from the largest batch to one sample
    train: Entry
    undo: Entry  # restores the statistics that a failed step has changed
    initialize_masters: Entry

    sequence_input: Array
    sequence_output: Array
    sequence_runs: Span  # of Entry: from the longest to one position, which alone has an output
    start_sequence: Entry
    max_positions: int
