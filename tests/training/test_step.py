import pickle
import re
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from hparams import make_config
from tests.conftest import ROOT, raises
from tests.runs import assert_same
from tests.training.steps import CLASSES, config_of, examples, stepped
from training import losses, schedules
from training.optimizers import OPTIMIZERS, Update
from training.state import TrainState

EMA = "/ExponentialMovingAverage"


@pytest.fixture(scope="module")
def plain():
    """One step of SGD at a rate of 0.1, from which the gradients can be read off."""
    return stepped(config_of(), examples())


def gradients(before, after):
    kinds = ("kernel", "bias", "gamma", "beta")
    return {name: (before[name] - after[name]) / 0.1 for name in before if name.endswith(kinds)}


@pytest.mark.both_stacks
def test_a_step_matches_the_same_network_in_stock_keras(plain):
    before, after, readings = plain
    layers = {}
    for name, width in (("conv1", 8), ("conv2", 16)):
        layers[name] = keras.layers.Conv2D(width, 3, 2, "same", use_bias=False)
        layers[f"{name}_bn"] = keras.layers.BatchNormalization(epsilon=1e-5)
        layers[f"{name}_relu"] = keras.layers.ReLU()
    layers |= {"pool": keras.layers.GlobalAvgPool2D(), "classifier": keras.layers.Dense(CLASSES)}
    model = keras.Sequential([keras.Input((12, 12, 3)), *layers.values()])
    weights = {
        f"{name}/{kind}": getattr(layer, kind)
        for name, layer in layers.items()
        for kind in ("kernel", "bias", "gamma", "beta")
        if getattr(layer, kind, None) is not None
    }
    for name, weight in weights.items():
        weight.assign(before[name])
    images, labels, sample_weights = examples()
    pixels = (images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    xent = keras.losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1)
    with tf.GradientTape() as tape:
        logits = model(pixels.astype(np.float32), training=True)
        loss = xent(np.eye(CLASSES)[labels[:, 0]], logits, sample_weights)
        total = loss + 0.01 * sum(tf.nn.l2_loss(w) for n, w in weights.items() if "kernel" in n)
    expected = dict(zip(weights, tape.gradient(total, list(weights.values())), strict=True))
    assert readings["loss/xent"] == pytest.approx(float(loss), abs=1e-5)
    assert_same(gradients(before, after), expected)


@pytest.mark.both_stacks
def test_the_average_follows_weights_and_statistics(plain):
    before, after, _ = plain
    for name in ("conv1/kernel", "conv1_bn/moving_variance"):
        assert not np.allclose(before[name], after[name])
        expected = 2 / 11 * before[name] + 9 / 11 * after[name]  # (1 + step) / (10 + step)
        np.testing.assert_allclose(after[name + EMA], expected, atol=1e-6)


def test_without_its_warm_up_the_average_keeps_its_decay():
    before, after, _ = stepped(config_of("train.ema_decay=0.9,train.ema_warmup=false"), examples())
    expected = 0.9 * before["conv1/kernel"] + 0.1 * after["conv1/kernel"]
    np.testing.assert_allclose(after["conv1/kernel" + EMA], expected, atol=1e-6)


def test_the_transpose_changes_nothing(plain):
    _, after, readings = stepped(config_of("runtime.transpose_input=false"), examples())
    assert readings["loss/xent"] == plain[2]["loss/xent"]
    assert_same(after, plain[1], tolerance=0)


def test_clipping_limits_each_gradient_and_then_all(plain):
    limit, found = 0.05, gradients(*plain[:2])
    assert max(map(np.linalg.norm, found.values())) > limit
    found = {name: g * min(1, limit / np.linalg.norm(g)) for name, g in found.items()}
    norm = np.linalg.norm([np.linalg.norm(g) for g in found.values()])
    clipped = gradients(*stepped(config_of(f"train.gclip={limit}"), examples())[:2])
    assert_same(clipped, {name: g * limit / norm for name, g in found.items()})


@pytest.mark.slow
def test_two_replicas_match_one_with_twice_the_batch(plain):
    busy = "train.gclip=0.05,train.optimizer=rmsprop,model.bn_type=gn,train.grad_accum_steps=2"
    command = [sys.executable, "-m", "tests.training.steps", "", busy]
    results = pickle.loads(subprocess.check_output(command, cwd=ROOT))
    assert_same(results[0], plain[1])
    assert_same(results[1], stepped(config_of(busy), examples())[1])


@pytest.mark.both_stacks
def test_micro_batches_add_up_to_one_update():
    whole, parts = (
        stepped(config_of(f"model.bn_type=gn,train.grad_accum_steps={count}"), examples())[1]
        for count in (1, 4)
    )
    assert parts["global_step"] == 1
    assert_same(parts, whole)


def test_the_classifier_may_have_a_rate_of_its_own(plain):
    found = gradients(*stepped(config_of("train.lr_head_scale=3"), examples())[:2])
    expected = gradients(*plain[:2])
    assert_same(found, {k: g * (3 if "classifier" in k else 1) for k, g in expected.items()})


def test_each_block_learns_more_slowly_than_the_one_above(plain):
    config = config_of("train.layer_decay=0.5,train.lr_head_scale=3")
    found, scales = gradients(*stepped(config, examples())[:2]), {"classifier": 3}
    scales |= {"conv2": 0.5, "conv1": 0.25}
    expected = {k: g * scales[re.split("[/_]", k)[0]] for k, g in gradients(*plain[:2]).items()}
    assert_same(found, expected)


def test_only_the_chosen_variables_train():
    before, after, _ = stepped(config_of("train.varsexp=classifier|conv2/"), examples())
    moved = {name for name, gradient in gradients(before, after).items() if gradient.any()}
    assert moved == {"classifier/kernel", "classifier/bias", "conv2/kernel"}
    with raises("no_trainable_variables"):
        TrainState(config_of("train.varsexp=head"))


def by_hand(name, w, g, m, v, t, rate=0.1, decay=0.01):
    """The next weight, first moment and second moment."""
    if name == "rmsprop":
        v = 0.9 * (1 if t == 1 else v) + 0.1 * g**2
        m = 0.9 * m + rate * g / np.sqrt(v + 0.001)
        return w - m, m, v
    if name.startswith("adam"):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        change = m / (1 - 0.9**t) / np.sqrt(v / (1 - 0.999**t))
        return w - rate * (change + decay * w * (name == "adamw")), m, v
    if name == "lars":
        trust = 0.001 * np.linalg.norm(w) / (np.linalg.norm(g) + decay * np.linalg.norm(w))
        g = trust * (g + decay * w)
    m = 0.9 * m + g
    return w - rate * {"sgd": g, "nesterov": g + 0.9 * m}.get(name, m), m, v


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "muon"])
@pytest.mark.both_stacks
def test_optimizers(name):
    weight, *steps = np.random.default_rng(0).normal(size=(4, 5)).astype(np.float32)
    optimizer, variable, expected = OPTIMIZERS[name], tf.Variable(weight), (weight, 0, 0)
    slots = [tf.Variable(tf.fill([5], start)) for start in optimizer.slots.values()]
    for count, gradient in enumerate(steps, 1):
        optimizer.apply(
            Update(variable, slots, *map(tf.constant, (gradient, 0.1, 1.0 * count, 0.01)))
        )
        expected = by_hand(name, expected[0], gradient, *expected[1:], count)
    np.testing.assert_allclose(variable.numpy() - weight, expected[0] - weight, rtol=2e-3)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train.lr_sched=cosine,train.epochs=10", {4: 0.654508, 5: 0.5, 6: 0.345491}),
        ("train.lr_decay_epoch=20,train.lr_decay_factor=0.5", {5: 1, 25: 0.5, 70: 0.125}),
        ("train.lr_sched=constant,train.lr_warmup_epoch=20", {0: 0, 5: 0.25, 20: 1}),
        ("train.lr_sched=linear,train.epochs=10,train.lr_min=0.1", {3: 0.7, 9: 0.2}),
        ("train.lr_sched=step,train.epochs=90", {29: 1, 30: 0.1, 60: 0.01, 80: 0.001}),
        ("train.lr_sched=polynomial,train.epochs=5,train.min_steps=10", {5: 0.25}),
    ],
)
def test_schedules(text, expected):
    one_step_epochs = "train.batch_size=512,train.lr_base=0.5,train.lr_warmup_epoch=0"
    config = make_config("toy", f"{one_step_epochs},{text}")
    rates = {step: float(schedules.learning_rate(config, 512, step)) for step in expected}
    assert rates == pytest.approx(expected, abs=1e-6)


@pytest.mark.both_stacks
def test_multi_label_losses_match_keras():
    logits = np.random.default_rng(0).normal(size=(2, 4)).astype(np.float32)
    hot = losses.multi_hot(tf.constant([[0, 2, 2], [3, -1, -1]]), 4)
    assert hot.numpy().tolist() == [[1, 0, 1, 0], [0, 0, 0, 1]]
    expected = {
        "softmax": keras.losses.categorical_crossentropy(hot / [[2], [1]], logits, True, 0.1),
        "sigmoid": keras.losses.binary_crossentropy(hot, logits, True, 0.1),
        "custom": keras.losses.binary_crossentropy(hot, logits, True) * 4,
    }
    found = {
        kind: losses.per_example(config_of(f"train.loss_type={kind}"), logits, hot, 0.1)
        for kind in expected
    }
    assert_same(found, expected)
