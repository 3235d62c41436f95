"""What pausing for evaluations costs a run that streams its photos."""

from __future__ import annotations

import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable

from benchmarks import growth, turns
from benchmarks.report import Conditions, Measurement, Summary

_PHOTOS, _EXTRA_EVALUATIONS, _STEPS_BETWEEN = 2000, 10, 16
_EVALUATIONS = 1 + _EXTRA_EVALUATIONS
# The model is tiny, so that the run is short and its pauses weigh the more.
_SETTINGS = {
    "model.model_name": "toy",
    "data.preprocessing": "default",
    "data.augname": "randaug",
    "data.cache": False,
    "eval.isize": 224,
    "train.isize": 224,
    "train.batch_size": 64,
    "train.epochs": 100,
}
_CPU = "cpu_seconds"


def evaluations(setting: Conditions) -> Summary:
    """A streaming run of 176 steps that is evaluated 11 times, against one evaluated at its end."""
    folder = growth.class_folders(setting.photos, _PHOTOS, setting)
    growth.run("convert", f"--input={folder}", f"--data_dir={folder}-records", "--split=99/1")
    side = [sys.executable, "-m", "benchmarks.pauses"]
    where = [f"{folder}-records", str(setting.scratch)]
    commands = {
        "1 evaluation": [*side, "training", *where, "1"],
        f"{_EVALUATIONS} evaluations": [*side, "training", *where, str(_EVALUATIONS)],
        f"Scoring {_EXTRA_EVALUATIONS} times": [*side, "scoring", *where],
    }
    results = turns.compete(commands, min(3, setting.rounds))
    added = statistics.median(
        100 * ((often[_CPU] - scored[_CPU]) / once[_CPU] - 1)
        for once, often, scored in zip(*results.values(), strict=True)
    )
    what = f"Per cent that {_EXTRA_EVALUATIONS} evaluations add, beyond the scoring"
    return Summary(results, [Measurement(what, added, most=5)])


def training(data_dir: str, scratch: str, evaluations: str) -> turns.Turn:
    steps = _EVALUATIONS * _STEPS_BETWEEN
    lengths = itertools.chain([1], itertools.repeat(steps))  # The warm-up need not be long.
    every = steps // int(evaluations)
    return lambda: _timed(lambda: _trained(data_dir, scratch, next(lengths), every))


def scoring(data_dir: str, scratch: str) -> turns.Turn:
    """The passes over the evaluation images alone, with no training input at work behind them."""
    from training import engines

    plan, device, run = _trained(data_dir, scratch, 1, 0)
    engine, prefix = engines.for_device(device, plan.source), run.checkpoint("last")

    def passes() -> None:
        for _ in range(_EXTRA_EVALUATIONS):
            engine.evaluate(plan.config, plan.source.eval, prefix, lambda steps: None)

    return lambda: _timed(passes)


def _trained(data_dir: str, scratch: str, steps: int, every: int) -> tuple:
    from hparams.resolve import Choices
    from tpu_utils import devices, runtime
    from training import planning, trainer
    from training.run.folder import Run

    device = runtime.connect(devices.stay_off_tpu("auto"))
    own = {"data.data_dir": data_dir, "train.max_steps": steps, "eval.every_steps": every}
    run = Run(tempfile.mkdtemp(dir=scratch))
    plan = planning.make(Choices(user=_SETTINGS | own), device, run)
    trainer.train(plan, device, run, probe_command="")
    return plan, device, run


def _timed(work: Callable[[], object]) -> turns.Figures:
    started, cpu_started = time.perf_counter(), time.process_time()
    work()
    return {"seconds": time.perf_counter() - started, _CPU: time.process_time() - cpu_started}


if __name__ == "__main__":
    turns.serve(training, scoring)
