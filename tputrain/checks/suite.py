"""All of preflight's checks, the cheap ones first."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import tensorflow as tf

from hparams import Config, resolve
from hparams.errors import OtherClasses, UserError
from hparams.resolve import Choices
from input_pipeline import sources
from tpu_utils import checkpoints
from tpu_utils.runtime import Device
from tputrain.api.requests import Preflight
from tputrain.checks import compiling, forecast, graphs, layout, renting
from tputrain.checks.checks import Check, failure, guarded
from tputrain.checks.compiler import environment
from tputrain.checks.lowering import Steps
from tputrain.checks.setting import Setting
from tputrain.data.inspection import inspect
from training import planning
from training.run.folder import Run

_log = logging.getLogger(__name__)
_MEND_MODEL = "Mend the model."
_MEND_JAX = "Mend the model, or upgrade JAX to what tputrain's `jax` extra asks for."
_MOST_PROBLEMS = 8


def run(request: Preflight, choices: Choices, setting: Setting) -> list[Check]:
    with tf.device("CPU"):
        return list(_checks(request, choices, setting))


def _checks(request: Preflight, choices: Choices, setting: Setting) -> Iterator[Check]:
    topology, device = setting.topology, Device.like(setting.topology, setting.engine)
    folder = Run(request.model_dir) if request.model_dir else None
    config = resolve.data_config(choices)
    _log.info("Checking the data.")
    try:
        plan = planning.make(choices, device, folder, download=False)
    except UserError as error:
        if isinstance(error, OtherClasses) and "data.class_names" not in choices.user:
            error = error.of_run()
        yield from _paths(request, setting, _data_folder(config))
        # The plan stops at the data's first fault, and the inspection lists them all. A run that
        # has begun may have named its data only in its own config.
        names_data = config.data.data_dir or config.data.ds_name != "auto"
        data = list(_data(config)) if names_data or not folder else []
        yield from data
        if not _any_failed(data):
            yield failure("plan", error)
        return
    yield from _paths(request, setting, plan.source.folder)
    basics = [*_data(plan.config), layout.steps(plan)]
    basics += [layout.batch(plan, device), layout.files(plan, device)]
    yield from basics
    if _any_failed(basics):
        return
    (supply,) = guarded("input", layout.host_cores(plan, device, request.target_rate))
    yield supply

    _log.info("Running one step on the CPU.")
    stepped = list(guarded("CPU step", graphs.cpu_step(plan, device, folder), _MEND_MODEL))
    yield from stepped
    if _any_failed(stepped):
        return
    _log.info("Tracing the steps for the TPU.")
    steps = Steps(plan, device)
    (lowered,) = guarded("lowering", compiling.lowering(steps), _MEND_MODEL)
    yield lowered
    if _any_failed([lowered]):
        return
    yield from guarded("TPU graph", graphs.estimator_graphs(plan, device), _MEND_MODEL)
    if device.engine == "jax":
        yield from guarded("JAX program", compiling.jax_programs(steps), _MEND_JAX)
    works = {name: step.work() for name, step in steps.named.items()}
    if environment.find():
        compiled = compiling.compiled(steps, topology, request.find_batch_size)
        yield from guarded("compiler", compiled, _MEND_MODEL)
    else:
        yield from compiling.estimated(works, topology)
    if not _any_failed([supply]):
        start = (
            checkpoints.step_of(folder.checkpoint("last")) if folder and folder.has_trained() else 0
        )
        costs = (supply.figures[f"{when}cpu_ms_per_image"] for when in ("first_epoch_", ""))
        load = forecast.workload(plan, start, works, *costs, engine=device.engine)
        yield from renting.check(plan, load, topology, request.chip_price, setting.max_hours)


def _data_folder(config: Config) -> str | None:
    """Synthetic data and TFDS sets have a folder even where the user names none."""
    if config.data.data_dir:
        return config.data.data_dir
    try:
        return sources.open_source(config, download=False).folder
    except UserError:  # The check of the data reports it.
        return None


def _paths(request: Preflight, setting: Setting, data_folder: str | None) -> Iterator[Check]:
    device = Device.like(setting.topology, setting.engine)
    return layout.paths(request, device, None if setting.stages_data else data_folder)


def _data(config: Config) -> Iterator[Check]:
    report = inspect(config, sample=True)
    if report.ok:
        shards = sum(split.shards for split in report.details.values())
        decoded = sum(split.images_decoded for split in report.details.values())
        yield Check(
            "data",
            "passed",
            f"{len(report.classes):,} classes in {shards:,} file(s). A sample's labels are in "
            f"range, and {decoded:,} images decode. `tputrain inspect` reads all of them.",
        )
    for problem in report.problems[:_MOST_PROBLEMS]:
        is_error = problem.severity == "error"
        yield Check("data", "failed" if is_error else "warning", problem.message, problem.fix)
    if more := report.problems[_MOST_PROBLEMS:]:
        yield Check("data", "warning", f"{len(more):,} more problems.", "Run `tputrain inspect`.")


def _any_failed(checks: list[Check]) -> bool:
    return any(check.status == "failed" for check in checks)
