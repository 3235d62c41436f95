"""Compiles models with the TPU compiler, and prints what it says of them.

python -m benchmarks.compile_models families   Every family and optimizer, for v4 and v5e.
python -m benchmarks.compile_models memory     The main models at their recipes' sizes, for v5e.

Names of models after that choose among the rows. Exits with 1 if a row does not compile and fit.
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
# The options that change the step are spread among the smallest models of the families.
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
    _USER_MODEL: "train.optimizer=adam,data.mixup_alpha=0.2",
}
# Any other family comes with its first model.
FAMILIES = _OPTIONS | {
    next(iter(family.models)): ""
    for name, family in architectures.FAMILIES.items()
    if name not in map(architectures.family, _OPTIONS)
}
# With their recipes, whose batches of 1,024 on 8 cores and 4,096 on 32 both give a core 128.
MEMORY = {"resnet50": "resnet", "efficientnetv2-b0": "imagenet", "efficientnetv2-s": "imagenet"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument("table", choices=("families", "memory"))
    parser.add_argument("models", nargs="*")
    arguments = parser.parse_args()
    rows = {
        Path(name).name: name for name in (FAMILIES if arguments.table == "families" else MEMORY)
    }
    if unknown := set(arguments.models) - set(rows):
        parser.error(f"{unknown.pop()} is not among {', '.join(rows)}")
    console.owns_process = True
    console.set_up(verbose=False)
    passed = []
    for name in map(rows.__getitem__, arguments.models or rows):
        if arguments.table == "families":
            passed.append(_family(name))
        else:
            steps = steps_of(name, MEMORY[name], "train.split=train", "train.batch_size=1024")
            passed.append(_report(name, "training", steps.named["training"], "v5e"))
    return 0 if all(passed) else 1


def steps_of(
    model: str, recipe: str, *settings: str, engine: str = "strategy", replicas: int = 8
) -> Steps:
    """On synthetic data."""
    from tpu_utils.runtime import Device
    from tputrain.checks.lowering import Steps
    from training import planning

    user = {"data.ds_name": "null", "model.model_name": model}
    for pairs in settings:
        user |= overrides.parse_pairs(pairs)
    device = Device(engine, "tpu", replicas=replicas)
    return Steps(planning.make(Choices(recipe, user), device), device)


def small_steps(name: str, engine: str, replicas: int = 8) -> Steps:
    return steps_of(name, "auto", _SMALL, FAMILIES[name], engine=engine, replicas=replicas)


def _family(name: str) -> bool:
    passed = [
        _report(name, what, step, generation)
        for generation, engine in (("v4", "strategy"), ("v5e", "jax"))
        for what, step in small_steps(name, engine).named.items()
    ]
    return all(passed)


def _report(model: str, what: str, step: Step, generation: str) -> bool:
    name = f"{Path(model).name:<18} {what:<10} {generation:<4}"
    try:
        found = step.compiled(generation, what)
    except Rejected as error:
        print(name, f"REJECTED: {error}", flush=True)
        return False
    cost = f"{found.flops / 1e9:,.3f} GFLOP" if found.flops else "DOES NOT FIT"
    print(name, f"{found.hbm_bytes / 2**30:7.3f} GiB  {cost}", flush=True)
    return found.fits


if __name__ == "__main__":
    sys.exit(main())
