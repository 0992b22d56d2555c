"""Finds a checkpoint's files: in a folder, or on the Hugging Face hub through its cache."""

import glob
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from nntcli.data.text.folder import FILES as TOKENIZER_FILES
from nntcli.errors import InputError, NntcliError, RunError, require_packages
from nntcli.weights.safetensors import read_weight_map
from nntcli.weights.store import NAMES_IN_A_FOLDER, WeightStore, open_weights

CONFIG = "config.json"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
# These two are of sentence-transformers.
SENTENCE_MODULES, POOLING_CONFIG = "modules.json", "1_Pooling/config.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SETTINGS_FILES = CONFIG, PREPROCESSOR_CONFIG, SENTENCE_MODULES, POOLING_CONFIG, ADAPTER_CONFIG

HUB_NAME = re.compile(r"(\w[-.\w]*/)?\w[-.\w]*", re.ASCII)


class CheckpointFiles:
    """The small files are fetched at once. The weights wait until they are asked for."""

    def __init__(self, source: str) -> None:
        folder = os.path.expanduser(source)  # noqa: PTH111 - pathlib raises for an unknown user
        self.is_on_hub = not os.path.isdir(folder)  # noqa: PTH112 - for a name of any length
        if self.is_on_hub:
            _check_hub_name(source)
            self.folder = _download(source, (*SETTINGS_FILES, *TOKENIZER_FILES))
        else:
            self.folder = Path(folder)
        self.source = source
        self.origin = source if self.is_on_hub else str(self.folder.resolve())
        """A name that finds it again from any folder."""

    def origin_for(self, model_file: Path) -> str:
        """A checkpoint inside the model's folder gets a relative path, so the two move together."""
        project, origin = model_file.parent.resolve(), Path(self.origin)
        is_inside = origin.is_relative_to(project)
        # Without the dot, a folder that has gone would be looked for on the hub.
        return f"./{origin.relative_to(project)}" if is_inside else self.origin

    def find(self, name: str) -> Path | None:
        path = self.folder / name
        return path if path.is_file() else None

    def download(self, *names: str) -> None:
        """Makes `find` see those of the files that the hub has."""
        if self.is_on_hub:
            _download(self.source, names, self.folder.name)

    def fetch(self, *names: str) -> Path:
        """The first of those weight files that the checkpoint has."""
        for name in names:
            self.download(name)
            if path := self.find(name):
                return path
        hint = (
            "nntcli loads no pickle such as pytorch_model.bin, since that can run any code. "
            "If you trust it, load it in Transformers and save it again with save_pretrained."
        )
        raise InputError(self.source, f"it has no {' or '.join(names)}", hint)

    def weights(self) -> WeightStore:
        path = self.fetch(*NAMES_IN_A_FOLDER)
        if path.suffix == ".json":
            self.download(*set(read_weight_map(path).values()))
        return open_weights(path)


def _check_hub_name(source: str) -> None:
    if os.path.exists(source):  # noqa: PTH110 - it accepts a name of any length
        raise InputError(source, "this is a file", f"Name the folder that holds {CONFIG}.")
    if not HUB_NAME.fullmatch(source):
        hint = "Give a checkpoint's folder, or a name on the hub such as OWNER/MODEL."
        raise InputError(source, "there is no such folder", hint)
    require_packages(source, "there is no such folder, and the hub", "hub", "huggingface_hub")


def _download(name: str, files: Sequence[str], commit: str | None = None) -> Path:
    """Fetches those of the files that exist. Returns their folder, which is named by its commit."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not (sys.stderr and sys.stderr.isatty()):
        disable_progress_bars()
    patterns = list(map(glob.escape, files))
    try:
        return Path(snapshot_download(name, revision=commit, allow_patterns=patterns))
    except Exception as error:  # those of its HTTP and Xet clients have no common base
        raise _hub_error(name, error) from None


def _hub_error(name: str, error: BaseException) -> NntcliError:
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__  # why the hub was of no help, before the cache was tried
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        hint = f"Accept its terms at https://huggingface.co/{name}, and then {log_in}."
        return InputError(name, "this model is gated", hint)
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        cause = "there is no such folder, and the hub offers no model of this name"
        return InputError(name, cause, f"Check the spelling. If it is private or gated, {log_in}.")
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    if isinstance(error, OSError) and error.filename:
        hint = "Set HF_HOME to a folder with room."
        return RunError(name, f"cannot store it in the hub's cache ({reason})", hint)
    cause = f"there is no such folder, and it cannot be fetched from the hub ({reason})"
    hint = "Check the connection and HF_HUB_OFFLINE, or give a folder with the checkpoint."
    return InputError(name, cause, hint)
