"""The training step. Every engine, and the TPU compiler check, traces this one function."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from hparams import Config
from input_pipeline import mixing
from input_pipeline.datasets import Batch, images_of
from input_pipeline.normalization import normalize
from models import context
from training import losses, schedules
from training.optimizers import OPTIMIZERS, Update
from training.replicas import Replica
from training.state import READINGS, TrainState


class _Pass(NamedTuple):
    """What a forward and backward pass finds. Each part averages over micro-batches and cores."""

    gradients: list[tf.Tensor]
    statistics: list[tf.Tensor]  # Batch norm's next moving values.
    loss: tf.Tensor
    accuracy: tf.Tensor


@tf.autograph.experimental.do_not_convert
def train_step(
    config: Config, num_images: int, state: TrainState, replica: Replica, batch: Batch
) -> tf.Tensor:
    """Makes one update from this replica's batch, and returns its `READINGS`."""
    step = state.step.read_value()
    features, labels = batch
    examples = images_of(config, batch, config.train_size), labels, features["weight"]
    count = config.train.grad_accum_steps

    def micro_pass(index: tf.Tensor | int, *micro_batch: tf.Tensor) -> _Pass:
        draw = step * count + tf.cast(index, step.dtype)
        inner = context.Context(config.train.seed, draw, replica.id, replica.group_mean)
        return _forward_and_back(config, state, inner, *micro_batch)

    if count == 1:
        found = micro_pass(0, *examples)
    else:
        found = _accumulated(micro_pass, examples, count, state, replica.can_loop)
    shared = found, features["starved"][0]
    found, starved = tf.nest.pack_sequence_as(shared, replica.mean(tf.nest.flatten(shared)))

    readings = _update(config, num_images, state, found.gradients, step)
    for statistic, value in zip(state.statistics.values(), found.statistics, strict=True):
        statistic.assign(value)
    _average(config, state, step + 1)

    readings |= {
        "loss/xent": found.loss,
        "train/acc_top1": found.accuracy,
        "train/epoch": tf.cast(step + 1, tf.float32) / config.steps_per_epoch(num_images),
        "input/starved": starved,
    }
    vector = tf.stack([readings[tag] for tag in READINGS])
    first_fault = ~tf.reduce_all(tf.math.is_finite(vector)) & (state.diverged_at < 0)
    state.diverged_at.assign(tf.where(first_fault, step, state.diverged_at))
    state.readings.assign(vector)
    state.step.assign(step + 1)
    return vector


def _forward_and_back(
    config: Config,
    state: TrainState,
    inner: context.Context,
    images: tf.Tensor,
    labels: tf.Tensor,
    weights: tf.Tensor,
) -> _Pass:
    images = normalize(tf.cast(images, tf.float32), config.model.normalization)
    hot = losses.multi_hot(labels, config.model.num_classes)
    targets = [(hot, weights)]
    if mixing.is_on(config.data):
        # Every loss is linear in its target, so mixing the labels is mixing two losses.
        images, share, partners = mixing.mix(images, config.data, inner.key)
        theirs = tf.gather(hot, partners), tf.gather(weights, partners) * (1 - share)
        targets = [(hot, weights * share), theirs]

    variables = list(state.trained.values())
    with tf.GradientTape(watch_accessed_variables=False) as tape, context.entered(inner):
        tape.watch(variables)
        logits = state.forward(images, training=True)
        smoothing = config.train.label_smoothing
        terms = [w * losses.per_example(config, logits, t, smoothing) for t, w in targets]
        loss = tf.reduce_mean(tf.add_n(terms))
    gradients = tape.gradient(loss, variables, unconnected_gradients="zero")

    moved = {statistic.ref(): value for statistic, value in inner.updates}
    chosen = tf.one_hot(tf.argmax(logits, -1), config.model.num_classes)
    return _Pass(
        gradients=[tf.convert_to_tensor(gradient) for gradient in gradients],
        statistics=[tf.identity(moved.get(s.ref(), s)) for s in state.statistics.values()],
        loss=loss,
        accuracy=tf.reduce_mean(tf.reduce_sum(chosen * hot, -1)),
    )


def _accumulated(
    micro_pass: Callable[..., _Pass],
    examples: tuple[tf.Tensor, ...],
    count: int,
    state: TrainState,
    can_loop: bool,
) -> _Pass:
    """The mean of `count` passes, made one after another so that they share their memory."""
    parts = [tf.reshape(x, [count, x.shape[0] // count, *x.shape[1:]]) for x in examples]

    def add(index: tf.Tensor | int, total: _Pass) -> tuple[tf.Tensor | int, _Pass]:
        with tf.control_dependencies(tf.nest.flatten(total)):
            micro_batch = [part[index] for part in parts]
        found = micro_pass(index, *micro_batch)
        return index + 1, tf.nest.map_structure(lambda t, x: t + x / count, total, found)

    total = _Pass(
        gradients=[tf.zeros(weight.shape) for weight in state.trained.values()],
        statistics=[tf.zeros(weight.shape) for weight in state.statistics.values()],
        loss=tf.zeros([]),
        accuracy=tf.zeros([]),
    )
    if can_loop:
        return tf.while_loop(lambda i, _: i < count, add, (0, total), parallel_iterations=1)[1]
    for index in range(count):
        _, total = add(index, total)
    return total


def _update(
    config: Config, num_images: int, state: TrainState, found: list[tf.Tensor], step: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Decays, clips and applies gradients that are already averaged over the replicas."""
    train, optimizer = config.train, OPTIMIZERS[config.train.optimizer]
    rate = schedules.learning_rate(config, num_images, step)
    decay = schedules.weight_decay(config, num_images, step)
    gradients = dict(zip(state.trained, found, strict=True))
    decayed = {
        name: weight
        for name, weight in state.trained.items()
        if not (train.weight_decay_exclude and re.match(train.weight_decay_exclude, name))
    }
    l2_loss = tf.zeros([])
    if train.weight_decay and not optimizer.decays_itself and decayed:
        l2_loss = decay * tf.add_n([tf.nn.l2_loss(weight) for weight in decayed.values()])
        gradients |= {name: gradients[name] + decay * weight for name, weight in decayed.items()}

    norms = tf.sqrt(2 * tf.stack([tf.nn.l2_loss(gradient) for gradient in gradients.values()]))
    if train.gclip:  # Each gradient to the limit, then all of them together.
        scales = train.gclip / tf.maximum(norms, train.gclip)
        scales *= train.gclip / tf.maximum(tf.norm(norms * scales), train.gclip)
        gradients = {name: g * scales[i] for i, (name, g) in enumerate(gradients.items())}

    count = tf.cast(step + 1, tf.float32)
    rates = {scale: rate * scale for scale in sorted({*state.rate_scales.values()})}
    for name, weight in state.trained.items():
        slots, own_decay = list(state.slots[name].values()), decay if name in decayed else None
        own_rate = rates[state.rate_scales[name]]
        update = Update(weight, slots, gradients[name], own_rate, count, own_decay)
        state.optimizers[name].apply(update)
    for name, kept in state.gradients.items():
        kept.assign(gradients[name])
    return {
        "loss/l2reg": l2_loss,
        "train/lr": rate,
        "train/weight_decay": decay,
        "train/gnorm": tf.norm(norms),
        "train/gnormmax": tf.reduce_max(norms),
    }


def _average(config: Config, state: TrainState, updates: tf.Tensor) -> None:
    pull = 1 - config.train.ema_decay
    if config.train.ema_warmup:
        pull = tf.maximum(pull, 9 / (10 + tf.cast(updates, tf.float32)))
    for name, average in state.averages.items():
        average.assign_sub(pull * (average - state.weights[name]))
