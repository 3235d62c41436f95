"""The operations by name, and what a magnitude means to each."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from input_pipeline.augment import colour, geometry
from input_pipeline.branching import bound, switch

_REFERENCE_SIZE = 224  # Lengths are given for this size, and scale with the image.


class Strength(NamedTuple):
    """A magnitude, which counts in tenths, with the draws that go with it."""

    magnitude: tf.Tensor  # float32.
    reach: tf.Tensor  # Scales shifts and cutouts.
    draw: tf.Tensor  # int32, uniform below `luck_limit`: a sign, or a place in the image.

    def of(self, full: float) -> tf.Tensor:
        return self.magnitude * full / 10

    def whole(self, full: float) -> tf.Tensor:
        return tf.cast(self.of(full), tf.int32)

    def signed(self, value: tf.Tensor) -> tf.Tensor:
        return value * tf.cast(self.draw % 2 * 2 - 1, value.dtype)

    def length(self, full: float, image: tf.Tensor) -> tf.Tensor:
        pixels = self.of(full) * self.reach * image.shape[0] / _REFERENCE_SIZE
        return tf.cast(tf.round(pixels), tf.int32)

    def place(self, image: tf.Tensor) -> tf.Tensor:
        return self.draw // [1, image.shape[0]] % image.shape[0]

    def factor(self) -> tf.Tensor:
        return 0.1 + self.of(1.8)


_OPERATIONS: dict[str, Callable[[tf.Tensor, Strength], tf.Tensor]] = {
    "AutoContrast": lambda image, _: colour.auto_contrast(image),
    "Equalize": lambda image, _: colour.equalize(image),
    "Invert": lambda image, _: colour.invert(image),
    "Posterize": lambda image, s: colour.posterize(image, s.whole(4)),
    "Solarize": lambda image, s: colour.solarize(image, s.whole(256)),
    "SolarizeAdd": lambda image, s: colour.solarize_add(image, s.whole(110)),
    "Color": lambda image, s: colour.saturation(image, s.factor()),
    "Contrast": lambda image, s: colour.contrast(image, s.factor()),
    "Brightness": lambda image, s: colour.brightness(image, s.factor()),
    "Sharpness": lambda image, s: colour.sharpness(image, s.factor()),
    "Rotate": lambda image, s: geometry.rotate(image, s.signed(s.of(30))),
    "ShearX": lambda image, s: geometry.shear_x(image, s.signed(s.of(0.3))),
    "ShearY": lambda image, s: geometry.shear_y(image, s.signed(s.of(0.3))),
    "TranslateX": lambda image, s: geometry.translate(image, 0, s.signed(s.length(100, image))),
    "TranslateY": lambda image, s: geometry.translate(image, s.signed(s.length(100, image)), 0),
    "Cutout": lambda image, s: geometry.cut_out(image, s.place(image), s.length(40, image)),
}
NAMES = tuple(_OPERATIONS)
SKIP = len(NAMES)  # The index that leaves the image alone.


def draw_limit(image: tf.Tensor) -> int:
    return 2 * image.shape[0] ** 2  # Even, and a multiple of the pixels: both uses are fair.


def apply(image: tf.Tensor, index: tf.Tensor, strength: Strength) -> tf.Tensor:
    """The operation `NAMES[index]`. The magnitude is a tensor, so one trace serves them all."""
    branches = [*(bound(_named, name) for name in NAMES), _unchanged]
    return switch(index, branches, image, *map(tf.convert_to_tensor, strength))


def _named(name: str, image: tf.Tensor, *strength: tf.Tensor) -> tf.Tensor:
    return _OPERATIONS[name](image, Strength(*strength))


def _unchanged(image: tf.Tensor, *strength: tf.Tensor) -> tf.Tensor:
    return image
