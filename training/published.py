"""Published weights as a model that is used without training: to be exported, or as a teacher."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hparams import Config, architectures, overrides
from hparams.errors import UserError
from hparams.overrides import Overrides
from models.weights import pretrained
from models.weights.pretrained import Pretrained
from models.weights.siglip_weights import TextTower
from tpu_utils import checkpoints
from training import grey_weights
from training.state import inference_variables, model_for


def config_for(weights: Pretrained, num_classes: int, settings: Overrides) -> Config:
    """Returns the weights' own architecture and preprocessing, with `settings` applied."""
    multi_label_settings = {}
    if weights.multi_label:
        multi_label_settings = {"data.multiclass": True, "train.loss_type": "sigmoid"}
    return overrides.apply(
        Config(),
        architectures.defaults(weights.overrides["model.model_name"]),
        weights.overrides,
        multi_label_settings,
        settings,
        {"model.num_classes": num_classes or 1, "train.ema_decay": 0},
    )


def save_checkpoint(config: Config, weights: Pretrained, prefix: str) -> None:
    """Writes the variables that inference needs, as those of step 0."""
    model = model_for(config, config.eval_shape)
    weights = grey_weights.adapted(weights, config, model)
    pretrained.restore(model, weights, keep_classifier=bool(weights.num_classes))
    checkpoints.save(prefix, {checkpoints.STEP: np.int64(0), **inference_variables(config, model)})


def check_zero_shot_names(text_tower: TextTower, names: Sequence[str]) -> None:
    """Refuses names that cannot make a classifier by themselves, with no images to fit it to."""
    if len(names) < 2:
        raise UserError(
            f"A zero-shot classifier chooses among its classes, and {names[0]!r} is the only one. "
            "Add names for what the other images show.",
            code="too_few_classes",
        )
    if all(name.isdecimal() for name in names):
        raise UserError(
            "The classes have only numbers, and a zero-shot classifier knows a class by its name. "
            "Give --class_names a file with a word or a phrase on each line.",
            code="classes_without_names",
        )
    name_by_tokens: dict[tuple[int, ...], str] = {}
    for name in names:
        tokens = text_tower.token_ids(name)
        if tokens in name_by_tokens:
            raise UserError(
                f"The model cannot tell the classes {name_by_tokens[tokens]!r} and {name!r} apart. "
                "It ignores case, punctuation and the end of a very long name. Rename one of them.",
                code="indistinct_class_names",
            )
        name_by_tokens[tokens] = name
