"""Request: the options that all model commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nntcli.cli.output import Output
from nntcli.errors import InputError

if TYPE_CHECKING:
    from nntcli.data.listener import Listener
    from nntcli.training.model import Model

DEFAULT_MODELS = ("model.ini", "model.yaml", "model.yml")


class Request(NamedTuple):
    output: Output
    model: Path | None
    settings: tuple[str, ...]
    batch_size: int | None
    epochs: int | None
    memory_budget: str | None
    seed: int
    threads: int | None

    @property
    def listener(self) -> "Listener":
        from nntcli.data.listener import Listener

        return Listener(self.output.notice, self.output.progress)

    def load_model(self, mode: str | None, **keys: object) -> "Model":
        """Loads the model with its overrides.

        `keys` are keys of the model section for which this command has options of its own.
        """
        from nntcli.api.runs import load_model
        from nntcli.config.overrides import parse_override

        overrides = [parse_override(setting) for setting in self.settings]
        keys |= {key: getattr(self, key) for key in ("batch_size", "epochs", "memory_budget")}
        for key, value in keys.items():
            if value is not None:
                option = f"--{key.replace('_', '-')}"
                overrides.append(parse_override(f"model.{key}={value}", option))
        path = self.model or _default_model()
        return load_model(path, overrides, mode, self.threads, self.output.notice)


def _default_model() -> Path:
    found = [name for name in DEFAULT_MODELS if Path(name).exists()]
    hint = "Give the model file's path after the command."
    if not found:
        raise InputError("", "there is no model.ini or model.yaml here", hint)
    if len(found) > 1:
        raise InputError("", f"both {' and '.join(found)} are here", hint)
    return Path(found[0])
