"""Monitors training between loops of steps, on every engine.

A loop is the `runtime.iterations_per_loop` steps that a device runs without returning to Python.
After each, the monitor checks for divergence, shows progress, and writes metrics and checkpoints.
"""

from __future__ import annotations

import collections
import contextlib
import statistics
import time
from collections.abc import Callable, Mapping

from hparams import Config, errors
from hparams.errors import Failure
from tpu_utils import checkpoints, memory, progress
from tpu_utils.claim import Claim
from training import metric_rows, schedules, summaries
from training.engines.base import LiveState
from training.evaluation.metrics import Scores
from training.plan import Plan
from training.run.folder import Run
from training.state import READINGS

_SECONDS_BETWEEN_MEMORY_RELEASES = 5
_MAX_TRAINING_ROWS = 2000  # In metrics.json. TensorBoard has the full curve.
_RECENT_LOOPS = 20  # The speed and the input stalls are measured over this many loops.
_MIN_STEPS_TO_DETECT_STALLS = 200  # If loops are long, fewer of them are enough.
_INPUT_BOUND_FRACTION = 0.75  # Training is input-bound if more of its loops than this had to wait.


def checkpoint_interval(config: Config) -> int:
    """Returns the number of steps between two checkpoints."""
    if config.runtime.save_checkpoints_steps:
        return config.runtime.save_checkpoints_steps
    return max(100, config.runtime.iterations_per_loop)


class Monitor:
    """Every worker has a monitor. Only the chief has a `claim` on the folder, and writes to it."""

    def __init__(
        self,
        plan: Plan,
        run: Run,
        claim: Claim | None,
        step: int,
        should_stop: Callable[[], bool],
        profile: Callable[[str], contextlib.AbstractContextManager],
    ) -> None:
        self._plan = plan
        self._run = run
        self._claim = claim
        self._should_stop = should_stop
        self._profile = profile
        self._profiler: contextlib.ExitStack | None = None
        self._metrics = run.read_metrics(up_to=step)
        self._pending_readings: list[dict[str, float]] = []
        self._layer_outputs = summaries.LayerOutputs(plan.config, plan.source)
        self._display = Display(step, plan.last_step, plan.config.train.batch_size, bool(claim))
        self._step = step
        self._until = step
        self._released_memory_at = time.monotonic()
        self.saved_step = step  # The step of the latest checkpoint.
        self.stopped = False  # Whether a signal has asked training to stop.

    def begin(self, until: int) -> None:
        """Call this before an engine trains from the latest checkpoint to step `until`."""
        self._step = self.saved_step
        self._until = until
        self._display.pause()
        self._start_or_stop_profiler()

    def after_loop(self, live_state: LiveState) -> bool:
        """Does all that is due after a loop. Returns whether training must stop."""
        state = live_state.state
        step, diverged_at, values = live_state.read((state.step, state.diverged_at, state.readings))
        if diverged_at >= 0:
            raise self.divergence_error(int(diverged_at))
        previous_step = self._step
        self._step = int(step)

        def is_due(interval: int) -> bool:
            """Whether this loop passed a multiple of `interval`. 0 means never."""
            return bool(interval) and self._step // interval > previous_step // interval

        readings = dict(zip(READINGS, values.tolist(), strict=True))
        self._display.update(self._step, readings)
        self._pending_readings.append(readings)
        self._start_or_stop_profiler()
        self.stopped = self._should_stop()
        if time.monotonic() - self._released_memory_at > _SECONDS_BETWEEN_MEMORY_RELEASES:
            memory.release_freed()
            self._released_memory_at = time.monotonic()

        config = self._plan.config
        is_last_loop = self.stopped or self._step >= self._until
        row_interval = max(
            config.runtime.log_step_count_steps, self._plan.last_step // _MAX_TRAINING_ROWS
        )
        if is_last_loop or is_due(row_interval):
            self._add_training_row()
        if self._claim and is_due(config.runtime.histogram_steps):
            weights, gradients = live_state.read((state.weights, state.gradients))
            summaries.write_histograms(
                self._run.folder, self._step, weights, gradients, self._layer_outputs
            )
        if is_last_loop or is_due(checkpoint_interval(config)):
            self._save_checkpoint(live_state)
        return self.stopped

    def divergence_error(self, good_steps: int | None) -> Failure:
        """Builds the error for a loss that is NaN or infinite.

        `good_steps` is the number of updates before it, or None if only the loop is known.
        """

        def learning_rate(step: int) -> float:
            return float(schedules.learning_rate(self._plan.config, self._plan.num_images, step))

        # Warm-up starts at a rate of 0. If the second step's rate is 0 too, then all are.
        if good_steps is None:
            step = self._step
            when = f"soon after step {step + 1}"
            first_steps = range(2)
        else:
            step = good_steps
            when = f"at step {step + 1}"
            first_steps = range(min(step, 2))

        if any(learning_rate(first_step) > 0 for first_step in first_steps):
            code = "diverged"
            advice = (
                "In --hparam_str, lower train.lr_base, lengthen train.lr_warmup_epoch or set "
                "train.gclip"
            )
        else:
            code = "initial_loss_not_finite"
            advice = (
                "No update has changed the weights yet, so the learning rate is not the cause. "
                "Check the model, its initial weights and the examples' weights"
            )
        return Failure(
            f"The loss or its gradient is not finite {when}, at a learning rate of "
            f"{learning_rate(step):.3g}. The checkpoint of step {self.saved_step} is kept. "
            f"{advice}, and run again.",
            code=code,
        )

    def was_evaluated(self, step: int) -> bool:
        return any(row["step"] == step for row in self._metrics["evaluations"])

    def record_scores(self, scores: Scores) -> None:
        """Adds an evaluation to metrics.json, in place of any from this step on."""
        rows = []
        for row in self._metrics["evaluations"]:
            if row["step"] < scores["step"]:
                # Only the newest row keeps its per-class scores: there may be thousands.
                rows.append({key: value for key, value in row.items() if key != "per_class"})
        rows.append(scores)
        self._metrics["evaluations"] = rows
        if self._claim:
            self._run.write_metrics(self._metrics)
        metric_rows.publish("evaluation", scores)

    def close(self) -> None:
        self._display.close()
        if self._profiler:
            self._profiler.close()

    def _add_training_row(self) -> None:
        """Adds a point to the training curve, averaged over the loops since the previous point."""

        def mean(tag: str) -> float:
            return statistics.fmean(readings[tag] for readings in self._pending_readings)

        latest = self._pending_readings[-1]
        self._metrics["training"].append(
            {
                "step": self._step,
                "epoch": round(latest["train/epoch"], 4),
                "learning_rate": float(f"{latest['train/lr']:.4g}"),
                "loss": round(mean("loss/xent"), 5),
                "acc_top1": round(mean("train/acc_top1"), 4),
            }
        )
        self._pending_readings.clear()
        metric_rows.publish("training", self._metrics["training"][-1])

    def _save_checkpoint(self, live_state: LiveState) -> None:
        if self._claim:
            self._claim.check()
            prefix = checkpoints.prefix(self._run.folder, self._step)
            self._run.write_metrics(self._metrics)
            live_state.save(prefix)
            self._run.publish(prefix, self._plan.config)
        self.saved_step = self._step

    def _start_or_stop_profiler(self) -> None:
        """Keeps the profiler on during `runtime.profile_steps`."""
        profile_steps = self._plan.config.runtime.profile_steps
        if not profile_steps:
            return
        first, last = profile_steps
        if self._claim and first <= self._step < last and not self._profiler:
            self._profiler = contextlib.ExitStack()
            self._profiler.enter_context(self._profile(self._run.folder))
        elif self._profiler and self._step >= last:
            self._profiler.close()


class Display:
    """The progress bar of a run. It also warns when the device is waiting for input."""

    def __init__(self, step: int, last_step: int, batch_size: int, shown: bool) -> None:
        self._bar = progress.bar(
            "",
            last_step,
            "step",
            initial=step,
            bar_format="step {n}/{total} |{bar}|{postfix}",
            disable=not shown or step >= last_step,
        )
        self._batch_size = batch_size
        self._step = step
        self._last_step = last_step
        self._has_warned = False
        # Pairs of (step, time) and of (step, whether it waited for input), for the recent loops.
        self._times: collections.deque[tuple[int, float]] = collections.deque(maxlen=_RECENT_LOOPS)
        self._waits: collections.deque[tuple[int, float]] = collections.deque(maxlen=_RECENT_LOOPS)

    def update(self, step: int, readings: Mapping[str, float]) -> None:
        now = time.monotonic()
        self._times.append((step, now))
        self._waits.append((step, readings["input/starved"]))

        status = [f"loss {readings['loss/xent']:.3f}"]
        first_step, first_time = self._times[0]
        if now > first_time:
            steps_per_second = (step - first_step) / (now - first_time)
            time_left = self._bar.format_interval((self._last_step - step) / steps_per_second)
            status.append(f"{steps_per_second * self._batch_size:,.0f} images/s")
            status.append(f"{time_left} left")
        if self._is_input_bound():
            status.append("waiting for input")
            self._warn_once()
        self._bar.set_postfix_str(", ".join(status), refresh=False)
        self._bar.update(step - self._step)
        self._step = step

    def pause(self) -> None:
        """Restarts the speed measurement, so that evaluating or compiling is not timed."""
        self._times.clear()

    def close(self) -> None:
        self._bar.close()

    def _is_input_bound(self) -> bool:
        steps, waited = zip(*self._waits, strict=True)
        if len(steps) < _RECENT_LOOPS and steps[-1] - steps[0] < _MIN_STEPS_TO_DETECT_STALLS:
            return False
        return sum(waited) > _INPUT_BOUND_FRACTION * len(waited)

    def _warn_once(self) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        errors.warn(
            "Training is waiting for input. `tputrain benchmark` measures the pipeline, and "
            "`convert --max_side` makes large images cheaper to read.",
            code="input_bound",
        )
