"""A plan, in words."""

from __future__ import annotations

from hparams.config import BASE_BATCH_SIZE
from input_pipeline.preprocessing import evaluation_crops
from training.plan import Plan


def describe(plan: Plan) -> str:
    config = plan.config
    rows = {
        "recipe": plan.recipe,
        "data": f"{plan.num_images:,} images of {config.model.num_classes:,} classes",
        **(_probing(plan) if config.train.probe == "only" else _training(plan)),
    }
    return "\n".join(f"  {name:<13}{text}" for name, text in rows.items())


def _probing(plan: Plan) -> dict[str, str]:
    config = plan.config
    view = "the centre of each image" if evaluation_crops(config) else "each whole image"
    return {
        "model": f"{config.model.model_name}, frozen, on {view} at {config.eval.isize} px",
        "classifier": "logistic regression, with its L2 penalty chosen by cross-validation",
    }


def _training(plan: Plan) -> dict[str, str]:
    config, train, data = plan.config, plan.config.train, plan.config.data
    total = config.total_steps(plan.num_images)
    extras = [
        "no cropping" if data.whole_image else None,
        data.augname and data.augname + f" {data.ram:g}" * ("randaug" in data.augname),
        f"mixup {data.mixup_alpha:g}" if data.mixup_alpha else None,
        f"CutMix {data.cutmix_alpha:g}" if data.cutmix_alpha else None,
        f"erasing {data.erase_prob:g}" if data.erase_prob else None,
    ]
    peak = train.lr_base * train.batch_size / BASE_BATCH_SIZE
    return {
        "model": f"{config.model.model_name}, trained at {config.train_size} px"
        + f" (in {train.stages} stages)" * (train.stages > 1)
        + f", evaluated at {config.eval.isize} px",
        "length": f"{total:,} steps of {train.batch_size} images "
        f"({total * train.batch_size / plan.num_images:.3g} epochs)"
        + ", with a probe in place of the first"
        * bool(train.probe),
        "optimizer": f"{train.optimizer}, peak rate {peak:.3g}, "
        f"{train.lr_sched} after {train.lr_warmup_epoch:g} warm-up epochs, "
        f"weight decay {train.weight_decay:g}"
        + f", layer decay {train.layer_decay:g}"
        * (train.layer_decay < 1),
        "augmentation": ", ".join(filter(None, [f"{config.preprocessing} family", *extras])),
        "averages": f"batch norm {config.model.bn_momentum:g}, EMA {train.ema_decay or 'off'}",
    }
