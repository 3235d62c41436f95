"""The update rules, over TensorFlow's fused kernels, which every device and both stacks share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import tensorflow as tf

from models.parts import CLASSIFIER_KERNEL

_MOMENTUM = 0.9
_ADAM_BETAS = (0.9, 0.999)
_LARS_TRUST = 0.001
_MUON_MOMENTUM = 0.6
_MUON_ADAM_SCALE = 0.3  # The rate of what Muon leaves to AdamW, over its own.
_NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 3  # A quintic's coefficients, for each step.


class Update(NamedTuple):
    variable: tf.Variable
    slots: Sequence[tf.Variable]
    gradient: tf.Tensor
    rate: tf.Tensor
    count: tf.Tensor  # Of updates so far, this one included.
    decay: tf.Tensor | None  # None for a variable that is exempt.

    @property
    def handles(self) -> list[tf.Tensor]:
        return [variable.handle for variable in (self.variable, *self.slots)]


class Optimizer(NamedTuple):
    apply: Callable[[Update], None]
    slots: Mapping[str, float] = {}  # Checkpoint suffix, and initial value.
    decays_itself: bool = False  # Otherwise weight decay arrives in the gradient, as an L2 loss's.


def _sgd(update: Update) -> None:
    tf.raw_ops.ResourceApplyGradientDescent(
        var=update.variable.handle, alpha=update.rate, delta=update.gradient
    )


def _momentum(update: Update, nesterov: bool = False) -> None:
    var, accum = update.handles
    tf.raw_ops.ResourceApplyMomentum(
        var=var,
        accum=accum,
        lr=update.rate,
        grad=update.gradient,
        momentum=_MOMENTUM,
        use_nesterov=nesterov,
    )


def _rmsprop(update: Update) -> None:
    """TensorFlow 1's form: epsilon inside the root, and the rate inside the momentum."""
    var, mean_square, momentum = update.handles
    tf.raw_ops.ResourceApplyRMSProp(
        var=var,
        ms=mean_square,
        mom=momentum,
        lr=update.rate,
        rho=0.9,
        momentum=_MOMENTUM,
        epsilon=0.001,
        grad=update.gradient,
    )


def _adam(update: Update) -> None:
    var, mean, mean_square = update.handles
    beta1, beta2 = _ADAM_BETAS
    tf.raw_ops.ResourceApplyAdam(
        var=var,
        m=mean,
        v=mean_square,
        beta1_power=beta1**update.count,
        beta2_power=beta2**update.count,
        lr=update.rate,
        beta1=beta1,
        beta2=beta2,
        epsilon=1e-8,
        grad=update.gradient,
    )


def _adamw(update: Update) -> None:
    if update.decay is not None:
        update.variable.assign(update.variable * (1 - update.rate * update.decay))
    _adam(update)


def _lars(update: Update) -> None:
    """Variables that are exempt from decay are exempt from the trust ratio too."""
    change = update.rate * update.gradient
    if update.decay is not None:
        size, slope = tf.norm(update.variable), tf.norm(update.gradient)
        trust = _LARS_TRUST * size / (slope + update.decay * size)
        trust = tf.where((size > 0) & (slope > 0), trust, 1.0)
        change = trust * (change + update.rate * update.decay * update.variable)
    _momentum(update._replace(gradient=change, rate=tf.constant(1.0)))


def _muon(update: Update) -> None:
    """Turns the kernel along its orthogonalised Nesterov momentum, and keeps its norm.

    So the rate is a step's size relative to the kernel, and there is nothing for decay to do.
    """
    (momentum,) = update.slots
    velocity = _MUON_MOMENTUM * momentum + update.gradient
    momentum.assign(velocity)
    kernel = update.variable.read_value()
    matrix = tf.reshape(update.gradient + _MUON_MOMENTUM * velocity, [-1, kernel.shape[-1]])
    direction = tf.reshape(_orthogonalized(matrix), kernel.shape)
    size = _norm(kernel)
    size = tf.where(size > 0, size, 1.0)  # Or a kernel that starts at zero would stay there.
    moved = kernel - update.rate * size / min(matrix.shape) ** 0.5 * direction
    update.variable.assign(moved * tf.math.divide_no_nan(size, _norm(moved)))


def _orthogonalized(matrix: tf.Tensor) -> tf.Tensor:
    """The same singular vectors, with singular values nearer to 1."""
    is_tall = matrix.shape[0] >= matrix.shape[1]  # The Gram matrix is that of the shorter side.
    x = matrix / (_norm(matrix) + 1e-12)
    for a, b, c in _NEWTON_SCHULZ:
        gram = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)
        factor = a * tf.eye(gram.shape[0]) + b * gram + c * gram @ gram
        x = x @ factor if is_tall else factor @ x
    return x


def _norm(x: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(2 * tf.nn.l2_loss(x))


def _adamw_beside_muon(update: Update) -> None:
    _adamw(update._replace(rate=update.rate * _MUON_ADAM_SCALE))


_ADAM_SLOTS = {"Adam": 0.0, "Adam_1": 0.0}
OPTIMIZERS = {
    "sgd": Optimizer(_sgd),
    "momentum": Optimizer(_momentum, {"Momentum": 0.0}),
    "nesterov": Optimizer(lambda update: _momentum(update, nesterov=True), {"Momentum": 0.0}),
    "rmsprop": Optimizer(_rmsprop, {"RMSProp": 1.0, "RMSProp_1": 0.0}),
    "adam": Optimizer(_adam, _ADAM_SLOTS),
    "adamw": Optimizer(_adamw, _ADAM_SLOTS, decays_itself=True),
    "lars": Optimizer(_lars, {"Momentum": 0.0}, decays_itself=True),
    "muon": Optimizer(_muon, {"Momentum": 0.0}, decays_itself=True),
}


def for_variable(optimizer: str, name: str, shape: tf.TensorShape) -> Optimizer:
    """Muon is for hidden layers' matrices. A depthwise kernel is none: it has one column."""
    is_matrix = name.endswith("kernel") and shape.rank > 1 and shape[-1] > 1
    if optimizer == "muon" and (name == CLASSIFIER_KERNEL or not is_matrix):
        return Optimizer(_adamw_beside_muon, _ADAM_SLOTS, decays_itself=True)
    return OPTIMIZERS[optimizer]
