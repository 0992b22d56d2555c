"""The options that all commands share, and the model that they describe."""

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
        """`keys` are those of `model` that a command has options for."""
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
    if len(found) != 1:
        cause = (
            f"both {' and '.join(found)} are here"
            if found
            else "there is no model.ini or model.yaml here"
        )
        raise InputError("", cause, "Name the model file after the command.")
    return Path(found[0])
