"""The weights that a run starts from."""

from __future__ import annotations

import logging

import keras

from hparams import Config, architectures, overrides
from hparams.keys import Affects
from input_pipeline.source import Source
from models import registry
from models.airbench import WHITENING_KERNEL
from models.weights import pretrained
from models.weights.pretrained import Pretrained
from tpu_utils import checkpoints
from training import known_classes, whitening
from training.run import history
from training.run.folder import run_at
from training.state import TrainState

_log = logging.getLogger(__name__)


def load(location: str, prefer_ema: bool = True) -> Pretrained:
    """Reads one of our runs, or one checkpoint of it, or else published weights."""
    if not (ours := run_at(location)):
        return pretrained.load(location, prefer_ema)
    run, which = ours
    config, values = run.read().config, checkpoints.read(run.checkpoint(which))
    suffix = checkpoints.AVERAGE if prefer_ema else ""
    kept = [key for key in overrides.KEYS if key.startswith("model.")]
    kept += [*overrides.keys_affecting(Affects.EXPORT), "train.isize"]
    return Pretrained(
        overrides={key: overrides.get(config, key) for key in kept}
        | {"data.preprocessing": config.preprocessing},
        weights={
            name: values.get(name + suffix, value)
            for name, value in values.items()
            # Slots and averages are named after the weight that they belong to.
            if name != checkpoints.STEP and name.rpartition("/")[0] not in values
        },
        num_classes=config.model.num_classes,
        class_names=config.data.class_names,
    )


def inherited_history(location: str | None) -> history.History:
    """What one of our runs had trained on. Published weights bring no record of their images."""
    if not (ours := location and run_at(location)):
        return history.History()
    run, which = ours
    return history.read(run.folder).before(checkpoints.step_of(run.checkpoint(which))).inherited()


def restore(config: Config, model: keras.Model, weights: Pretrained) -> None:
    rows, count = known_classes.rows(config, weights), config.model.num_classes
    is_same = weights.num_classes == count and rows == {index: index for index in range(count)}
    loaded, reset = pretrained.restore(model, weights, keep_classifier=is_same)
    variables, new = registry.variables(model), ", ".join(reset) or "none"
    if rows and not is_same:
        for name in reset:
            variables[name].assign(
                known_classes.filled(variables[name].numpy(), weights, name, rows)
            )
        new = f"the classifier for {count - len(rows):,} of the {count:,} classes"
        new += f", and kept its rows for the {len(rows):,} that the weights know by name"
    _log.info(
        "Loaded %d variables (%s to %s) from %s; reset %s.",
        *(len(loaded), loaded[0], loaded[-1], config.train.ft_init_ckpt, new),
    )


def state(config: Config, weights: Pretrained | None, source: Source | None = None) -> TrainState:
    """Step 0 is saved as a checkpoint, so that every engine and worker starts by restoring it.

    Without `weights`, a model's whitening layer is fitted to the training images of `source`.
    """
    fresh = TrainState(config)
    if weights:
        restore(config, fresh.model, weights)
    elif source and architectures.family(config.model.model_name) == "airbench":
        whitening.fit(fresh.weights[WHITENING_KERNEL], config, source)
    else:
        return fresh
    for name, average in fresh.averages.items():
        average.assign(fresh.weights[name])
    return fresh
