"""The work of `nntcli init --from`: writes a model that fine-tunes a pretrained one."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from nntcli.api.pretrained import Base, open_pretrained
from nntcli.api.pretrained_tasks import other_task, text_task
from nntcli.api.starting import InitRequest, Starter, as_values, check_trainable, hints_as_options
from nntcli.config.overrides import Override
from nntcli.config.source import Entry, Origin, Section
from nntcli.config.spec import ModelKeys
from nntcli.config.values import Shape
from nntcli.config.yaml import YAML
from nntcli.data.listener import Listener
from nntcli.errors import InputError
from nntcli.exchange.recipes import LORA_RANK, choose_recipe
from nntcli.exchange.starters.text import fine_tuning_text
from nntcli.kernels.cache import chosen_target
from nntcli.weights.atomic import check_writable, replace_text


class OutputFiles(NamedTuple):
    model: Path
    weights: Path
    tokenizer: Path | None


def write_fine_tuner(
    request: InitRequest, source: str, shape: Shape | None, listener: Listener
) -> Starter:
    """`source` is a name on the hub, a checkpoint's folder or an ONNX file."""
    for key in ("pretrained", "tokenizer"):
        if entry := request.entries("model").get(key):
            raise InputError(entry.origin, f"--from sets '{key}'", "Remove this option.")
    if request.task_kind == "anomaly":
        raise InputError("--task", "an autoencoder is trained from scratch", "Leave out --from.")
    with hints_as_options():
        if not os.path.exists(request.keys.path):  # noqa: PTH110 - before anything is downloaded
            raise InputError(request.keys.path, "there is no such file or folder")
        pretrained = open_pretrained(source, shape, listener.notice)
        if pretrained.takes_text:
            task = text_task(request, pretrained, bool(shape), listener)
        else:
            task = other_task(request, pretrained, listener)
        target = request.target
        tokenizer = target.with_suffix(".tokenizer") if pretrained.takes_text else None
        files = OutputFiles(target, target.with_suffix(".base.safetensors"), tokenizer)
        check_writable(files.weights, [request.keys.path, Path(source)])
        base = pretrained.with_head(task.shape, None if task.predicts_tokens else task.target.size)

        overrides = request.beyond(task)
        recipe = choose_recipe(base.graph, base.fresh, task, _stated_rank(request), chosen_target())
        if types := request.entries("model").get("model_tensor_type"):
            recipe = recipe._replace(tensor_types=types.text or "FP32-FP32")
        stated = _stated_keys(request, "augment", "cache_features")
        if "augment" in request.entries("model") or stated.cache_features:
            recipe = recipe._replace(augments=bool(stated.augment))
        sections = recipe.sections()
        named = {"pretrained": files.weights, "tokenizer": files.tokenizer}
        sections["model"] = base.model_keys(target) | named | sections["model"]
        layers = recipe.layers(base.layers)
        text = fine_tuning_text(sections, layers, as_values(overrides), target.parent)
        if pretrained.tokenizer_files:  # its copy is not written yet
            folder = Entry(str(pretrained.tokenizer_files[0].parent), Origin("--from"))
            overrides.append(Override("model", "tokenizer", folder))
        sets = check_trainable(text, overrides, target, listener)
    _write(files, text, base)
    remarks = [f"It trains {recipe.summary}."]
    if texts := sets.by_name["train_set"].texts:
        cut = f"{texts.cut:,} text(s) are cut to that" if texts.cut else "none is cut"
        remarks.append(f"A text may have {task.shape.width:,} tokens: {cut}.")
    return Starter(task, remarks, [path for path in files[1:] if path], texts.cut if texts else 0)


def _stated_rank(request: InitRequest) -> int | None:
    """Any other key of LoRA asks for it too, with the usual rank."""
    entries = request.entries("model")
    if "lora_rank" not in entries:
        return LORA_RANK if entries.keys() & {"lora_alpha", "lora_targets"} else None
    return _stated_keys(request, "lora_rank").lora_rank


def _stated_keys(request: InitRequest, *keys: str) -> ModelKeys:
    """Those keys of the model as the request gives them, and the defaults of all others."""
    given = request.entries("model").items()
    entries = {key: entry for key, entry in given if key in keys and entry.text}
    return ModelKeys.parse(Section("model", Origin("--set"), YAML, entries))


def _write(files: OutputFiles, text: str, base: Base) -> None:
    """Writes all of the files, or none."""
    new = [path for path in files if path and not os.path.lexists(path)]
    try:
        base.save(files.weights, files.tokenizer)
        replace_text(files.model, text)
    except BaseException:
        for path in new:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        raise
