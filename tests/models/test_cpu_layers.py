"""The faster layers for the CPU, against Keras's layers and NumPy."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from hparams import overrides
from models import cpu_layers, winograd
from models.layers import tf_variable
from tests.models.test_custom import FROZEN, HEADER, NESTED
from tests.training import steps


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def assert_close(actual, expected, within=2e-5):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=within * np.abs(expected).max())


def traced(model, x):
    """The output and the gradients, and the types of the ops that made them."""

    @tf.function(autograph=False)
    def both_ways(x):
        y = model(x, training=True)
        return y, *tf.gradients(y, [x, *map(tf_variable, model.weights)], normal(*y.shape))

    graph = both_ways.get_concrete_function(x).graph
    return both_ways(x), {op.type for op in graph.get_operations()}


def model_of(layer, shape):
    x = keras.Input(shape[1:])
    return keras.Model(x, layer(x))


@pytest.mark.parametrize(
    ("side", "padding"), [(1, 1), (2, 1), (3, 1), (4, 1), (7, 1), (9, 1), (3, 0), (7, 0), (8, 0)]
)
def test_winograd_is_the_convolution(side, padding):
    x, kernel = normal(2, side, side, 3), normal(3, 3, 3, 5)
    padded = np.pad(x.astype(np.float64), [(0, 0), (padding,) * 2, (padding,) * 2, (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    actual = winograd.conv2d(tf.constant(x), tf.constant(kernel), padding)
    assert_close(actual, np.einsum("bhwcyx,yxck->bhwk", windows, kernel))


_BIASED = {"activation": "tanh", "bias_initializer": "random_normal"}


@pytest.mark.parametrize(
    ("layer", "shape", "avoided_op"),
    [
        (layers.Conv2D(5, 1, **_BIASED), (2, 3, 4, 6), "Conv2D"),
        (layers.Conv2D(96, 3, padding="same", **_BIASED), (32, 4, 4, 64), "Conv2D"),
        (layers.Conv2D(96, 3, use_bias=False), (32, 6, 6, 64), "Conv2D"),
        (layers.Activation("swish"), (4, 32, 32, 64), "Sigmoid"),
        (layers.Activation("gelu"), (4, 32, 32, 64), "Exp"),
    ],
)
@pytest.mark.both_stacks
def test_a_faster_layer_has_the_same_output_and_gradients(layer, shape, avoided_op):
    model, x = model_of(layer, shape), tf.constant(3 * normal(*shape))
    expected, stock_ops = traced(model, x)
    actual, ops = traced(cpu_layers.for_cpu(model), x)
    assert avoided_op in stock_ops - ops
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, within=1e-4 if "conv" in layer.name else 1e-6)


class Doubled(layers.Conv2D):
    def call(self, x):
        return 2 * super().call(x)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (layers.Conv2D(64, 1, strides=2), (32, 4, 4, 64)),
        (layers.Conv2D(64, 1, groups=2), (32, 4, 4, 64)),
        (layers.Conv2D(64, 1, dtype="mixed_bfloat16"), (32, 4, 4, 64)),
        (layers.Conv2D(64, 3, padding="same", dilation_rate=2), (32, 4, 4, 64)),
        (layers.Conv2D(64, (1, 3), padding="same"), (32, 4, 4, 64)),
        (layers.Conv2D(64, 3, padding="same"), (32, 4, 3, 64)),
        (layers.Conv2D(8, 3, padding="same"), (2, 16, 16, 8)),
        (Doubled(64, 1), (32, 4, 4, 64)),
    ],
)
def test_other_convolutions_are_left_alone(layer, shape):
    model, x = model_of(layer, shape), tf.constant(normal(*shape))
    np.testing.assert_array_equal(cpu_layers.for_cpu(model)(x), model(x))


def assert_same_step(config):
    _, expected, _ = steps.stepped(config, steps.examples())
    _, actual, _ = steps.stepped(config, steps.examples(), on_cpu=True)
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=1e-5, atol=1e-6, err_msg=name)


@pytest.mark.slow
def test_a_step_in_micro_batches_makes_the_same_update(monkeypatch):
    monkeypatch.setattr(cpu_layers, "_MIN_ELEMENTS_TO_FUSE", 0)
    assert_same_step(steps.config_of("model.act_fn=silu,train.grad_accum_steps=2"))


@pytest.mark.slow
@pytest.mark.parametrize("function", ["build_model", "frozen"])
def test_a_users_model_makes_the_same_update(tmp_path, function):
    (tmp_path / "net.py").write_text(HEADER + NESTED + FROZEN)
    name = f"{tmp_path}/net.py:{function}"
    assert_same_step(overrides.apply(steps.config_of(), {"model.model_name": name}))
