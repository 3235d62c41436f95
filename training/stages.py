"""Progressive training, and the steps at which a run pauses to evaluate."""

from __future__ import annotations

import math
from typing import NamedTuple

from hparams import Config, overrides
from hparams.config import PROBE_STEP

_FIRST_MAGNITUDE = 5
_SMALLEST_SIZE = 17  # Anything less would be read as a ratio.
_MOST_EVALUATIONS = 10
_FEWEST_STEPS_BETWEEN = 100
PASSES_TO_A_STEP = 3  # Training on an image costs about as much as three forward passes.


class Stage(NamedTuple):
    end: int
    config: Config


def stages(config: Config, num_images: int) -> list[Stage]:
    """Each stage has larger images and, with `train.sched`, stronger regularisation.
    A stage's config has no stages of its own."""
    count, total = config.train.stages, config.total_steps(num_images)
    size, data = config.train_size, config.data
    base = min(size, max(_SMALLEST_SIZE, data.ibase or size // 2))
    config, result = overrides.apply(config, {"train.stages": 0}), []
    for number in range(1, count):
        changes: dict[str, float] = {}
        if base < size:
            changes["train.isize"] = base + (size - base) * number // count
        if config.train.sched:
            ramp = (number - 1) / (count - 1)
            first = min(_FIRST_MAGNITUDE, data.ram)
            changes["data.ram"] = first + (data.ram - first) * ramp
            changes["data.mixup_alpha"] = data.mixup_alpha * ramp
            changes["data.cutmix_alpha"] = data.cutmix_alpha * ramp
        result.append(Stage(total * number // count, overrides.apply(config, changes)))
    return [*result, Stage(total, config)]


def evaluation_steps(config: Config, num_images: int, num_eval_images: int) -> list[int]:
    if config.eval.every_steps == 0 or not num_eval_images:
        return []
    baseline = [PROBE_STEP] if config.train.probe else []
    return sorted({*baseline, *_regular_steps(config, num_images, num_eval_images)})


def _regular_steps(config: Config, num_images: int, num_eval_images: int) -> list[int]:
    last, every = config.last_step(num_images), config.eval.every_steps
    if every:
        return [*range(every, last, every), last]
    epoch, total = config.steps_per_epoch(num_images), config.total_steps(num_images)
    wanted = max(total / _MOST_EVALUATIONS, _FEWEST_STEPS_BETWEEN)
    # Just past an epoch's end, where Estimator's input has the least to skip as it starts again.
    apart = math.ceil(wanted / epoch) * epoch
    training = total * config.train.batch_size * config.train_size**2 * PASSES_TO_A_STEP
    affordable = config.eval.cost_share * training / (num_eval_images * config.eval.isize**2)
    if (count := min(_MOST_EVALUATIONS, int(affordable), total)) > round(total / apart):
        apart = total / count
    return [*(math.ceil(n * apart) for n in range(1, round(last / apart))), last]
