"""What the commands need beyond Click's own parsing and help."""

from pathlib import Path

import click

MODEL_SUFFIXES = (".ini", ".yaml", ".yml")


def examples(*commands: str) -> str:
    """An epilog for a command's help. Click does not rewrap a paragraph that starts with \\b."""
    return "\b\nExamples:\n" + "\n".join(f"  {command}" for command in commands)


class InferCommand(click.Command):
    """Takes `--input a.png b.png`, as a shell expands `--input *.png`; Click's options cannot."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _repeat_input_option(args))


def _repeat_input_option(arguments: list[str]) -> list[str]:
    """Puts --input before each further file. A model file after them is still the MODEL."""
    result: list[str] = []
    follows_input = False
    for argument in arguments:
        if result[-1:] == ["--input"] or argument.startswith("--input="):
            follows_input = True
        elif argument.startswith("-"):
            follows_input = False
        elif follows_input and Path(argument).suffix.lower() not in MODEL_SUFFIXES:
            result.append("--input")
        result.append(argument)
    return result
