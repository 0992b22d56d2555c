"""The shapes that layers give, and the keys and inputs that they refuse."""

import pytest

from nntcli.errors import InputError
from tests.harness import (
    build,
    dense,
    model_text,
    source,
)
from tests.layers.test_images import NEAREST, SPREAD


@pytest.mark.parametrize(
    ("shape", "layer", "expected"),
    [
        (
            "3:9:8",
            {"type": "conv2dtranspose", "filters": 2, "kernel_size": "3,2", "stride": 2},
            "2:19:16",
        ),
        ("3:1:9", {"type": "conv1d", "filters": 2, "kernel_size": 3, "padding": "causal"}, "2:1:9"),
        ("3:4:5", {"type": "flatten", "end_dimension": 2}, "1:12:5"),
        ("3:4:5", {"type": "permute", "direction": "3,1,2"}, "5:3:4"),
        ("1:4:5", {"type": "lstm", "unit": 3, "bidirectional": True}, "1:1:6"),
        ("1:1:5", {"type": "embedding", "in_dim": 9, "out_dim": 3}, "1:5:3"),
        ("3:4:5", {"type": "upsample2d", "upsample": "nearest", "kernel_size": "2,3"}, "3:8:15"),
    ],
)
def test_output_shapes(shape, layer, expected):
    (node,) = build(model_text([layer | {"input_shape": shape}])).graph.nodes.values()
    assert str(*node.output_shapes) == expected


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"type": "tensor"}, "`type = tensor` cannot run here. For a constant or trained tensor"),
        ({"backbone": "net.tflite"}, "`backbone = net.tflite` cannot run here. Write its layers"),
        (dense("a", 2, weight_dtype="QINT4"), "`weight_dtype = QINT4` cannot run here"),
        ({"type": "lstm", "unit": 2}, "the input is 3:4:5, but must be 1:H:W"),
        ({"type": "conv2d", "filters": 4, "kernel_size": 1, "groups": 2}, "'groups' must divide"),
        ({"type": "positional_encoding", "max_timestep": 3}, "the sequence has 4 positions"),
        (
            {"type": "upsample2d", "upsample": "bilinear", "kernel_size": 2**31 - 1},
            "limit is 1,024",
        ),
        (SPREAD | {"type": "conv2d", "dilation": 30000, "padding": "same"}, "the windows cover"),
        (SPREAD | {"stride": "1,60000"}, "'stride' covers 60,000 pixels"),
        (SPREAD | {"output_padding": 1}, "'output_padding' must be below"),
        (NEAREST, "needs either 'size' or 'scale'"),
        (NEAREST | {"scale": 0.1}, "H and W must be from 1"),
        (NEAREST | {"scale": 1e38}, "H and W must be from 1"),
        ({"type": "pad", "height": 4, "mode": "reflect"}, "at most 3 to the height"),
        ({"type": "clip", "min": 1, "max": 0}, "'min' is above 'max'"),
        ({"type": "slice", "axis": 1, "start_index": -4}, "'start_index' is outside 3:4:5"),
        (dense("a", 2, distribute=True), "'distribute' needs one input of one channel"),
    ],
)
def test_what_cannot_run_is_refused(layer, message):
    with pytest.raises(InputError, match=message):
        build(model_text([source("3:4:5"), layer]))
