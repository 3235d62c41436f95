"""Evaluates one checkpoint, or each new checkpoint of a run that is still training."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable

import tensorflow as tf

from hparams import Config, validate
from hparams.errors import Failure
from hparams.overrides import Overrides
from input_pipeline.datasets import eval_steps
from input_pipeline.source import Source, Split
from tpu_utils import checkpoints, progress, storage
from tpu_utils.runtime import Device
from training import batch_of_one, device_settings, engines, summaries
from training.engines.base import AfterEvalLoop, Engine
from training.evaluation import diagnosis, metrics
from training.evaluation.leakage import Leakage
from training.evaluation.metrics import Scores
from training.evaluation.summary import summary
from training.run import archive, inference
from training.run.folder import Run

_log = logging.getLogger(__name__)
_POLL_SECONDS = 2
_TIMEOUT_SECONDS = 24 * 3600


class Evaluator:
    """Scores a run's checkpoints on `source.eval`.

    Every worker must make the same calls. Only the chief runs the diagnosis and writes files.
    """

    def __init__(
        self,
        run: Run,
        config: Config,
        source: Source,
        device: Device,
        engine: Engine,
        between_loops: Callable[[], None] = lambda: None,
    ) -> None:
        self.config = config
        self.source = source
        self.leakage = Leakage(run, source)
        self._run = run
        self._device = device
        self._engine = engine
        self._between_loops = between_loops

    @functools.cached_property
    def basis(self) -> str:
        """A hash of the evaluation setup. Scores are comparable only if theirs is the same."""
        return archive.basis(self.config, self.source)

    @property
    def chooses_model(self) -> bool:
        """Whether these scores select the best checkpoint. Only a validation split's may."""
        assert self.source.eval is not None
        return self.config.eval.choose_best and archive.chooses_model(self.source.eval.name)

    def probe_flag(self, step: int) -> Scores:
        """Returns {"probe": True} if the checkpoint of `step` is a probe, and else {}."""
        if self.config.is_probe(step):
            return {"probe": True}
        return {}

    def score(self, prefix: str) -> Scores:
        """Evaluates a checkpoint, and looks for the cause if its accuracy is at chance."""
        scores = self._evaluate(prefix)
        if self._device.is_chief:
            diagnosis.warn(self._run, self.config, self.source, prefix, scores)
        return scores

    def score_and_archive(self, prefix: str) -> Scores:
        """Like `score`. On a validation split, it also archives the checkpoint if it is best."""
        if not self.chooses_model:
            return self.score(prefix)
        scores_by_prefix = {}
        for archived in self._run.archive.to_score_again(self.basis):
            _log.info(
                "Scoring %s again: the evaluation data or settings have changed, so the stored "
                "score may not be comparable.",
                archived,
            )
            scores_by_prefix[archived] = self._evaluate(archived)
        scores_by_prefix[prefix] = self.score(prefix)
        if self._device.is_chief:
            for candidate, scores in scores_by_prefix.items():
                metric = archive.best_metric(self.config, scores)
                record = {**scores, "images_id": self.leakage.images_id}
                self._run.archive.update_best(candidate, record, self.basis, metric)
        return scores_by_prefix[prefix]

    def _evaluate(self, prefix: str) -> Scores:
        step = checkpoints.step_of(prefix)
        split, knows_seen = self.leakage.marked_split(step)
        totals = evaluate_split(
            self._engine,
            self._device,
            self.config,
            split,
            prefix,
            description="Evaluating",
            after_loop=lambda steps: self._between_loops(),
        )
        return {
            "step": step,
            "split": split.name,
            **metrics.evaluation_settings(self.config),
            **metrics.scores(totals, self.source.class_names, knows_seen),
            **self.probe_flag(step),
        }


def evaluate_split(
    engine: Engine,
    device: Device,
    config: Config,
    split: Split,
    prefix: str,
    description: str,
    after_loop: Callable[[int], None],
) -> metrics.Totals:
    """Runs a checkpoint on every example of `split`. Returns the totals."""
    parts = []

    def collect(steps: int, totals: metrics.Totals) -> None:
        parts.append(totals)
        after_loop(steps)

    run_split(engine, device, config, split, prefix, description, collect)
    return metrics.merged(parts)


def run_split(
    engine: Engine,
    device: Device,
    config: Config,
    split: Split,
    prefix: str,
    description: str,
    after_loop: AfterEvalLoop,
) -> None:
    """Runs `Engine.evaluate` with a progress bar, and checks that it missed no example."""
    total_steps = eval_steps(config, split, device.hosts)
    num_examples = 0
    with progress.bar(description, total_steps, "step", leave=False, delay=5) as bar:

        def advance(steps: int, totals: metrics.Totals) -> None:
            nonlocal num_examples
            num_examples += round(float(totals.get("examples", 0)))
            bar.update(steps)
            after_loop(steps, totals)

        engine.evaluate(config, split, prefix, advance)
    if num_examples != split.num_examples:
        raise Failure(
            f"{num_examples} of the {split.num_examples} examples of {split.name} "
            "were scored, so no score is reported. `tputrain inspect` checks the data.",
            code="incomplete_evaluation",
        )


def for_run(run: Run, user: Overrides, device: Device) -> Evaluator:
    """Builds an evaluator from a run's stored config and the user's overrides."""
    config = device_settings.on_device(inference.for_inference(run, run.read(), user), device)
    validate.check_precision(config, device.supports_full_float32)
    batch_of_one.warn(device, config.eval.batch_size, "Raise eval.batch_size in --hparam_str")
    device.check_reachable(model_dir=run.folder, data_dir=config.data.data_dir)
    source = inference.open_for_scoring(config)
    device.check_reachable(data_dir=source.folder)
    return Evaluator(run, config, source, device, engines.for_device(device, source))


def watch(run: Run, user: Overrides, device: Device, name: str | None, keep_best: bool) -> Scores:
    """Evaluates the newest checkpoint whenever there is one. Returns the last step's scores.

    TensorBoard events go to the folder eval_NAME. `keep_best` also updates the run's archive.
    """
    probe_choices = _probe_choices(run)
    evaluator = for_run(run, user, device)
    if keep_best and not _has_settings_of_run(evaluator, run):
        _log.info("These settings are not the run's own, so the archive is left alone.")
        keep_best = False

    step = 0
    while True:
        step = _wait_for_checkpoint_after(run, step)
        prefix = run.checkpoint("last")
        if _probe_choices(run) != probe_choices:
            probe_choices = _probe_choices(run)
            evaluator = for_run(run, user, device)
        try:
            scores = evaluator.score_and_archive(prefix) if keep_best else evaluator.score(prefix)
        except (tf.errors.NotFoundError, ValueError):
            if storage.exists(prefix + ".index"):
                raise
            _log.info("The trainer removed %s before it was scored.", prefix)
            continue
        if device.is_chief:
            summaries.write_scores(storage.join(run.folder, f"eval_{name or 'watch'}"), scores)
        if step >= run.read().last_step:
            return scores  # They are not logged, since the command prints them as its result.
        _log.info("%s", summary(scores))


def _probe_choices(run: Run) -> tuple[bool | None, str]:
    """Returns the settings that a run's probe may change after the run has started."""
    config = run.read().config
    return config.data.whole_image, config.model.pooling


def _has_settings_of_run(evaluator: Evaluator, run: Run) -> bool:
    """Whether the evaluator uses the same data and settings as the run's own evaluations."""
    stored = run.read().config
    return (
        stored.data == evaluator.config.data
        and stored.eval.split == evaluator.config.eval.split
        and archive.basis(stored, evaluator.source) == evaluator.basis
    )


def wait_for_run(run: Run) -> None:
    _wait_until(run.exists, f"a run to begin in {run.folder}")


def _wait_for_checkpoint_after(run: Run, step: int) -> int:
    """Waits for a checkpoint later than `step`, and returns the newest one's step."""

    def newest_step() -> int:
        return max(checkpoints.steps(run.folder), default=0)

    _wait_until(lambda: newest_step() > step, f"a checkpoint after step {step} in {run.folder}")
    return newest_step()


def _wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    if not condition():
        _log.info("Waiting for %s.", what)
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(
                f"Gave up after waiting a day for {what}. Check that the trainer is still running.",
                code="watch_timed_out",
            )
        time.sleep(_POLL_SECONDS)
