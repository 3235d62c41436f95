"""From what the user asked for to a whole config: base, model, weights, recipe, overrides."""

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
    """What the user chose, from which a whole config follows."""

    recipe: str = "auto"
    user: Overrides = field(default_factory=dict)  # From flags, --hparam_str among them.
    pretrained: Overrides = field(default_factory=dict)  # What `--init_from`'s weights bring.
    peak_rate: float | None = None  # Becomes `train.lr_base` once the batch size is known.


def data_config(choices: Choices) -> Config:
    """A config whose data and split keys are final: enough to open the data and learn its facts."""
    recipe = _fixed_keys(choices)
    asked = overrides.apply(Config(), recipe, choices.user)
    if choices.recipe == "probe" and not auto.is_pretrained(asked):
        raise UserError(
            "--dataset_cfg=probe fits a classifier to a trained backbone. Name its weights, as "
            f"--init_from={auto.SUGGESTED_WEIGHTS}; `tputrain models` lists others.",
            code="probe_needs_weights",
        )
    return overrides.apply(Config(), recipes.data_set(asked.data.ds_name), recipe, choices.user)


def _fixed_keys(choices: Choices) -> Overrides:
    """What the recipe sets whatever the data and the device."""
    if choices.recipe in auto.RECIPES:
        return auto.RECIPES[choices.recipe]
    return recipes.recipe(choices.recipe, choices.user)


def resolve(choices: Choices, facts: Facts) -> Config:
    is_auto = choices.recipe in auto.RECIPES
    name = choices.user.get("model.model_name") or choices.pretrained.get("model.model_name")
    if name is None:
        name = auto.model_name(facts) if is_auto else recipes.default_model(choices.recipe)
    if choices.pretrained.get("model.model_name", name) != name:
        raise UserError(
            f"The weights of --init_from are {choices.pretrained['model.model_name']}'s, not "
            f"{name}'s. Leave out --model_name: the weights bring their own architecture.",
            code="conflicting_flags",
        )
    asked = data_config(choices)
    data, classes = asked.data, of_data(facts, asked)
    brought = dict(choices.pretrained)
    if data.named_family:  # The recipe and the user come after the weights.
        brought.pop("data.preprocessing", None)
    base = overrides.apply(
        Config(),
        architectures.defaults(name),
        brought,
        recipes.data_set(data.ds_name),
        classes,
    )
    config = overrides.apply(base, _fixed_keys(choices))
    derived = auto.recipe(config, facts, choices.user) if is_auto else {}
    config = overrides.apply(config, derived, choices.user, classes)
    return validate.checked(with_peak_rate(config, choices), facts, choices.user)


def of_data(facts: Facts, config: Config) -> Overrides:
    """The keys that follow the data's classes."""
    return {
        "model.num_classes": len(facts.class_names),
        "data.num_classes": len(facts.class_names),
        "data.class_names": facts.class_names,
        "data.multiclass": facts.multi_label or bool(config.data.multiclass),
    }


def with_peak_rate(config: Config, choices: Choices) -> Config:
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
    return overrides.apply(
        config, {"train.lr_base": choices.peak_rate * BASE_BATCH_SIZE / config.train.batch_size}
    )


def make_config(model_name: str, hparam_str: str = "", dataset_cfg: str | None = None) -> Config:
    """A model's config under a named recipe (or none) and overrides, with no look at any data.

    Raises for a value that the commands would refuse, and logs a warning for one without effect.
    """
    user = overrides.parse_pairs(hparam_str)
    recipe = recipes.recipe(dataset_cfg.lower(), user) if dataset_cfg else {}
    data_set = recipes.data_set(overrides.apply(Config(), recipe, user).data.ds_name)
    config = overrides.apply(Config(), architectures.defaults(model_name), data_set, recipe, user)
    classes = config.data.num_classes or config.model.num_classes
    config = overrides.apply(config, {"model.num_classes": classes})
    validate.check_training(config)
    validate.check_settings(config, user)
    return config
