"""What an exported model's functions return. Programs compile these numbers in, so only append."""

from enum import IntEnum, auto


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = auto()
    UNSUPPORTED_CPU = auto()
    NO_MEMORY = auto()
    NO_THREADS = auto()
    CANNOT_READ = auto()
    DAMAGED_FILE = auto()
    NEWER_FILE = auto()
    OTHER_MODEL = auto()
    OTHER_PREPARATION = auto()
    NOT_FINITE = auto()
    OUT_OF_RANGE = auto()
    DIVERGED = auto()
    DISK_FULL = auto()
    CANNOT_WRITE = auto()
    NO_SWAP_FILE = auto()
    SWAP_FAILED = auto()
    BAD_POSITION = auto()
    BUSY = auto()
    FORKED = auto()


MESSAGES = {
    Status.OK: "no error",
    Status.BAD_ARGUMENT: "a pointer is NULL, or a count is out of range",
    Status.UNSUPPORTED_CPU: "this CPU lacks instructions of the model's target; "
    "export it with another --target",
    Status.NO_MEMORY: "the system refused the memory; export the model with a --memory-budget",
    Status.NO_THREADS: "the system refused a thread; ask for fewer",
    Status.CANNOT_READ: "the weight file is missing or cannot be read",
    Status.DAMAGED_FILE: "the weight file is damaged, or is not a safetensors file",
    Status.NEWER_FILE: "the weight file is from a newer nntcli; export the model again",
    Status.OTHER_MODEL: "the weight file has other weights, shapes or types than this model; "
    "use the file that was exported with it",
    Status.OTHER_PREPARATION: "the weights expect other scaling, classes or columns than this "
    "model has; export it again with those weights",
    Status.NOT_FINITE: "an input or label is NaN or infinity",
    Status.OUT_OF_RANGE: "an index, class number or probability is out of range",
    Status.DIVERGED: "the loss or a weight is NaN or far too large; "
    "scale the inputs, or lower the learning rate",
    Status.DISK_FULL: "there is no room on the disk",
    Status.CANNOT_WRITE: "the file cannot be written there",
    Status.NO_SWAP_FILE: "no swap file can be made; name a folder with fsu_path when exporting",
    Status.SWAP_FAILED: "the swap file or the weight file failed while in use; "
    "close the model, and open its last save",
    Status.BAD_POSITION: "the position is neither 0 nor the sequence's end, or there is no room",
    Status.BUSY: "another thread is using this model, or another program is saving this file",
    Status.FORKED: "the model's swap file belongs to the parent process; open it after the fork",
}
