"""Layers that work on images, with keys that the random graphs do not reach."""

import pytest

from nntcli.errors import InputError
from tests.harness import (
    PLAIN_SGD,
    Runner,
    build,
    check_against_reference,
    dense,
    model_text,
    runner_for,
    source,
)

POOL = {"type": "pooling2d", "ceil_mode": True}
SPREAD = {"type": "conv2dtranspose", "filters": 3, "kernel_size": 3}
NEAREST, BILINEAR = ({"type": "resize", "method": method} for method in ("nearest", "bilinear"))
IMAGE_LAYERS = [
    {"type": "leaky_relu", "slope": -0.3},
    {"type": "clip", "min": -0.5, "max": 0.25},
    {"type": "clip", "max": 0},
    {"type": "slice", "axis": 2, "start_index": -1},
    {"type": "slice", "axis": 3, "start_index": 2, "end_index": -1, "step": 2},
    {"type": "slice", "axis": 3, "start_index": 1, "step": -3},
    {"type": "pad", "channels": "1,0", "height": "0,2", "width": 1, "value": 1.5},
    *({"type": "pad", "height": "4,1", "width": 2, "mode": m} for m in ("reflect", "edge", "wrap")),
    POOL | {"pooling": "max", "pool_size": 2},
    POOL | {"pooling": "average", "pool_size": "2,4", "stride": 2, "padding": 1},
    SPREAD | {"stride": 2, "padding": 1, "output_padding": 1},
    SPREAD | {"stride": 3, "output_padding": "2,0"},
    NEAREST | {"size": "8,4"},
    NEAREST | {"scale": "0.5,2", "rounding": "round_prefer_ceil"},
    NEAREST | {"scale": 2, "coordinates": "asymmetric", "rounding": "ceil"},
    NEAREST | {"size": "9,3", "coordinates": "align_corners", "rounding": "floor"},
    BILINEAR | {"scale": "1.5,0.75"},
    BILINEAR | {"scale": 2, "coordinates": "align_corners"},
    BILINEAR | {"size": "11,9", "coordinates": "asymmetric"},
    BILINEAR | {"size": "1,4", "coordinates": "pytorch_half_pixel"},
]


@pytest.mark.parametrize("layer", IMAGE_LAYERS, ids=lambda keys: "-".join(map(str, keys.values())))
@pytest.mark.parametrize(
    "first", [dense("a", 7), {"type": "conv2d", "filters": 9, "kernel_size": 1}]
)
def test_layers_on_images_in_both_layouts(engine, first, layer):
    check_against_reference(runner_for(engine, source("2:5:7"), first, layer))


@pytest.mark.parametrize("size", [2**31 - 1, f"1,{2**31 - 1}", 2**30])
@pytest.mark.parametrize(
    ("layer", "keys"),
    [
        ({"type": "conv2d", "filters": 1, "kernel_size": 2}, "kernel_size stride dilation padding"),
        (
            {"type": "conv2dtranspose", "filters": 1, "kernel_size": 2},
            "kernel_size stride dilation",
        ),
        ({"type": "pooling2d", "pooling": "max", "pool_size": 2}, "pool_size stride padding"),
    ],
)
def test_a_huge_window_is_refused(layer, keys, size):
    for key in keys.split():
        with pytest.raises(InputError, match=f"'{key}' spans"):
            build(model_text([source("1:1:1"), layer | {"padding": "same", key: size}]))


@pytest.mark.parametrize("shape", ["1:3:4", "2:3:3", "3:1:1", "20:1:1", "37:5:3"])
@pytest.mark.parametrize("factors", ["1,1", "2,3"])
def test_nearest_upsampling_in_either_layout(engine, shape, factors):
    layers = [
        {"name": "norm", "type": "batch_normalization", "input_shape": shape},
        {"name": "up", "type": "upsample2d", "upsample": "nearest", "kernel_size": factors},
    ]
    text = model_text(layers, model={"loss": "mse"}, optimizer=PLAIN_SGD)
    check_against_reference(Runner(build(text), engine, 5), 1)


@pytest.mark.slow
@pytest.mark.parametrize("upsample", ["nearest", "bilinear"])
def test_upsampling_of_a_batch_too_large_for_the_cache(engine, upsample):
    layers = [
        {"name": "norm", "type": "batch_normalization", "input_shape": "5:120:130"},
        {"name": "up", "type": "upsample2d", "upsample": upsample, "kernel_size": 2},
    ]
    text = model_text(layers, model={"loss": "mse"}, optimizer=PLAIN_SGD)
    check_against_reference(Runner(build(text), engine, 7), 1)
