"""Checks and saves a model that was converted from another format."""

import shutil
from collections.abc import Mapping, Sequence
from filecmp import cmp as have_same_contents
from pathlib import Path

from nntcli.config.load import load_spec
from nntcli.config.source import Notice
from nntcli.data.preparation import Preparation
from nntcli.errors import InputError
from nntcli.exchange import description
from nntcli.exchange.model_files import yaml_layers
from nntcli.graph.network import NetworkGraph, compile_graph
from nntcli.weights.atomic import creating_folder
from nntcli.weights.backups import restore_base_mark
from nntcli.weights.checkpoint import Checkpoint, Progress
from nntcli.weights.saving import save_weights
from nntcli.weights.values import Values


def compile_layers(layers: dict[str, description.Values], where: object) -> NetworkGraph:
    text = "\n".join(yaml_layers(layers, Path()))
    try:
        return compile_graph(load_spec(Path("model.yaml"), text=text), False, may_train=False)
    except InputError as error:  # drop its line number, since that file is never written
        raise InputError(where, f"nntcli cannot run this model: {error.cause}") from None


def save_converted(
    path: Path,
    weights: Mapping[str, Values],
    preparation: Preparation,
    notice: Notice,
    tokenizer: Path | None = None,
    tokenizer_files: Sequence[Path] = (),
) -> None:
    """Writes the weights, and copies `tokenizer_files` into the folder `tokenizer`.

    Earlier weights are kept as a backup. Another tokenizer is refused before anything is written.
    """
    if tokenizer and (tokenizer.exists() or tokenizer.is_symlink()):
        _check_copies(tokenizer, tokenizer_files)
    restore_base_mark(path)
    contents = Checkpoint(dict(weights), preparation=preparation.to_json())
    save_weights(path, contents, Progress(), notice)
    if tokenizer and not tokenizer.exists():
        with creating_folder(tokenizer) as draft:
            for file in tokenizer_files:
                shutil.copyfile(file, draft / file.name)


def _check_copies(folder: Path, files: Sequence[Path]) -> None:
    names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    are_equal = (have_same_contents(path, folder / path.name, shallow=False) for path in files)
    if names != {path.name for path in files} or not all(are_equal):
        hint = "Remove it, or change --output."
        raise InputError(folder, "it is not this model's tokenizer", hint)
