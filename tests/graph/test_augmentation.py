"""`augment`, seen in the pictures that a training step hands to its first layer."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nntcli import InputError, Network
from nntcli.compiler import lower
from nntcli.config.augmentation import LUMA
from nntcli.config.values import Connection
from nntcli.data.preparation import Preparation
from nntcli.data.scaling import Scale, apply
from nntcli.exchange.description import describe
from nntcli.exchange.model_files import ini_text, yaml_text
from nntcli.graph.lowering import Mode
from nntcli.graph.network import Part
from nntcli.memory.manager import Manager, PoolLayout
from nntcli.memory.plan import RunPlan, plan_memory
from nntcli.ops.controls import CLOCK
from nntcli.training.palettes import palette_values
from tests.harness import build, dense, model_text, nntcli, source

HEAD = [{"type": "flatten"}, dense("out", 2, activation="softmax")]


def text_for(shape, augment, **keys):
    return model_text([source(shape), *HEAD], model={"loss": "cross", "augment": augment, **keys})


def augmented(engine, pictures, augment, scale=None, clock=(0, 0), piece=0, mode=Mode.TRAIN):
    """With a `scale`, the step gets scaled pictures, and its results are unscaled again."""
    model = build(text_for(":".join(map(str, pictures.shape[1:])), augment))
    graph = replace(model.graph, part=Part(ends=(Connection("in"),)))
    plan = plan_memory(lower(graph, mode, len(pictures), lambda *unused: (), piece), 3, True)
    lasting = model.lasting_tensors
    manager = Manager(PoolLayout(RunPlan([plan], lasting)), lasting)
    preparation, memory = Preparation(scale=scale), manager.memory_at(manager.layout.of_step(plan))
    for view, values in [(CLOCK, clock), *palette_values(model, preparation)]:
        manager.weight_pool.array(view)[:] = values
    (affine,) = preparation.affines(model.ports)
    memory.array(plan.step.inputs[0])[...] = apply(affine, pictures) if scale else pictures
    memory.array(plan.step.labels[0])[...] = 0
    engine.load_ops(plan.step.ops, memory, plan.workspace).run()
    result = memory.array(plan.step.outputs[0]).astype(float)
    return (result - affine[1, :, None, None]) / affine[0, :, None, None] if scale else result


def places(engine, augment):
    """Where each pixel of 300 pictures of 21 x 41 comes from: [sample, row or column, 21, 41]."""
    return augmented(engine, np.broadcast_to(np.mgrid[:21, :41], (300, 2, 21, 41)), augment)


def slopes(found):
    """The steps in the picture for one row down and one column across, at the result's centre."""
    return (found[..., 11, 20] - found[..., 10, 20]).T, (found[..., 10, 21] - found[..., 10, 20]).T


def check_spans(values, low, high):
    margin = (high - low) / 20
    assert low - 1e-4 <= values.min() < low + margin and high - margin < values.max() <= high + 1e-4


def test_crop_moves_each_edge_by_itself(engine):
    found = places(engine, "crop=0.2")
    (high, shear_down), (shear_across, wide) = slopes(found)
    np.testing.assert_allclose([shear_down, shear_across], 0, atol=1e-4)
    down, across = ((found[..., 10, 20] - (10, 20)) / (21, 41)).T
    edges = np.array([down, across]) + np.multiply.outer([-0.5, 0.5], [high - 1, wide - 1])
    for edge in edges.reshape(4, -1):
        check_spans(edge, -0.2, 0.2)
    assert abs(np.corrcoef(edges.reshape(4, -1)) - np.eye(4)).max() < 0.2


def test_rotate_turns_about_the_centre_without_distorting(engine):
    found = places(engine, "rotate=30")
    (cosine, minus_sine), (sine, same_cosine) = slopes(found)
    np.testing.assert_allclose([cosine, -minus_sine], [same_cosine, sine], atol=1e-4)
    np.testing.assert_allclose(np.hypot(sine, cosine), 1, atol=1e-4)
    np.testing.assert_allclose(found[..., 10, 20] - (10, 20), 0, atol=1e-4)
    check_spans(np.degrees(np.arcsin(sine)), -30, 30)


def test_only_flip_mirrors_and_it_is_exact(engine, random):
    pictures = random.integers(256, size=(200, 3, 4, 19))
    found = augmented(engine, pictures, "flip")
    is_mirrored = (found == pictures[..., ::-1]).all(axis=(1, 2, 3))
    assert 70 < is_mirrored.sum() < 130
    np.testing.assert_array_equal(found[~is_mirrored], pictures[~is_mirrored])
    ramps = np.broadcast_to(np.arange(9), (200, 1, 9, 9))
    assert (np.diff(augmented(engine, ramps, "true")[:, 0, 4, 4:6]) > 0).all()


def test_color_scales_brightness_contrast_and_saturation(engine, random):
    pictures = random.uniform(0, 255, (300, 4, 6, 7))
    found = augmented(engine, pictures, "color=0.3")
    np.testing.assert_allclose(found[:, 3], pictures[:, 3], rtol=1e-6)

    def parts(x):
        grey = np.einsum("c,bchw->bhw", LUMA, x[:, :3])[:, None]
        mean = grey.mean(axis=(2, 3), keepdims=True)
        return [part.reshape(len(x), -1) for part in (mean, grey - mean, x[:, :3] - grey)]

    gains = [1]
    for old, new in zip(parts(pictures), parts(found), strict=True):
        gains.append((old * new).sum(1) / (old * old).sum(1))
        np.testing.assert_allclose(new, old * gains[-1][:, None], atol=1e-3)
        check_spans(gains[-1] / gains[-2], 0.7, 1.3)


@pytest.mark.parametrize(
    ("channels", "scale"),
    [
        (1, Scale(1, [73], [90])),
        (3, Scale(1 / 255, [0.5], [0.5])),
        (3, Scale(1, [200, 30, 90], [10, 70, 40])),
        (4, Scale(1, [200, 30, 90, 250], [10, 70, 40, 5])),
    ],
)
def test_scaling_does_not_change_what_is_done_to_a_picture(engine, random, channels, scale):
    pictures, changes = random.uniform(0, 255, (5, channels, 40, 70)), "crop,rotate=45,color=0.5"
    expected = augmented(engine, pictures, changes)
    np.testing.assert_allclose(augmented(engine, pictures, changes, scale), expected, atol=2e-3)


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 70, 150)])
def test_the_bits_depend_only_on_seed_iteration_and_position(engine, random, shape):
    pictures, scale = random.uniform(0, 255, (12, *shape)), Scale(1, [100], [50])

    def run(**options):
        return augmented(engine, pictures, "crop,rotate,color,flip", scale, **options)

    first = run()
    for piece in 1, 5:
        np.testing.assert_array_equal(run(piece=piece), first)
    for clock in (1, 0), (0, 1):
        assert (run(clock=clock) != first).any(axis=(1, 2, 3)).all()
    np.testing.assert_allclose(run(mode=Mode.EVALUATE), pictures, atol=1e-4)


@pytest.mark.slow
def test_a_run_has_the_same_bits_with_other_threads_swapping_and_resuming(folder, random):
    np.savez("data", x=random.integers(256, size=(20, 3, 40, 40), dtype="u1"), y=np.arange(20) % 2)
    layers = [{"type": "conv2d", "input_shape": "3:40:40", "filters": 4, "kernel_size": 3}, *HEAD]
    training = {"path": "data.npz", "standardize": True, "augment": True}
    keys = {"loss": "cross", "batch_size": 8, "epochs": 2}
    Path("model.yaml").write_text(model_text(layers, model=keys, train_set=training))
    nntcli("train", "--threads=1", "--save=whole.safetensors")
    nntcli("train", "--set=train_set.augment=false", "--save=plain.safetensors")
    nntcli("train", "--threads=3", "--epochs=1")
    nntcli("train", "--resume", "--set=model.fsu=true")
    whole, plain, resumed = (
        Network("model.yaml", f"{name}.safetensors").get_weights()["conv2d0:filter"]
        for name in ("whole", "plain", "model")
    )
    assert (whole == resumed).all() and (whole != plain).any()
    assert "augment" in nntcli("train", "--resume", "--set=train_set.augment=crop", status=2).stderr


@pytest.mark.parametrize(
    ("augment", "changes"),
    [
        ("true", {"crop": 0.1, "rotate": 10, "color": 0.2}),
        ("false", {}),
        (["Flip", "colour = 0.25", "crop=0"], {"color": 0.25, "flip": 0.5}),
    ],
)
def test_the_key_is_read_and_written(augment, changes):
    spec = build(text_for("1:4:4", augment)).spec
    as_yaml = build(yaml_text(describe(spec), Path())).spec
    as_ini = build(ini_text(describe(spec), Path(), lambda message: None), suffix=".ini").spec
    assert [dict(each.model.augment) for each in (spec, as_yaml, as_ini)] == [changes] * 3


SEGMENTER = [source("3:4:4"), {"type": "conv2d", "filters": 1, "kernel_size": 1}]
TOKENS = [source("1:4:4"), HEAD[0], {"type": "embedding", "in_dim": 5, "out_dim": 2}, *HEAD]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((text_for("1:4:4", a), "not a valid augment") for a in ("blur", "crop=1", "flip,flip")),
        (text_for("1:4:4", {"crop": 0.1}), r"as in `augment: \[crop"),
        (text_for("1:1:16", True), "needs an input of pictures"),
        (model_text(TOKENS, model={"loss": "cross", "augment": True}), "an input of pictures"),
        (text_for("2:4:4", True), "1, 3 or 4 channels"),
        (text_for("3:4:4", True, cache_features=True), "cannot be cached"),
        (model_text(SEGMENTER, model={"loss": "mse", "augment": "flip"}), "but not their labels"),
    ],
    ids=range(9),
)
def test_what_cannot_be_augmented_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        build(text)


def test_a_sequence_that_is_scaled_by_column_is_no_picture(folder, random):
    np.savez("data", x=random.normal(size=(8, 1, 4, 4)) + 99 * np.arange(4), y=np.arange(8) % 2)
    Path("model.yaml").write_text(text_for("1:4:4", "crop"))
    settings = {"train_set.path": "data.npz", "train_set.standardize": True}
    with pytest.raises(InputError, match="scaled each by itself"):
        Network("model.yaml", settings=settings).fit()
