"""Checks of how a run is laid out on a TPU: its batches, steps, files and paths."""

from __future__ import annotations

import math
from collections.abc import Iterator

from hparams.errors import UserError
from input_pipeline.source import UNEVEN, count
from tpu_utils import access
from tpu_utils.runtime import Device
from tputrain.api.requests import Preflight
from tputrain.checks.checks import Check, failure
from tputrain.data import throughput
from tputrain.serving.export import Destination
from training import stages
from training.plan import Plan

_ROWS, _LANES = 8, 128  # A TPU keeps arrays in tiles of this shape.
_MEASURED_BATCH, _MEASURED_SECONDS = 32, 1.0
_RATE_OF_A_CORE = 1000  # Images/s, where the user names no rate.


def batch(plan: Plan, device: Device) -> Check:
    train = plan.config.train
    per_core = train.batch_size // device.replicas
    micro = per_core // train.grad_accum_steps
    detail = f"{train.batch_size:,} images a step, {per_core:,} a core"
    if micro < per_core:
        detail += f" in {train.grad_accum_steps} passes of {micro}"
    tile = _LANES if micro > _LANES else _ROWS
    padded = math.ceil(micro / tile) * tile
    if padded == micro:
        return Check("batch", "passed", f"{detail}: a multiple of {tile}, which avoids padding.")
    return Check(
        "batch",
        "warning",
        f"{detail}, which tiles of {tile} pad to {padded} ({1 - micro / padded:.0%} idle).",
        f"train.batch_size={train.batch_size // micro * padded} fills them.",
    )


def steps(plan: Plan) -> Check:
    config = plan.config
    detail = (
        f"{config.model.model_name} by the {plan.recipe} recipe: {plan.last_step:,} steps, "
        f"{config.steps_per_epoch(plan.num_images):,.4g} to an epoch, at "
    )
    each = stages.stages(config, plan.num_images)
    sizes = [f"{stage.config.train_size} px to step {stage.end:,}" for stage in each[:-1]]
    return Check("plan", "passed", detail + ", ".join([*sizes, f"{config.train_size} px."]))


def files(plan: Plan, device: Device) -> Check:
    split = plan.source.train
    assert split is not None
    shares = [split.host_shards(host, device.hosts) for host in range(device.hosts)]
    shards, records = sorted(map(len, shares)), sorted(map(count, shares))
    detail = f"Each host reads {_span(shards)} training file(s), with {_span(records)} images."
    fix = f"Convert the data with --num_shards a multiple of {device.hosts}."
    if not records[0]:
        detail = f"{split.num_examples} training images cannot feed {device.hosts} hosts."
        return Check("files", "failed", detail, "Use a smaller TPU.")
    if len(split.shards) < device.hosts:
        detail += " With fewer files than hosts, each reads every file to keep its share."
        return Check("files", "warning", detail, fix)
    if records[-1] > UNEVEN * records[0]:
        detail += " The hosts with fewer repeat theirs more often."
        return Check("files", "warning", detail, fix)
    return Check("files", "passed", detail)


def _span(ordered: list[int]) -> str:
    return " to ".join(f"{number:,}" for number in sorted({ordered[0], ordered[-1]}))


def paths(request: Preflight, device: Device, data_folder: str | None) -> Iterator[Check]:
    written = {"model_dir": str(request.model_dir), "export_dir": str(request.export_dir)}
    faults = []
    for flag, path in {**written, "data_dir": data_folder}.items():
        try:
            if path and flag == "export_dir":
                Destination(path, request.export_format, device.engine)
            elif path:
                device.check_reachable(**{flag: path})
            if path and flag == "model_dir":
                access.probe(path, write=True)
        except UserError as error:
            faults.append(failure("paths", error))
    found = [f"This user can write to --{flag}." for flag, path in written.items() if path]
    if device.hosts == 1:
        found.insert(0, "A TPU with one host opens its own disk and gs://.")
    else:
        found.insert(0, "No path is out of the hosts' reach.")
    yield from faults or [Check("paths", "passed", " ".join(found))]


def host_cores(plan: Plan, device: Device, rate: int | None) -> Iterator[Check]:
    """Runs the input pipeline for a moment, at the last stage, where an image costs the most."""
    size = min(_MEASURED_BATCH, plan.config.train.batch_size // device.replicas)
    epochs = throughput.of_training(plan.config, plan.source, size, _MEASURED_SECONDS, device.hosts)
    first, cost = epochs.first.cpu_ms_per_image, epochs.later.cpu_ms_per_image
    rate = rate or _RATE_OF_A_CORE * device.replicas
    cached = (
        f" That is with {epochs.cached_share:.0%} of the images cached; in the first epoch an "
        f"image costs {first:.3g} ms."
    )
    yield Check(
        "input",
        "passed",
        f"An image costs {cost:.2g} ms of CPU here, so {rate:,} images/s (--target_rate) needs "
        f"about {math.ceil(rate / device.hosts * cost / 1000)} such core(s) on each host."
        + cached
        * bool(epochs.cached_share),
        figures={"cpu_ms_per_image": cost, "first_epoch_cpu_ms_per_image": first},
    )
