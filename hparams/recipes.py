"""The named recipes of --dataset_cfg, and the data sets that they use."""

from __future__ import annotations

from hparams.config import BASE_BATCH_SIZE
from hparams.errors import unknown
from hparams.overrides import Overrides

_IMAGENET = {
    "data.ds_name": "imagenet",
    "data.num_classes": 1000,
    "data.splits.train.files": "train*",
    "data.splits.train.slice": "20:",
    "data.splits.minival.files": "train*",
    "data.splits.minival.slice": ":20",
    "data.splits.trainval.files": "train*",
    "data.splits.eval.files": "val*",
}
_IMAGENET21K = {
    "data.ds_name": "imagenet21k",
    "data.num_classes": 21843,
    "data.multiclass": True,
    "data.label_offset": 0,
    "data.splits.train.files": "imagenet21k*",
    "data.splits.train.slice": "20:",
    "data.splits.minival.files": "imagenet21k*",
    "data.splits.minival.slice": "16:20",
    "data.splits.eval.files": "imagenet21k*",
    "data.splits.eval.slice": ":16",
}


def _tfds(ds_name: str, tfds_name: str, num_classes: int, **splits: str) -> Overrides:
    """Returns the overrides for a TFDS data set. `splits` maps our split names to TFDS's."""
    values = {"data.ds_name": ds_name, "data.tfds_name": tfds_name, "data.num_classes": num_classes}
    for name, tfds_split in splits.items():
        values[f"data.splits.{name}.tfds_split"] = tfds_split
    return values


DATA_SETS: dict[str, Overrides] = {
    "imagenet": _IMAGENET,
    "imagenet21k": _IMAGENET21K,
    "imagenettfds": _tfds(
        "imagenettfds",
        "imagenet2012",
        1000,
        train="train[:98%]",
        minival="train[98%:]",
        trainval="train",
        eval="validation",
    ),
    "cifar10": _tfds("cifar10", "cifar10", 10, train="train", eval="test"),
    "cifar100": _tfds("cifar100", "cifar100", 100, train="train", eval="test"),
    "cars": _tfds("cars", "cars196", 196, train="train", eval="test"),
    "flowers": _tfds("flowers", "oxford_flowers102", 102, train="train+validation", eval="test"),
    "tfflowers": _tfds("tfflowers", "tf_flowers", 5, train="train[:70%]", eval="train[70%:]"),
}

_NO_STAGES_OR_MIXING = {
    "train.stages": 0,
    "train.sched": False,
    "data.mixup_alpha": 0,
    "data.cutmix_alpha": 0,
}
_FINE_TUNE = {
    **_NO_STAGES_OR_MIXING,
    "model.dropout_rate": 1e-6,
    "train.epochs": 15,
    "train.min_steps": 10000,
    "train.batch_size": 512,
    "train.lr_base": 0.0005,
    "train.lr_sched": "constant",
    "train.lr_warmup_epoch": 1,
    "train.ema_decay": 0.9996,
    "train.isize": 1.0,
    "model.survival_prob": 0.8,
    "data.augname": "ft",
    "data.antialias": False,  # Stated, so that it overrides the pretrained weights' value.
}
_RESNET = {
    **_NO_STAGES_OR_MIXING,
    "data.ds_name": "imagenet",
    "data.augname": "effnetv1_",
    "data.antialias": False,
    "train.split": "trainval",
    "train.epochs": 90,
    "train.batch_size": 1024,
    "train.optimizer": "nesterov",
    "train.lr_base": 0.1,
    "train.lr_sched": "step",
    "train.weight_decay": 1e-4,
    "train.weight_decay_exclude": ".*(gamma|beta).*",
    "train.label_smoothing": 0,
    "train.ema_decay": 0,
    "eval.batch_size": 1024,
    "runtime.iterations_per_loop": 1251,
}
_ADAMW = {
    **_NO_STAGES_OR_MIXING,
    "data.ds_name": "imagenet",
    "data.preprocessing": "timm",
    "data.augname": "randaug",
    "train.split": "trainval",
    "train.epochs": 300,
    "train.batch_size": 4096,
    "train.optimizer": "adamw",
    "train.lr_sched": "cosine",
    "train.lr_decay_after_warmup": True,
    "eval.batch_size": 1024,
}
_DEFAULT_MODELS = {
    "resnet": "resnet50",
    "resnetlars": "resnet50",
    "vit": "vit-base-patch16",
    "convnext": "convnext-tiny",
}

RECIPES: dict[str, Overrides] = {
    "imagenet": {"data.ds_name": "imagenet"},
    "imagenet21k": {
        **_NO_STAGES_OR_MIXING,
        "data.ds_name": "imagenet21k",
        "data.augname": None,
        "model.dropout_rate": 1e-6,
        "model.survival_prob": 1.0,
        "train.epochs": 60,
        "train.lr_base": 0.008,
        "train.lr_sched": "cosine",
        "train.lr_warmup_epoch": 1,
        "train.label_smoothing": 0,
        "train.isize": 224,
        "eval.isize": 224,
        "eval.batch_size": 128,
    },
    "imagenetft": {**_FINE_TUNE, "data.ds_name": "imagenettfds"},
    "cifar10ft": {**_FINE_TUNE, "data.ds_name": "cifar10"},
    "cifar100ft": {**_FINE_TUNE, "data.ds_name": "cifar100"},
    "flowersft": {**_FINE_TUNE, "data.ds_name": "flowers"},
    "tfflowersft": {**_FINE_TUNE, "data.ds_name": "tfflowers"},
    "carsft": {**_FINE_TUNE, "data.ds_name": "cars"},
    "resnet": _RESNET,
    "resnetlars": {
        **_RESNET,
        "train.batch_size": 8192,
        "train.optimizer": "lars",
        "train.lr_sched": "polynomial",
        "train.weight_decay_exclude": ".*(bias|gamma|beta).*",
        "train.label_smoothing": 0.1,
    },
    # Steiner et al., "How to train your ViT?" (2021), with the augmentation called medium2.
    "vit": {
        **_ADAMW,
        "model.survival_prob": 1.0,
        "train.lr_base": 1e-3 * BASE_BATCH_SIZE / 4096,
        "train.lr_warmup_epoch": 32,  # 10,000 steps.
        "train.weight_decay": 0.1,
        "train.gclip": 1.0,
        "train.label_smoothing": 0,
        "train.ema_decay": 0,
        "data.min_crop_area": 0.05,
        "data.ram": 15,
        "data.mixup_alpha": 0.5,
    },
    # Liu et al., "A ConvNet for the 2020s" (2022). Stochastic depth is each size's own default.
    "convnext": {
        **_ADAMW,
        "train.lr_base": 4e-3 * BASE_BATCH_SIZE / 4096,
        "train.lr_min": 1e-6 * BASE_BATCH_SIZE / 4096,
        "train.lr_warmup_epoch": 20,
        "train.weight_decay": 0.05,
        "train.label_smoothing": 0.1,
        "train.ema_decay": 0.9999,
        "data.antialias": True,
        "data.ram": 9,
        "data.mixup_alpha": 0.8,
        "data.cutmix_alpha": 1.0,
        "data.erase_prob": 0.25,
    },
}


def recipe(name: str, user: Overrides) -> Overrides:
    """Returns a named recipe's overrides. Those of `resnetlars` depend on the user's batch size."""
    if name not in RECIPES:
        raise unknown("--dataset_cfg", name, ["auto", "probe", *RECIPES])
    values = RECIPES[name]
    if name != "resnetlars":
        return values
    batch_size = user.get("train.batch_size", values["train.batch_size"])
    peak_rate, warmup_epochs = _lars_schedule(batch_size)
    return {
        **values,
        "train.lr_base": peak_rate * BASE_BATCH_SIZE / batch_size,
        "train.lr_warmup_epoch": warmup_epochs,
    }


def _lars_schedule(batch_size: int) -> tuple[float, int]:
    """Returns the LARS optimizer's peak learning rate and warm-up epochs for a batch size. They
    come from a table, since LARS does not scale linearly with the batch size.
    """
    if batch_size < 16384:
        return 10.0, 5
    if batch_size < 32768:
        return 25.0, 5
    if batch_size < 65536:
        return 32.0, 14
    return 35.6, 40


def default_model(name: str) -> str:
    """Returns the model that a named recipe trains if the user names none."""
    return _DEFAULT_MODELS.get(name, "efficientnetv2-b0")


def data_set(ds_name: str) -> Overrides:
    """Returns the overrides that `data.ds_name` implies: the splits and the number of classes."""
    if ds_name.startswith("tfds:"):
        return {"data.tfds_name": ds_name.removeprefix("tfds:")}
    if ds_name in ("auto", "null"):
        return {}
    if ds_name not in DATA_SETS:
        raise unknown("data.ds_name", ds_name, ["auto", "null", "tfds:NAME", *DATA_SETS])
    return DATA_SETS[ds_name]
