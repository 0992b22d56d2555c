"""Time the fine-tuning of pretrained models beside Transformers with PEFT."""

import json
import sys
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import click
import numpy as np
from compare import NNTCLI, measure, time_epochs
from device import build_driver, train_from_c
from PIL import Image
from pretrained_jobs import JOBS, STEPS

from nntcli.config.load import load_spec

PEER = [sys.executable, Path(__file__).with_name("transformers_peer.py")]
SETTINGS = "fp32,bf16,autocast,bf16-checkpointed"
WORDS = "the a of to and in is it you that he was for on are with as his they be at one have"
WITHOUT_VALIDATION = "--set=model.validation_split=0"


def write_data(folder, job):
    """Writes one batch of random samples, and returns its path. Each text fills the input."""
    random = np.random.default_rng(0)
    if job.task == "pictures":
        for number in range(job.batch):
            path = folder / "pictures" / "ab"[number % 2] / f"{number}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(
                random.integers(256, size=(job.length, job.length, 3), dtype="u1")
            ).save(path)
        return folder / "pictures"
    texts = (" ".join(random.choice(WORDS.split(), job.length + 1)) for _ in range(job.batch))
    samples = [{"text": text} for text in texts]
    if job.task == "texts":
        samples = [sample | {"label": "ab"[n % 2]} for n, sample in enumerate(samples)]
    path = folder / "texts.jsonl"
    path.write_text("".join(f"{json.dumps(sample)}\n" for sample in samples))
    return path


def write_starter(folder, data, source, *options):
    path = folder / "model.yaml"
    measure(*NNTCLI, "init", data, "--from", source, "--output", path, "--json", *options)
    return path


def training_command(folder, job):
    """Each of its epochs is one step, with the types that `init` chooses."""
    keys = f"--set=model.lora_rank={job.lora_rank}", f"--set=model.batch_size={job.batch}"
    path = write_starter(folder, write_data(folder, job), job.model, WITHOUT_VALIDATION, *keys)
    command = [*NNTCLI, "train", path, "--json", "--no-save"]
    if job.task != "pictures":
        command.append(f"--set=tokens.input_shape=1:1:{job.length}")
    if not job.lora_rank:  # the starter would leave the table frozen, but the peer trains it
        command.append("--set=embed.trainable=true")
    measure(*command, "--epochs", 1)  # compiles the kernels
    return [*command, "--epochs", STEPS]


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("names", nargs=-1, type=click.Choice(list(JOBS)))
@click.option("--settings", default=SETTINGS, show_default=True, help="Those of the peer.")
def steps(names, settings):
    """A step of each job, beside the peer's fastest setting and its leanest."""
    speeds, shares = [], []
    print("| Job | nntcli, ms | Fastest peer, ms | Speed | nntcli, MiB | Leanest, MiB | Share |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in names or JOBS:
        theirs = {each: time_epochs(1, *PEER, "step", name, each) for each in settings.split(",")}
        with TemporaryDirectory() as folder:
            time, peak = time_epochs(1, *training_command(Path(folder), JOBS[name]))
        fastest, leanest = min(theirs, key=theirs.get), min(peak for _, peak in theirs.values())
        speeds.append(theirs[fastest][0] / time)
        shares.append(peak / leanest)
        print(
            f"| {name} | {time:.0f} | {theirs[fastest][0]:.0f} ({fastest}) | {speeds[-1]:.2f}x "
            f"| {peak:.0f} | {leanest:.0f} | {shares[-1]:.2f} |",
            flush=True,
        )
    print(f"\nSpeed: geometric mean {geometric_mean(speeds):.2f}x, worst {min(speeds):.2f}x")
    print(f"Memory: geometric mean {geometric_mean(shares):.2f}, worst {max(shares):.2f}")


@main.command()
@click.argument("name", default="smollm2_360m", type=click.Choice(list(JOBS)))
@click.option("--memory-budget", default="128MiB", show_default=True)
def budget(name, memory_budget):
    """A step of one job without a budget, and with one."""
    with TemporaryDirectory() as folder:
        command = training_command(Path(folder), JOBS[name])
        within = [*command, "--memory-budget", memory_budget]
        measure(*within)  # compiles the kernels that swap
        (plain, plain_peak), (time, peak) = time_epochs(1, *command), time_epochs(1, *within)
    print("| Job | Step, ms | Peak, MiB | With the budget, ms | Peak, MiB | Time |")
    print("|---|--:|--:|--:|--:|--:|")
    figures = " | ".join(f"{each:.0f}" for each in (plain, plain_peak, time, peak))
    print(f"| {name} | {figures} | {time / plain:.2f}x |")


@main.command()
@click.option("--length", default=256, show_default=True, help="Tokens in a text.")
@click.option("--memory-budget", default="64MiB", show_default=True)
def device(length, memory_budget):
    """A step of SmolLM2-135M on one text, from a C program with a budget."""
    job = JOBS["smollm2_135m"]._replace(batch=1, length=length)
    tokens = np.random.default_rng(0).integers(1000, size=length + 1)
    with TemporaryDirectory() as name:
        folder = Path(name)
        python_time, python_peak = time_epochs(1, *training_command(folder, job))
        shape = f"--set=tokens.input_shape=1:1:{length}"
        build_driver(folder / "model.yaml", shape, "--memory-budget", memory_budget)
        np.float32([tokens[:-1], tokens[1:]]).tofile(folder / "data.dat")
        time, peak = train_from_c(folder, batches=1)
    print(f"C: {time:.0f} ms in {peak:.1f} MiB")
    print(f"nntcli without a budget: {python_time:.0f} ms in {python_peak:.0f} MiB")


@main.command()
@click.argument("data", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--from", "source", default=JOBS["smollm2_135m"].model, show_default=True)
def chats(data, source):
    """An epoch of DATA, which has `messages`, beside a plain PEFT loop with autocast."""
    with TemporaryDirectory() as folder:
        path = write_starter(Path(folder), data.resolve(), source, WITHOUT_VALIDATION)
        keys = load_spec(path).model
        measure(*NNTCLI, "compile", path, "--json")
        ours = measure(*NNTCLI, "train", path, "--json", "--no-save", "--epochs", 1)
    theirs = measure(*PEER, "chats", source, data, keys.batch_size, keys.lora_rank)
    seconds = {}
    for name, (report, peak) in {"nntcli": ours, "PEFT": theirs}.items():
        seconds[name] = report["epochs"][0]["seconds"]
        print(f"{name}: {seconds[name]:.1f} s in {peak:.0f} MiB")
    print(f"{seconds['PEFT'] / seconds['nntcli']:.2f}x as fast")


if __name__ == "__main__":
    main()
