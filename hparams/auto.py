"""The `auto` and `probe` recipes: settings derived from the data, the device and the run's length.

Each choice builds on the user's own values, so `train.epochs=6` also moves the warm-up, the
batch-norm momentum, the moving average and the strength of the augmentation.
"""

from __future__ import annotations

from typing import Any

from hparams import architectures, overrides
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

_SMALL_SIDE = 64
_MIN_MICRO_BATCH_SIZE = 4  # Batch norm and mixing need several images.
_MOST_PROBED_CLASSES = 1000  # Past that, a probe may not fit its default memory.
_RECORDS_MB = 1024
_CROP_KEYS = ("data.crop_pct", "data.crop_mode", "data.min_crop_area")
# Adam's peak rate and the layer decay. Without batch norm, a family takes far smaller steps.
_FINE_TUNING = {"vit": (5e-5, 0.8), "convnext": (2e-4, 0.9)}
_USUAL_FINE_TUNING = (1e-3, 0.9)
# Under batch norm, only a step's size relative to the kernel counts. Published ResNets' kernels
# differ tenfold in size, so their peak follows it.
_RELATIVE_PEAK, _HIGHEST_PEAK = 0.02, 5e-3
_PROBE_SHARE = 0.2  # Of the EMA, at the end of a short run.
# For each optimizer, from scratch: the rate at a batch of 256, and the weight decay.
_OPTIMIZERS = {
    "nesterov": (0.3, 5e-4),
    "momentum": (0.3, 5e-4),
    "sgd": (1.0, 5e-4),
    "rmsprop": (0.016, 1e-5),
    "adam": (2e-3, 1e-5),
    "adamw": (2e-3, 0.05),
    "lars": (1.0, 1e-4),
}
# Muon's rate is a step's size relative to the kernel. Steps add up as a random walk's do, so its
# peak is this over the root of their number.
_MUON_DISTANCE, _HIGHEST_MUON_PEAK = 2.4, 0.2


def model_name(facts: Facts) -> str:
    if facts.image_side <= _SMALL_SIDE:
        return "airbench"
    large_job = facts.device == "tpu" and facts.num_images >= 500_000
    return "efficientnetv2-s" if large_job else "efficientnetv2-b0"


def is_pretrained(config: Config) -> bool:
    """A user's own model may bring its weights with it."""
    return bool(config.train.ft_init_ckpt or architectures.model_file(config.model.model_name))


def recipe(base: Config, facts: Facts, user: Overrides) -> Overrides:
    """`base` holds the defaults of the model, and of the weights that it starts from."""
    chosen: dict[str, Any] = {"data.whole_image": False} if user.keys() & _CROP_KEYS else {}
    steps = _start, _sizes, _length, _optimizer, _schedule, _regularisation, _airbench
    for choose in (*steps, _loop, _cache, _probe_alone):
        chosen |= choose(overrides.apply(base, chosen, user), facts)
    if "train.ema_decay" not in user:
        chosen |= _average(overrides.apply(base, chosen, user), facts)
    return chosen


def _start(config: Config, facts: Facts) -> Overrides:
    train, data = config.train, config.data
    if train.probe or not train.ft_init_ckpt or train.varsexp:
        return {}
    is_narrow = len(facts.class_names) <= _MOST_PROBED_CLASSES
    can_probe = data.ds_name != "null" and not data.has_uncounted_split
    return {"train.probe": "first"} if can_probe and is_narrow else {}


def _sizes(config: Config, facts: Facts) -> Overrides:
    fine_tuning = bool(config.train.ft_init_ckpt or config.train.probe)
    if not fine_tuning and facts.image_side <= _SMALL_SIDE:
        side = max(16, facts.image_side)
        return {"eval.isize": side, "train.isize": None, "data.preprocessing": "small"}
    if config.preprocessing == "small":
        return {} if fine_tuning else {"eval.isize": _SMALL_SIDE, "data.preprocessing": "default"}
    if facts.device == "cpu":
        # Random crops enlarge objects, so a model scores best somewhat above its training size.
        size = min(config.eval.isize, 192 if fine_tuning else 160)
        patch = config.model.patch_size or 1  # Pixels past the last whole patch would be lost.
        return {"eval.isize": size // patch * patch or size, "train.isize": None}
    return {}


def _length(config: Config, facts: Facts) -> Overrides:
    small = config.eval.isize <= _SMALL_SIDE
    per_core = 128 if small else 32
    if facts.device == "tpu":
        per_core = 128 if config.eval.isize <= 260 else 32
    # A small data set gains more from many updates than from full cores.
    while per_core > 8 and per_core * facts.replicas * 20 > facts.num_images:
        per_core //= 2
    accumulated = config.train.grad_accum_steps
    micro_batch_size = max(_MIN_MICRO_BATCH_SIZE, -(-per_core // accumulated))
    from_scratch = 30 if facts.device == "cpu" else 100
    chosen = {
        "train.batch_size": micro_batch_size * accumulated * facts.replicas,
        "eval.batch_size": per_core * facts.replicas,
        "train.epochs": 10 if config.train.ft_init_ckpt else from_scratch,
        "train.stages": 0,
        "data.ibase": None,
    }
    if facts.device == "cpu" and config.eval.isize > 128 and not config.train.isize:
        unit = min(config.model.patch_size or 16, _SMALL_SIDE)
        chosen["train.isize"] = config.eval.isize * 5 // 6 // unit * unit
    return chosen


def _optimizer(config: Config, facts: Facts) -> Overrides:
    if _is_airbench_from_scratch(config):
        return {"train.optimizer": "muon"}
    return {"train.optimizer": "nesterov" if _is_small_from_scratch(config) else "adamw"}


def _schedule(config: Config, facts: Facts) -> Overrides:
    small, is_muon = _is_small_from_scratch(config), config.train.optimizer == "muon"
    warmup_share = 0 if small and is_muon else 0.2 if small else 0.1
    return {
        "train.lr_sched": "linear" if small else "cosine",
        "train.lr_warmup_epoch": min(5.0, round(config.train.epochs * warmup_share, 4)),
        "train.lr_decay_after_warmup": True,
        "train.loss_type": "custom" if config.data.multiclass else None,
    }


def _is_small_from_scratch(config: Config) -> bool:
    return config.preprocessing == "small" and not config.train.ft_init_ckpt


def _is_airbench_from_scratch(config: Config) -> bool:
    return config.model.model_name == "airbench" and not config.train.ft_init_ckpt


def _regularisation(config: Config, facts: Facts) -> Overrides:
    train = config.train
    steps = max(1, config.total_steps(facts.num_images))
    if train.optimizer == "muon":
        peak = min(_HIGHEST_MUON_PEAK, _MUON_DISTANCE / steps**0.5)
        rate, decay = peak * BASE_BATCH_SIZE / train.batch_size, 0.0
    else:
        rate, decay = _OPTIMIZERS[train.optimizer]
    is_adam = train.optimizer.startswith("adam")
    layer_decay = 1.0
    if train.ft_init_ckpt:
        family = architectures.family(config.model.model_name)
        peak, layer_decay = _FINE_TUNING.get(family, _USUAL_FINE_TUNING)
        if family == "resnet" and train.probe:
            peak = min(max(peak, _RELATIVE_PEAK * facts.kernel_rms), _HIGHEST_PEAK)
        rate = peak * BASE_BATCH_SIZE / train.batch_size if is_adam else rate / 10
    elif is_adam:  # Adam's rate grows with the root of the batch.
        rate *= (BASE_BATCH_SIZE / train.batch_size) ** 0.5
    long_run = train.epochs >= 30
    return {
        "train.lr_base": float(f"{rate:.3g}"),
        # A new classifier has all to learn, in steps small enough to spare the weights below it.
        "train.lr_head_scale": 10 if train.ft_init_ckpt and not train.probe else 1,
        "train.layer_decay": layer_decay,
        "train.weight_decay": decay,
        # It must forget its start well within the run, or evaluation sits at chance.
        "model.bn_momentum": round(min(0.9, max(0.5, 1 - 10 / steps)), 3),
        "data.augname": "randaug" if long_run else None,
        "data.ram": 5 if config.preprocessing == "small" else 9,
        "data.min_crop_area": None if train.epochs >= 100 else 0.35,
        "data.mixup_alpha": 0.2 if train.epochs >= 100 else 0,
        "data.cutmix_alpha": 0.2 if train.epochs >= 100 else 0,
    }


def _airbench(config: Config, facts: Facts) -> Overrides:
    if not _is_airbench_from_scratch(config):
        return {}
    return {"train.label_smoothing": 0.2, "data.flip_order": "alternating"}


def _average(config: Config, facts: Facts) -> Overrides:
    steps = max(1, config.total_steps(facts.num_images))
    if steps >= 1000:  # As batch norm's, it must forget its start.
        return {"train.ema_decay": round(min(0.9999, 1 - 50 / steps), 5)}
    if config.train.probe == "first":  # Here the start is a good model, and worth keeping.
        decay = round(_PROBE_SHARE ** (1 / steps), 5)
        return {"train.ema_decay": decay, "train.ema_warmup": False}
    return {"train.ema_decay": 0}


def _loop(config: Config, facts: Facts) -> Overrides:
    # A preempted VM has 30 seconds left, and a checkpoint waits for the loop to end.
    on_tpu = facts.device == "tpu"
    return {
        "eval.cost_share": 0 if on_tpu else 0.1,  # On a TPU, a pause itself is dear.
        "runtime.iterations_per_loop": 50 if on_tpu else 5,
        "runtime.save_checkpoints_steps": 1000 if on_tpu else 100,
        "runtime.log_step_count_steps": 50 if on_tpu else 10,
    }


def _cache(config: Config, facts: Facts) -> Overrides:
    """A TPU's host has no other work, and its model is on the chips. The limit on records is the
    same on every host, so that the data's order is."""
    share = 2 if facts.device == "tpu" else 4
    return {"data.cache_mb": facts.host_mb // share, "data.cache_records_mb": _RECORDS_MB}


def _probe_alone(config: Config, facts: Facts) -> Overrides:
    """Nothing is tuned: checkpoints need no optimizer state, and the only batch is evaluation's."""
    if config.train.probe != "only":
        return {}
    return {
        "model.bn_momentum": ModelConfig.bn_momentum,  # A run that starts from this inherits it.
        "train.optimizer": "sgd",
        "train.isize": None,
        "eval.batch_size": config.train.batch_size,
        "data.augname": None,
        "data.flip": False,
    }
