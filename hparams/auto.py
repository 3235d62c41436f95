"""The `auto` and `probe` recipes: settings derived from the data, the device and the run's length.

Each setting is derived after the user's overrides are applied. So `train.epochs=6` also changes the
warm-up, the batch norm momentum, the EMA decay and the strength of the augmentation.
"""

from __future__ import annotations

import math
from typing import Any

from hparams import architectures, oblong, overrides
from hparams.config import BASE_BATCH_SIZE, Config
from hparams.facts import Facts
from hparams.model_config import ModelConfig
from hparams.overrides import Overrides

# What each recipe sets before it derives the rest.
RECIPES: dict[str, Overrides] = {
    "auto": {"data.antialias": True},
    "probe": {"data.antialias": True, "train.probe": "only", "data.whole_image": True},
}
SUGGESTED_WEIGHTS = "hf://facebook/dinov2-small"
SUGGESTED_STUDENT = "hf://timm/mobilenetv3_small_100.lamb_in1k"

_SMALL_SIDE = 64  # Images up to this size, such as CIFAR's, have a model and a recipe of their own.
_MIN_MICRO_BATCH_SIZE = 4  # Batch norm, Mixup and CutMix need several images.
_MIN_STEPS_PER_EPOCH = 20
_MAX_IMAGES_FOR_MUON = 1000
_MAX_PROBE_CLASSES = 1000  # With more, a probe may not fit in the default `train.probe_mb`.
# With fewer validation images, a score is uncertain by over a point. That is more than a student's
# later checkpoints differ, so its last one is the better choice.
_MIN_IMAGES_TO_CHOOSE_STUDENT = 1000
_RECORD_CACHE_MB = 1024
_CROP_KEYS = ("data.crop_pct", "data.crop_mode", "data.min_crop_area")

# For fine-tuning: Adam's peak learning rate, and the layer decay. Families without batch norm need
# much smaller steps.
_FINE_TUNING = {"vit": (5e-5, 0.8), "siglip": (5e-5, 0.8), "convnext": (2e-4, 0.9)}
_DEFAULT_FINE_TUNING = (1e-3, 0.9)
# With batch norm, only the size of a step relative to the kernel matters. The kernels of published
# ResNets differ tenfold in size, so their peak rate is proportional to that size.
_RESNET_RATE_PER_KERNEL_RMS = 0.02
_MAX_RESNET_RATE = 5e-3
# The weight of the probe's model in the EMA at the end of a short run.
_PROBE_WEIGHT_IN_EMA = 0.2

# For training from scratch: the learning rate at a batch size of 256, and the weight decay.
_RATE_AND_DECAY = {
    "nesterov": (0.3, 5e-4),
    "momentum": (0.3, 5e-4),
    "sgd": (1.0, 5e-4),
    "rmsprop": (0.016, 1e-5),
    "adam": (2e-3, 1e-5),
    "adamw": (2e-3, 0.05),
    "lars": (1.0, 1e-4),
}
# Muon's rate is the size of a step relative to the kernel. Steps add up as in a random walk, so the
# peak rate is this distance divided by the square root of the number of steps.
_MUON_DISTANCE = 2.4
_LONG_AIRBENCH_MUON_DISTANCE = 4.0
_MAX_MUON_RATE = 0.2

# On a CPU, airbench trains until it has seen about this many images: an hour or so of CPU.
_AIRBENCH_IMAGES_ON_CPU = 800_000
# From this many epochs, it would learn its images by heart. So it gets a higher rate and
# RandAugment, unless the data is small: the higher rate gains nothing there.
_LONG_AIRBENCH_EPOCHS = 16
_MIN_IMAGES_FOR_LONG_AIRBENCH = 10_000
# Its widths, from this many images seen. At the same cost, width then gains more than epochs do.
_AIRBENCH_WIDTHS = {700_000: (48, 192, 192), 2_000_000: (64, 256, 256)}


def model_name(facts: Facts) -> str:
    """Returns the default model for this data and device."""
    if oblong.typical_side(facts) <= _SMALL_SIDE:
        return "airbench"
    is_large_job = facts.device == "tpu" and facts.num_images >= 500_000
    return "efficientnetv2-s" if is_large_job else "efficientnetv2-b0"


def is_pretrained(config: Config) -> bool:
    """Whether the model may start with trained weights. A user's model file can load its own."""
    return bool(config.train.ft_init_ckpt or architectures.model_file(config.model.model_name))


def recipe(base: Config, facts: Facts, user: Overrides) -> Overrides:
    """Returns the derived settings. `base` has the defaults of the model and of its weights."""
    chosen: dict[str, Any] = {}
    # To set a crop is to ask for one.
    implied = {"data.whole_image": False} if any(name in user for name in _CROP_KEYS) else {}
    # The order matters: each step sees the user's overrides and what the earlier steps chose.
    steps = [
        _initial_probe,
        _image_sizes,
        oblong.settings,
        _batch_size_and_epochs,
        _optimizer,
        _schedule_and_loss,
        _learning_rate_and_decay,
        _augmentation,
        _batch_norm_momentum,
        _airbench,
        _distillation,
        _loop_intervals,
        _cache_sizes,
        _probe_only,
    ]
    if "model.pooling" not in user:
        steps.append(_pooling)
    if "train.ema_decay" not in user:
        steps.append(_ema)
    for step in steps:
        config = overrides.apply(base, chosen, implied, user)
        chosen |= step(config, facts)
    return chosen | implied


def _initial_probe(config: Config, facts: Facts) -> Overrides:
    """Starts fine-tuning with a linear probe, where one is possible."""
    train, data = config.train, config.data
    if train.probe or not train.ft_init_ckpt or train.varsexp:
        return {}
    if data.ds_name == "null" or data.has_uncounted_split or data.is_unlabelled:
        return {}
    if len(facts.class_names) > _MAX_PROBE_CLASSES:
        return {}
    return {"train.probe": "first"}


def _image_sizes(config: Config, facts: Facts) -> Overrides:
    """Keeps small images at their own size, and lowers the model's size on a CPU."""
    fine_tuning = bool(config.train.ft_init_ckpt or config.train.probe)
    if not fine_tuning and oblong.typical_side(facts) <= _SMALL_SIDE:
        side = max(16, oblong.typical_side(facts))
        return {"eval.isize": side, "train.isize": None, "data.preprocessing": "small"}
    if config.preprocessing == "small":
        if fine_tuning:
            return {}
        # A model that is meant for small images is being trained on photos.
        return {"eval.isize": _SMALL_SIDE, "data.preprocessing": "default"}
    if facts.device == "cpu" and config.eval_shape.is_square:
        size = min(config.eval_shape.short_side, _max_side_on_cpu(config, facts))
        patch = config.model.patch_size
        if patch and size >= patch:
            size -= size % patch  # A ViT would drop the pixels past its last complete patch.
        return {"eval.isize": size, "train.isize": None}
    return {}


def _max_side_on_cpu(config: Config, facts: Facts) -> int:
    if config.train.probe == "only" and oblong.typical_side(facts) > 192:
        return 224  # A probe reads each image only once, and small details need the pixels.
    if config.train.ft_init_ckpt or config.train.probe:
        return 192
    return 160


def _batch_size_and_epochs(config: Config, facts: Facts) -> Overrides:
    """Chooses the batch sizes and the number of epochs, and on a CPU a smaller training size."""
    per_core = _images_per_core(config, facts)
    accumulation_steps = config.train.grad_accum_steps
    micro_batch_size = max(_MIN_MICRO_BATCH_SIZE, math.ceil(per_core / accumulation_steps))
    if config.train.ft_init_ckpt:
        epochs = 20 if config.train.teacher else 10  # A student has more to learn than its classes.
    elif facts.device != "cpu":
        epochs = 100
    elif _is_airbench_from_scratch(config):
        epochs_in_budget = _AIRBENCH_IMAGES_ON_CPU // max(1, facts.num_images)
        epochs = min(30, max(_LONG_AIRBENCH_EPOCHS, epochs_in_budget))
    else:
        epochs = 30
    chosen = {
        "train.batch_size": micro_batch_size * accumulation_steps * facts.replicas,
        "eval.batch_size": per_core * facts.replicas,
        "train.epochs": epochs,
        "train.stages": 0,
        "data.ibase": None,
    }
    is_large_square = config.eval_shape.is_square and config.eval_shape.short_side > 128
    may_shrink = facts.device == "cpu" and not oblong.is_far_from_square(facts)
    if may_shrink and is_large_square and not config.train.isize:
        # Random crops enlarge objects, so a model scores best somewhat above its training size.
        multiple = min(config.model.patch_size or 16, _SMALL_SIDE)
        chosen["train.isize"] = config.eval_shape.short_side * 5 // 6 // multiple * multiple
    return chosen


def _images_per_core(config: Config, facts: Facts) -> int:
    if config.train.probe == "only" and facts.device == "cpu":
        return 8  # The activations of a larger batch fall out of the processor's cache.
    max_size_for_large_batch = 260 if facts.device == "tpu" else _SMALL_SIDE
    per_core = 128 if config.eval_shape.num_pixels <= max_size_for_large_batch**2 else 32
    # A small data set gains more from many updates than from busy cores.
    while per_core > 8 and per_core * facts.replicas * _MIN_STEPS_PER_EPOCH > facts.num_images:
        per_core //= 2
    return per_core


def _optimizer(config: Config, facts: Facts) -> Overrides:
    if _is_airbench_from_scratch(config):
        return {"train.optimizer": "muon"}
    if _is_small_from_scratch(config):
        return {"train.optimizer": "nesterov"}
    if _is_efficientnet_on_few_images(config, facts):
        return {"train.optimizer": "muon"}  # In so few steps, AdamW may learn nothing.
    return {"train.optimizer": "adamw"}


def _is_efficientnet_on_few_images(config: Config, facts: Facts) -> bool:
    """Whether this is the case in which Muon was compared with AdamW, from scratch."""
    if config.train.ft_init_ckpt or facts.device == "tpu":
        return False
    is_efficientnet = architectures.family(config.model.model_name) == "efficientnet"
    return is_efficientnet and facts.num_images <= _MAX_IMAGES_FOR_MUON


def _schedule_and_loss(config: Config, facts: Facts) -> Overrides:
    if _is_small_from_scratch(config):
        schedule = "linear"
        warmup_fraction = 0 if config.train.optimizer == "muon" else 0.2
    else:
        schedule = "cosine"
        warmup_fraction = 0.1
    return {
        "train.lr_sched": schedule,
        "train.lr_warmup_epoch": min(5.0, round(config.train.epochs * warmup_fraction, 4)),
        "train.lr_decay_after_warmup": True,
        "train.loss_type": "custom" if config.data.multiclass else None,
    }


def _learning_rate_and_decay(config: Config, facts: Facts) -> Overrides:
    train = config.train
    if train.optimizer == "muon":
        distance = _MUON_DISTANCE
        if _is_long_airbench(config, facts):
            distance = _LONG_AIRBENCH_MUON_DISTANCE
        peak = min(_MAX_MUON_RATE, distance / _num_steps(config, facts) ** 0.5)
        lr_base = peak * BASE_BATCH_SIZE / train.batch_size
        weight_decay = 0.0
    else:
        lr_base, weight_decay = _RATE_AND_DECAY[train.optimizer]

    is_adam = train.optimizer.startswith("adam")
    layer_decay = 1.0
    if train.ft_init_ckpt:
        adam_peak, layer_decay = _fine_tuning_rate_and_layer_decay(config, facts)
        if is_adam:
            lr_base = adam_peak * BASE_BATCH_SIZE / train.batch_size
        else:
            lr_base /= 10
    elif is_adam:
        # Adam's rate should grow with the square root of the batch size, not linearly.
        lr_base *= (BASE_BATCH_SIZE / train.batch_size) ** 0.5

    # A new classifier starts from nothing, so it needs a higher rate than the trained backbone.
    has_untrained_head = train.ft_init_ckpt and not train.probe
    return {
        "train.lr_base": float(f"{lr_base:.3g}"),
        "train.lr_head_scale": 10 if has_untrained_head else 1,
        "train.layer_decay": layer_decay,
        "train.weight_decay": weight_decay,
    }


def _fine_tuning_rate_and_layer_decay(config: Config, facts: Facts) -> tuple[float, float]:
    """Returns Adam's peak learning rate and the layer decay for the model's family."""
    family = architectures.family(config.model.model_name)
    peak, layer_decay = _FINE_TUNING.get(family, _DEFAULT_FINE_TUNING)
    if family == "resnet" and config.train.probe:
        peak = max(peak, _RESNET_RATE_PER_KERNEL_RMS * facts.kernel_rms)
        peak = min(peak, _MAX_RESNET_RATE)
    return peak, layer_decay


def _augmentation(config: Config, facts: Facts) -> Overrides:
    """Gives longer runs stronger augmentation. Mirrors the images unless that changes a class."""
    is_long = config.train.epochs >= 30
    is_very_long = config.train.epochs >= 100
    chosen = {
        "data.flip": facts.mirror_loss is None,
        "data.augname": "randaug" if is_long else None,
        "data.ram": 5 if config.preprocessing == "small" else 9,
        "data.min_crop_area": None if is_very_long else 0.35,
        "data.mixup_alpha": 0.2 if is_very_long else 0,
        "data.cutmix_alpha": 0.2 if is_very_long else 0,
    }
    if _is_long_airbench(config, facts) and not is_long:
        chosen |= {"data.augname": "randaug", "data.ra_num_layers": 1}
    return chosen


def _batch_norm_momentum(config: Config, facts: Facts) -> Overrides:
    """Lowers the momentum in a short run.

    If the moving statistics still hold their initial values at the end, accuracy is at chance.
    """
    momentum = 1 - 10 / _num_steps(config, facts)
    return {"model.bn_momentum": round(min(0.9, max(0.5, momentum)), 3)}


def _airbench(config: Config, facts: Facts) -> Overrides:
    """Adds the settings of the published airbench recipe, and widens the model of a long run."""
    if not _is_airbench_from_scratch(config):
        return {}
    chosen: dict[str, Any] = {"train.label_smoothing": 0.2, "data.flip_order": "alternating"}
    images_seen = config.train.epochs * facts.num_images
    for min_images_seen, widths in _AIRBENCH_WIDTHS.items():
        if images_seen >= min_images_seen:
            chosen["model.widths"] = widths
    return chosen


def _distillation(config: Config, facts: Facts) -> Overrides:
    """Adds the settings of a run that learns from a teacher."""
    if not config.train.teacher:
        return {}
    return {"eval.choose_best": facts.num_eval_images >= _MIN_IMAGES_TO_CHOOSE_STUDENT}


def _loop_intervals(config: Config, facts: Facts) -> Overrides:
    """Chooses how often to evaluate, save and log."""
    on_tpu = facts.device == "tpu"
    return {
        "eval.cost_share": 0 if on_tpu else 0.1,  # On a TPU, even the pause is expensive.
        # A preempted VM has 30 seconds left, and a checkpoint must wait for the loop to end.
        "runtime.iterations_per_loop": 50 if on_tpu else 5,
        "runtime.save_checkpoints_steps": 1000 if on_tpu else 100,
        "runtime.log_step_count_steps": 50 if on_tpu else 10,
    }


def _cache_sizes(config: Config, facts: Facts) -> Overrides:
    """Gives the cache half of a TPU host's memory, or a quarter of another machine's."""
    # A TPU host has no other work, and its model is on the chips.
    divisor = 2 if facts.device == "tpu" else 4
    return {
        "data.cache_mb": facts.host_mb // divisor,
        # The record cache's size changes the data order, so it must not depend on the machine.
        "data.cache_records_mb": _RECORD_CACHE_MB,
    }


def _probe_only(config: Config, facts: Facts) -> Overrides:
    """Turns off what a run without gradient steps does not need."""
    if config.train.probe != "only":
        return {}
    return {
        "model.bn_momentum": ModelConfig.bn_momentum,  # A run that starts from this inherits it.
        "train.optimizer": "sgd",  # It adds no state to the checkpoint.
        "train.isize": None,
        "eval.batch_size": config.train.batch_size,  # Features are computed in evaluation batches.
        "data.augname": None,
        "data.flip": False,
    }


def _pooling(config: Config, facts: Facts) -> Overrides:
    """Lets a probe choose its head, even if it starts from a run that chose attention."""
    if config.train.probe != "only" or architectures.model_file(config.model.model_name):
        return {}
    return {"train.choose_pooling": True, "model.pooling": without_attention(config.model.pooling)}


def without_attention(pooling: str) -> str:
    """Returns the `model.pooling` that has the same embedding, and no attention head."""
    return ModelConfig.pooling if pooling == "attention" else pooling


def _ema(config: Config, facts: Facts) -> Overrides:
    """Chooses the decay of the weights' moving average from the run's length."""
    steps = _num_steps(config, facts)
    if steps >= 1000:
        # The average must forget the initial weights well before the run ends.
        return {"train.ema_decay": round(min(0.9999, 1 - 50 / steps), 5)}
    if config.train.probe == "first" and not config.train.teacher:
        # The probe's model is already good, so the average keeps part of it.
        decay = round(_PROBE_WEIGHT_IN_EMA ** (1 / steps), 5)
        return {"train.ema_decay": decay, "train.ema_warmup": False}
    return {"train.ema_decay": 0}


def _num_steps(config: Config, facts: Facts) -> int:
    return max(1, config.total_steps(facts.num_images))


def _is_small_from_scratch(config: Config) -> bool:
    return config.preprocessing == "small" and not config.train.ft_init_ckpt


def _is_airbench_from_scratch(config: Config) -> bool:
    return config.model.model_name == "airbench" and not config.train.ft_init_ckpt


def _is_long_airbench(config: Config, facts: Facts) -> bool:
    return (
        _is_airbench_from_scratch(config)
        and config.train.epochs >= _LONG_AIRBENCH_EPOCHS
        and facts.num_images >= _MIN_IMAGES_FOR_LONG_AIRBENCH
    )
