"""Everything that training changes, and the name of each part in a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Collection

import keras
import tensorflow as tf

from hparams import Config, architectures
from hparams.config import TrainConfig
from hparams.errors import UserError
from models import build_model, cpu_layers, registry
from models.parts import CLASSIFIER_KERNEL
from tpu_utils import checkpoints
from tpu_utils.checkpoints import AVERAGE, STEP
from training import optimizers

# What the latest step measured, by TensorBoard tag.
READINGS = (
    *("loss/xent", "loss/l2reg", "train/acc_top1", "train/lr", "train/epoch"),
    *("train/weight_decay", "train/gnorm", "train/gnormmax", "input/starved"),
)


class TrainState:
    """Make it where its variables belong: in a strategy's scope, or under `tf.init_scope`.

    `on_cpu` says that TensorFlow's own CPU kernels will run the step.
    """

    def __init__(
        self, config: Config, step: tf.Variable | None = None, on_cpu: bool = False
    ) -> None:
        train = config.train
        self.model = model_for(config, config.train_size)
        self.forward = cpu_layers.for_cpu(self.model) if on_cpu else self.model
        self.step = _variable(tf.constant(0, tf.int64)) if step is None else step
        self.weights = registry.variables(self.model)
        self.trained = _trained(self.model, train.varsexp)
        self.rate_scales = _rate_scales(self.model, train)
        self.statistics = {
            name: weight
            for name, weight in self.weights.items()
            if name.endswith(("/moving_mean", "/moving_variance"))
        }
        self.optimizers = {
            name: optimizers.for_variable(train.optimizer, name, weight.shape)
            for name, weight in self.trained.items()
        }
        self.slots = {
            name: {
                f"{name}/{suffix}": _variable(tf.fill(weight.shape, start))
                for suffix, start in self.optimizers[name].slots.items()
            }
            for name, weight in self.trained.items()
        }
        self.averages = {
            name: _variable(weight.read_value() if tf.executing_eagerly() else weight.initial_value)
            for name, weight in self.weights.items()
            if train.ema_decay and weight.dtype.is_floating
        }
        # The rest is how a loop of many steps reports to Python. It is not saved.
        self.readings = _variable(tf.zeros([len(READINGS)]))
        self.diverged_at = _variable(tf.constant(-1, tf.int64))
        self.gradients = {
            name: _variable(tf.zeros(weight.shape))
            for name, weight in self.trained.items()
            if config.runtime.histogram_steps
        }

    @property
    def saved(self) -> dict[str, tf.Variable]:
        slots = {name: slot for group in self.slots.values() for name, slot in group.items()}
        averages = {name + AVERAGE: average for name, average in self.averages.items()}
        return {STEP: self.step, **self.weights, **slots, **averages}


def model_for(config: Config, image_size: int) -> keras.Model:
    bfloat16 = bool(config.runtime.mixed_precision)
    return build_model(config.model, image_size, seed=config.train.seed, bfloat16=bfloat16)


def check_one_model(config: Config, sizes: Collection[int]) -> None:
    """Refuses a user's model whose weights at one image size would not fit it at another."""
    if architectures.family(config.model.model_name) != "custom" or len(sizes) < 2:
        return
    ends = min(sizes), max(sizes)
    small, large = (
        {name: weight.shape for name, weight in registry.variables(model_for(config, size)).items()}
        for size in ends
    )
    for name in {**small, **large}:
        if small.get(name) != large.get(name):
            raise UserError(
                f"The run uses images of {ends[0]} and of {ends[1]} px, but the shape of {name} "
                "depends on their size. Pool before the classifier, in place of flattening, or "
                "keep one size with train.isize=None,train.stages=0.",
                code="weights_depend_on_image_size",
            )


def scored_variables(config: Config, model: keras.Model) -> dict[str, tf.Variable]:
    """A model's variables, by the checkpoint names that evaluation and serving fill them from."""
    return {
        name + (AVERAGE if config.train.ema_decay and weight.dtype.is_floating else ""): weight
        for name, weight in registry.variables(model).items()
    }


def restored_model(config: Config, prefix: str) -> keras.Model:
    """The model at the evaluation size, with a checkpoint's scored weights."""
    model = model_for(config, config.eval.isize)
    checkpoints.check_fit(prefix, scored_variables(config, model))
    checkpoints.restore(prefix, scored_variables(config, model))
    return model


def _trained(model: keras.Model, pattern: str | None) -> dict[str, tf.Variable]:
    weights, names = registry.variables(model), registry.trainable_names(model)
    trained = {name: weights[name] for name in names if re.match(pattern or "", name)}
    if not trained:
        raise UserError(
            f"train.varsexp={pattern!r} matches the start of no trainable variable's name. "
            f"The names run from {', '.join(names[:2])} to {', '.join(names[-2:])}.",
            code="no_trainable_variables",
        )
    return trained


def _rate_scales(model: keras.Model, train: TrainConfig) -> dict[str, float]:
    """Each variable's learning rate, over the schedule's."""
    depths = registry.depths(model)
    top = depths[CLASSIFIER_KERNEL]
    return {
        name: train.lr_head_scale if depth == top else train.layer_decay ** (top - depth)
        for name, depth in depths.items()
    }


def _variable(value: tf.Tensor) -> tf.Variable:
    # Every replica computes the same update and assigns its own copy, so nothing is aggregated.
    return tf.Variable(value, trainable=False, aggregation=tf.VariableAggregation.NONE)
