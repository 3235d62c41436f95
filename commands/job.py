"""Runs training on a Cloud TPU VM, through gcloud.

submit   Run preflight, stage the files, rent a TPU, train, and replace a preempted TPU.
         It takes `train`'s flags. The TPU trains, and deletes itself, without this machine.
status   Show where a job stands. With --watch, supervise it from this machine.
logs     Print its output so far.
stop     End it with a checkpoint, and delete its TPU."""

from __future__ import annotations

import logging
import secrets
import shlex
import time

from absl import flags as absl_flags
from absl.flags import FlagValues

from commands import Result, preflight, run_flags, train
from commands.run_flags import number, required, switch, text
from hparams import resolve
from hparams.errors import Interrupted, UserError, unknown
from tpu_utils import buckets, storage, topologies
from tpu_utils.jobs import gcloud, ledger, payload, runtimes, spec, staging
from tpu_utils.jobs.spec import Job
from tpu_utils.jobs.supervisor import Status, Supervisor

logger = logging.getLogger(__name__)

ARGUMENTS = "submit|status|logs|stop"
_FINDING_FLAGS = ("name", "model_dir", "json", "verbose")
_RENTING_FLAGS = ("spot", "queued", "service_account", "runtime_version")
_PLACING_FLAGS = ("engine", "use_tpu", "tpu", "tpu_zone", "gcp_project")  # The job sets these.
_PATH_KEYS = {"data.data_dir": "data_dir", "train.ft_init_ckpt": "init_from"}


def define(flags: FlagValues) -> None:
    text(flags, "name", "The job's name: lower-case letters, digits and hyphens.")
    text(flags, "tpu_type", "The TPU to rent, such as v4-8 or v5e-16.")
    switch(flags, "spot", "Rent a spot TPU: cheaper, and may be preempted.")
    switch(flags, "queued", "Wait in line for the TPU; --noqueued fails if none is free.", True)
    text(flags, "service_account", "The VM's account; by default Compute Engine's.")
    text(flags, "runtime_version", "The VM's image; by default the one that suits the TPU.")
    number(flags, "max_restarts", "How often to go on after a preemption.", 5, least=0)
    for name, default, doc in (
        ("max_hours", 24, "End the job this long after submitting it, waiting included."),
        ("poll_seconds", 30, "Time between looks at the job, here and on the VM."),
    ):
        absl_flags.DEFINE_float(name, default, doc, flag_values=flags)
    switch(flags, "watch", "Supervise until the job ends: on for submit, off for status.", None)
    switch(flags, "dry_run", "Print the commands; upload and rent nothing.")
    switch(flags, "preflight", "Run `preflight` first; --nopreflight does not.", True)
    train.define(flags)


def run(flags: FlagValues, arguments: list[str]) -> Result:
    actions = ARGUMENTS.split("|")
    if len(arguments) != 1:
        raise UserError(f"Give one action: tputrain job {ARGUMENTS} --name=NAME ...")
    if (action := arguments[0]) not in actions:
        raise unknown("action", action, actions)
    name = spec.checked_name(required(flags, "name"))
    if action == "submit":
        return _submit(flags, name)
    allowed = (*_FINDING_FLAGS, "watch") if action == "status" else _FINDING_FLAGS
    if extra := [flag for flag in flags if flags[flag].present and flag not in allowed]:
        raise UserError(f"`job {action}` does not take --{extra[0]}. Leave it out.")
    supervisor = Supervisor(ledger.load(name, flags.model_dir))
    if action == "logs":
        log = supervisor.ledger.log(supervisor.ledger.read().attempt)
        return Result({"name": name, "log": log}, log.rstrip() or "The job has no output yet.")
    if action == "stop":
        return _result(supervisor, supervisor.stop())
    return _watch(supervisor) if flags.watch else _result(supervisor, supervisor.step(rent=False))


def _submit(flags: FlagValues, name: str) -> Result:
    job, uploads = _plan(flags, name)
    if flags.dry_run:
        return _dry_run(job, uploads)
    if running := _running_job(job):
        logger.info("The job %s is under way already, with the files it was submitted with.", name)
        job = running
    else:
        gcloud.tpus(job)  # A wrong zone or a missing permission shows before the slow parts.
        buckets.open_folder(job.model_dir).probe()
        if flags.preflight:
            _preflight(flags, job)
        _stage(job, uploads)
    supervisor = Supervisor(job)
    if flags.watch is False:
        status = supervisor.step(rent=True)
        return _result(supervisor, status, status.exit_code or 0)
    return _watch(supervisor)


def _plan(flags: FlagValues, name: str) -> tuple[Job, list[staging.Upload]]:
    _check(flags)
    values, uploads = staging.plan(_train_values(flags), spec.home(name, flags.model_dir))
    _check_overrides(flags)
    project, zone = _place(flags)
    if flags.tpu:
        tpu_type, runtime = gcloud.describe(flags.tpu, project, zone)
        topology = topologies.parse(tpu_type)
        if flags.tpu_type and topologies.parse(flags.tpu_type) != topology:
            raise UserError(f"The TPU {flags.tpu} is a {tpu_type}. Leave out --tpu_type.")
    else:
        topology = topologies.parse(required(flags, "tpu_type"))
        runtime = flags.runtime_version or runtimes.default(topology)
    values["engine"] = runtimes.engine(topology, runtime, flags.engine)
    job = Job(
        name=name,
        id=secrets.token_hex(4),
        model_dir=storage.absolute(flags.model_dir),
        arguments=[f"--{flag}={value}" for flag, value in values.items()],
        project=project,
        zone=zone,
        tpu_type=topology.api_name,
        runtime_version=runtime,
        borrowed_tpu=flags.tpu,
        spot=flags.spot,
        queued=flags.queued and not flags.tpu,
        service_account=flags.service_account,
        max_restarts=flags.max_restarts,
        deadline=time.time() + flags.max_hours * 3600,
        poll_seconds=flags.poll_seconds,
    )
    return job, uploads


def _check(flags: FlagValues) -> None:
    required(flags, "model_dir")
    for flag in ("model_dir", "export_dir"):
        if path := flags[flag].value:
            spec.bucket_of(path, flag)
    if flags.use_tpu is False:
        raise UserError("A job runs on a TPU. To train without one, use `tputrain train`.")
    for flag, most in (("max_hours", 24 * 365), ("poll_seconds", 300)):
        if not 0 < getattr(flags, flag) <= most:
            raise UserError(f"--{flag} must be above 0 and at most {most}.")
    if flags.tpu and (renting := [flag for flag in _RENTING_FLAGS if flags[flag].present]):
        raise UserError(
            f"--{renting[0]} is for a TPU that the job rents, and --tpu names one of yours. "
            "Leave out one of them."
        )


def _check_overrides(flags: FlagValues) -> None:
    """Reads the recipe and overrides, so that a slip in them is found here and not on the TPU."""
    request = run_flags.request(flags)
    resolve.data_config(request)
    user = request.user
    paths = dict(_PATH_KEYS)
    if ".py" in user.get("model.model_name", ""):
        paths["model.model_name"] = "model_name"
    for key, flag in paths.items():
        path = user.get(key) or "gs://"
        if not path.startswith("gs://") and path != storage.absolute(flags[flag].value or "-"):
            raise UserError(f"The TPU cannot read {key}={path}. Give it as --{flag} to stage it.")


def _train_values(flags: FlagValues) -> dict[str, str]:
    own = FlagValues()
    train.define(own)
    names = [name for name in sorted([*own, "verbose"]) if name not in _PLACING_FLAGS]
    return {name: str(flags[name].value) for name in names if flags[name].present}


def _place(flags: FlagValues) -> tuple[str, str]:
    project, zone = flags.gcp_project, flags.tpu_zone
    if not (project and zone):
        usual_project, usual_zone = gcloud.configured()
        project, zone = project or usual_project, zone or usual_zone
    if not project:
        raise UserError("Give --gcp_project, or run `gcloud config set project PROJECT`.")
    if not zone:
        raise UserError("Give --tpu_zone, or run `gcloud config set compute/zone ZONE`.")
    return project, zone


def _running_job(job: Job) -> Job | None:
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
        f"--name, or first run `tputrain job stop --name={job.name} --model_dir={job.model_dir}`."
    )


def _preflight(flags: FlagValues, job: Job) -> None:
    stages_data = any(argument.startswith("--data_dir=gs://") for argument in job.arguments)
    result = preflight.check(flags, job.tpu_type, job.runtime_version, stages_data=stages_data)
    if result.exit_code:
        raise UserError(
            f"Preflight failed, so nothing was uploaded or rented.\n\n{result.text}\n"
            "Mend what failed, or pass --nopreflight to submit the job as it is."
        )
    logger.info("%s", result.text)


def _stage(job: Job, uploads: list[staging.Upload]) -> None:
    for upload in uploads:
        logger.info("Staging %s as %s.", *upload)
        staging.send(upload)
    buckets.open_folder(job.folder).write(payload.WHEEL, payload.wheel())
    ledger.save(job)


def _watch(supervisor: Supervisor) -> Result:
    try:
        status = supervisor.watch()
    except KeyboardInterrupt:
        name = supervisor.job.name
        raise Interrupted(
            f"The job {name} goes on, but a preempted TPU is not replaced until you run `tputrain "
            f"job status --name={name} --watch`. `tputrain job stop --name={name}` ends it."
        ) from None
    return _result(supervisor, status, status.exit_code or 0)


def _result(supervisor: Supervisor, status: Status, exit_code: int = 0) -> Result:
    job, training = supervisor.job, supervisor.ledger.training()
    data = {
        **{key: getattr(job, key) for key in ("name", "model_dir", "tpu_type", "zone", "project")},
        **{"state": status.state, "reason": status.reason, "restarts": status.attempt},
        **{"tpus": status.tpus, **training},
    }
    lines = [f"Job {job.name}: {status.state}. {status.reason or ''}".rstrip()]
    if status.state in ("pending", "preempted"):
        lines.append(f"`tputrain job status --name={job.name} --watch` asks for a TPU.")
    lines.append(f"TPU: {', '.join(status.tpus) or 'none'} ({job.tpu_type} in {job.zone})")
    lines.append(f"Restarts: {status.attempt}")
    if training["step"] is not None:
        lines.append(f"Checkpoint: step {training['step']} in {job.model_dir}")
    if scores := training["eval"]:
        lines.append(f"Top-1 accuracy: {scores['acc_top1']:.2%} at step {scores['step']}")
    return Result(data, "\n".join(lines), exit_code)


def _dry_run(job: Job, uploads: list[staging.Upload]) -> Result:
    start, trainer = gcloud.start_command(job, 0), ["tputrain", *job.train_command(0)]
    delete = None if job.borrowed_tpu else gcloud.delete_command(job, job.tpu_name(0))
    lines = [f"# Stage {shlex.quote(source)} as {shlex.quote(url)}" for source, url in uploads]
    lines += [f"# Stage tputrain itself in {job.folder}"]
    lines += [shlex.join(start) + (f" < {gcloud.SCRIPT}" if job.borrowed_tpu else "")]
    lines += [f"# On the VM, {gcloud.SCRIPT} installs it and runs:", shlex.join(trainer)]
    lines += ["# When the job ends:", shlex.join(delete)] if delete else []
    data = {
        "name": job.name,
        "uploads": [upload._asdict() for upload in uploads],
        "commands": {"start": start, "train": trainer, "delete": delete},
        "startup_script": payload.startup_script(job, 0),
    }
    return Result(data, "\n".join(lines))
