"""Layers and helpers for the tests of messages about a model file."""

from pathlib import Path

import pytest

from nntcli.config.load import load_spec
from nntcli.config.overrides import parse_override
from nntcli.errors import InputError
from nntcli.graph.checks import create_nodes
from nntcli.graph.network import compile_graph
from tests.harness import dense, source

PICTURE = source("1:8:8")
CONV = {"name": "conv", "type": "conv2d", "filters": 4, "kernel_size": 3}
POOL = {"name": "pool", "type": "pooling2d", "pooling": "global_average"}
FLATTEN = {"name": "flat", "type": "flatten"}
HEAD = dense("out", 3, activation="softmax")
BASE = {"name": "base", "backbone": "base.yaml"}
CROSS = {"loss": "cross"}


def load(text, *settings, suffix=".yaml", notice=lambda message: None):
    (path := Path(f"m{suffix}")).write_text(text)
    spec = load_spec(path, map(parse_override, settings), notice, check_layers=create_nodes)
    return compile_graph(spec)


def refusal(text, *settings, **options):
    with pytest.raises(InputError) as caught:
        load(text, *settings, **options)
    return str(caught.value)


def places(message):
    return [line.partition(": ")[0] for line in message.splitlines()]
