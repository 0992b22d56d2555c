"""The C functions of an exported model. `kernels/embedded/interface.py` has their bodies."""

from typing import NamedTuple

from nntcli.exchange.c.steps import ExportedSteps


class Function(NamedTuple):
    """It is written for a model called net, which is also how its kernel is named."""

    name: str
    parameters: dict[str, str]  # their C types; "{}" stands for the name where that is not last
    comment: str
    returns_status: bool = True


ARRAYS = "const float *const {}[]"

OPEN = Function(
    "net_open",
    {"model": "net **", "weights": "const char *", "threads": "int "},
    "Takes all the memory and threads that the model will need, and loads the weights: the file "
    "that was exported with this one, or one from net_save. With 0 threads, it uses every CPU. "
    "If it fails, *model is NULL. Instances are independent; use each from one thread at a time. "
    "After a fork, the child can use its copy on one thread, unless it has a swap file.",
)
PREDICT = Function(
    "net_predict",
    {"model": "net *", "samples": "int ", "inputs": ARRAYS, "outputs": "float *const {}[]"},
    "Predicts any number of samples. inputs[i] holds samples * NET_INPUTi_SIZE values, and "
    "outputs[i] gets samples * NET_OUTPUTi_SIZE. The arrays must not overlap.",
)
TRAIN = Function(
    "net_train",
    {"model": "net *", "inputs": ARRAYS, "labels": ARRAYS, "loss": "float *"},
    "One step on NET_BATCH_SIZE samples. *loss gets the batch's mean loss, unless it is NULL. "
    "A batch that is refused changes nothing.",
)
SAVE = Function(
    "net_save",
    {"model": "net *", "path": "const char *"},
    "Writes all weights and the optimizer's state, for net_open or `nntcli --weights`. "
    "Whenever the power fails, the file is either the old one or the new one.",
)
CONTINUE = Function(
    "net_continue",
    {"model": "net *", "position": "int ", "count": "int ", "input": "const float *"}
    | {"output": "float *"},
    "Reads `count` more positions of one sequence, each of NET_POSITION_INPUT_SIZE values. "
    "`output` gets the NET_POSITION_OUTPUT_SIZE values of the last one: a language model's scores "
    "for the next token. `position` is 0 to start a sequence, or else the number of positions read "
    "so far. Training or predicting ends the sequence.",
)
CLOSE = Function(
    "net_close",
    {"model": "net *"},
    "Frees all that net_open took, once no other call is using the model. It accepts NULL.",
    False,
)


def functions_of(steps: ExportedSteps) -> list[Function]:
    functions = [OPEN, PREDICT]
    if steps.position_arguments:
        functions.append(CONTINUE)
    if steps.trains:
        functions += [TRAIN, SAVE]
    return [*functions, CLOSE]
