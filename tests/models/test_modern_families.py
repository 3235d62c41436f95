"""ViT, DINOv2 and ConvNeXt. test_torch_models.py compares them with their libraries."""

import dataclasses
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from hparams import make_config
from models import build_model, cloning, registry
from models.layers import Dropout
from models.transformer_layers import SelfAttention
from tests import runs
from tests.conftest import raises, tputrain
from tests.models.test_models import IMAGES, gradients, values
from tests.tputrain.serving import formats
from training import schedules

_VIT = "model.widths=16,model.depths=2,model.num_heads=2,model.patch_size=4,model.position_grid=5"
TINY = {
    "vit-tiny-patch16": _VIT,
    "dinov2-small-reg": f"{_VIT},model.layer_scale=0.5,model.pooling=token_and_mean",
    "convnext-tiny": "model.widths=8|16,model.depths=1|2,model.layer_scale=0.5",
}
QUICK = ["dinov2-small-reg", "convnext-tiny"]  # Between them they have every layer.


def tiny(name, more=""):
    return make_config(name, f"{TINY[name]},model.num_classes=3,{more}")


def shaken(model):
    """With weights large enough that every layer matters."""
    random = np.random.RandomState(0)
    for variable in registry.variables(model).values():
        variable.assign_add(random.normal(0, 0.2, variable.shape).astype(np.float32))
    return model


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.both_stacks
def test_a_bfloat16_pass_reaches_every_float32_variable(name):
    model = build_model(tiny(name).model, 32, bfloat16=True)
    logits, grads, _ = gradients(model, IMAGES)
    assert {variable.dtype for variable in registry.variables(model).values()} == {tf.float32}
    assert grads.keys() == values(model).keys()
    assert all(np.isfinite(grad).all() and np.any(grad) for grad in grads.values())
    exact = gradients(build_model(tiny(name).model, 32), IMAGES)[0]
    assert 0 < np.abs(logits - exact).max() < 0.05 * np.abs(exact).max()


def test_attentions_softmax_is_float32_between_bfloat16_products():
    layer = SelfAttention(2, lambda _: "ones", "attention")
    x = tf.ones((1, 5, 4), tf.bfloat16)
    assert layer(x, x).dtype == tf.bfloat16
    operations = (
        tf.function(layer, autograph=False).get_concrete_function(x, x).graph.get_operations()
    )
    kinds = ("Softmax", "MatMul")
    types = {(k, op.outputs[0].dtype) for op in operations for k in kinds if k in op.type}
    assert types == {("Softmax", tf.float32), ("MatMul", tf.bfloat16)}


@pytest.mark.parametrize("name", QUICK)
def test_the_same_weights_fit_any_size_even_under_one_patch(name):
    small, odd = (build_model(tiny(name).model, size, seed=1) for size in (3, 23))
    np.testing.assert_equal(values(small), values(odd))
    assert np.ptp(small(IMAGES[:, :3, :3]), axis=0).min() > 0


def test_a_size_that_leaves_pixels_unread_is_warned_of(warned, logged):
    tiny("vit-tiny-patch16", "eval.isize=32")
    assert warned == []
    tiny("vit-tiny-patch16", "eval.isize=31")
    assert warned == ["size_not_multiple_of_patch"]
    assert "32" in logged[-1]  # The size that is suggested.


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.both_stacks
def test_a_stock_copy_loads_as_a_plain_keras_file(name, tmp_path):
    model = shaken(build_model(tiny(name).model, 32))
    cloning.with_builtin_layers(model).save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(IMAGES), model(IMAGES), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", QUICK)
def test_channels_first_gives_the_same_logits(name):
    def logits(layout):
        model = shaken(build_model(dataclasses.replace(tiny(name).model, data_format=layout), 32))
        return tf.function(model, jit_compile=True)(IMAGES)

    np.testing.assert_allclose(logits("channels_first"), logits("channels_last"), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "rates"), [("dinov2-small-reg", [0.2, 0.2]), ("convnext-tiny", [0.1, 0.2])]
)
def test_initial_weights_stochastic_depth_and_weight_decay_are_as_published(name, rates):
    config = tiny(name, "model.survival_prob=0.8")
    model = build_model(config.model, 8)
    assert [x.rate for x in model.layers if isinstance(x, Dropout)] == pytest.approx(rates)
    weights = values(model)
    kernels = {name for name in weights if name.endswith("kernel")}
    assert {x for x in weights if not re.match(config.train.weight_decay_exclude, x)} == kernels
    drawn = np.concatenate([weights[x].ravel() for x in kernels - {"classifier/kernel"}])
    assert drawn.std() == pytest.approx(0.02, rel=0.05)
    assert len({weights[x].flat[0] for x in kernels}) == len(kernels)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("vit-tiny-patch16", "model.num_heads=3"),
        ("vit-tiny-patch16", "model.depths=1|1"),
        ("vit-tiny-patch16", "model.patch_size=None"),
        ("convnext-tiny", "model.depths=1"),
    ],
)
def test_an_impossible_shape_is_refused(name, keys):
    with raises("bad_config_value"):
        build_model(tiny(name, keys).model, 8)


@pytest.mark.parametrize(
    ("recipe", "name", "warmup", "peak"),
    [("vit", "vit-base-patch16", 10_000, 1e-3), ("convnext", "convnext-tiny", 6_256, 4e-3)],
)
def test_the_recipes_reach_the_published_rate_at_the_published_step(recipe, name, warmup, peak):
    config, images = make_config(name, dataset_cfg=recipe), 1_281_167
    middle = (warmup + config.total_steps(images)) // 2
    rates = [
        float(schedules.learning_rate(config, images, s)) for s in (warmup // 2, warmup, middle)
    ]
    assert rates == pytest.approx([peak / 2, peak, peak / 2], rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("name", TINY)
def test_each_takes_steps_and_exports_in_every_format(name, engine, shapes, tmp_path):
    recipe = "convnext" if name == "convnext-tiny" else "vit"
    settings = f"{TINY[name]},data.ds_name=auto,train.split=train,train.max_steps=3,train.isize=20"
    settings += ",train.lr_warmup_epoch=0,runtime.mixed_precision=true,eval.isize=24"
    flags = {"model_name": name, "engine": engine, "dataset_cfg": recipe}
    assert runs.train(shapes, tmp_path / "run", settings, **flags).json["step"] == 3
    before, after = (runs.checkpoint(tmp_path / "run", step) for step in (0, 3))
    assert all(np.any(before[key] != after[key]) for key in before if key.endswith("kernel"))
    # Each is held against evaluation as it is written. JAX has no part in an export.
    for file_format in ["saved_model"] if engine == "jax" else formats.WITH_GRAPH:
        flags = {"export_dir": tmp_path / file_format, "export_format": file_format}
        assert tputrain("export", model_dir=tmp_path / "run", engine=engine, **flags).json["step"]
