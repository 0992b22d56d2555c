"""Finds out what a pretrained model is to learn from some data, and refuses other kinds."""

from collections.abc import Sequence
from math import ceil, log2

from nntcli.api.pretrained import Pretrained
from nntcli.api.starting import InitRequest
from nntcli.config.data_sets import DataKeys
from nntcli.config.values import Shape
from nntcli.data.inspection import find_task
from nntcli.data.kinds import TEXTUAL_KINDS, kind_of
from nntcli.data.listener import Listener
from nntcli.data.scaling import Scale
from nntcli.data.task import Target, Task
from nntcli.data.text.folder import VOCABULARY, TokenizerFolder
from nntcli.data.text.survey import has_answers, survey_text
from nntcli.errors import InputError
from nntcli.exchange.description import Values

SHORTEST_INPUT, USUAL_LONGEST_INPUT, LONGEST_INPUT = 128, 1024, 8192
PIECE_LENGTH = 512  # of plain text

IMAGENET_SCALE = Scale(1 / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
CHAT_MODEL, PICTURE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/dinov2-small"
BASE_MODEL = "HuggingFaceTB/SmolLM2-135M"


def text_task(
    request: InitRequest, model: Pretrained, has_length: bool, listener: Listener
) -> Task:
    """If `has_length`, the user has chosen the model's shape."""
    keys = request.keys
    _check_text(keys, model)
    limit = model.shape.width if has_length else min(model.shape.width, LONGEST_INPUT)
    tokenizer = model.tokenizer_files[0].parent
    found = survey_text(keys, tokenizer, request.task_kind, model.is_causal, limit, listener)
    if found.is_plain and TokenizerFolder(tokenizer).template():
        listener.notice(
            f"{model.name} is a chat model, so it will still answer a prompt as a message. "
            f"To have prompts continued, start from a base model, such as {BASE_MODEL}."
        )
    length = limit if has_length else min(_input_length(found.lengths, found.is_plain), limit)
    samples = ceil(found.samples * found.mean_length / length) if found.is_plain else found.samples
    training = dict(found.keys)
    predicts_numbers = found.target and not found.target.has_classes
    if predicts_numbers and "standardize" not in request.entries("train_set"):
        training["standardize"] = True
    return Task(
        samples=samples,
        shape=Shape(1, 1, length),
        target=found.target or Target(0),
        sets={"train_set": training},
        roles=found.roles,
        mean_length=min(found.mean_length, length),
        predicts_tokens=not found.target,
    )


def _check_text(keys: DataKeys, model: Pretrained) -> None:
    if kind_of(keys.path, keys.type) not in TEXTUAL_KINDS:
        hint = f"Give JSON Lines, a table or a .txt. For pictures, try --from {PICTURE_MODEL}."
        raise InputError(keys.path, f"{model.name} takes text, and this is no file of text", hint)
    if not model.tokenizer_files:
        hint = "Save its tokenizer beside it, with save_pretrained in Transformers."
        raise InputError(model.name, f"it has no {VOCABULARY}", hint)
    if not (model.is_causal or keys.label) and has_answers(keys):
        cause = f"it has answers to write, but {model.name} is an encoder, which only labels texts"
        raise InputError(keys.path, cause, f"Start from a language model, such as {CHAT_MODEL}.")


def _input_length(lengths: Sequence[int], is_plain: bool) -> int:
    """Leaves room for longer texts than these, which costs nothing until one comes.

    The longest text sets a step's memory, so a few that are very long are cut.
    """
    if is_plain:
        return PIECE_LENGTH
    nearly_all = lengths[len(lengths) * 95 // 100]
    wanted = max(min(2 * lengths[-1], USUAL_LONGEST_INPUT), nearly_all, SHORTEST_INPUT)
    return 1 << ceil(log2(wanted))


def other_task(request: InitRequest, model: Pretrained, listener: Listener) -> Task:
    """For pictures; or for arrays or a table, whose samples must be just what the model takes."""
    keys, shape = request.keys, model.shape
    kind = kind_of(keys.path, keys.type)
    if kind in TEXTUAL_KINDS and (kind != "table" or shape.size > shape.width):
        hint = f"Give a folder of pictures for each class. For text, try --from {CHAT_MODEL}."
        raise InputError(keys.path, f"{model.name} takes {shape}, and no text or table", hint)
    if kind == "sounds":
        hint = "Leave out --from, to train a model for sounds from the start."
        raise InputError(keys.path, f"these are sounds, and {model.name} takes none", hint)
    task = find_task(keys, request.task_kind, listener)._replace(shape=shape)
    if kind == "pictures" and not model.scales_inputs:
        task.sets["train_set"] |= _picture_keys(request, model, listener)
    return task


def _picture_keys(request: InitRequest, model: Pretrained, listener: Listener) -> Values:
    """The keys that resize and scale pictures as the model expects, but for those in `request`."""
    stated, preprocessor = request.entries("train_set"), model.preprocessor
    keys: Values = {}
    if preprocessor:
        resizing = preprocessor.resizing_for(model.shape)
        size = None if request.keys.resize_mode else resizing.size
        keys |= {"resize": size, "resize_filter": resizing.filter}
    if not request.keys.standardize:
        scale = preprocessor.scale if preprocessor else IMAGENET_SCALE
        keys["scale"] = scale.scale
        if preprocessor or model.shape.channels == len(scale.mean):
            keys |= {"mean": scale.mean, "std": scale.std}
    keys = {key: value for key, value in keys.items() if value and key not in stated}
    if keys and not preprocessor:
        listener.notice(
            f"{model.name} does not say how pictures are scaled, so train_set has the usual "
            f"values for: {', '.join(keys)}. Change them if it was trained with others."
        )
    return keys
