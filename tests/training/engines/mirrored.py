"""Runs a command with the strategy engine on several CPU replicas: mirrored.py COUNT WORD..."""

import sys

import tensorflow as tf

from tpu_utils import runtime
from tputrain import cli

if __name__ == "__main__":  # Devices can be split only before TensorFlow first runs an op.
    count = int(sys.argv[1])
    (cpu,) = tf.config.list_physical_devices("CPU")
    parts = [tf.config.LogicalDeviceConfiguration()] * count
    tf.config.set_logical_device_configuration(cpu, parts)
    strategy = tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(count)])
    runtime.connect = lambda _: runtime.Device("strategy", replicas=count, strategy=strategy)
    sys.exit(cli.main(sys.argv[2:]))
