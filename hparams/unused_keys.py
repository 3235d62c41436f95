"""Finds the keys that have no effect, given the rest of a config."""

from __future__ import annotations

from collections.abc import Iterator

from hparams import architectures, overrides
from hparams.config import Config
from hparams.keys import Affects

_Groups = Iterator[tuple[list[str], str]]  # Some keys, and why they have no effect.


def reasons(config: Config) -> dict[str, str]:
    """Maps each key that has no effect in this config to the reason."""
    found: dict[str, str] = {}
    for names, reason in [*_model_keys(config), *_training_keys(config), *_data_keys(config)]:
        for name in names:
            found.setdefault(name, reason)
    return found


def _model_keys(config: Config) -> _Groups:
    model = config.model
    yield architectures.unused_keys(model.model_name), f"{model.model_name} does not use it"
    if model.pooling == "token_and_mean" and not architectures.has_class_token(model.model_name):
        yield ["model.pooling"], f"{model.model_name} has no class token"
    if model.bn_type == "gn":
        yield ["model.bn_momentum"], "group norm keeps no statistics"
    else:
        yield ["model.gn_groups"], "model.bn_type is not gn"
    if model.bn_type in ("gn", "local"):
        yield ["model.bn_group_size"], "cores share no statistics"


def _training_keys(config: Config) -> _Groups:
    train = config.train
    if train.lr_sched != "exponential":
        yield ["train.lr_decay_epoch", "train.lr_decay_factor"], f"the schedule is {train.lr_sched}"
    if not train.stages:
        yield ["train.sched", "data.ibase"], "train.stages is 0"
    first_size = config.data.ibase or 0
    if train.stages > 1 and not train.sched and first_size >= config.train_size:
        reason = f"the first stage's data.ibase={first_size} is not below the training size"
        yield ["train.stages", "data.ibase"], reason
    if not train.probe:
        yield ["train.probe_mb", "train.choose_pooling"], "train.probe is unset"
    if train.probe == "only":
        yield _gradient_step_keys(), "a probe takes no gradient steps"
    if not train.teacher:
        yield ["train.teacher_temperature", "train.teacher_weight"], "there is no --teacher"
    if not config.eval.choose_best:
        yield ["eval.best_metric"], "eval.choose_best is off"
    if not train.ema_decay:
        yield ["train.ema_warmup"], "train.ema_decay is 0"
    if not train.ft_init_ckpt:
        yield ["train.ft_init_ema"], "there is no --init_from"
    if train.loss_type == "custom":
        yield ["train.label_smoothing"], "the custom loss has no label smoothing"
    if not train.weight_decay:
        yield ["train.weight_decay_inc"], "train.weight_decay is 0"
        if train.optimizer != "lars":  # It also gives the excluded variables no trust ratio.
            yield ["train.weight_decay_exclude"], "train.weight_decay is 0"


def _gradient_step_keys() -> list[str]:
    """Returns the keys that matter to gradient steps but not to a probe."""
    training_keys = {"train.max_steps", *overrides.keys_affecting(Affects.TRAINING)}
    return sorted(training_keys - set(overrides.keys_affecting(Affects.PROBE)))


def _data_keys(config: Config) -> _Groups:
    data = config.data
    augname = data.augname or ""
    if "randaug" not in augname and "ra_aa" not in augname:
        yield ["data.ram", "data.ra_num_layers"], f"data.augname is {data.augname}"
    if config.preprocessing not in ("timm", "transformers"):
        reason = "data.preprocessing is not timm or transformers"
        yield ["data.crop_pct", "data.crop_mode", "data.interpolation"], reason
    if data.whole_image:
        yield ["data.crop_pct", "data.crop_mode", "data.min_crop_area"], "the whole image is used"
    if config.preprocessing in ("small", "finetune"):
        yield ["data.min_crop_area"], f"{config.preprocessing} preprocessing takes no random crop"
    if config.preprocessing == "small":
        yield ["data.antialias"], "small preprocessing always antialiases"
    if not data.tfds_name:
        yield ["data.try_gcs"], "the data is not a named TFDS set"
    if not data.flip:
        yield ["data.flip_order"], "data.flip is off"
    if not data.cache:
        yield ["data.cache_images", "data.cache_mb", "data.cache_records_mb"], "data.cache is off"
