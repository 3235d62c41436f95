"""The memory and the cycles that the double transpose saves, as the TPU compiler estimates them.

python -m benchmarks.transpose_layouts [GENERATION]

Compiles a ResNet stem, forward and backward, on 224 px images, laid out in the order in
which the host sends them.
"""

from __future__ import annotations

import re
import sys

import numpy as np
import tensorflow as tf

from tputrain.checks.compiler.client import compile_hlo

_SIZE = 224
_ORDERS = {"plain": None, "HWCN": (1, 2, 3, 0), "HWNC": (1, 2, 0, 3)}


def stem_hlo(batch_size: int, order: tuple[int, ...] | None) -> bytes:
    """Returns the HLO of the stem's gradient, for images that arrive with their axes in `order`."""
    nhwc = (batch_size, _SIZE, _SIZE, 3)

    @tf.function(jit_compile=True, autograph=False)
    def step(images: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if order:
            images = tf.reshape(images, [nhwc[axis] for axis in order])
            images = tf.transpose(images, np.argsort(order))
        pixels = tf.cast((tf.cast(images, tf.float32) - 128) / 128, tf.bfloat16)
        with tf.GradientTape() as tape:
            tape.watch(kernel)
            loss = tf.nn.l2_loss(tf.nn.conv2d(pixels, kernel, 2, "SAME"))
        return tape.gradient(loss, kernel)

    sent = tf.TensorSpec([np.prod(nhwc)] if order else nhwc, tf.uint8)
    kernel = tf.TensorSpec([7, 7, 3, 64], tf.bfloat16)
    return step.experimental_get_compiler_ir(sent, kernel)("hlo_serialized")


def main(generation: str = "v5e") -> None:
    print("Batch  Input  HBM (MiB)  Thousands of cycles")
    for batch_size in (8, 32, 128):
        for name, order in _ORDERS.items():
            compiled = compile_hlo(
                stem_hlo(batch_size, order), generation, 1, name, study_layout=True
            )
            assert compiled.listing
            cycles = sum(map(int, re.findall(r'"estimated_cycles":"(\d+)"', compiled.listing)))
            figures = f"{compiled.hbm_bytes / 2**20:>9.1f}  {cycles / 1e3:>8,.0f}"
            print(f"{batch_size:>5}  {name:<5}  {figures}")


if __name__ == "__main__":
    main(*sys.argv[1:])
