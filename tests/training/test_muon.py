import numpy as np
import pytest
import tensorflow as tf

from tests.training.steps import config_of, examples, stepped
from training.optimizers import OPTIMIZERS, Update, for_variable


def by_svd(kernel, direction, rate):
    """A Newton-Schulz step applies its quintic to each singular value, and keeps the vectors."""
    u, values, vt = np.linalg.svd(direction.reshape(-1, kernel.shape[-1]), full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(3):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    size = np.linalg.norm(kernel) or 1
    moved = kernel - rate * size / len(values) ** 0.5 * (u * values @ vt).reshape(kernel.shape)
    return moved * size / np.linalg.norm(moved)


def after(kernel, gradients):
    variable, slot = tf.Variable(kernel), tf.Variable(tf.zeros_like(kernel))
    for gradient in gradients:
        OPTIMIZERS["muon"].apply(Update(variable, [slot], tf.constant(gradient), 0.1, 1.0, 0.01))
    return variable.numpy()


@pytest.mark.parametrize(("shape", "scale"), [((3, 3, 2, 4), 1), ((3, 7), 5), ((4, 4), 0)])
@pytest.mark.both_stacks
def test_updates_match_a_singular_value_decomposition(shape, scale):
    kernel, *gradients = np.random.default_rng(0).normal(size=(4, *shape)).astype(np.float32)
    expected, momentum = scale * kernel, 0
    for gradient in gradients:
        momentum = 0.6 * momentum + gradient
        expected = by_svd(expected, gradient + 0.6 * momentum, 0.1)
    np.testing.assert_allclose(after(scale * kernel, gradients), expected, atol=1e-4)


@pytest.mark.parametrize("value", [0, 2])
def test_no_gradient_makes_no_change(value):
    kernel = np.full((3, 2), value, np.float32)
    np.testing.assert_allclose(after(kernel, [0 * kernel]), kernel, rtol=1e-6)


def test_a_step_turns_hidden_kernels_and_leaves_the_rest_to_adamw():
    before, found, _ = stepped(config_of("train.optimizer=muon,train.weight_decay=0"), examples())
    sgd = stepped(config_of("train.weight_decay=0"), examples())[1]
    gradient = {name: before[name] - sgd[name] for name in sgd}
    expected = by_svd(before["conv2/kernel"], gradient["conv2/kernel"], 0.1)
    np.testing.assert_allclose(found["conv2/kernel"], expected, atol=1e-4)
    for name in ("classifier/kernel", "conv1_bn/beta"):  # Adam's first step is its rate.
        change = before[name] - found[name]
        np.testing.assert_allclose(change, 0.03 * np.sign(gradient[name]), rtol=0.02)


def test_a_depthwise_kernel_is_no_matrix():
    chosen = for_variable("muon", "block1_depthwise/kernel", tf.TensorShape([3, 3, 8, 1]))
    assert chosen.slots == OPTIMIZERS["adamw"].slots
