import numpy as np
import pytest
import tensorflow as tf

from models import context
from models.layers import BatchNorm, Dropout, tf_variable

pytestmark = pytest.mark.both_stacks
RANDOM = np.random.RandomState(0)


def train(layer, x, **options):
    with context.entered(context.Context(**{"seed": 0, "step": 0, **options})) as step:
        return layer(tf.constant(x), training=True), step.updates


def batch_norm(shape, axis=-1, **options):
    layer = BatchNorm(axis, momentum=0.8, epsilon=1e-5, **options)
    layer(tf.zeros(shape))
    layer.set_weights([RANDOM.uniform(0.5, 2, shape[axis]) for _ in layer.weights])
    return layer


def normalized(x, axis, gamma, beta, mean, variance):
    y = (np.moveaxis(x, axis, -1) - mean) / np.sqrt(variance + 1e-5) * gamma + beta
    return np.moveaxis(y, -1, axis)


@pytest.mark.parametrize("group_mean", [None, tf.identity])
@pytest.mark.parametrize(
    ("shape", "axis"), [((3, 2, 2, 5), -1), ((3, 5, 2, 2), 1), ((4, 5), -1), ((1, 1, 1, 5), -1)]
)
def test_batch_norm_uses_the_biased_variance_and_assigns_nothing(shape, axis, group_mean):
    x = RANDOM.normal(1, 2, shape).astype(np.float32)
    layer = batch_norm(shape, axis)
    gamma, beta, *moving = layer.get_weights()
    rows = np.moveaxis(x, axis, -1).reshape(-1, 5)
    moments = [rows.mean(0), rows.var(0)]

    y, updates = train(layer, x, group_mean=group_mean)

    np.testing.assert_allclose(y, normalized(x, axis, gamma, beta, *moments), atol=2e-4)
    for (variable, value), old, new in zip(updates, moving, moments, strict=True):
        np.testing.assert_array_equal(variable.numpy(), old)
        np.testing.assert_allclose(value, 0.8 * old + 0.2 * new, atol=1e-5)
    inferred = layer(tf.constant(x), training=False)
    np.testing.assert_allclose(inferred, normalized(x, axis, gamma, beta, *moving), atol=1e-5)


def test_a_replica_normalizes_with_its_whole_group_in_one_exchange():
    x = RANDOM.normal(1, 2, (6, 2, 2, 5)).astype(np.float32)
    layer, calls = batch_norm(x.shape), []
    other = np.stack([x[3:].mean((0, 1, 2)), (x[3:] ** 2).mean((0, 1, 2))])

    def group_mean(local):
        calls.append(local)
        return (local + other) / 2

    half, half_updates = train(layer, x[:3], group_mean=group_mean)
    whole, whole_updates = train(layer, x)

    assert len(calls) == 1
    np.testing.assert_allclose(half, whole[:3], atol=1e-5)
    np.testing.assert_allclose(half_updates[1][1], whole_updates[1][1], atol=1e-5)


def test_fused_unfused_and_compiled_steps_agree():
    x = tf.constant(RANDOM.normal(1, 2, (3, 2, 2, 5)), tf.float32)
    layer, dropout = batch_norm(x.shape), Dropout(0.3, name="drop")

    def step(x, group_mean=None):
        with context.entered(context.Context(0, 7, group_mean=group_mean)) as entered:  # noqa: SIM117
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.reduce_sum(tf.sin(dropout(layer(x, training=True), training=True)))
        return [loss, *tape.gradient(loss, [x, tf_variable(layer.gamma)]), entered.updates[1][1]]

    compiled = tf.function(step, jit_compile=True, autograph=False)
    for results in (step(x, tf.identity), compiled(x), compiled(x, tf.identity)):
        for result, expected in zip(results, step(x), strict=True):
            np.testing.assert_allclose(result, expected, atol=2e-5)


@pytest.mark.parametrize("group_mean", [None, tf.identity])
def test_statistics_of_bfloat16_activations_are_float32(group_mean):
    x = tf.cast(RANDOM.normal(3, 1, (64, 8, 8, 2)), tf.bfloat16)
    layer = BatchNorm(momentum=0.0)
    y, updates = train(layer, x, group_mean=group_mean)
    assert y.dtype == tf.bfloat16
    exact = tf.cast(x, tf.float64).numpy().var((0, 1, 2))
    np.testing.assert_allclose(updates[1][1], exact, rtol=1e-4)


def test_a_frozen_batch_norm_keeps_to_its_moving_statistics():
    x = RANDOM.normal(size=(3, 2, 2, 5)).astype(np.float32)
    layer = batch_norm(x.shape, center=False, scale=False, trainable=False)
    y, updates = train(layer, x)
    assert not updates
    np.testing.assert_allclose(y, normalized(x, -1, 1, 0, *layer.get_weights()), atol=1e-5)


def test_dropout_keeps_the_mean_and_its_mask_depends_on_seed_step_replica_and_name():
    x = np.ones((100, 100), np.float32)

    def mask(name="a", **options):
        return train(Dropout(0.25, name=name), x, **options)[0].numpy()

    np.testing.assert_allclose(np.unique(mask()), [0, 4 / 3])
    assert mask().mean() == pytest.approx(1, abs=0.02)
    np.testing.assert_array_equal(mask(), mask())
    for other in (mask("b"), mask(seed=1), mask(step=1), mask(replica_id=1)):
        assert (other != mask()).mean() == pytest.approx(2 * 0.25 * 0.75, abs=0.02)
    np.testing.assert_array_equal(Dropout(0.25)(tf.constant(x), training=False), x)


def test_stochastic_depth_drops_whole_examples():
    y = train(Dropout(0.5, (None, 1, 1, 1), name="a"), np.ones((64, 2, 2, 3), np.float32))[0]
    assert {tuple(np.unique(example)) for example in y.numpy()} == {(0.0,), (2.0,)}
