"""Runs preflight's checks in order, the cheap ones first."""

from __future__ import annotations

import logging

import tensorflow as tf

from hparams import Config, resolve
from hparams.config import PROBE_STEP
from hparams.errors import OtherClasses, UserError
from hparams.resolve import Choices
from input_pipeline import sources
from tpu_utils import checkpoints
from tpu_utils.runtime import Device
from tputrain.api.requests import Preflight
from tputrain.checks import estimate, forecast, layout, memory, probe_cost, programs
from tputrain.checks.compiler import environment
from tputrain.checks.cpu_step import check_cpu_step
from tputrain.checks.findings import Findings
from tputrain.checks.lowering import Steps
from tputrain.checks.target import Target
from tputrain.data import overlap
from tputrain.data.inspection import inspect
from training import planning
from training.plan import Plan, Work
from training.run.folder import Run

_log = logging.getLogger(__name__)
_FIX_MODEL = "Fix the model."
_FIX_MODEL_OR_JAX = "Fix the model, or upgrade JAX to the version of tputrain's `jax` extra."
_MAX_DATA_PROBLEMS = 8


def run_checks(
    findings: Findings, request: Preflight, choices: Choices, target: Target, data_is_sample: bool
) -> None:
    """Adds each check's outcome to `findings`. Stops at a failure that later checks depend on.

    With `data_is_sample`, the TPU will not read these very shards, so they may be anywhere.
    """
    with tf.device("CPU"):
        _Suite(findings, request, target, data_is_sample).run(choices)


class _Suite:
    def __init__(
        self, findings: Findings, request: Preflight, target: Target, data_is_sample: bool
    ) -> None:
        self._findings = findings
        self._data_is_sample = data_is_sample
        self._request = request
        self._target = target
        self._device = Device.like(target.topology, target.engine)
        self._run = Run(request.model_dir) if request.model_dir else None

    def run(self, choices: Choices) -> None:
        findings = self._findings
        _log.info("Checking the data.")
        plan = self._make_plan(choices)
        if plan is None:
            return
        self._check_paths(plan.source.folder, plan.config)
        _check_data(findings, plan.config)
        layout.describe_plan(findings, plan)
        layout.check_batch_padding(findings, plan, self._device)
        layout.check_files(findings, plan, self._device)
        if findings.has_failed("data") or findings.has_failed("files"):
            return

        input_cost = None
        with findings.catching("input"):
            target_rate = self._request.target_rate
            input_cost = layout.measure_input(findings, plan, self._device, target_rate)

        _log.info("Running one step on the CPU.")
        with findings.catching("CPU step", _FIX_MODEL):
            check_cpu_step(findings, plan, self._device, self._run)
        if findings.has_failed("CPU step"):
            return

        _log.info("Tracing the steps for the TPU.")
        steps = Steps(plan, self._device)
        with findings.catching("lowering", _FIX_MODEL):
            programs.check_lowering(findings, steps)
        if findings.has_failed("lowering"):
            return
        self._check_engine(plan, steps)
        self._check_memory(steps)
        if input_cost is not None:
            with findings.catching("estimate"):
                self._estimate(plan, steps, input_cost)

    def _make_plan(self, choices: Choices) -> Plan | None:
        """Plans the run. If that fails, reports why and returns None."""
        config = resolve.data_config(choices)
        num_images = self._request.num_images
        try:
            if num_images:
                return planning.make_from_sample(choices, self._device, num_images, overlap.find)
            return planning.make(
                choices, self._device, self._run, download=False, find_overlap=overlap.find
            )
        except UserError as error:
            if isinstance(error, OtherClasses) and "data.class_names" not in choices.user:
                error = error.of_run()
            self._check_paths(_data_folder(config))
            # Planning stops at the data's first problem, while the data check lists them all.
            # But a resumed run may have its data only in its stored config, not in this one.
            names_data = config.data.data_dir or config.data.ds_name != "auto"
            if names_data or self._run is None:
                _check_data(self._findings, config)
            if not self._findings.has_failed("data"):
                self._findings.add_exception("plan", error)
            return None

    def _check_paths(self, data_folder: str | None, config: Config | None = None) -> None:
        inputs = {
            "data_dir": None if self._data_is_sample else data_folder,
            "unlabelled_dir": str(self._request.unlabelled_dir or ""),
            "teacher": str(self._request.teacher or ""),
        }
        if self._target.data_is_in_bucket:
            inputs = {}  # The TPU will read the job's copies instead.
        layout.check_paths(self._findings, self._request, self._device, inputs, config)

    def _check_engine(self, plan: Plan, steps: Steps) -> None:
        findings = self._findings
        if self._device.engine == "estimator":
            with findings.catching("TPU graph", _FIX_MODEL):
                programs.check_estimator_graphs(findings, plan, self._device)
        elif self._device.engine == "jax":
            with findings.catching("JAX program", _FIX_MODEL_OR_JAX):
                programs.check_jax_programs(findings, steps)

    def _check_memory(self, steps: Steps) -> None:
        findings = self._findings
        topology = self._target.topology
        if environment.find():
            with findings.catching("compiler", _FIX_MODEL):
                memory.check_with_compiler(findings, steps, topology, self._request.find_batch_size)
        else:
            memory.check_by_estimate(findings, steps.costs, topology)

    def _estimate(self, plan: Plan, steps: Steps, input_cost: forecast.InputCost) -> None:
        start_step = 0
        if self._run and self._run.has_trained() and plan.work is not Work.REPLACE_PROBE:
            start_step = checkpoints.step_of(self._run.checkpoint("last"))
        target = self._target
        probe = None
        if plan.config.train.probe and start_step < PROBE_STEP:
            probe = probe_cost.estimate(plan, self._device, steps.feature_width)
        work = forecast.remaining_work(
            plan, start_step, steps.costs, input_cost, target.engine, probe
        )
        estimate.check_time_and_cost(
            self._findings, plan, work, target.topology, self._request.chip_price, target.max_hours
        )


def _data_folder(config: Config) -> str | None:
    """The folder with the data. Synthetic data and TFDS sets have one even without --data_dir."""
    if config.data.data_dir:
        return config.data.data_dir
    try:
        return sources.open_source(config, download=False).folder
    except UserError:  # The data check reports it.
        return None


def _check_data(findings: Findings, config: Config) -> None:
    """Inspects a sample of the labelled data."""
    if config.data.is_unlabelled:
        return
    report = inspect(config, sample=True)
    if report.ok:
        shards = sum(split.shards for split in report.details.values())
        decoded = sum(split.images_decoded for split in report.details.values())
        findings.add_pass(
            "data",
            f"{len(report.classes):,} classes in {shards:,} file(s). In a sample, the labels are "
            f"in range and {decoded:,} images decode. `tputrain inspect` reads all of the data.",
        )
    for problem in report.problems[:_MAX_DATA_PROBLEMS]:
        if problem.severity == "error":
            findings.add_failure("data", problem.message, problem.fix, code=problem.kind)
        else:
            findings.add_warning("data", problem.message, problem.fix, code=problem.kind)
    num_unlisted = len(report.problems) - _MAX_DATA_PROBLEMS
    if num_unlisted > 0:
        detail = f"{num_unlisted:,} more problems."
        findings.add_warning("data", detail, "Run `tputrain inspect`.", code="more_data_problems")
