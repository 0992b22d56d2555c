"""The work of `nntcli init --from`: writes a model that fine-tunes a pretrained one."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import ceil, log2
from pathlib import Path
from typing import NamedTuple

from nntcli import system
from nntcli.api.pretrained import IMAGENET_SCALE, Base, Pretrained, open_pretrained
from nntcli.api.starting import Request, Started, as_values, check_trainable, hints_as_options
from nntcli.config.data_sets import DataKeys, Scaling
from nntcli.config.overrides import Override
from nntcli.config.source import Entry, Origin, Section
from nntcli.config.spec import ModelKeys
from nntcli.config.values import Shape
from nntcli.config.yaml import YAML
from nntcli.data.inspection import find_task
from nntcli.data.kinds import TEXTUAL_KINDS, kind_of
from nntcli.data.listener import Listener
from nntcli.data.resizing import STRETCH
from nntcli.data.task import Target, Task
from nntcli.data.text.folder import VOCABULARY
from nntcli.errors import InputError
from nntcli.exchange.description import Values
from nntcli.exchange.recipes import Lesson, Recipe
from nntcli.exchange.starter import fine_tuning_text
from nntcli.kernels.cache import chosen_target
from nntcli.weights.atomic import check_writable, replacing

SHORTEST_INPUT, USUAL_LONGEST_INPUT, LONGEST_INPUT = 128, 1024, 8192
PIECE_LENGTH = 512  # of plain text

CHAT_MODEL, PICTURE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/dinov2-small"


class Files(NamedTuple):
    model: Path
    weights: Path
    tokenizer: Path | None


def write_fine_tuner(
    request: Request, source: str, shape: Shape | None, listener: Listener
) -> Started:
    """`source` is a name on the hub, a checkpoint's folder or an ONNX file."""
    with hints_as_options():
        if not os.path.exists(request.keys.path):  # noqa: PTH110 - before anything is downloaded
            raise InputError(request.keys.path, "there is no such file or folder")
        pretrained = open_pretrained(source, shape, listener.notice)
        if pretrained.takes_text:
            lesson = _text_lesson(request, pretrained, source, bool(shape), listener)
        else:
            lesson = _other_lesson(request, pretrained, source, listener)
        task, target = lesson.task, request.target
        tokenizer = target.with_suffix(".tokenizer") if pretrained.takes_text else None
        files = Files(target, target.with_suffix(".base.safetensors"), tokenizer)
        check_writable(files.weights, [request.keys.path, Path(source)])
        base = pretrained.with_head(task.shape, None if lesson.is_language else task.target.size)

        overrides = request.beyond(task)
        recipe = Recipe.choose(
            base.graph, base.fresh, lesson, _stated_rank(request), chosen_target()
        )
        sections = recipe.sections()
        named = {"pretrained": files.weights, "tokenizer": files.tokenizer}
        sections["model"] = base.model_keys | named | sections["model"]
        layers = recipe.layers(base.layers)
        text = fine_tuning_text(sections, layers, as_values(overrides), target.parent)
        if pretrained.tokenizer_files:  # its copy is not written yet
            folder = Entry(str(pretrained.tokenizer_files[0].parent), Origin("--from"))
            overrides.append(Override("model", "tokenizer", folder))
        sets = check_trainable(text, overrides, target, listener)
    _write(files, text, base)
    remarks = [f"It trains {recipe.summary}."]
    if texts := sets.by_name["train_set"].texts:
        cut = f"{texts.cut:,} of these are longer, and are cut" if texts.cut else "none is cut"
        remarks.append(f"A text may have {task.shape.width:,} tokens: {cut}.")
    return Started(task, remarks, [path for path in files[1:] if path], texts.cut if texts else 0)


def _text_lesson(
    request: Request, pretrained: Pretrained, source: str, has_length: bool, listener: Listener
) -> Lesson:
    from nntcli.data.text.survey import survey_text

    keys = request.keys
    if kind_of(keys.path, keys.type) not in TEXTUAL_KINDS:
        hint = f"Give JSON Lines, a table or a .txt. For pictures, try --from {PICTURE_MODEL}."
        raise InputError(keys.path, f"{source} takes text, and this is no file of text", hint)
    if not pretrained.tokenizer_files:
        hint = "Save its tokenizer beside it, with save_pretrained in Transformers."
        raise InputError(source, f"it has no {VOCABULARY}", hint)
    if (
        not pretrained.is_causal
        and not keys.label
        and system.run_in_child(partial(_has_answers, keys))
    ):
        cause = f"it has answers to write, but {source} is an encoder, which can only label a text"
        raise InputError(keys.path, cause, f"Start from a language model, such as {CHAT_MODEL}.")
    limit = pretrained.shape.width if has_length else min(pretrained.shape.width, LONGEST_INPUT)
    tokenizer = pretrained.tokenizer_files[0].parent
    found = survey_text(keys, tokenizer, request.task_kind, pretrained.is_causal, limit, listener)
    samples, mean_length = found.samples, found.mean_length
    length = limit if has_length else min(_input_length(found.lengths, found.is_plain), limit)
    if found.is_plain:
        samples = ceil(samples * mean_length / length)
    data_keys = dict(found.keys)
    if (
        found.target
        and not found.target.has_classes
        and "standardize" not in request.entries("train_set")
    ):
        data_keys["standardize"] = True
    shape, sets = Shape(1, 1, length), {"train_set": data_keys}
    task = Task(samples, shape, found.target or Target(0), sets, found.roles)
    return Lesson(task, min(mean_length, length), is_language=not found.target)


def _has_answers(keys: DataKeys) -> bool:
    """Whether the file holds chats or completions."""
    from nntcli.data.text.reading import json_records

    if kind_of(keys.path, keys.type) != "json_lines":
        return False
    first = next(json_records(keys.path, keys.encoding, Listener()), None)
    return bool(first and first.fields.keys() & {"messages", "completion"})


def _input_length(lengths: Sequence[int], is_plain: bool) -> int:
    """Leaves room for longer texts than these, which costs nothing until one comes.

    The longest text sets a step's memory, so a few that are very long are cut.
    """
    if is_plain:
        return PIECE_LENGTH
    nearly_all = lengths[len(lengths) * 95 // 100]
    wanted = max(min(2 * lengths[-1], USUAL_LONGEST_INPUT), nearly_all, SHORTEST_INPUT)
    return 1 << ceil(log2(wanted))


def _other_lesson(
    request: Request, pretrained: Pretrained, source: str, listener: Listener
) -> Lesson:
    """Of pictures; or of arrays or a table, whose samples must be just what the model takes."""
    keys, shape = request.keys, pretrained.shape
    kind = kind_of(keys.path, keys.type)
    if kind in TEXTUAL_KINDS and (kind != "table" or shape.channels > 1 or shape.height > 1):
        hint = f"Give a folder of pictures for each class. For text, try --from {CHAT_MODEL}."
        raise InputError(keys.path, f"{source} takes {shape}, and no text or table", hint)
    task = find_task(keys, request.task_kind, listener)._replace(shape=shape)
    if kind == "pictures" and not pretrained.scales_inputs:
        task.sets["train_set"] |= _picture_keys(request, pretrained, source, listener)
    return Lesson(task)


def _picture_keys(
    request: Request, pretrained: Pretrained, source: str, listener: Listener
) -> Values:
    """The keys that resize and scale pictures as the model expects."""
    resizing, scale = STRETCH, IMAGENET_SCALE
    if preprocessor := pretrained.preprocessor:
        resizing, scale = preprocessor.resizing_for(pretrained.shape), preprocessor.scale
    elif request.keys.standardize or request.entries("train_set").keys() & Scaling.declared():
        return {}
    else:
        listener.notice(
            f"{source} does not say how pictures are scaled, so train_set has the usual 'scale', "
            "'mean' and 'std'. Change them if it was trained with others."
        )
        if pretrained.shape.channels != len(scale.mean):
            return {"scale": scale.scale}
    keys: Values = {"resize": resizing.size, "resize_filter": resizing.filter}
    if not request.keys.standardize:
        keys |= {"scale": scale.scale, "mean": scale.mean, "std": scale.std}
    stated = request.entries("train_set")
    return {key: value for key, value in keys.items() if value and key not in stated}


def _stated_rank(request: Request) -> int | None:
    if not (entry := request.entries("model").get("lora_rank")):
        return None
    section = Section("model", entry.origin, YAML, {"lora_rank": entry} if entry.text else {})
    return ModelKeys.parse(section).lora_rank


def _write(files: Files, text: str, base: Base) -> None:
    with _removed_on_failure(files):
        base.save(files.weights, files.tokenizer)
        with replacing(files.model) as file:
            file.write(text.encode(errors="surrogateescape"))


@contextmanager
def _removed_on_failure(files: Files) -> Iterator[None]:
    new = [path for path in files if path and not os.path.lexists(path)]
    try:
        yield
    except BaseException:
        for path in new:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        raise
