"""Hints and warnings at the start of a run, where other settings would be quicker or safer."""

from __future__ import annotations

import logging
import time

from hparams import auto, errors
from hparams.config import PROBE_STEP
from input_pipeline import cache
from tpu_utils.runtime import Device
from training.plan import Plan
from training.stages import FORWARD_PASSES_PER_STEP

_log = logging.getLogger(__name__)
_SMALL_DATA_SET = 10_000  # Images.
_SLOW_TRAINING_SECONDS = 30 * 60
_SECONDS_TO_MEASURE = 5
_MAX_CACHE_FRACTION = 0.75  # Of a host's memory.


def on_few_images(plan: Plan) -> None:
    """Suggests pretrained weights to a user who trains from scratch on a small data set."""
    is_small = plan.num_images < _SMALL_DATA_SET and plan.config.data.ds_name != "null"
    if plan.recipe != "auto" or not is_small or auto.is_pretrained(plan.config):
        return
    if plan.config.train.teacher:
        flags = f"--init_from={auto.SUGGESTED_STUDENT}, which downloads 10 MB"
    else:
        flags = f"--init_from={auto.SUGGESTED_WEIGHTS} --dataset_cfg=probe, which downloads 88 MB"
    _log.info(
        "With %s images, pretrained weights will do much better than training from scratch. "
        "Try %s.",
        f"{plan.num_images:,}",
        flags,
    )


def on_cache(plan: Plan, device: Device) -> None:
    """Warns if the image cache may not fit in a host's memory.

    This can happen because a run keeps its cache size when it resumes on a smaller machine.
    """
    source = plan.training_source
    assert source.train is not None
    shards = source.train.host_shards(0, device.hosts)
    if not shards:
        return
    cache_mb = cache.budget(plan.config, source, shards).num_bytes // 2**20
    if cache_mb > _MAX_CACHE_FRACTION * device.host_mb:
        errors.warn(
            f"The image cache may grow to {cache_mb:,} MiB, and a host has about "
            f"{device.host_mb:,} MiB of memory. If the run is killed for lack of memory, run it "
            f"again with --hparam_str=data.cache_mb={device.host_mb // 4}. It then resumes, with "
            "slightly different pixels and perhaps in a different order.",
            code="cache_exceeds_memory",
        )


class SpeedEstimator:
    """Times the probe's first forward passes on a CPU, and warns if fine-tuning will be slow."""

    def __init__(self, plan: Plan, device: Device, probe_command: str) -> None:
        self._plan = plan
        self._probe_command = probe_command
        self._is_measuring = device.kind == "cpu"
        self._last_loop_end: float | None = None
        self._seconds = 0.0
        self._num_images = 0

    def pause(self) -> None:
        """Excludes the next loop from the measurement, since it also traces and compiles."""
        self._last_loop_end = None

    def after_loop(self, steps: int) -> None:
        loop_start = self._last_loop_end
        self._last_loop_end = time.monotonic()
        if loop_start is None or not self._is_measuring:
            return
        self._seconds += self._last_loop_end - loop_start
        self._num_images += steps * self._plan.config.eval.batch_size
        if self._seconds >= _SECONDS_TO_MEASURE:
            self._is_measuring = False
            self._warn_if_slow(seconds_per_image=self._seconds / self._num_images)

    def _warn_if_slow(self, seconds_per_image: float) -> None:
        plan = self._plan
        config = plan.config
        images_to_train = (plan.last_step - PROBE_STEP) * config.train.batch_size
        # The cost of training on one image, in forward passes at the size that was timed.
        pixel_ratio = config.train_shape.num_pixels / config.eval_shape.num_pixels
        relative_cost = FORWARD_PASSES_PER_STEP * pixel_ratio
        tuning_seconds = images_to_train * relative_cost * seconds_per_image
        # A student's probe is no substitute for it, since that learns nothing from the teacher.
        if tuning_seconds < _SLOW_TRAINING_SECONDS or config.train.teacher:
            return
        probe_seconds = (plan.num_images + plan.num_eval_images) * seconds_per_image
        errors.warn(
            f"Fine-tuning will take about {_format_duration(tuning_seconds)} on this CPU. A linear "
            f"probe alone takes about {_format_duration(probe_seconds)}, and is often as good: "
            f"{self._probe_command}",
            code="slow_fine_tuning",
        )


def _format_duration(seconds: float) -> str:
    if seconds >= 90 * 60:
        return f"{seconds / 3600:,.1f} hours"
    return f"{max(1, seconds / 60):.0f} min"
