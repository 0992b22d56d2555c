"""Time generating beside llama.cpp, with 8-bit weights. PROGRAMS is the folder of its programs."""

import json
import os
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from urllib.request import ProxyHandler, Request, build_opener

import click
from compare import NNTCLI, measure

import nntcli

THREADS = len(os.sched_getaffinity(0))
QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Why is the sky blue?",
    "Übersetze ins Englische: Schöne Grüße aus Köln!",
    "List the prime numbers below 30.",
]
CHECKED_TOKENS = 40
REQUEST = "Write a long story about a lighthouse keeper."
TIMED_PROMPTS = REQUEST, "The storm had lasted three days, and no ship had passed. " * 36 + REQUEST


def run(*command):
    """Returns what the command prints."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"{' '.join(map(str, command))} failed:\n{done.stderr}")
    return done.stdout


@contextmanager
def serving(programs, gguf):
    """Runs llama-server in float32 on loopback. Gives a function that posts JSON to it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        host, port = probe.getsockname()
    opener = build_opener(ProxyHandler({}))

    def post(path, **fields):
        body, headers = json.dumps(fields).encode(), {"Content-Type": "application/json"}
        with opener.open(Request(f"http://{host}:{port}/{path}", body, headers)) as answer:
            return json.load(answer)

    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "512"
    command = programs / "llama-server", "-m", gguf, "--host", host, "--port", str(port), *exact
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with suppress(OSError):  # it refuses until it has loaded the model
                    post("tokenize", content="")
                    break
                time.sleep(0.2)
            else:
                raise click.ClickException(f"llama-server could not load {gguf}")
            yield post
        finally:
            server.terminate()


def check_tokens(programs, model, gguf):
    """Each side applies its own chat template and tokenizer, and takes the likeliest tokens."""
    weights = model.with_suffix(".safetensors")
    with serving(programs, gguf) as post, nntcli.Network(model, weights) as network:
        for question in QUESTIONS:
            ours = network.generate(question, CHECKED_TOKENS)
            text = "".join(ours)
            chat = post("apply-template", messages=[{"role": "user", "content": question}])
            greedy = {"temperature": 0, "n_predict": CHECKED_TOKENS, "return_tokens": True}
            theirs = post("completion", prompt=chat["prompt"], **greedy)
            if theirs["tokens"] != ours.tokens:
                raise click.ClickException(f"{question}\n{text!r}\n{theirs['content']!r}")


def time_nntcli(model, kind, prompt, count):
    """The tokens read and those generated after the first, and both rates in tokens a second."""
    options = f"--set=model.model_tensor_type={kind}", "--prompt", prompt, "--generate", count + 1
    report, _ = measure(*NNTCLI, "infer", model, "--json", "--threads", THREADS, *options)
    read, generated = report["prompt_tokens"], report["generated_tokens"] - 1
    if not generated:
        raise click.ClickException("the model ended its answer at once")
    rates = read / report["prompt_seconds"], generated / report["generation_seconds"]
    return (read, generated), rates


def time_llama(programs, gguf, read, generated):
    """Both rates, each with the quicker of its two kinds of attention."""
    command = programs / "llama-bench", "-m", gguf, "-t", THREADS, "-fa", "0,1", "-r", 3
    rates = []
    for sizes in (("-p", read, "-n", 0), ("-p", 0, "-n", generated, "-d", read)):
        results = json.loads(run(*command, *sizes, "-o", "json"))
        rates.append(max(median(result["samples_ts"]) for result in results))
    return rates


@click.command(help=__doc__)
@click.argument("programs", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--model", "name", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A hub name.")
@click.option("--type", "kind", default="QINT8-FP32", help="nntcli's model_tensor_type.")
@click.option("--generate", "count", default=128, help="The tokens to time after each prompt.")
@click.option("--rounds", default=3, help="The runs of each command.")
def main(programs, name, kind, count, rounds):
    with TemporaryDirectory() as folder:
        model, floats, quantized = (Path(folder, n) for n in ("model.yaml", "f32.gguf", "q8.gguf"))
        run(*NNTCLI, "import", name, "--output", model)
        run(*NNTCLI, "export", model, "--output", floats)
        run(programs / "llama-quantize", floats, quantized, "Q8_0")
        check_tokens(programs, model, floats)
        print(f"In float32, both continue {len(QUESTIONS)} prompts with the same tokens.\n")
        print(f"| Tokens a second on {THREADS} threads | nntcli {kind} | llama.cpp Q8_0 | Speed |")
        print("|---|--:|--:|--:|")
        for prompt in TIMED_PROMPTS:
            ours, theirs = [], []
            for _ in range(rounds):  # in turns, so that a busy moment does not fall on one alone
                (read, generated), rates = time_nntcli(model, kind, prompt, count)
                ours.append(rates)
                theirs.append(time_llama(programs, quantized, read, generated))
            titles = f"Reading a prompt of {read}", f"Generating {generated} after it"
            for number, title in enumerate(titles):
                own, peer = (median(rates[number] for rates in side) for side in (ours, theirs))
                print(f"| {title} | {own:,.0f} | {peer:,.0f} | {own / peer:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
