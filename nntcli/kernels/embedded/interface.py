"""The functions that a C program calls. `exchange/c/interface.py` declares and documents them.

Each gets the C function's parameters by their names, and puts its result in status[0]. They are
compiled for the oldest CPU of an architecture, so that they can refuse it.
"""

from nntcli.executable.format import C_FUNCTIONS, Team
from nntcli.executable.image import State
from nntcli.executable.status import Status
from nntcli.kernels import libc as c
from nntcli.kernels.access import address_of, floats_at, words_at
from nntcli.kernels.embedded import files
from nntcli.kernels.embedded.cpu import has_features
from nntcli.kernels.embedded.instance import (
    free_instance,
    new_instance,
    start_instance,
    usable_cpus,
)
from nntcli.kernels.embedded.records import entry_at, image_at, image_of, libc_of, words_in
from nntcli.kernels.embedded.steps import are_given, bind_array, bind_arrays, run_entry
from nntcli.kernels.embedded.weights import write_weight_file
from nntcli.kernels.executor import atomic_store, compare_exchange
from nntcli.kernels.language import Floats, Ints, helper, kernel
from nntcli.ops.bookkeeping import StepOutcome

GETAUXVAL = C_FUNCTIONS.index("getauxval")


@kernel
def net_open(
    status: Ints, libc: Ints, image: int, code: int, model: Ints, weights: int, threads: int
) -> None:
    if model:
        model[0] = 0
    features = image_at(image, 0).features
    if not (model and weights and threads >= 0):
        status[0] = Status.BAD_ARGUMENT.value
        return
    if not has_features(libc[GETAUXVAL], words_at(features.address), features.length):
        status[0] = Status.UNSUPPORTED_CPU.value
        return
    count = min(threads or usable_cpus(libc), image_at(image, 0).max_threads)
    net = new_instance(libc, image, code, count)
    status[0] = start_instance(net, weights, count) if net else Status.NO_MEMORY.value
    if status[0] == Status.OK:
        model[0] = address_of(net)
    elif net:
        free_instance(net)


@kernel
def net_close(model: Ints) -> None:
    if model:
        free_instance(model)


@helper
def enter(net: Ints, status: Ints) -> bool:
    """Whether the instance can be used. If so, it is this thread's until it calls `leave`."""
    if not net:
        status[0] = Status.BAD_ARGUMENT.value
    elif not compare_exchange(net + State.IS_BUSY.value, 0, 1):
        status[0] = Status.BUSY.value
    else:
        status[0] = check_files(net)
        if status[0]:
            leave(net)
    return status[0] == Status.OK


@helper
def check_files(net: Ints) -> int:
    """Whether the files that the steps use are still fit for that."""
    libc, image = libc_of(net), image_of(net)
    if words_in(net, image.controls.bad_transfer)[0]:
        return Status.SWAP_FAILED.value
    if not image.swap_file_bytes:
        return Status.OK.value
    if net[State.TEAM.value + Team.PROCESS.value] != c.getpid(libc):
        return Status.FORKED.value  # it would write over its parent's weights
    if not files.is_within_size_limit(libc, image.swap_file_bytes):
        return Status.DISK_FULL.value
    return Status.OK.value


@helper
def leave(net: Ints) -> None:
    atomic_store(net + State.IS_BUSY.value, 0)


@kernel
def net_predict(status: Ints, model: Ints, samples: int, inputs: Ints, outputs: Ints) -> None:
    if enter(model, status):
        status[0] = predict(model, samples, inputs, outputs)
        leave(model)


@helper
def predict(net: Ints, samples: int, inputs: Ints, outputs: Ints) -> int:
    image = image_of(net)
    if samples == 0:
        return Status.OK.value
    if not (samples > 0 and are_given(inputs, image.inputs) and are_given(outputs, image.outputs)):
        return Status.BAD_ARGUMENT.value
    net[State.NEXT_POSITION.value] = 0  # the caches share their memory with the other steps
    done = 0
    for number in range(image.predictions.length):
        entry = entry_at(image.predictions.address, number)
        while done + entry.samples <= samples:
            bind_arrays(net, image.inputs, inputs, done)
            bind_arrays(net, image.outputs, outputs, done)
            status = run_entry(net, entry)
            if status:
                return status
            done += entry.samples
    return Status.OK.value


@kernel
def net_train(status: Ints, model: Ints, inputs: Ints, labels: Ints, loss: Floats) -> None:
    if enter(model, status):
        status[0] = train(model, inputs, labels)
        if loss and status[0] == Status.OK:
            loss[0] = floats_at(address_of(model) + image_of(model).controls.loss)[0]
        leave(model)


@helper
def train(net: Ints, inputs: Ints, labels: Ints) -> int:
    image = image_of(net)
    if not (are_given(inputs, image.inputs) and are_given(labels, image.labels)):
        return Status.BAD_ARGUMENT.value
    net[State.NEXT_POSITION.value] = 0
    bind_arrays(net, image.inputs, inputs, 0)
    bind_arrays(net, image.labels, labels, 0)
    loss_scale = floats_at(address_of(net) + image.controls.loss_scale)
    steps_at_scale = words_in(net, image.controls.steps_at_scale)
    before = loss_scale[0], steps_at_scale[0]
    status = run_step(net)
    if status:
        loss_scale[0], steps_at_scale[0] = before
    return status


@helper
def run_step(net: Ints) -> int:
    """A step whose float16 derivatives overflow is tried again, with a smaller loss scale."""
    image = image_of(net)
    outcome = words_in(net, image.controls.step_outcome)
    while True:
        status = run_entry(net, image.train)
        if status:
            return run_entry(net, image.undo) or status
        if outcome[0] != StepOutcome.RETRY:
            return Status.OK.value if outcome[0] == StepOutcome.APPLIED else Status.DIVERGED.value


@kernel
def net_continue(
    status: Ints, model: Ints, position: int, count: int, input: int, output: int
) -> None:
    if enter(model, status):
        status[0] = continue_sequence(model, position, count, input, output)
        leave(model)


@helper
def continue_sequence(net: Ints, position: int, count: int, input: int, output: int) -> int:
    image = image_of(net)
    if not (count > 0 and input and output):
        return Status.BAD_ARGUMENT.value
    is_continued = position == 0 or position == net[State.NEXT_POSITION.value]
    if not is_continued or position + count > image.max_positions:
        return Status.BAD_POSITION.value
    net[State.NEXT_POSITION.value] = 0  # unless all runs succeed
    status = run_entry(net, image.start_sequence) if position == 0 else Status.OK.value
    if status:
        return status
    bind_array(net, image.sequence_output, output, 0)
    first_position, done = floats_at(address_of(net) + image.controls.first_position), 0
    for number in range(image.sequence_runs.length):
        entry = entry_at(image.sequence_runs.address, number)
        end = count if entry.samples == 1 else count - 1  # longer runs have no output
        while done + entry.samples <= end:
            bind_array(net, image.sequence_input, input, done)
            first_position[0] = position + done
            status = run_entry(net, entry)
            if status:
                return status
            done += entry.samples
    net[State.NEXT_POSITION.value] = position + count
    return Status.OK.value


@kernel
def net_save(status: Ints, model: Ints, path: int) -> None:
    if enter(model, status):
        status[0] = save(model, path) if path else Status.BAD_ARGUMENT.value
        leave(model)


@helper
def save(net: Ints, path: int) -> int:
    libc, size = libc_of(net), image_of(net).weight_file.size
    target, draft = address_of(files.room_for_path()), address_of(files.room_for_path())
    if not files.name_draft(libc, path, target, draft):
        return Status.CANNOT_WRITE.value
    file = files.open_draft(libc, target, draft, size)
    if file < 0:
        return -file
    status = write_weight_file(net, file) or files.replace_with_draft(
        libc, file, size, draft, target
    )
    if status:
        c.unlink(libc, draft)
    c.close(libc, file)
    return status
