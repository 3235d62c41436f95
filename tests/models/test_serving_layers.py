"""The SavedModel's convolutions, against Keras's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from models import serving_layers
from models.layers import BatchNorm
from tests.models.test_cpu_layers import assert_close, model_of, normal
from training import batch_of_one

pytestmark = pytest.mark.both_stacks


def traced(model):
    spec = tf.TensorSpec(model.input_shape)
    return tf.function(lambda x: model(x), autograph=False).get_concrete_function(spec)


@pytest.mark.parametrize("max_constant_weights", [0, 1000])
@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": 1, "strides": 2, "use_bias": False},
        {"kernel_size": 3, "padding": "same", "activation": "relu"},
        {"kernel_size": (3, 2), "strides": (2, 1), "padding": "same"},
        {"kernel_size": 3, "strides": 2},
    ],
)
def test_a_convolution_gives_the_same_result_and_reads_no_kernel_variable(
    max_constant_weights, options, monkeypatch
):
    monkeypatch.setattr(serving_layers, "_MAX_CONSTANT_WEIGHTS", max_constant_weights)
    x = normal(2, 6, 5, 4)
    conv = layers.Conv2D(7, bias_initializer="random_normal", **options)
    model = model_of(conv, x.shape)
    served = traced(serving_layers.for_serving(model))

    assert_close(served(x), model(x))
    assert_close(served(x[:1]), model(x)[:1])
    assert any(map(batch_of_one.is_conv_kernel, traced(model).variables))
    assert not any(map(batch_of_one.is_conv_kernel, served.variables))


@pytest.mark.parametrize("shape", [(2, 3, 3, 3), (2, 5, 3), (2, 3)])
@pytest.mark.parametrize("options", [{}, {"scale": False}, {"center": False}, {"axis": 1}])
def test_a_batch_norm_gives_the_result_of_kerass(shape, options):
    x = normal(*shape)
    ours, theirs = BatchNorm(**options), layers.BatchNormalization(**options)
    model, reference = model_of(ours, shape), model_of(theirs, shape)
    rng = np.random.default_rng(0)
    weights = [rng.uniform(0.5, 2, weight.shape) for weight in ours.weights]
    ours.set_weights(weights)
    theirs.set_weights(weights)
    served = traced(serving_layers.for_serving(model))

    assert_close(served(x), reference(x))
    assert bool(served.variables) == ("axis" in options)


def test_only_the_first_kernels_are_constants(monkeypatch):
    monkeypatch.setattr(serving_layers, "_MAX_CONSTANT_WEIGHTS", 50)
    convs = [layers.Conv2D(filters, 1, use_bias=False) for filters in (4, 8, 2)]
    model = model_of(keras.Sequential([keras.Input([5, 5, 3]), *convs]), (1, 5, 5, 3))
    served = traced(serving_layers.for_serving(model))
    assert [variable.shape for variable in served.variables] == [(8, 2)]


def test_a_nested_model_may_take_images_of_any_size(monkeypatch):
    monkeypatch.setattr(serving_layers, "_MAX_CONSTANT_WEIGHTS", 0)
    any_size = keras.Input([None, None, 4])
    backbone = keras.Model(any_size, layers.Conv2D(7, 3)(any_size))
    x = normal(2, 5, 4, 4)
    model = model_of(backbone, x.shape)
    served = traced(serving_layers.for_serving(model))
    assert_close(served(x), model(x))
    assert served.structured_outputs.shape.as_list() == [None, 3, 2, 7]


def test_a_subclass_keeps_its_own_computation():
    class Doubled(layers.Conv2D):
        def call(self, x):
            return 2 * super().call(x)

    x = normal(2, 4, 4, 3)
    model = model_of(Doubled(2, 3), x.shape)
    assert_close(serving_layers.for_serving(model)(x), model(x))
