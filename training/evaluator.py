"""Scores checkpoints: one, or each that a running job writes."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable

import tensorflow as tf

from hparams import Config
from hparams.errors import Failure
from hparams.overrides import Overrides
from input_pipeline import sources
from input_pipeline.input_fn import eval_steps
from input_pipeline.source import Source
from tpu_utils import checkpoints, progress, storage
from tpu_utils.runtime import Device
from training import diagnosis, lone_images, metrics, plan, summaries
from training import engine as engines
from training.metrics import Scores
from training.runs import Run

_log = logging.getLogger(__name__)
_POLL_SECONDS = 2
_PATIENCE_SECONDS = 24 * 3600


def evaluate(
    engine: engines.Engine,
    config: Config,
    source: Source,
    prefix: str,
    device: Device,
    between_loops: Callable[[], None] = lambda: None,
) -> Scores:
    split = source.eval
    assert split is not None
    steps = eval_steps(config, split, device.hosts)
    with progress.bar("Evaluating", steps, "step", leave=False, delay=5) as bar:

        def advance(count: int) -> None:
            bar.update(count)
            between_loops()

        sums = engine.evaluate(config, prefix, advance)
    if sums["examples"] != split.num_examples:
        raise Failure(
            f"{sums['examples']:.0f} of the {split.num_examples} examples of {split.name} were "
            "scored, so no score is reported. `tputrain inspect` checks the data."
        )
    return {
        "step": checkpoints.step_of(prefix),
        "split": split.name,
        "weights": "ema" if config.train.ema_decay else "raw",
        **metrics.scores(sums, source.class_names),
    }


def summary(scores: Scores) -> str:
    loss = "not finite" if scores["loss"] is None else f"{scores['loss']:.4f}"
    extra = f", global AP {scores['global_ap']:.2%}" if "global_ap" in scores else ""
    return (
        f"Step {scores['step']}, {scores['split']} ({scores['num_examples']:,} images, "
        f"{scores['weights']} weights): top-1 {scores['acc_top1']:.2%}, "
        f"top-5 {scores['acc_top5']:.2%}, balanced {scores['balanced_accuracy']:.2%}{extra}, "
        f"loss {loss}"
    )


class Scorer:
    """Evaluates a run's checkpoints apart from its training, with the user's overrides."""

    def __init__(self, run: Run, user: Overrides, device: Device) -> None:
        self._run, self._device, saved = run, device, run.read()
        config = plan.for_inference(run, saved, user)
        self.config = plan.on_device(config, device)
        device.check_reachable(model_dir=run.folder, data_dir=config.data.data_dir)
        lone_images.warn(device, self.config.eval.batch_size, "Raise eval.batch_size")
        self.source = sources.open_source(config, train=False)
        self._engine = engines.for_device(device, self.source)
        # Only scores like the run's own may compete with them for the archive.
        self._is_comparable = _what_is_scored(config) == _what_is_scored(saved.config)

    def score(self, prefix: str) -> Scores:
        scores = evaluate(self._engine, self.config, self.source, prefix, self._device)
        if self._device.is_chief:
            rows = self._run.read_metrics(up_to=scores["step"])["training"]
            diagnosis.warn(self.config, self.source, prefix, scores, rows)
        return scores

    def watch(self, name: str | None, archive: bool) -> Scores:
        """Scores the newest checkpoint again and again, until the run's last."""
        run, seen = self._run, 0
        events = storage.join(run.folder, f"eval_{name or 'watch'}")
        if archive and not self._is_comparable:
            _log.info("These settings are not the run's own, so the archive is left alone.")
        while True:
            seen = _wait_for_step_after(run, seen)
            prefix = run.checkpoint("last")
            try:
                scores = self.score(prefix)
                if self._device.is_chief:
                    summaries.write_scores(events, scores)
                    if archive and self._is_comparable:
                        run.archive_if_best(prefix, scores, self.config.eval.best_metric)
            except (tf.errors.NotFoundError, ValueError):
                if storage.exists(prefix + ".index"):
                    raise
                _log.info("The trainer removed %s before it was scored.", prefix)
                continue
            _log.info("%s", summary(scores))
            if seen >= run.read().last_step:
                return scores


def _what_is_scored(config: Config) -> tuple:
    return config.data, config.eval.split, config.eval.isize, bool(config.train.ema_decay)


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
            raise Failure(f"Gave up after a day's wait for {what}. Is the trainer still running?")
        time.sleep(_POLL_SECONDS)
