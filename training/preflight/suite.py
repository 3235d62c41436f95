"""All of preflight's checks, the cheap ones first."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import tensorflow as tf

from hparams import Config, resolve
from hparams.errors import UserError
from hparams.resolve import Request
from input_pipeline import sources
from input_pipeline.audit import audit
from tpu_utils.runtime import Device
from tpu_utils.topologies import Topology
from training import plan as plans
from training.preflight import compiling, graphs, layout
from training.preflight.checks import Check, failure, guarded
from training.runs import Run

_log = logging.getLogger(__name__)
_MEND_MODEL = "Mend the model."
_MOST_PROBLEMS = 8


@dataclass(frozen=True)
class Setting:
    """Where a run is to happen."""

    topology: Topology
    runtime: str
    engine: str
    model_dir: str | None = None
    export_dir: str | None = None
    stages_data: bool = False  # A job copies the folder that --data_dir names to its bucket.
    check_export: Callable[[], object] | None = None  # What `train` asks of `export_dir`.

    @property
    def device(self) -> Device:
        """What `runtime.connect` would find. The hosts' addresses are never used."""
        topology, resolver = self.topology, None
        if topology.hosts > 1:
            hosts = tf.train.ClusterSpec({"worker": ["localhost:0"] * topology.hosts})
            resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(hosts)
        return Device(
            self.engine,
            "tpu",
            f"TPU {topology.api_name}",
            replicas=topology.replicas,
            hosts=topology.hosts,
            resolver=resolver,
            job_name=resolver and "worker",
        )


def run(
    request: Request, setting: Setting, *, search: bool = False, rate: int | None = None
) -> list[Check]:
    """`search` looks for the largest batch; `rate` is the images/s that the hosts must supply."""
    with tf.device("CPU"):
        checks = list(_checks(request, setting, search, rate))
    due = ["plan", "CPU step", *["TPU graph"] * (setting.engine == "estimator"), "compiler"]
    skipped = [name for name in due if all(check.name != name for check in checks)]
    return checks + [Check(name, "skipped", "A failure above comes first.") for name in skipped]


def _checks(request: Request, setting: Setting, search: bool, rate: int | None) -> Iterator[Check]:
    topology, device = setting.topology, setting.device
    yield Check(
        "TPU",
        "passed",
        f"{topology.api_name}: {topology.hosts} host(s) and {topology.replicas} core(s), on the "
        f"runtime {setting.runtime}, with the {setting.engine} engine.",
    )
    folder = Run(setting.model_dir) if setting.model_dir else None
    config = resolve.data_config(request)
    _log.info("Checking the data.")
    try:
        plan = plans.make(request, device, folder, download=False)
    except UserError as error:
        yield from _paths(setting, _data_folder(config))
        # The plan stops at the data's first fault, and the audit lists them all. A run that has
        # begun may have named its data only in its own config.
        names_data = config.data.data_dir or config.data.ds_name != "auto"
        data = list(_data(config)) if names_data or not folder else []
        yield from data
        if not _any_failed(data):
            yield failure("plan", error)
        return
    yield from _paths(setting, plan.source.folder)
    basics = [*_data(plan.config), layout.steps(plan)]
    basics += [layout.batch(plan, device), layout.files(plan, device)]
    yield from basics
    if _any_failed(basics):
        return
    yield from guarded("input", layout.host_cores(plan, device, rate))

    _log.info("Running one step on the CPU.")
    stepped = list(guarded("CPU step", graphs.cpu_step(plan, device, folder), _MEND_MODEL))
    yield from stepped
    if _any_failed(stepped):
        return
    _log.info("Tracing the steps for the TPU.")
    yield from guarded("TPU graph", graphs.estimator_graphs(plan, device), _MEND_MODEL)
    compiled = compiling.check(plan, device, topology.generation, search)
    yield from guarded("compiler", compiled, _MEND_MODEL)


def _data_folder(config: Config) -> str | None:
    """Synthetic data and TFDS sets have a folder even where the user names none."""
    if config.data.data_dir:
        return config.data.data_dir
    try:
        return sources.open_source(config, download=False).folder
    except UserError:  # The check of the data reports it.
        return None


def _paths(setting: Setting, data_folder: str | None) -> Iterator[Check]:
    opened = {"model_dir": setting.model_dir}
    if not setting.stages_data:
        opened["data_dir"] = data_folder
    written = {"model_dir": setting.model_dir, "export_dir": setting.export_dir}
    return layout.paths(setting.device, opened, written, setting.check_export)


def _data(config: Config) -> Iterator[Check]:
    report = audit(config, sample=True)
    if report.ok:
        shards = sum(split.shards for split in report.splits.values())
        decoded = sum(split.images_decoded for split in report.splits.values())
        yield Check(
            "data",
            "passed",
            f"{len(report.class_names):,} classes in {shards:,} file(s). A sample's labels are in "
            f"range, and {decoded:,} images decode. `tputrain inspect` reads all of them.",
        )
    for problem in report.problems[:_MOST_PROBLEMS]:
        is_error = problem.severity == "error"
        yield Check("data", "failed" if is_error else "warning", problem.message, problem.fix)
    if more := report.problems[_MOST_PROBLEMS:]:
        yield Check("data", "warning", f"{len(more):,} more problems.", "Run `tputrain inspect`.")


def _any_failed(checks: list[Check]) -> bool:
    return any(check.status == "failed" for check in checks)
