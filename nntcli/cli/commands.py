"""The commands and their options. Each imports its code when it runs, to keep --help fast."""

from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Any

import click

from nntcli import __version__
from nntcli.cli.output import Output
from nntcli.cli.request import Request

DEFAULT_NEW_TOKENS = 256
FILE = click.Path(path_type=Path)

Function = Callable[..., None]

RUN_OPTIONS = ("--batch-size", "--memory-budget", "--threads")


MODEL_SUFFIXES = (".ini", ".yaml", ".yml")


def examples(*commands: str) -> str:
    """Formats the examples of a help page. Click does not rewrap a paragraph after \\b."""
    return "\b\nExamples:\n" + "\n".join(f"  {command}" for command in commands)


class InferCommand(click.Command):
    """Accepts `--input a.png b.png`, which is how a shell expands `--input *.png`.

    A Click option cannot take a variable number of values.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, _repeat_input_option(args))


def _repeat_input_option(arguments: list[str]) -> list[str]:
    """Inserts --input before each extra file. A model file after them is still MODEL."""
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


def whole_number(minimum: int, maximum: int = 2**31 - 1) -> Callable[[Any], int]:
    """Returns a parser like click.IntRange, but one that keeps its bounds out of the help."""
    return lambda text: click.IntRange(minimum, maximum).convert(text, None, None)


mode_option = click.option(
    "--mode",
    type=click.Choice(["train", "infer"]),
    help="Default: train, or infer for a model without a loss.",
)
weights_option = click.option(
    "--weights", type=FILE, help="The weights to use. Default: the result of `train`."
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the result as one JSON object."
)
require_option = click.option(
    "--require",
    "required",
    metavar="CONDITION",
    multiple=True,
    help="Exit with status 3 unless a score meets it, as in 'valid_accuracy>=0.9'; repeatable.",
)


def profile_options(command: Function) -> Function:
    trace = "Write a step's times and live memory as JSON for Perfetto; implies --profile."
    command = click.option("--trace", type=FILE, help=trace)(command)
    return click.option("--profile", is_flag=True, help="Time each layer and phase.")(command)


@click.group(
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=examples(
        "nntcli init sales.csv --label price",
        "nntcli train",
        "nntcli infer --input new.csv",
        "nntcli train --help",
    ),
)
@click.version_option(__version__)
def nntcli() -> None:
    """Train neural networks on CPUs and small devices.

    MODEL is an INI or YAML file. Default: model.ini or model.yaml in the current folder.
    """


def model_command(
    name: str,
    shown_options: Collection[str],
    epilog: str,
    kind: type[click.Command] = click.Command,
) -> Callable[[Function], Function]:
    """Registers a command that takes a model, and passes it the shared options as a Request.

    Every such command accepts all shared options, so that a script can pass the same ones to each.
    Its help shows only `shown_options`.
    """

    def shared_option(flag: str, **settings: Any) -> Callable[[Function], Function]:
        return click.option(flag, hidden=flag not in shown_options, **settings)

    def register(function: Function) -> Function:
        @nntcli.command(name, cls=kind, epilog=epilog)
        @click.argument("model", type=FILE, required=False)
        @click.option(
            "--set",
            "settings",
            metavar="SECTION.KEY=VALUE",
            multiple=True,
            help="Override a key of the model file; repeatable.",
        )
        @shared_option(
            "--batch-size", type=whole_number(1), metavar="N", help="Samples in a batch."
        )
        @shared_option(
            "--epochs", type=whole_number(1), metavar="N", help="Passes over the training set."
        )
        @shared_option(
            "--memory-budget",
            metavar="SIZE",
            help="Limit on the process's resident memory, such as 128MiB.",
        )
        @shared_option(
            "--seed",
            type=whole_number(0, 2**63 - 1),
            default=0,
            metavar="N",
            help="Seed for initial weights, shuffling, dropout and sampling. Default: 0.",
        )
        @shared_option(
            "--threads",
            type=whole_number(1),
            metavar="N",
            help="Default: the CPUs that the process may use.",
        )
        @json_option
        @click.option("-q", "--quiet", is_flag=True, help="Print only results and errors.")
        @click.pass_obj
        @wraps(function)
        def command(output: Output, /, as_json: bool, quiet: bool, **options: Any) -> None:
            output.begin(as_json, quiet)
            common = {name: options.pop(name) for name in Request._fields[1:]}
            function(Request(output, **common), **options)

        return function

    return register


@model_command(
    "compile",
    ("--batch-size", "--memory-budget"),
    examples("nntcli compile model.yaml", "nntcli compile --mode infer"),
)
@mode_option
def compile_command(request: Request, mode: str | None) -> None:
    """Check a model, show its graph and build its kernels."""
    from nntcli.cli.compile import run

    run(request, mode)


@model_command(
    "plan",
    RUN_OPTIONS,
    examples(
        "nntcli plan model.yaml",
        "nntcli plan --show-memory --batch-size 128",
        "nntcli plan --memory-budget 64MiB",
    ),
)
@mode_option
@click.option("--show-memory", is_flag=True, help="Show the memory use instead of the order.")
@click.option("--output", "picture", type=FILE, help="Draw the arena as an .svg file.")
def plan_command(
    request: Request, mode: str | None, show_memory: bool, picture: Path | None
) -> None:
    """Show the execution order and the memory needed."""
    from nntcli.cli.plan import run

    run(request, mode, show_memory, picture)


@model_command(
    "train",
    (*RUN_OPTIONS, "--epochs", "--seed"),
    examples(
        "nntcli train model.yaml --epochs 20",
        "nntcli train --resume --memory-budget 64MiB",
        "nntcli train --set optimizer.learning_rate=0.1",
        "nntcli train --require 'valid_accuracy>=0.9'",
    ),
)
@click.option("--weights", type=FILE, help="Start from these weights, with a fresh optimizer.")
@click.option(
    "--fresh",
    metavar="LAYER",
    multiple=True,
    help="Initialize this layer instead of loading its weights; repeatable.",
)
@click.option("--resume", is_flag=True, help="Continue the saved run, if there is one.")
@click.option("--save", type=FILE, help="A .safetensors or .bin file. Default: MODEL.safetensors.")
@click.option("--no-save", is_flag=True, help="Do not save the weights.")
@click.option("--no-shuffle", is_flag=True, help="Train in file order.")
@click.option("--log", type=FILE, help="Write each epoch's metrics here, as JSON Lines.")
@require_option
@profile_options
def train_command(request: Request, **options: Any) -> None:
    """Train, validate and save each epoch, then score the test set."""
    from nntcli.cli.train import run

    run(request, **options)


@model_command(
    "infer",
    (*RUN_OPTIONS, "--seed"),
    examples(
        "nntcli infer --input new.csv --output out.csv",
        "nntcli infer model.yaml --input photos/*.jpg",
        "nntcli infer --input sounds/ --output out.csv",
        "nntcli infer --prompt 'Name a fruit.' --generate 60",
        "nntcli infer --prompt 2,7 --generate 8 --top-p 0.9",
    ),
    InferCommand,
)
@weights_option
@click.option(
    "--input",
    "inputs",
    type=FILE,
    metavar="PATH...",
    multiple=True,
    help="Pictures, sounds, recordings or their folders; or one file of rows, texts or arrays "
    "for each input. Default: the test set.",
)
@click.option(
    "--output",
    "outputs",
    type=FILE,
    multiple=True,
    help="A .csv, .json or .npy file for each model output. Default: print.",
)
@click.option(
    "--layer", metavar="NAME", help="Output this layer, and skip those that it does not need."
)
@click.option(
    "--generate",
    type=whole_number(1),
    metavar="N",
    help=f"Continue a prompt by up to N tokens. Default with --prompt: {DEFAULT_NEW_TOKENS}.",
)
@click.option(
    "--prompt", metavar="TEXT", help="Text, or without a tokenizer token numbers such as 3,5,7."
)
@click.option("--system", metavar="TEXT", help="A system message to put before the prompt.")
@click.option(
    "--temperature",
    type=float,
    metavar="T",
    help="Draw tokens from softmax(logits / T). Default: 0, the likeliest; 1 with --top-p.",
)
@click.option(
    "--top-p",
    type=float,
    metavar="P",
    help="Draw only among the likeliest tokens that hold P of the probability.",
)
@profile_options
def infer_command(
    request: Request,
    layer: str | None,
    generate: int | None,
    prompt: str | None,
    system: str | None,
    temperature: float | None,
    top_p: float | None,
    profile: bool,
    trace: Path | None,
    **files: Any,
) -> None:
    """Predict, or continue a prompt."""
    if prompt is not None:
        if files["inputs"]:
            raise click.UsageError("--prompt replaces --input.")
        generate = generate or DEFAULT_NEW_TOKENS
    if system is not None and prompt is None:
        raise click.UsageError("--system needs --prompt.")
    if not generate and (temperature, top_p) != (None, None):
        raise click.UsageError("--temperature and --top-p need --prompt or --generate.")
    if generate and (layer or profile or trace):
        raise click.UsageError("--generate cannot be used with --layer, --profile or --trace.")
    if generate:
        from nntcli.cli.generate import run_generate
        from nntcli.training.sampling import Sampling

        sampling = Sampling(temperature, top_p, request.seed)
        run_generate(request, generate, prompt, system, sampling, **files)
    else:
        from nntcli.cli.infer import run

        run(request, layer, profile, trace, **files)


@model_command(
    "eval",
    RUN_OPTIONS,
    examples(
        "nntcli eval model.yaml",
        "nntcli eval --set test_set.path=other.csv",
        "nntcli eval --require 'accuracy>=0.9' --json",
    ),
)
@weights_option
@require_option
def eval_command(request: Request, weights: Path | None, required: tuple[str, ...]) -> None:
    """Score the test set, or else the validation set."""
    from nntcli.cli.evaluate import run

    run(request, weights, required)


@model_command(
    "export",
    (*RUN_OPTIONS, "--seed"),
    examples(
        "nntcli export model.yaml --output model.onnx",
        "nntcli export --lora merge --output merged.bin",
        "nntcli export --output adapter --format peft",
        "nntcli export --output model.gguf",
        "nntcli export --output net.o --target cortex-a72",
    ),
)
@weights_option
@click.option(
    "--output",
    "outputs",
    type=FILE,
    multiple=True,
    required=True,
    help="An .onnx, .gguf, .o, .safetensors, .bin, .ini or .yaml file; repeatable.",
)
@click.option(
    "--format",
    type=click.Choice(["peft"]),
    help="Write the adapters into a folder, as PEFT loads them. Default: by the output's name.",
)
@click.option(
    "--lora",
    type=click.Choice(["keep", "merge", "only"]),
    default="keep",
    help="Keep LoRA adapters separate, merge them (as ONNX and GGUF do), or write only them.",
)
@click.option(
    "--unrounded",
    is_flag=True,
    help="Keep the weights as training saved them, though the model is BF16 or quantized.",
)
@click.option(
    "--target",
    metavar="CPU",
    help="For an .o file: a core such as cortex-a72, or a family of CPUs. Default: this machine's.",
)
@click.option(
    "--mode",
    type=click.Choice(["train", "infer"]),
    help="For an .o file: whether it can train too. Default: train, if the model has a loss.",
)
def export_command(request: Request, **options: Any) -> None:
    """Write the model as ONNX, GGUF, a C object or another format."""
    from nntcli.cli.exchange import run_export

    run_export(request, **options)


@nntcli.command(
    "import",
    epilog=examples(
        "nntcli import HuggingFaceTB/SmolLM2-135M-Instruct",
        "nntcli import checkpoint/ --input-shape 1:1:128",
        "nntcli import net.onnx --output net.yaml",
        "nntcli import net.onnx --input-shape 3:224:224",
    ),
)
@click.argument("source", metavar="MODEL")
@click.option("--output", "target", type=FILE, default="model.yaml", help="Default: model.yaml.")
@click.option("--scale", metavar="X", help="Inputs become (x * scale - mean) / std.")
@click.option("--mean", metavar="X,...", help="One value, or one for each channel.")
@click.option("--std", metavar="X,...", help="One value, or one for each channel.")
@click.option(
    "--input-shape", metavar="C:H:W", help="The shape of a sample. For a text of T tokens, 1:1:T."
)
@json_option
@click.pass_obj
def import_command(output: Output, /, as_json: bool, **options: Any) -> None:
    """Write a pretrained model as YAML, with its weights beside it.

    MODEL is a name on the Hugging Face hub, a checkpoint's folder or an ONNX file.
    """
    from nntcli.cli.exchange import run_import

    output.begin(as_json)
    run_import(output, **options)


@nntcli.command(
    "init",
    epilog=examples(
        "nntcli init sales.csv --label price",
        "nntcli init wine.csv --task regression",
        "nntcli init sales.csv --task forecast",
        "nntcli init normal.csv --task anomaly",
        "nntcli init sounds/ --output sounds.yaml",
        "nntcli init photos/ --from facebook/dinov2-small",
        "nntcli init chats.jsonl --from HuggingFaceTB/SmolLM2-135M-Instruct",
    ),
)
@click.argument("data", type=FILE)
@click.option(
    "--from",
    "source",
    metavar="MODEL",
    help="Fine-tune this: a name on the Hugging Face hub, a checkpoint's folder or an ONNX file.",
)
@click.option(
    "--input-shape", metavar="C:H:W", help="With --from, the shape of a sample; 1:1:T for T tokens."
)
@click.option("--label", metavar="COLUMN", help="A table's column to predict. Default: the last.")
@click.option(
    "--task",
    type=click.Choice(["classification", "regression", "forecast", "anomaly"]),
    metavar="TASK",
    help="classification or regression; forecast, for a table's next rows; or anomaly, to learn "
    "what is normal without labels. Default: inferred from the data.",
)
@click.option(
    "--set",
    "settings",
    metavar="SECTION.KEY=VALUE",
    multiple=True,
    help="Set a key of the model, such as train_set.encoding=cp1252; repeatable.",
)
@click.option("--output", "target", type=FILE, default="model.yaml", help="Default: model.yaml.")
@json_option
@click.pass_obj
def init_command(output: Output, /, as_json: bool, **options: Any) -> None:
    """Write a model for your data, ready to train.

    DATA is a table, an .npz file, or a folder that has a folder of pictures, sounds or CSV
    recordings for each class. With --from, it may also be chats or other text.
    """
    from nntcli.cli.init import run

    output.begin(as_json)
    run(output, **options)


@nntcli.command("schema", epilog=examples("nntcli schema > nntcli.schema.json"))
@click.pass_obj
def schema_command(output: Output) -> None:
    """Print the JSON Schema of YAML models, for editors."""
    from nntcli.cli.schema import run

    output.begin(as_json=False, is_quiet=True)  # JSON must not be wrapped
    run(output)
