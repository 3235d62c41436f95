import dataclasses
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

from hparams import Config, architectures, overrides
from hparams.model_config import ACTIVATIONS
from models import build_model, cloning, context, registry
from models.builder import Builder
from models.layers import Dropout
from tests.conftest import raises

slow = pytest.mark.slow
IMAGES = np.random.RandomState(0).normal(size=(4, 32, 32, 3)).astype(np.float32)
TINY_STAGES = ("r1_k3_s1_e1_i8_o8_c1", "r2_k3_s2_e2_i8_o16_c1", "r2_k5_s22_e2_i16_o16_se0.25")


def model_config(name, **keys):
    return dataclasses.replace(
        overrides.apply(Config(), architectures.defaults(name)).model, **keys
    )


def tiny_efficientnet(**keys):
    return model_config("efficientnetv2-b0", blocks_args=TINY_STAGES, feature_size=16, **keys)


def values(model):
    return {name: variable.numpy() for name, variable in registry.variables(model).items()}


def gradients(model, images):
    """The logits, gradients and moving statistics of a training pass."""
    variables = registry.variables(model)
    # With this seed, stochastic depth keeps each block for some image.
    with tf.GradientTape() as tape, context.entered(context.Context(1, 0)) as step:
        logits = model(images, training=True)
        loss = tf.reduce_mean(tf.square(logits - 1))
    trained = {name: variables[name] for name in registry.trainable_names(model)}
    return logits, tape.gradient(loss, trained), step.updates


def built_with_variables(build):
    """A model, and its variables in the order of their creation."""
    made = []

    def record(create, **options):
        made.append(create(**options))
        return made[-1]

    with tf.variable_creator_scope(record):
        return build(), [variable for variable in made if variable.dtype == tf.float32]


@pytest.mark.parametrize(
    ("name", "application"),
    [
        ("mobilenet", "MobileNet"),
        pytest.param("densenet121", "DenseNet121", marks=slow),
        pytest.param("nasnetmobile", "NASNetMobile", marks=slow),
    ],
)
def test_models_compute_what_keras_applications_do(name, application):
    options = {"input_shape": (64, 64, 3), "weights": None, "include_top": False, "pooling": "avg"}
    theirs, targets = built_with_variables(
        lambda: getattr(keras.applications, application)(**options)
    )
    ours, sources = built_with_variables(lambda: build_model(model_config(name), 64))
    images = tf.random.stateless_normal((4, 64, 64, 3), (0, 0))
    with context.entered(context.Context(0, 0)) as step:  # Statistics that keep the signal alive.
        ours(images, training=True)
    for variable, value in step.updates:
        variable.assign(variable + (value - variable) / (1 - model_config(name).bn_momentum))
    for target, source in zip(targets, sources[:-2], strict=True):
        target.assign(source)
    expected = theirs(images, training=False).numpy()
    assert expected.std(0).mean() > 0.01
    embeddings = registry.with_embeddings(ours)(images, training=False)[1]
    np.testing.assert_allclose(embeddings, expected, atol=2e-3 * expected.max())


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(model_config("toy", dropout_rate=0.1), marks=pytest.mark.both_stacks),
        pytest.param(model_config("toy", bn_type="gn", gn_groups=3), marks=pytest.mark.both_stacks),
        model_config("resnet9", width_coefficient=0.25),
        tiny_efficientnet(conv_dropout=0.1),
    ],
    ids=["toy", "group-norm", "resnet9", "efficientnet"],
)
def test_a_bfloat16_pass_reaches_every_float32_variable(config):
    model = build_model(config, 32, bfloat16=True)
    logits, grads, updates = gradients(model, IMAGES)
    variables = registry.variables(model)
    assert logits.dtype == tf.float32
    assert {variable.dtype for variable in variables.values()} == {tf.float32}
    assert not [name for name, x in grads.items() if not (np.isfinite(x).all() and np.any(x))]
    moving = {id(variable) for name, variable in variables.items() if name not in grads}
    assert {id(variable) for variable, _ in updates} == moving
    exact = gradients(build_model(config, 32), IMAGES)[0]
    assert 0 < np.abs(logits - exact).max() < 0.05 * np.abs(exact).max()


@pytest.mark.both_stacks
def test_weights_follow_from_the_seed_alone_and_the_build_leaves_no_trace():
    config, state = model_config("toy", headbias=-2.0), random.getstate()
    first = values(build_model(config, 32, seed=1))
    other = dataclasses.replace(config, data_format="channels_first")
    np.testing.assert_equal(values(build_model(other, 9, seed=1, bfloat16=True)), first)
    assert (values(build_model(config, 32))["conv1/kernel"] != first["conv1/kernel"]).all()
    assert set(first["classifier/bias"]) == {-2.0}
    assert random.getstate() == state
    assert keras.mixed_precision.global_policy().name == "float32"
    assert keras.backend.image_data_format() == "channels_last"


@pytest.mark.both_stacks
def test_initial_weights_have_the_published_scales():
    weights = values(build_model(tiny_efficientnet(width_coefficient=8.0), 8))
    assert weights["block1_expand/kernel"].var() == pytest.approx(2 / (9 * 128), rel=0.05)
    assert weights["block3_depthwise/kernel"].var() == pytest.approx(2 / 25, rel=0.05)
    assert weights["classifier/kernel"].max() == pytest.approx(1000**-0.5, rel=0.01)
    kernel = values(build_model(model_config("resnet9"), 17))["stage1/kernel"]
    assert kernel.var() == pytest.approx(1 / (3 * 9 * kernel.shape[2]), rel=0.05)


def test_stochastic_depth_grows_with_the_block_and_spares_those_without_a_skip():
    model = build_model(tiny_efficientnet(survival_prob=0.5, conv_dropout=0.05), 8)
    rates = {layer.name: layer.rate for layer in model.layers if isinstance(layer, Dropout)}
    inside = {f"block{index}_dropout": 0.05 for index in (1, 2, 3, 4)}
    expected = {"block2_drop": 0.2, "block4_drop": 0.4, "head_dropout": 0.2, **inside}
    assert rates == pytest.approx(expected)


@pytest.mark.parametrize(
    "config",
    [
        pytest.param(model_config("toy"), marks=pytest.mark.both_stacks),
        pytest.param(tiny_efficientnet(), marks=slow),
        pytest.param(model_config("resnet9", width_coefficient=0.25, bn_type="gn"), marks=slow),
        pytest.param(model_config("resnet18"), marks=slow),
        pytest.param(model_config("nasnetmobile"), marks=slow),
    ],
    ids=lambda config: config.model_name,
)
def test_channels_first_gives_the_same_logits(config):
    def logits(layout):
        model = build_model(dataclasses.replace(config, data_format=layout), 32)

        @tf.function(jit_compile=layout == "channels_first")  # The CPU's own kernels lack it.
        def run(images):
            with context.entered(context.Context(0, 0)):
                return model(images, training=True)

        return run(IMAGES).numpy()

    expected = logits("channels_last")
    np.testing.assert_allclose(logits("channels_first"), expected, atol=5e-3 * expected.max())


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.both_stacks
def test_activations(name):
    x = tf.linspace(-8.0, 8.0, 33)[None]
    own = {
        "hswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
        "mish": lambda x: x * np.tanh(np.log1p(np.exp(x))),
        "silu_native": tf.nn.silu,
    }
    expected = (own.get(name) or getattr(tf.nn, name))(x)
    actual = Builder(model_config("toy", act_fn=name), 0).act(x)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.both_stacks
def test_embeddings_are_what_the_classifier_reads():
    model = build_model(model_config("toy", dropout_rate=0.5), 32, bfloat16=True)
    logits, features = registry.with_embeddings(model)(IMAGES, training=False)
    assert (features.shape, features.dtype) == ((4, 16), tf.float32)
    np.testing.assert_allclose(features @ values(model)["classifier/kernel"], logits, atol=1e-6)


@pytest.mark.both_stacks
def test_a_stock_copy_loads_as_a_plain_keras_file(tmp_path):
    model = build_model(model_config("toy", dropout_rate=0.5, act_fn="hswish"), 32)
    for variable, value in gradients(model, IMAGES)[2]:
        variable.assign(value)
    cloning.with_builtin_layers(model).save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert all(type(layer).__module__.startswith("keras.") for layer in loaded.layers)
    np.testing.assert_allclose(loaded(IMAGES), model(IMAGES), atol=1e-6)


@pytest.mark.both_stacks
def test_each_replica_may_assign_its_own_copy():
    with tf.distribute.MirroredStrategy(["cpu:0"]).scope():
        variables = registry.variables(build_model(model_config("toy"), 16, bfloat16=True))
    for variable in variables.values():
        assert isinstance(variable, tf.distribute.DistributedValues)
        assert variable.aggregation == tf.VariableAggregation.NONE


@pytest.mark.estimator
def test_a_graph_gets_the_same_variables():
    expected = values(build_model(model_config("toy"), 16))
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        variables = registry.variables(build_model(model_config("toy"), 16))
        session.run(tf.compat.v1.global_variables_initializer())
        np.testing.assert_equal(session.run(variables), expected)


@pytest.mark.parametrize("stage", ["r2_k3", "r0_k3_s1_e1_i8_o8", "r1_k3_s1_e1_i8_o8_x", ""])
def test_a_malformed_stage_is_refused(stage):
    with raises("bad_config_value") as raised:
        build_model(model_config("efficientnet-b0", blocks_args=(stage,)), 32)
    assert repr(stage) in str(raised.value)
