"""What a run says, unasked, of a quicker or safer way to its model."""

from __future__ import annotations

import logging
import time

from hparams import auto, errors
from hparams.config import PROBE_STEP
from input_pipeline import cache
from tpu_utils.runtime import Device
from training.plan import Plan
from training.stages import PASSES_TO_A_STEP

_log = logging.getLogger(__name__)
_FEW_IMAGES = 10_000
_LONG_SECONDS = 30 * 60
_TIMED_SECONDS = 5
_MOST_OF_MEMORY = 0.75


def on_few_images(plan: Plan) -> None:
    is_few = plan.num_images < _FEW_IMAGES and plan.config.data.ds_name != "null"
    if plan.recipe == "auto" and is_few and not auto.is_pretrained(plan.config):
        _log.info(
            "With %s images, published weights will do much better than training from scratch. "
            "Try --init_from=%s --dataset_cfg=probe, which downloads 88 MB.",
            *(f"{plan.num_images:,}", auto.SUGGESTED_WEIGHTS),
        )


def on_cache(plan: Plan, device: Device) -> None:
    """A run keeps its budget when it resumes, perhaps on a smaller machine."""
    assert plan.source.train is not None
    if not (shards := plan.source.train.host_shards(0, device.hosts)):
        return
    budget = cache.budget(plan.config, plan.source, shards)
    if budget.num_bytes >> 20 > _MOST_OF_MEMORY * device.host_mb:
        errors.warn(
            (
                "The image cache may grow to %s MiB, and a host has about %s. If the run is killed for "
                "lack of memory, run it again with --hparam_str=data.cache_mb=%d. It then "
                "goes on with slightly other pixels, and perhaps in another order."
            )
            % (*(f"{budget.num_bytes >> 20:,}", f"{device.host_mb:,}", device.host_mb // 4),),
            code="cache_exceeds_memory",
        )


class Pace:
    """Times the probe's first forward passes on a CPU, and warns if tuning will take long."""

    def __init__(self, plan: Plan, device: Device, probe_command: str) -> None:
        self._plan, self._command = plan, probe_command
        self._is_timing = device.kind == "cpu"
        self._mark: float | None = None
        self._seconds, self._images = 0.0, 0

    def pause(self) -> None:
        """Leaves out the time to the next loop's end: a pass's first also traces and compiles."""
        self._mark = None

    def after_loop(self, steps: int) -> None:
        before, self._mark = self._mark, time.monotonic()
        if before is None or not self._is_timing:
            return
        self._seconds += self._mark - before
        self._images += steps * self._plan.config.eval.batch_size
        if self._seconds >= _TIMED_SECONDS:
            self._is_timing = False
            self._warn(self._seconds / self._images)

    def _warn(self, seconds_per_image: float) -> None:
        plan, config = self._plan, self._plan.config
        images = (plan.last_step - PROBE_STEP) * config.train.batch_size
        cost = PASSES_TO_A_STEP * (config.train_size / config.eval.isize) ** 2
        if (tuning := images * cost * seconds_per_image) >= _LONG_SECONDS:
            probing = (plan.num_images + plan.num_eval_images) * seconds_per_image
            errors.warn(
                (
                    "Tuning will take about %s on this CPU. A probe alone takes about %s, and is often "
                    "as good: %s"
                )
                % (*(_duration(tuning), _duration(probing), self._command),),
                code="slow_fine_tuning",
            )


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} hours" if seconds >= 5400 else f"{max(1, seconds / 60):.0f} min"
