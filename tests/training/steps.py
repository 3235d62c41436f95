"""The training step on made-up batches. Run as a module, it prints two replicas' result."""

import pickle
import sys

import numpy as np
import tensorflow as tf

from hparams import make_config
from input_pipeline import transpose
from training import replicas
from training.state import READINGS, TrainState
from training.step import train_step

NUM_IMAGES = 80
CLASSES = 4


def config_of(text=""):
    return make_config(
        "toy",
        f"data.num_classes={CLASSES},eval.isize=12,train.batch_size=8,train.lr_base=3.2,"
        "train.lr_sched=constant,train.lr_warmup_epoch=0,train.weight_decay=0.01,"
        f"train.optimizer=sgd,train.ema_decay=0.9,{text}",
    )  # A rate of 0.1.


def examples(seed=0):
    random = np.random.default_rng(seed)
    images = random.integers(0, 256, (8, 12, 12, 3), np.uint8)
    return images, random.integers(0, CLASSES, (8, 1), np.int32), random.random(8, np.float32)


def batch_of(config, images, labels, weights):
    images = transpose.on_host(images) if config.runtime.transpose_input else tf.constant(images)
    features = {"image": images, "weight": tf.constant(weights), "starved": tf.zeros([1])}
    return features, tf.constant(labels)


def values(state):
    return {name: variable.numpy() for name, variable in state.saved.items()}


def stepped(config, *batches, on_cpu=False):
    """The variables before the first step and after each, and the last step's readings."""
    state = TrainState(config, on_cpu=on_cpu)
    step = tf.function(lambda b: train_step(config, NUM_IMAGES, state, replicas.Replica(), b))
    history = [values(state)]
    for batch in batches:
        readings = step(batch_of(config, *batch))
        history.append(values(state))
    return *history, dict(zip(READINGS, readings.numpy(), strict=True))


def on_two_replicas(strategy, config):
    with strategy.scope():
        state = TrainState(config)

    def half(context):
        start = 4 * context.replica_id_in_sync_group
        return batch_of(config, *(part[start : start + 4] for part in examples()))

    def step(batch):
        train_step(config, NUM_IMAGES, state, replicas.mirrored(config.model), batch)

    batches = strategy.experimental_distribute_values_from_function(half)
    tf.function(lambda: strategy.run(step, (batches,)))()
    return values(state)


if __name__ == "__main__":  # Devices can be split only before TensorFlow first runs an op.
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    both = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    pickle.dump(
        [on_two_replicas(both, config_of(text)) for text in sys.argv[1:]], sys.stdout.buffer
    )
