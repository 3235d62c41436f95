"""Checks how a run is laid out on a TPU: its steps, batches, files, paths and input pipeline."""

from __future__ import annotations

import math

from hparams import Config
from hparams.errors import UserError
from input_pipeline.source import UNEVEN, count
from tpu_utils import access
from tpu_utils.runtime import Device
from tputrain.api.requests import Preflight
from tputrain.checks.findings import Findings
from tputrain.checks.forecast import InputCost
from tputrain.data import throughput
from tputrain.serving.export import Destination
from training import stages
from training.plan import Plan

# A TPU stores arrays in tiles of 8 x 128, and pads a batch to fill them.
_TILE_ROWS = 8
_TILE_COLUMNS = 128

_MEASURED_BATCH_SIZE = 32
_MEASURED_SECONDS = 1.0
_DEFAULT_RATE_PER_CORE = 1000  # Images per second, without --target_rate.


def describe_plan(findings: Findings, plan: Plan) -> None:
    """Reports the model, the number of steps, and the image size of each stage."""
    config = plan.config
    earlier_stages = stages.stages(config, plan.num_images)[:-1]
    sizes = [
        f"{stage.config.train_shape.size} px to step {stage.end:,}" for stage in earlier_stages
    ]
    sizes.append(f"{config.train_shape.size} px")
    distillation = ""
    if plan.distillation:
        distillation = f" The teacher labels {plan.num_images:,} images"
        if plan.unlabelled:
            distillation += f", of which {plan.unlabelled.num_used:,} are unlabelled"
        distillation += "."
    sample = ""
    if plan.full_size:
        sample = (
            f" The data is taken as a sample of {plan.full_size.train:,} training and "
            f"{plan.full_size.eval:,} evaluation images, of {config.model.num_classes:,} classes."
        )
    findings.total_steps = plan.last_step
    findings.add_pass(
        "plan",
        f"{config.model.model_name} with the {plan.recipe} recipe: {plan.last_step:,} steps, "
        f"{config.steps_per_epoch(plan.num_images):,.4g} per epoch, at {', '.join(sizes)}."
        f"{distillation}{sample}",
    )


def check_batch_padding(findings: Findings, plan: Plan, device: Device) -> None:
    """Warns if the TPU would pad each core's batch, which wastes its time."""
    train = plan.config.train
    per_core = train.batch_size // device.replicas
    micro_batch = per_core // train.grad_accum_steps
    detail = f"{train.batch_size:,} images per step, {per_core:,} per core"
    if micro_batch < per_core:
        detail += f" in {train.grad_accum_steps} micro-batches of {micro_batch}"
    multiple = _TILE_COLUMNS if micro_batch > _TILE_COLUMNS else _TILE_ROWS
    padded = math.ceil(micro_batch / multiple) * multiple
    if padded == micro_batch:
        findings.add_pass("batch", f"{detail}: a multiple of {multiple}, which avoids padding.")
        return
    findings.add_warning(
        "batch",
        f"{detail}. The TPU pads that to {padded}, a multiple of {multiple}, which wastes "
        f"{1 - micro_batch / padded:.0%} of its work.",
        f"train.batch_size={train.batch_size // micro_batch * padded} avoids the padding.",
        code="padded_batch",
    )


def check_files(findings: Findings, plan: Plan, device: Device) -> None:
    """Checks that the training files divide evenly among the hosts."""
    if plan.full_size:
        fix = "Run preflight again when all of the data is converted."
        findings.add_skip("files", "The data is only a sample.", fix)
        return
    split = plan.training_source.train
    assert split is not None
    host_shards = [split.host_shards(host, device.hosts) for host in range(device.hosts)]
    file_counts = [len(shards) for shards in host_shards]
    image_counts = [count(shards) for shards in host_shards]
    if min(image_counts) == 0:
        detail = f"{split.num_examples} training images are too few for {device.hosts} hosts."
        findings.add_failure("files", detail, "Use a smaller TPU.", code="fewer_images_than_hosts")
        return

    detail = (
        f"Each host reads {_format_range(file_counts)} training file(s), with "
        f"{_format_range(image_counts)} images."
    )
    fix = f"Convert the data with --num_shards set to a multiple of {device.hosts}."
    if len(split.shards) < device.hosts:
        detail += " With fewer files than hosts, each host reads every file and keeps its share."
        findings.add_warning("files", detail, fix, code="fewer_shards_than_hosts")
    elif max(image_counts) > UNEVEN * min(image_counts):
        detail += " Hosts with fewer images repeat them more often."
        findings.add_warning("files", detail, fix, code="uneven_shards")
    else:
        findings.add_pass("files", detail)


def _format_range(counts: list[int]) -> str:
    if min(counts) == max(counts):
        return f"{counts[0]:,}"
    return f"{min(counts):,} to {max(counts):,}"


def check_paths(
    findings: Findings,
    request: Preflight,
    device: Device,
    inputs: dict[str, str | None],
    config: Config | None,
) -> None:
    """Checks that the outputs can be written, and that the TPU's hosts can reach all the folders.

    `inputs` has the folders that the run reads, by their flags. `config` is the run's, if it
    could be planned: the export's format must be able to hold its model.
    """
    if device.hosts == 1:
        sentences = ["A TPU with one host can use its own disk and gs://."]
    else:
        sentences = ["Every host can reach every path."]

    if request.model_dir:
        try:
            device.check_reachable(model_dir=str(request.model_dir))
            access.check(str(request.model_dir), write=True)
            sentences.append("This user can write to --model_dir.")
        except UserError as error:
            findings.add_exception("paths", error)
    if request.export_dir:
        try:
            # The constructor checks the folder, just as it will when the run exports.
            destination = Destination(str(request.export_dir), request.export_format, device.engine)
            if config:
                destination.check_model(config)
            sentences.append("This user can write to --export_dir.")
        except UserError as error:
            findings.add_exception("paths", error)
    for flag, folder in inputs.items():
        try:
            device.check_reachable(**{flag: folder})
        except UserError as error:
            findings.add_exception("paths", error)

    if not findings.has_failed("paths"):
        findings.add_pass("paths", " ".join(sentences))


def measure_input(
    findings: Findings, plan: Plan, device: Device, target_rate: int | None
) -> InputCost:
    """Times the input pipeline briefly, at the last stage, where the images are largest."""
    batch_size = min(_MEASURED_BATCH_SIZE, plan.config.train.batch_size // device.replicas)
    epochs = throughput.measure_training_input(
        plan.config,
        plan.training_source,
        batch_size,
        _MEASURED_SECONDS,
        device.hosts,
        full_size=plan.num_images if plan.full_size else None,
    )
    cost = InputCost(epochs.first.cpu_ms_per_image, epochs.later.cpu_ms_per_image)
    rate = target_rate or _DEFAULT_RATE_PER_CORE * device.replicas
    cores_per_host = math.ceil(rate / device.hosts * cost.later_epoch_ms / 1000)
    detail = (
        f"An image takes {cost.later_epoch_ms:.2g} ms of CPU here, so {rate:,} images/s "
        f"(--target_rate) needs about {cores_per_host} such core(s) on each host."
    )
    if epochs.cached_share:
        detail += (
            f" That is with {epochs.cached_share:.0%} of the images cached; in the first epoch an "
            f"image takes {cost.first_epoch_ms:.3g} ms."
        )
    findings.add_pass("input", detail)
    return cost
