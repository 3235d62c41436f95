"""What happens between two loops of steps, on any engine: checks, records and checkpoints."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable

from hparams import Config
from hparams.errors import Failure
from tpu_utils import checkpoints
from tpu_utils.claim import Claim
from training import schedules, summaries
from training.display import Display
from training.engines.base import LiveState
from training.evaluation.metrics import Scores
from training.layer_outputs import LayerOutputs
from training.plan import Plan
from training.run.folder import Run
from training.state import READINGS

_MOST_ROWS = 2000  # Of the training curve. TensorBoard has the rest.


def checkpoint_interval(config: Config) -> int:
    return config.runtime.save_checkpoints_steps or max(100, config.runtime.iterations_per_loop)


class Monitor:
    def __init__(
        self,
        plan: Plan,
        run: Run,
        claim: Claim | None,
        step: int,
        should_stop: Callable[[], bool],
        profile: Callable[[str], contextlib.AbstractContextManager],
    ) -> None:
        """Only the chief holds the claim, and only the chief writes."""
        self._plan, self._run, self._claim, self._should_stop = plan, run, claim, should_stop
        self._runtime, self._profile_into = plan.config.runtime, profile
        self._rows = run.read_metrics(up_to=step)
        self._layer_outputs = LayerOutputs(plan.config, plan.source)
        self._unrecorded: list[dict[str, float]] = []
        self._profiler: contextlib.ExitStack | None = None
        self._display = Display(step, plan.last_step, plan.config.train.batch_size, bool(claim))
        self.saved_step = self._step = self._until = step
        self.stopped = False

    def begin(self, until: int) -> None:
        """An engine is about to train from the last checkpoint to step `until`."""
        self._step, self._until = self.saved_step, until
        self._display.pause()
        self._profile()

    def after_loop(self, live_state: LiveState) -> bool:
        state, before = live_state.state, self._step
        step, diverged_at, vector = live_state.read((state.step, state.diverged_at, state.readings))
        if diverged_at >= 0:
            raise self.divergence(int(diverged_at))
        self._step = step = int(step)

        def is_due(every: int) -> bool:
            return bool(every) and step // every > before // every

        readings = dict(zip(READINGS, vector.tolist(), strict=True))
        self._display.update(step, readings)
        self._unrecorded.append(readings)
        self._profile()
        self.stopped = self._should_stop()
        ending = self.stopped or step >= self._until
        runtime = self._runtime
        if ending or is_due(max(runtime.log_step_count_steps, self._plan.last_step // _MOST_ROWS)):
            self._record()
        if self._claim and is_due(runtime.histogram_steps):
            weights, gradients = live_state.read((state.weights, state.gradients))
            summaries.write_tensors(self._run.folder, step, weights, gradients, self._layer_outputs)
        if ending or is_due(checkpoint_interval(self._plan.config)):
            self._save(live_state)
        return self.stopped

    def divergence(self, step: int | None) -> Failure:
        """`step` counts the updates made before the fault; None if only the loop is known."""
        plan, known = self._plan, self._step if step is None else step
        rate = float(schedules.learning_rate(plan.config, plan.num_images, known))
        advice = "Lower train.lr_base, lengthen train.lr_warmup_epoch or set train.gclip"
        # Warm-up starts at a rate of 0. If the second update's is 0 too, then so are all.
        earlier = range(min(known, 2) if step is not None else 2)
        if not any(schedules.learning_rate(plan.config, plan.num_images, i) > 0 for i in earlier):
            advice = (
                "No update has moved the weights yet, so the rate is not the cause. Check the "
                "model, its initial weights and the examples' weights"
            )
        return Failure(
            f"The loss or its gradient is not finite {'soon after' if step is None else 'at'} step "
            f"{known + 1}, at a learning rate of {rate:.3g}. The checkpoint of step "
            f"{self.saved_step} is kept. {advice}, and run again.",
            code="diverged",
        )

    def _record(self) -> None:
        def mean(tag: str) -> float:
            return statistics.fmean(readings[tag] for readings in self._unrecorded)

        latest = self._unrecorded[-1]
        self._rows["training"].append(
            {
                "step": self._step,
                "epoch": round(latest["train/epoch"], 4),
                "learning_rate": float(f"{latest['train/lr']:.4g}"),
                "loss": round(mean("loss/xent"), 5),
                "acc_top1": round(mean("train/acc_top1"), 4),
            }
        )
        self._unrecorded.clear()

    def _save(self, live_state: LiveState) -> None:
        if self._claim:
            self._claim.check()
            prefix = checkpoints.prefix(self._run.folder, self._step)
            self._run.write_metrics(self._rows)
            live_state.save(prefix)
            self._run.publish(prefix, self._plan.config)
        self.saved_step = self._step

    def _profile(self) -> None:
        first, last = self._runtime.profile_steps or (0, 0)
        if self._claim and first <= self._step < last and not self._profiler:
            self._profiler = contextlib.ExitStack()
            self._profiler.enter_context(self._profile_into(self._run.folder))
        elif self._profiler and self._step >= last:
            self._profiler.close()

    def scores_at(self, step: int) -> Scores | None:
        return next((row for row in self._rows["evaluations"] if row["step"] == step), None)

    def record_scores(self, scores: Scores) -> None:
        # Only the newest row keeps its classes, of which there may be thousands.
        earlier = [row for row in self._rows["evaluations"] if row["step"] < scores["step"]]
        brief = [{k: v for k, v in row.items() if k != "per_class"} for row in earlier]
        self._rows["evaluations"] = [*brief, scores]
        if self._claim:
            self._run.write_metrics(self._rows)

    def close(self) -> None:
        self._display.close()
        if self._profiler:
            self._profiler.close()
