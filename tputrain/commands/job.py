"""`tputrain job`."""

import dataclasses
import logging
import re
import secrets
import shlex
import time

from hparams import architectures, resolve
from hparams.errors import Interrupted, UserError, unknown
from tpu_utils import buckets, storage, topologies
from tputrain.api import requests
from tputrain.api.requests import Job
from tputrain.api.results import Checks, JobLog, JobPlan, JobStatus
from tputrain.checks.checks import table
from tputrain.commands import preflight
from tputrain.commands.common import settings
from tputrain.commands.common.flag_checks import required
from tputrain.jobs import (
    cloud_tpu,
    compute_engine,
    gcloud,
    ledger,
    payload,
    pins,
    runtimes,
    spec,
    staging,
)
from tputrain.jobs.gcloud import SHUTDOWN, STARTUP
from tputrain.jobs.spec import JobSpec
from tputrain.jobs.supervisor import Status, Supervisor, api_of

_log = logging.getLogger(__name__)

_ACTIONS = ("submit", "status", "logs", "stop")
_FINDING_FLAGS = ("action", "name", "model_dir", "verbose")
_RENTING_FLAGS = (
    *("spot", "queued", "service_account", "runtime_version"),
    *("compute_engine", "network", "subnetwork", "reservation"),
)
_PLACING_FLAGS = ("engine", "use_tpu", "tpu", "tpu_zone", "gcp_project")  # The job sets these.
_PATH_KEYS = {"data.data_dir": "data_dir", "train.ft_init_ckpt": "init_from"}


def run(request: requests.Job) -> JobStatus | JobLog | JobPlan:
    if not (action := request.action):
        raise UserError(
            f"Give one action: tputrain job {'|'.join(_ACTIONS)} --name=NAME ...",
            code="bad_command_line",
        )
    if action not in _ACTIONS:
        raise unknown("action", action, _ACTIONS)
    name = spec.checked_name(required(request, "name"))
    if action == "submit":
        return _submit(request, name)
    allowed = (*_FINDING_FLAGS, "watch") if action == "status" else _FINDING_FLAGS
    if extra := [flag for flag in request.given() if flag not in allowed]:
        raise UserError(
            f"`job {action}` does not take --{extra[0]}. Leave it out.", code="unused_flag"
        )
    supervisor = Supervisor(ledger.load(name, str(request.model_dir)))
    if action == "logs":
        record = supervisor.ledger
        return JobLog(name=name, log=record.log(record.read().attempt) + record.other_hosts_logs())
    if action == "stop":
        return _result(supervisor, supervisor.stop())
    return _watch(supervisor) if request.watch else _result(supervisor, supervisor.step(rent=False))


def _submit(request: requests.Job, name: str) -> JobStatus | JobPlan:
    job, uploads = _plan(request, name)
    if request.dry_run:
        return _dry_run(job, uploads)
    found = None
    if running := _running_job(job):
        _log.info("The job %s is under way already, with the files it was submitted with.", name)
        job = running
    else:
        api_of(job).tpus()  # A wrong zone or a missing permission shows before the slow parts.
        buckets.open_folder(job.model_dir).probe()
        if request.preflight:
            found = _preflight(request, job)
        else:
            _log.info("With --nopreflight, nothing is checked and no time or cost is estimated.")
            if request.data_dir and not storage.is_remote(str(request.data_dir)):
                preflight.refuse_photos(request)  # Or the TPU would be paid for converting them.
        _stage(job, uploads)
    supervisor = Supervisor(job)
    if request.watch is False:
        status = _result(supervisor, supervisor.step(rent=True))
    else:
        status = _watch(supervisor)
    if found is None:
        return status
    return dataclasses.replace(status, checks=found.checks, estimate=found.estimate)


def _plan(request: requests.Job, name: str) -> tuple[JobSpec, list[staging.Upload]]:
    _check(request)
    given = request.copy_as(requests.Train).given()
    values = {name: str(given[name]) for name in sorted(given) if name not in _PLACING_FLAGS}
    values, uploads = staging.plan(values, spec.home(name, str(request.model_dir)))
    _check_overrides(request)
    project, zone = _place(request)
    if request.tpu:
        tpu_type, runtime = cloud_tpu.describe(request.tpu, project, zone)
        topology = topologies.parse(tpu_type)
        if request.tpu_type and topologies.parse(request.tpu_type) != topology:
            raise UserError(
                f"The TPU {request.tpu} is a {tpu_type}. Leave out --tpu_type.",
                code="conflicting_flags",
            )
        on_compute_engine = False
    else:
        topology = topologies.parse(required(request, "tpu_type"))
        on_compute_engine = request.compute_engine or topology.generation == "tpu7x"
        if on_compute_engine:
            _check_compute_engine(request, topology)
        usual = runtimes.default(topology, request.engine, on_compute_engine)
        runtime = request.runtime_version or usual
    values["engine"] = runtimes.engine(topology, runtime, request.engine)
    job = JobSpec(
        name=name,
        id=secrets.token_hex(4),
        model_dir=storage.absolute(request.model_dir),
        arguments=[f"--{flag}={value}" for flag, value in values.items()],
        project=project,
        zone=zone,
        tpu_type=topology.api_name,
        runtime_version=runtime,
        borrowed_tpu=request.tpu,
        spot=request.spot,
        queued=request.queued and not request.tpu,
        service_account=request.service_account,
        max_restarts=request.max_restarts,
        deadline=time.time() + request.max_hours * 3600,
        poll_seconds=request.poll_seconds,
        compute_engine=on_compute_engine,
        network=request.network,
        subnetwork=request.subnetwork,
        internal_ips=request.internal_ips,
        reservation=request.reservation,
        packages=pins.read(runtimes.stack(runtime, values["engine"])),
    )
    if job.reservation:
        _check_reservation(job, job.reservation)
    return job, uploads


def _check(request: requests.Job) -> None:
    required(request, "model_dir")
    for flag in ("model_dir", "export_dir"):
        if path := getattr(request, flag):
            spec.bucket_of(path, flag)
    if request.export_format == "onnx":
        raise UserError(
            "A job's VM has no ONNX converter. Leave out --export_format, and afterwards run "
            "`tputrain export --export_format=onnx` with the job's --model_dir.",
            code="unsupported_export_format",
        )
    if request.use_tpu is False:
        raise UserError(
            "A job runs on a TPU. To train without one, use `tputrain train`.",
            code="conflicting_flags",
        )
    for flag, most in (("max_hours", 24 * 365), ("poll_seconds", 300)):
        if not 0 < getattr(request, flag) <= most:
            raise UserError(f"--{flag} must be above 0 and at most {most}.", code="bad_flag_value")
    if request.tpu and (renting := [flag for flag in _RENTING_FLAGS if flag in request.given()]):
        raise UserError(
            f"--{renting[0]} is for a TPU that the job rents, and --tpu names one of yours. "
            "Leave out one of them.",
            code="conflicting_flags",
        )


def _check_compute_engine(request: requests.Job, topology: topologies.Topology) -> None:
    compute_engine.machine_type(topology)
    if request.max_hours > (most := compute_engine.MAX_HOURS):
        raise UserError(
            f"On Compute Engine, --max_hours must be at most {most}.", code="bad_flag_value"
        )
    if re.match(r"tpu-vm-|tpu-ubuntu|v2-alpha", request.runtime_version or ""):
        raise UserError(
            f"{request.runtime_version} is a runtime of the Cloud TPU API. On Compute Engine, "
            "--runtime_version is an image family, or an image's projects/... path.",
            code="bad_flag_value",
        )


def _check_reservation(job: JobSpec, reservation: str) -> None:
    if job.spot:
        raise UserError(
            "A spot TPU cannot use a reservation. Leave out --spot or --reservation.",
            code="conflicting_flags",
        )
    if job.compute_engine:
        return
    if job.reservation_owner and not job.queued:
        raise UserError(
            "Another project's reservation takes the queue. Leave out --noqueued.",
            code="conflicting_flags",
        )
    _log.info(
        "The Cloud TPU API may draw on any reservation of the project %s in %s, not only on %s.",
        *(job.reservation_owner or job.project, job.zone, reservation),
    )


def _check_overrides(request: requests.Job) -> None:
    """Reads the recipe and overrides, so that a slip in them is found here and not on the TPU."""
    resolve.data_config(choices := settings.choices(request))
    user = choices.user
    paths = dict(_PATH_KEYS)
    if architectures.model_file(user.get("model.model_name", "")):
        paths["model.model_name"] = "model_name"
    for key, flag in paths.items():
        path = user.get(key) or "gs://"
        if not path.startswith("gs://") and path != storage.absolute(getattr(request, flag) or "-"):
            raise UserError(
                f"The TPU cannot read {key}={path}. Give it as --{flag} to stage it.",
                code="unreachable_path",
            )


def _place(request: requests.Job) -> tuple[str, str]:
    project, zone = request.gcp_project, request.tpu_zone
    if not (project and zone):
        usual_project, usual_zone = gcloud.configured()
        project, zone = project or usual_project, zone or usual_zone
    if not project:
        raise UserError(
            "Give --gcp_project, or run `gcloud config set project PROJECT`.", code="missing_flag"
        )
    if not zone:
        raise UserError(
            "Give --tpu_zone, or run `gcloud config set compute/zone ZONE`.", code="missing_flag"
        )
    return project, zone


def _running_job(job: JobSpec) -> JobSpec | None:
    """The same job, if an earlier `submit` began it and it has not ended."""
    earlier = ledger.find(job.name, job.model_dir)
    if earlier is None:
        return None
    status = Supervisor(earlier).step(rent=False)
    if status.settled:
        return None
    if status.exit_code is None and earlier.is_like(job):
        return earlier
    raise UserError(
        f"The job {job.name} is {status.state}, and its name is still in use. Choose another "
        f"--name, or first run `tputrain job stop --name={job.name} --model_dir={job.model_dir}`.",
        code="job_name_in_use",
    )


def _preflight(request: requests.Job, job: JobSpec) -> Checks:
    stages_data = any(argument.startswith("--data_dir=gs://") for argument in job.arguments)
    where = {"tpu_type": job.tpu_type, "runtime_version": job.runtime_version}
    asked = request.copy_as(requests.Preflight, **where)
    found = preflight.check(asked, stages_data, max_hours=request.max_hours)
    if not found.ok:
        raise UserError(
            f"Preflight failed, so nothing was uploaded or rented.\n\n{table(found.checks)}\n"
            "Mend what failed, or pass --nopreflight to submit the job as it is.",
            code="preflight_failed",
        )
    _log.info("%s", table(found.checks))
    return found


def _stage(job: JobSpec, uploads: list[staging.Upload]) -> None:
    for upload in uploads:
        _log.info("Staging %s as %s.", *upload)
        staging.send(upload)
    buckets.open_folder(job.folder).write(payload.WHEEL, payload.wheel())
    ledger.save(job)


def _watch(supervisor: Supervisor) -> JobStatus:
    try:
        status = supervisor.watch()
    except KeyboardInterrupt:
        name = supervisor.job.name
        raise Interrupted(
            f"The job {name} goes on, but a preempted TPU is not replaced until you run `tputrain "
            f"job status --name={name} --watch`. `tputrain job stop --name={name}` ends it.",
            code="interrupted",
        ) from None
    return _result(supervisor, status)


def _result(supervisor: Supervisor, status: Status) -> JobStatus:
    values = {"restarts": status.attempt, **supervisor.ledger.training()}
    return JobStatus.from_json(vars(supervisor.job) | status._asdict() | values)


def _dry_run(job: JobSpec, uploads: list[staging.Upload]) -> JobPlan:
    api, scripts = api_of(job), payload.scripts(job, 0)
    return JobPlan(
        name=job.name,
        folder=job.folder,
        uploads=[upload._asdict() for upload in uploads],
        commands={
            "start": api.start_commands(0)[0],
            "train": ["tputrain", *job.train_command()],
            "delete": None if job.borrowed_tpu else api.delete_command(job.tpu_name(0)),
        },
        startup_script=scripts[gcloud.STARTUP],
        shutdown_script=scripts[gcloud.SHUTDOWN],
    )


def describe(found: JobStatus | JobLog | JobPlan) -> str:
    if isinstance(found, JobLog):
        return found.log.rstrip() or "The job has no output yet."
    return "\n".join(
        _describe_plan(found) if isinstance(found, JobPlan) else _describe_status(found)
    )


def exit_code(request: Job, found: JobStatus | JobLog | JobPlan) -> int:
    """Submitting and watching end as the job does. A mere look succeeds."""
    follows = request.action == "submit" or request.watch
    return (found.exit_code or 0) if follows and isinstance(found, JobStatus) else 0


def _describe_status(job: JobStatus) -> list[str]:
    lines = [f"Job {job.name}: {job.state}. {job.reason or ''}".rstrip()]
    if job.state in ("pending", "preempted"):
        lines.append(f"`tputrain job status --name={job.name} --watch` asks for a TPU.")
    lines.append(f"TPU: {', '.join(job.tpus) or 'none'} ({job.tpu_type} in {job.zone})")
    lines.append(f"Restarts: {job.restarts}")
    if job.step is not None:
        lines.append(f"Checkpoint: step {job.step} in {job.model_dir}")
    if job.eval:
        lines.append(f"Top-1 accuracy: {job.eval.acc_top1:.2%} at step {job.eval.step}")
    if skipped := [check.name for check in job.checks or () if check.status == "skipped"]:
        lines.append(f"Not checked beforehand: {', '.join(skipped)}")
    return lines


def _describe_plan(plan: JobPlan) -> list[str]:
    start, train, delete = (
        shlex.join(plan.commands[k] or ()) for k in ("start", "train", "delete")
    )
    lines = ["# Stage {} as {}".format(*map(shlex.quote, each.values())) for each in plan.uploads]
    lines += [f"# Stage tputrain itself in {plan.folder}"]
    lines += [start if delete else f"{start} < {STARTUP}"]  # A borrowed TPU is reached by SSH.
    lines += [f"# On the VM, {STARTUP} installs it and runs:", train]
    if delete:
        lines += [f"# On a preemption, {SHUTDOWN} asks it for a checkpoint."]
        lines += ["# When the job ends:", delete]
    return lines
