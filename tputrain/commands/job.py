"""`tputrain job`: submits, watches and stops training on a Cloud TPU VM."""

import logging
import shlex

from hparams import validate
from hparams.errors import Interrupted, UserError, unknown
from tpu_utils import buckets, devices, storage, wheels
from tputrain.api.requests import Job, Preflight
from tputrain.api.results import Checks, JobLog, JobPlan, JobStatus, Scores
from tputrain.checks.table import format_table
from tputrain.commands import preflight
from tputrain.commands.common import settings
from tputrain.commands.common.flag_checks import required
from tputrain.commands.common.job_flags import plan_job
from tputrain.jobs import ledger, payload, permission, run_progress, runtimes, spec, staging
from tputrain.jobs.payload import SHUTDOWN_SCRIPT, STARTUP_SCRIPT
from tputrain.jobs.spec import JobSpec
from tputrain.jobs.supervisor import Status, Supervisor, provider_for
from training import config_checks
from training.run.folder import Run

_log = logging.getLogger(__name__)

_ACTIONS = ("submit", "status", "logs", "stop")


def run(request: Job) -> JobStatus | JobLog | JobPlan:
    action = request.action
    if not action:
        raise UserError(
            f"Give one action: tputrain job {'|'.join(_ACTIONS)} --name=NAME ...",
            code="bad_command_line",
        )
    if action not in _ACTIONS:
        raise unknown("action", action, _ACTIONS)
    spec.check_name(required(request, "name"))
    if action == "submit":
        return _submit(request)

    _refuse_submit_flags(request)
    supervisor = Supervisor(ledger.load_job(request.name, str(request.model_dir)))
    if action == "logs":
        return JobLog(name=request.name, log=supervisor.ledger.logs_of_all_hosts())
    if action == "stop":
        status = supervisor.stop()
    elif request.watch:
        status = _watch(supervisor)
    else:
        status = supervisor.step(rent=False)
    return _job_status(supervisor, status)


def _refuse_submit_flags(request: Job) -> None:
    """For `status`, `logs` and `stop`, which take only the flags that find the job."""
    allowed = ["action", "name", "model_dir", "verbose"]
    if request.action == "status":
        allowed.append("watch")
    for flag in request.given():
        if flag not in allowed:
            raise UserError(
                f"`job {request.action}` does not take --{flag}. Leave it out.", code="unused_flag"
            )


def _submit(request: Job) -> JobStatus | JobPlan:
    job, uploads = plan_job(request)
    if request.dry_run:
        return _dry_run(job, uploads)

    checks = None
    running_job = _find_running_job(job)
    # This reveals a wrong zone or a missing permission before the slow checks start.
    provider_for(job).check_ready()
    delete_permission = permission.to_delete_tpu(job)
    if running_job:
        _log.info("The job %s is already running, with the files it was submitted with.", job.name)
        job = running_job
    else:
        permission.refuse_if_denied(job, delete_permission)
        checks = _check_before_renting(request, job)
        _stage(job, uploads)

    supervisor = Supervisor(job)
    if request.watch is not False:  # For `submit`, the default of None means to watch.
        status = _watch(supervisor)
    elif delete_permission.is_granted:
        status = supervisor.step(rent=True)
    else:
        _log.info(
            "Google cannot say whether the VM may delete its TPU, so this command stays until the "
            "VM has proved it. To avoid that next time, run `gcloud services enable "
            "policytroubleshooter.googleapis.com`, and get roles/iam.securityReviewer."
        )
        status = _watch(supervisor, until_vm_may_delete=True)
    return _job_status(supervisor, status, checks)


def _find_running_job(job: JobSpec) -> JobSpec | None:
    """Returns the same job if it was submitted earlier and is still running.

    Refuses the name if another job is using it.
    """
    earlier = ledger.find_job(job.name, job.model_dir)
    if earlier is None:
        return None
    status = Supervisor(earlier).step(rent=False)
    if status.is_over:
        return None
    if status.exit_code is None and earlier.has_same_command(job):
        return earlier
    raise UserError(
        f"The job {job.name} is {status.state}, and its name is still in use. Choose another "
        f"--name, or first run `tputrain job stop --name={job.name} --model_dir={job.model_dir}`.",
        code="job_name_in_use",
    )


def _check_before_renting(request: Job, job: JobSpec) -> Checks | None:
    """Raises an error for a job that would fail. Returns preflight's result, if it was run."""
    buckets.open_folder(job.model_dir).check_access()
    if runtimes.runs_tensorflow_servers(job.runtime_version):
        config = config_checks.training_config(settings.choices(request), Run(job.model_dir))
        validate.check_precision(config, supports_full_float32=False)
    folders = [request.data_dir, request.unlabelled_dir]
    has_local_folder = any(folder and not storage.is_remote(str(folder)) for folder in folders)
    if request.preflight or has_local_folder:
        _refuse_image_folder(request)
    if request.preflight:
        return _run_preflight(request, job)
    _log.info("With --nopreflight, the data and the model are not checked, and nothing is priced.")
    return None


def _run_preflight(request: Job, job: JobSpec) -> Checks:
    data_is_in_bucket = any(argument.startswith("--data_dir=gs://") for argument in job.arguments)
    preflight_request = request.copy_as(
        Preflight, tpu_type=job.tpu_type, runtime_version=job.runtime_version
    )
    result = preflight.check(preflight_request, data_is_in_bucket, max_hours=request.max_hours)
    table = format_table(result.checks)
    if not result.ok:
        raise UserError(
            f"Preflight failed, so nothing was uploaded or rented.\n\n{table}\n"
            "Fix what failed, or pass --nopreflight to submit the job as it is.",
            code="preflight_failed",
        )
    _log.info("%s", table)
    return result


def _refuse_image_folder(request: Job) -> None:
    """A job takes only converted data, so that no TPU time is paid for converting images."""
    devices.stay_off_tpu()
    from tputrain.commands.common import image_folders, unlabelled_folders

    choices = settings.choices(request)
    image_folders.refuse(choices, "`job` takes")
    unlabelled_folders.refuse(choices)


def _stage(job: JobSpec, uploads: list[staging.Upload]) -> None:
    """Uploads the inputs, tputrain itself, and last of all the job's record."""
    for upload in uploads:
        _log.info("Staging %s as %s.", upload.source, upload.url)
        staging.send(upload)
    buckets.open_folder(job.folder).write(wheels.WHEEL, wheels.wheel())
    ledger.save_job(job)


def _watch(supervisor: Supervisor, until_vm_may_delete: bool = False) -> Status:
    try:
        return supervisor.watch(until_vm_may_delete=until_vm_may_delete)
    except KeyboardInterrupt:
        name = supervisor.job.name
        raise Interrupted(
            f"The job {name} keeps running. But until you run `tputrain job status --name={name} "
            "--watch`, a preempted TPU is not replaced, and one that fails before training starts "
            "may not be deleted. To end the job, run "
            f"`tputrain job stop --name={name}`.",
            code="interrupted",
        ) from None


def _job_status(supervisor: Supervisor, status: Status, checks: Checks | None = None) -> JobStatus:
    job = supervisor.job
    scores = run_progress.stored_scores(job.model_dir)
    return JobStatus(
        name=job.name,
        model_dir=job.model_dir,
        tpu_type=job.tpu_type,
        zone=job.zone,
        project=job.project,
        state=status.state,
        reason=status.reason,
        restarts=status.restarts,
        tpus=status.tpus,
        step=run_progress.last_checkpoint_step(job.model_dir),
        eval=Scores.from_json(scores) if scores else None,
        exit_code=status.exit_code,
        checks=checks.checks if checks else None,
        estimate=checks.estimate if checks else None,
    )


def _dry_run(job: JobSpec, uploads: list[staging.Upload]) -> JobPlan:
    provider = provider_for(job)
    scripts = payload.scripts(job, attempt=0)
    return JobPlan(
        name=job.name,
        folder=job.folder,
        uploads=[{"source": upload.source, "url": upload.url} for upload in uploads],
        commands={
            "start": provider.start_commands(attempt=0)[0],
            "train": ["tputrain", *job.train_command()],
            "delete": None if job.borrowed_tpu else provider.delete_command(job.tpu_name(0)),
        },
        startup_script=scripts[STARTUP_SCRIPT],
        shutdown_script=scripts[SHUTDOWN_SCRIPT],
    )


def exit_code(request: Job, result: JobStatus | JobLog | JobPlan) -> int:
    """`submit` and `status --watch` exit with the job's exit code. Other actions exit with 0."""
    follows_job = request.action == "submit" or request.watch
    if follows_job and isinstance(result, JobStatus) and result.exit_code is not None:
        return result.exit_code
    return 0


def describe(result: JobStatus | JobLog | JobPlan) -> str:
    if isinstance(result, JobLog):
        return result.log.rstrip() or "The job has no output yet."
    if isinstance(result, JobPlan):
        return _describe_plan(result)
    return _describe_status(result)


def _describe_status(job: JobStatus) -> str:
    lines = [f"Job {job.name}: {job.state}. {job.reason or ''}".rstrip()]
    if job.state in ("pending", "preempted"):
        lines.append(f"To request a TPU, run `tputrain job status --name={job.name} --watch`.")
    lines.append(f"TPU: {', '.join(job.tpus) or 'none'} ({job.tpu_type} in {job.zone})")
    lines.append(f"Restarts: {job.restarts}")
    if job.step is not None:
        lines.append(f"Checkpoint: step {job.step} in {job.model_dir}")
    if job.eval:
        lines.append(f"Top-1 accuracy: {job.eval.acc_top1:.2%} at step {job.eval.step}")
    skipped = [check.name for check in job.checks or [] if check.status == "skipped"]
    if skipped:
        lines.append(f"Checks that preflight skipped: {', '.join(skipped)}")
    return "\n".join(lines)


def _describe_plan(plan: JobPlan) -> str:
    """Formats a dry run as a shell script."""
    commands = {name: shlex.join(words) for name, words in plan.commands.items() if words}
    rents_tpu = "delete" in commands
    lines = [
        f"# Stage {shlex.quote(upload['source'])} as {shlex.quote(upload['url'])}"
        for upload in plan.uploads
    ]
    lines.append(f"# Stage tputrain itself in {plan.folder}")
    if rents_tpu:
        lines.append(commands["start"])
    else:  # The user's own TPU gets the script through SSH.
        lines.append(f"{commands['start']} < {STARTUP_SCRIPT}")
    lines.append(f"# On the VM, {STARTUP_SCRIPT} installs tputrain and runs:")
    lines.append(commands["train"])
    if rents_tpu:
        lines.append(f"# On a preemption, {SHUTDOWN_SCRIPT} tells it to write a checkpoint.")
        lines.append("# When the job ends:")
        lines.append(commands["delete"])
    return "\n".join(lines)
