"""Compiles models with the TPU compiler, and prints their memory and FLOPs.

python -m benchmarks.compile_models families   Every family and optimizer, for v4 and v5e.
python -m benchmarks.compile_models memory     The main models at their recipes' sizes, for v5e.

Add model names to compile only those. Exits with 1 if a model does not compile or does not fit.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from hparams import architectures, overrides
from hparams.resolve import Choices
from tputrain import console
from tputrain.checks.compiler.client import Rejected

if TYPE_CHECKING:
    from tputrain.checks.lowering import Step, Steps

_SMALL = (
    "eval.isize=32,train.isize=None,train.batch_size=128,eval.batch_size=64,data.num_classes=10,"
    "data.augname=None,data.mixup_alpha=0,data.cutmix_alpha=0,train.ema_decay=0"
)
_MIXING = "data.mixup_alpha=0.2,data.cutmix_alpha=0.2"
_USER_MODEL = str(Path(__file__).with_name("user_model.py"))
# The smallest model of each family. Together they use every option that changes the step.
_OPTIONS = {
    "toy": "train.optimizer=sgd,model.bn_type=gn,data.multiclass=true,runtime.histogram_steps=5",
    "resnet9": f"train.optimizer=nesterov,{_MIXING},train.grad_accum_steps=2,train.ema_decay=0.99",
    "airbench": "train.optimizer=muon",
    "resnet18": "train.optimizer=lars,model.data_format=channels_first,train.lr_sched=step",
    "efficientnetv2-b0": "train.optimizer=rmsprop,train.ema_decay=0.99,train.lr_sched=exponential",
    "mobilenet": "train.optimizer=adamw,train.gclip=1,data.cutmix_alpha=1,train.loss_type=sigmoid",
    "densenet121": "train.optimizer=momentum,model.bn_type=local,runtime.transpose_input=false",
    "nasnetmobile": "train.optimizer=sgd,model.bn_type=local",
    "vit-tiny-patch16": "train.optimizer=adamw",
    "dinov2-small-reg": "train.optimizer=adamw,train.layer_decay=0.75,eval.isize=28",
    "siglip-base-patch16": "train.optimizer=adamw,model.depths=2",
    _USER_MODEL: "train.optimizer=adam,data.mixup_alpha=0.2",
}


def _family_models() -> dict[str, str]:
    """Returns `_OPTIONS`, plus the first model of any family that it lacks."""
    models = dict(_OPTIONS)
    covered = {architectures.family(model) for model in _OPTIONS}
    for name, family in architectures.FAMILIES.items():
        if name not in covered:
            models[next(iter(family.models))] = ""
    return models


FAMILIES = _family_models()
# Each model's recipe. Their batches, 1,024 on 8 cores and 4,096 on 32, both give a core 128 images.
MEMORY = {"resnet50": "resnet", "efficientnetv2-b0": "imagenet", "efficientnetv2-s": "imagenet"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("table", choices=("families", "memory"))
    parser.add_argument("models", nargs="*")
    arguments = parser.parse_args()
    table = FAMILIES if arguments.table == "families" else MEMORY
    by_short_name = {Path(model).name: model for model in table}
    for short_name in arguments.models:
        if short_name not in by_short_name:
            parser.error(f"{short_name} is not among {', '.join(by_short_name)}")
    console.owns_process = True
    console.set_up(verbose=False)
    passed = []
    for short_name in arguments.models or by_short_name:
        name = by_short_name[short_name]
        if arguments.table == "families":
            passed.append(_compile_family(name))
        else:
            steps = steps_of(name, MEMORY[name], "train.split=train", "train.batch_size=1024")
            passed.append(_compile_and_print(name, "training", steps.named["training"], "v5e"))
    return 0 if all(passed) else 1


def steps_of(
    model: str, recipe: str, *settings: str, engine: str = "strategy", replicas: int = 8
) -> Steps:
    """Returns a model's steps for a TPU, on synthetic data. `settings` are as in --hparam_str."""
    from tpu_utils.runtime import Device
    from tputrain.checks.lowering import Steps
    from training import planning

    user = {"data.ds_name": "null", "model.model_name": model}
    for pairs in settings:
        user |= overrides.parse_pairs(pairs)
    device = Device(engine, "tpu", replicas=replicas)
    return Steps(planning.make(Choices(recipe, user), device), device)


def small_steps(name: str, engine: str, replicas: int = 8) -> Steps:
    """Returns the steps of a model of `FAMILIES`, on tiny images."""
    return steps_of(name, "auto", _SMALL, FAMILIES[name], engine=engine, replicas=replicas)


def _compile_family(name: str) -> bool:
    """Compiles each of the model's steps for both engines. Returns whether all of them fit."""
    passed = []
    for generation, engine in (("v4", "strategy"), ("v5e", "jax")):
        for step_name, step in small_steps(name, engine).named.items():
            passed.append(_compile_and_print(name, step_name, step, generation))
    return all(passed)


def _compile_and_print(model: str, step_name: str, step: Step, generation: str) -> bool:
    """Prints one row of the table. Returns whether the step compiled and fits in memory."""
    name = f"{Path(model).name:<18} {step_name:<10} {generation:<4}"
    try:
        compiled = step.compiled(generation, step_name)
    except Rejected as error:
        print(name, f"REJECTED: {error}", flush=True)
        return False
    cost = f"{compiled.flops / 1e9:,.3f} GFLOP" if compiled.flops else "DOES NOT FIT"
    print(name, f"{compiled.hbm_bytes / 2**30:7.3f} GiB  {cost}", flush=True)
    return compiled.fits


if __name__ == "__main__":
    sys.exit(main())
