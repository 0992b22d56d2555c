"""Writes the C header of an exported model."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

from nntcli import __version__
from nntcli.exchange.c.arguments import Argument
from nntcli.exchange.c.interface import Function
from nntcli.exchange.c.preprocessing import Constant, preprocessing_notes
from nntcli.exchange.c.steps import ExportedSteps
from nntcli.executable.image import Image
from nntcli.executable.status import MESSAGES
from nntcli.executable.target import NATIVE, Target
from nntcli.ops.arguments import PADDING
from nntcli.ops.loss import UNSCORED

WIDTH = 100
REALIZED = re.compile(r"/\w+_realized.*")  # ends the name of a layer that a key implies
UNSAFE_BYTES = re.compile(rb"[^\w +\-=.,:;<>()\[\]{}&|!#$%'~^@]")


class Header:
    """Its texts are written for a model called net. Users' names are only ever string literals."""

    def __init__(self, prefix: str, steps: ExportedSteps, image: Image, target: Target) -> None:
        self._prefix, self._steps, self._image, self._target = prefix, steps, image, target

    def text(self, functions: Sequence[Function], schedule_steps: int) -> str:
        cpu = self._target.name
        if self._target.cpu == NATIVE:
            cpu = "CPUs with all the instructions of the one that exported it"
        about = (
            f"Written by nntcli {__version__}, for {self._target.architecture} Linux on {cpu}. "
            "Link its object file with -pthread. A call needs up to 32 KiB of the caller's stack."
        )
        paragraphs = [
            self._comment(about),
            self._named("#ifndef NET_NNTCLI_H\n#define NET_NNTCLI_H"),
            '#ifdef __cplusplus\nextern "C" {\n#endif',
            *self._sizes(schedule_steps),
            *map(self._argument, self._steps.inputs + self._steps.labels + self._steps.outputs),
            *self._preprocessing(),
            *self._names(),
            self._statuses(),
            self._named("typedef struct net net;"),
            *map(self._declaration, functions),
            self._comment("A status in words.")
            + self._named("\nconst char *net_error(int status);"),
            "#ifdef __cplusplus\n}\n#endif\n#endif",
        ]
        return "\n\n".join(paragraphs) + "\n"

    def _sizes(self, schedule_steps: int) -> Iterator[str]:
        steps, layout = self._steps, self._image.layout
        yield self._defines(
            "net_open takes NET_MEMORY_BYTES(threads) and the threads' stacks, and nothing is "
            "taken later. It uses from 1 to NET_MAX_THREADS threads, and results do not depend on "
            "their number. The swap file is on disk.",
            {
                "MEMORY_BYTES(threads)": f"({layout.workspaces}ULL + (threads) * "
                f"{layout.workspace_bytes}ULL)",
                "MAX_THREADS": self._image.max_threads,
                "SWAP_FILE_BYTES": f"{self._image.swap_file_bytes}ULL",
            },
        )
        batch: dict[str, object] = {"BATCH_SIZE": steps.model.spec.model.batch_size}
        kinds = {"INPUT": steps.inputs, "LABEL": steps.labels, "OUTPUT": steps.outputs}
        for kind, arrays in kinds.items():
            batch[f"{kind}_COUNT"] = len(arrays)
            if arrays:
                batch[f"{kind}_SIZES"] = _list(array.size for array in arrays)
        yield self._defines(
            "The samples of a step, the arrays of each kind, and the values in a sample of each. "
            "An array holds one sample after another, each as C:H:W with W changing fastest.",
            batch,
        )
        if schedule_steps:
            about = "The learning rate's schedule spans this many calls of net_train."
            yield self._defines(about, {"SCHEDULE_STEPS": schedule_steps})
        if position := steps.position_arguments:
            sizes = {f"POSITION_{each.kind.upper()}_SIZE": each.size for each in position}
            yield self._defines("For net_continue.", {"MAX_POSITIONS": steps.max_positions} | sizes)

    def _argument(self, argument: Argument) -> str:
        name, port = f"{argument.kind.upper()}{argument.number}", argument.port
        shape = port.shape._replace(width=1) if argument.has_class_numbers else port.shape
        layer = REALIZED.sub("", port.layer)
        values = {"LAYER": _literal(layer), "SIZE": argument.size, "SHAPE": _list(shape)}
        about = f"{argument.kind}s[{argument.number}]: {self._meaning(argument)}"
        return self._defines(about, {f"{name}_{key}": value for key, value in values.items()})

    def _meaning(self, argument: Argument) -> str:
        port, is_scaled = argument.port, argument.affine is not None
        if argument.has_class_numbers:
            return f"a class number for each position, or {UNSCORED} where nothing is scored."
        if argument.becomes_class_numbers:
            return (
                "exactly 1 for a sample's or a position's own class, and 0 for the others. "
                "All zeros mean that it is not scored."
            )
        if argument.kind == "label" and port.has_classes and port.shape.width == 1:
            return "0 for the first of two classes, and 1 for the second."
        if argument.kind == "label" and port.has_classes:
            return "a probability for each class: 1 for a sample's own, and 0 for the others."
        if argument.kind == "output" and argument.is_padded:
            return "a row for each token, and zeros after the text's end."
        if argument.kind != "input":
            return "in the labels' own units." if is_scaled else "as the last layer gives them."
        if argument.is_padded:
            return f"token numbers. Fill the rest of a shorter text with {PADDING}."
        if port.takes_integers:
            return "indices, such as token numbers."
        if is_scaled:
            return "unscaled values, as the training data had them. They are scaled inside."
        return "values as the first layer takes them. Nothing scales them."

    def _preprocessing(self) -> Iterator[str]:
        steps = self._steps
        for note in preprocessing_notes(steps.model.spec, steps.preparation, steps.inputs[0].port):
            yield self._defines(note.about, {k: _constant(v) for k, v in note.values.items()})

    def _names(self) -> Iterator[str]:
        preparation = self._steps.preparation
        if classes := preparation.classes:
            about = "To use them: static const char *const names[] = NET_CLASS_NAMES;"
            names = _list(map(_literal, classes))
            yield self._defines(about, {"CLASS_COUNT": len(classes), "CLASS_NAMES": names})
        if targets := preparation.targets:
            about = "The columns that the model predicts."
            yield self._defines(about, {"TARGET_NAMES": _list(map(_literal, targets))})

    def _statuses(self) -> str:
        lines = [self._comment("What the functions return."), "enum {"]
        for status, message in MESSAGES.items():
            member = self._named(f"NET_{status.name} = {status.value},")
            lines.append(f"    {member} /* {message.partition(';')[0]} */")
        return "\n".join([*lines, "};"])

    def _declaration(self, function: Function) -> str:
        parameters = ", ".join(
            kind.format(name) if "{}" in kind else kind + name
            for name, kind in function.parameters.items()
        )
        line = f"{'int' if function.returns_status else 'void'} {function.name}({parameters});"
        return f"{self._comment(function.comment)}\n{self._named(line)}"

    def _defines(self, about: str, values: Mapping[str, object]) -> str:
        lines = [f"#define {self._prefix.upper()}_{name} {value}" for name, value in values.items()]
        return "\n".join([self._comment(about), *lines])

    def _comment(self, text: str) -> str:
        lines = textwrap.wrap(self._named(text), WIDTH - 6, break_on_hyphens=False)
        return "/* " + "\n   ".join(lines) + " */"

    def _named(self, text: str) -> str:
        names = {"net": self._prefix, "NET": self._prefix.upper()}
        return re.sub(r"\b(net|NET)(?=_|\b)", lambda match: names[match[0]], text)


def _constant(value: Constant) -> str:
    if isinstance(value, str):
        return _literal(value)
    if isinstance(value, Sequence):
        return _list(map(_constant, value))
    return f"({value})" if value < 0 else str(value)


def _literal(text: str) -> str:
    """UTF-8, with an octal escape for each byte that might mean something to a C compiler."""
    content = text.encode(errors="surrogateescape")
    return '"' + UNSAFE_BYTES.sub(lambda match: b"\\%03o" % match[0][0], content).decode() + '"'


def _list(items: Iterable[object]) -> str:
    """An initializer, on as many lines as it needs."""
    lines = [""]
    for item in map(str, items):
        if lines[-1] and len(lines[-1]) + len(item) > WIDTH - 30:
            lines.append("")
        lines[-1] += f"{item}, "
    return "{" + "\\\n    ".join(lines).removesuffix(", ") + "}"
