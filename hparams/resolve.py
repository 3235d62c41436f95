"""Builds a run's complete config from the user's choices.

The layers, each overriding the ones before it: the keys' defaults, the model's, those of the
pretrained weights, the data set's, the recipe, and the user's overrides.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from hparams import architectures, auto, overrides, recipes, validate
from hparams.config import BASE_BATCH_SIZE, Config
from hparams.errors import UserError, warn
from hparams.facts import Facts
from hparams.overrides import Overrides


@dataclass(frozen=True)
class Choices:
    """What the user asked for. `resolve` turns it into a config."""

    recipe: str = "auto"  # --dataset_cfg.
    user: Overrides = field(default_factory=dict)  # From --hparam_str and the other flags.
    pretrained: Overrides = field(default_factory=dict)  # From the weights of --init_from.
    peak_rate: float | None = None  # --lr. It becomes `train.lr_base` once the batch size is known.


def data_config(choices: Choices) -> Config:
    """Returns a partial config that is enough to open the data. Its data keys are final."""
    recipe = _recipe_overrides(choices)
    requested = overrides.apply(Config(), recipe, choices.user)
    if choices.recipe == "probe" and not auto.is_pretrained(requested):
        raise UserError(
            "--dataset_cfg=probe fits a classifier to a trained backbone. Name its weights, as "
            f"--init_from={auto.SUGGESTED_WEIGHTS}; `tputrain models` lists others.",
            code="probe_needs_weights",
        )
    return overrides.apply(Config(), recipes.data_set(requested.data.ds_name), recipe, choices.user)


def _recipe_overrides(choices: Choices) -> Overrides:
    """Returns the keys that the recipe sets for any data and any device."""
    if choices.recipe in auto.RECIPES:
        return auto.RECIPES[choices.recipe]
    return recipes.recipe(choices.recipe, choices.user)


def resolve(choices: Choices, facts: Facts) -> Config:
    """Returns the complete, validated config of a new run."""
    model_name = _model_name(choices, facts)
    requested = data_config(choices)
    class_keys = class_overrides(facts, requested)
    pretrained = dict(choices.pretrained)
    if requested.data.named_family:
        # The recipe or the user chose a preprocessing through `data.augname`, which wins.
        pretrained.pop("data.preprocessing", None)
    config = overrides.apply(
        Config(),
        architectures.defaults(model_name),
        pretrained,
        recipes.data_set(requested.data.ds_name),
        class_keys,
        _recipe_overrides(choices),
    )
    if choices.recipe in auto.RECIPES:
        config = overrides.apply(config, auto.recipe(config, facts, choices.user))
    config = overrides.apply(config, choices.user, class_keys)
    if not config.data.bands:
        config = overrides.apply(config, {"data.bands": facts.bands})
    return validate.checked(with_peak_rate(config, choices), facts, choices.user)


def _model_name(choices: Choices, facts: Facts) -> str:
    """Returns the user's model, else that of the pretrained weights, else the recipe's."""
    requested = choices.user.get("model.model_name")
    pretrained = choices.pretrained.get("model.model_name")
    if requested and pretrained and requested != pretrained:
        raise UserError(
            f"The weights of --init_from are for {pretrained}, not {requested}. Leave out "
            "--model_name: the weights determine the architecture.",
            code="conflicting_flags",
        )
    if requested or pretrained:
        return str(requested or pretrained)
    if choices.recipe in auto.RECIPES:
        return auto.model_name(facts)
    return recipes.default_model(choices.recipe)


def class_overrides(facts: Facts, config: Config) -> Overrides:
    """Returns the overrides that describe the data's classes."""
    return {
        "model.num_classes": len(facts.class_names),
        "data.num_classes": len(facts.class_names),
        "data.class_names": facts.class_names,
        "data.multiclass": facts.multi_label or bool(config.data.multiclass),
    }


def with_peak_rate(config: Config, choices: Choices) -> Config:
    """Returns the config with `train.lr_base` set so that the peak learning rate is --lr."""
    if choices.peak_rate is None:
        return config
    if "train.lr_base" in choices.user:
        raise UserError(
            "--lr and train.lr_base both set the learning rate. Leave out one of them.",
            code="conflicting_flags",
        )
    if config.train.probe == "only":
        warn("--lr has no effect: a probe takes no gradient steps.", code="unused_flag")
    if not 0 <= choices.peak_rate < math.inf:
        raise UserError(
            f"--lr={choices.peak_rate} must be a finite number, 0 or more.", code="bad_flag_value"
        )
    lr_base = choices.peak_rate * BASE_BATCH_SIZE / config.train.batch_size
    return overrides.apply(config, {"train.lr_base": lr_base})


def make_config(model_name: str, hparam_str: str = "", dataset_cfg: str | None = None) -> Config:
    """Returns a model's config, with an optional named recipe and overrides. Reads no data.

    Raises for a value that the commands would refuse, and warns about a key that has no effect.
    """
    user = overrides.parse_pairs(hparam_str)
    recipe = recipes.recipe(dataset_cfg.lower(), user) if dataset_cfg else {}
    data_set = recipes.data_set(overrides.apply(Config(), recipe, user).data.ds_name)
    config = overrides.apply(Config(), architectures.defaults(model_name), data_set, recipe, user)
    num_classes = config.data.num_classes or config.model.num_classes
    config = overrides.apply(config, {"model.num_classes": num_classes})
    validate.check_training(config)
    validate.check_settings(config, user)
    return config
