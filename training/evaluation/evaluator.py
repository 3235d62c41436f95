"""Scores checkpoints: one, or each that a running job writes."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable

import tensorflow as tf

from hparams import Config
from hparams.config import PROBE_STEP
from hparams.errors import Failure
from hparams.overrides import Overrides
from input_pipeline.datasets import eval_steps
from input_pipeline.source import Source, Split
from tpu_utils import checkpoints, progress, storage
from tpu_utils.runtime import Device
from training import device_settings, engines, lone_images, summaries
from training.engines.base import Engine
from training.evaluation import diagnosis, metrics
from training.evaluation.leakage import Leakage
from training.evaluation.metrics import Scores
from training.evaluation.summary import summary
from training.run import archive, inference
from training.run.folder import Run

_log = logging.getLogger(__name__)
_POLL_SECONDS = 2
_PATIENCE_SECONDS = 24 * 3600


class Evaluator:
    """Every worker must make the same calls. Only the chief diagnoses and writes."""

    def __init__(
        self,
        run: Run,
        config: Config,
        source: Source,
        device: Device,
        engine: Engine,
        between_loops: Callable[[], None] = lambda: None,
    ) -> None:
        self.config, self.source, self.leakage = config, source, Leakage(run, source)
        self._run, self._device = run, device
        self._engine, self._after_loop = engine, lambda steps: between_loops()

    @functools.cached_property
    def basis(self) -> str:
        return archive.basis(self.config, self.source)

    def score(self, prefix: str) -> Scores:
        scores = self._score(prefix)
        if self._device.is_chief:
            diagnosis.warn(self._run, self.config, self.source, prefix, scores)
        return scores

    @property
    def chooses_model(self) -> bool:
        assert self.source.eval is not None
        return archive.chooses_model(self.source.eval.name)

    def score_and_archive(self, prefix: str) -> Scores:
        """On a validation split, the checkpoint also competes to be the run's model."""
        if not self.chooses_model:
            return self.score(prefix)
        found = {}
        for earlier in self._run.archive.to_score_again(self.basis):
            _log.info("Scoring %s again, since its old score does not compare.", earlier)
            found[earlier] = self._score(earlier)
        found[prefix] = self.score(prefix)
        if self._device.is_chief:
            for each, scores in found.items():
                metric = archive.best_metric(self.config, scores)
                scores = scores | {"images_id": self.leakage.images_id}
                self._run.archive.offer(each, scores, self.basis, metric)
        return found[prefix]

    def _score(self, prefix: str) -> Scores:
        step, config = checkpoints.step_of(prefix), self.config
        split, knows_seen = self.leakage.marked_split(step)
        totals = one_pass(
            self._engine, self._device, config, split, prefix, "Evaluating", self._after_loop
        )
        scores = {
            "step": step,
            "split": split.name,
            **metrics.scored_how(config),
            **metrics.scores(totals, self.source.class_names, knows_seen),
        }
        if config.train.probe and step == PROBE_STEP:
            scores["probe"] = True
        return scores


def one_pass(
    engine: Engine,
    device: Device,
    config: Config,
    split: Split,
    prefix: str,
    title: str,
    after_loop: Callable[[int], None],
) -> metrics.Totals:
    """The totals of every example of the split, under a progress bar."""
    steps = eval_steps(config, split, device.hosts)
    with progress.bar(title, steps, "step", leave=False, delay=5) as bar:

        def advance(count: int) -> None:
            bar.update(count)
            after_loop(count)

        totals = engine.evaluate(config, split, prefix, advance)
    if totals["examples"] != split.num_examples:
        raise Failure(
            f"{totals['examples']:.0f} of the {split.num_examples} examples of {split.name} "
            "were scored, so no score is reported. `tputrain inspect` checks the data.",
            code="incomplete_evaluation",
        )
    return totals


def for_run(run: Run, user: Overrides, device: Device) -> Evaluator:
    """Evaluates a run's checkpoints apart from its training, with the user's overrides."""
    config = device_settings.on_device(inference.for_inference(run, run.read(), user), device)
    lone_images.warn(device, config.eval.batch_size, "Raise eval.batch_size")
    device.check_reachable(model_dir=run.folder, data_dir=config.data.data_dir)
    source = inference.open_for_scoring(config)
    device.check_reachable(data_dir=source.folder)
    return Evaluator(run, config, source, device, engines.for_device(device, source))


def watch(run: Run, user: Overrides, device: Device, name: str | None, keep_best: bool) -> Scores:
    """Scores the newest checkpoint again and again, until the run's last."""
    planned = run.read().config
    evaluator, step = for_run(run, user, device), 0
    if keep_best and not _is_runs_own(evaluator, run):
        _log.info("These settings are not the run's own, so the archive is left alone.")
        keep_best = False
    while True:
        step = _wait_for_step_after(run, step)
        prefix = run.checkpoint("last")
        if (config := run.read().config).data.whole_image != planned.data.whole_image:
            planned, evaluator = config, for_run(run, user, device)  # The probe chose the view.
        try:
            scores = (evaluator.score_and_archive if keep_best else evaluator.score)(prefix)
        except (tf.errors.NotFoundError, ValueError):
            if storage.exists(prefix + ".index"):
                raise
            _log.info("The trainer removed %s before it was scored.", prefix)
            continue
        if device.is_chief:
            summaries.write_scores(storage.join(run.folder, f"eval_{name or 'watch'}"), scores)
        _log.info("%s", summary(scores))
        if step >= run.read().last_step:
            return scores


def _is_runs_own(evaluator: Evaluator, run: Run) -> bool:
    own = run.read().config
    same_data = (own.data, own.eval.split) == (evaluator.config.data, evaluator.config.eval.split)
    return same_data and archive.basis(own, evaluator.source) == evaluator.basis


def wait_for_run(run: Run) -> None:
    _wait_for(run.exists, f"a run to begin in {run.folder}")


def _wait_for_step_after(run: Run, step: int) -> int:
    def newest() -> int:
        return max(checkpoints.steps(run.folder), default=0)

    _wait_for(lambda: newest() > step, f"a checkpoint after step {step} in {run.folder}")
    return newest()


def _wait_for(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    if not condition():
        _log.info("Waiting for %s.", what)
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(
                f"Gave up after a day's wait for {what}. Is the trainer still running?",
                code="watch_timed_out",
            )
        time.sleep(_POLL_SECONDS)
