"""The options that all commands share, and the model that they describe."""

from collections.abc import Callable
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

    def load_model(self, mode: str | None) -> "Model":
        from nntcli.config.load import load_spec
        from nntcli.config.overrides import parse_override
        from nntcli.graph.lowering import Mode
        from nntcli.system import usable_cpus
        from nntcli.training.model import Model

        overrides = [parse_override(setting) for setting in self.settings]
        for key in ("batch_size", "epochs", "memory_budget"):
            if (value := getattr(self, key)) is not None:
                overrides.append(
                    parse_override(f"model.{key}={value}", f"--{key.replace('_', '-')}")
                )
        spec = load_spec(self.model or _default_model(), overrides, self.output.notice)
        return Model(spec, Mode(mode) if mode else None, self.threads or usable_cpus())


def saved_weights(
    model: "Model", given: Path | None, notice: Callable[[str], None] = lambda message: None
) -> Path | None:
    """For the commands that need trained weights; none only if the model has no weights."""
    from nntcli.training.run_files import result_of

    if given or not model.graph.weights:
        return given
    if not model.spec.save_path.exists():
        hint = "Run `nntcli train` first, or name a file with --weights."
        raise InputError(model.spec.save_path, "there are no trained weights", hint)
    return result_of(model.spec.save_path, model.spec.model.save_best_path, notice)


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
