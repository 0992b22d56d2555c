"""Names layers after the PyTorch modules that their nodes came from."""

import re
from itertools import pairwise

import onnx

from nntcli.exchange.onnx.importing.nodes import Node

SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def module_of(proto: onnx.NodeProto) -> str:
    """Returns the dotted name of the node's module, or "" if the file does not show it."""
    for entry in proto.metadata_props:
        if entry.key == SCOPES_KEY:  # such as ['', 'layer1', 'layer1.0.conv1', 'conv2d_1']
            modules = re.findall(r"'([^']*)'", entry.value)[:-1]
            return str(modules[-1]) if modules else ""
    # A node is named like /layer1/layer1.0/conv1/Conv, where a module may repeat its parent's name.
    *modules, _ = proto.name.strip("/").split("/")
    pairs = pairwise([*modules, ""])
    return ".".join(module for module, child in pairs if not child.startswith(f"{module}."))


def layer_name(node: Node, kind: str, has_weights: bool) -> str:
    """A layer with weights has its module's name. Any other has its type after that."""
    if not has_weights:
        return f"{node.module}.{kind}" if node.module else kind
    if kind == "embedding" and node.module:  # a tied table may be named after the output layer
        return node.module
    for operand in node.given:
        match = re.fullmatch(r"(.+)(\.weight|:\w+)", operand.name)
        if match and "::" not in operand.name:
            return match[1]
    return node.module or kind
