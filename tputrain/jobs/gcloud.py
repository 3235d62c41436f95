"""The gcloud commands of a job, and what their answers mean."""

from __future__ import annotations

import json
import logging
import re
import shlex
import subprocess
import tempfile
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from hparams.errors import Failure, UserError
from tputrain.jobs.spec import JobSpec

_log = logging.getLogger(__name__)

SCRIPT = "startup.sh"  # Commands run in a scratch folder that holds this file.
_TIMEOUT_SECONDS = 3600  # Creating a large pod takes many minutes.
# Refusals that trying again will not change.
_ADVICE = {
    r"(?i)quota": "Ask for TPU quota on the console's Quotas page (spot TPUs have their own), "
    "delete unused TPUs and queued resources, or try another zone or type.",
    r"SERVICE_DISABLED": "Run `gcloud services enable tpu.googleapis.com`.",
    r"gcloud auth login|UNAUTHENTICATED": "Run `gcloud auth login`.",
    r"PERMISSION_DENIED": "Check --gcp_project and --tpu_zone, and that you have the roles "
    "roles/tpu.admin and roles/iam.serviceAccountUser.",
    r"INVALID_ARGUMENT|NOT_FOUND": "Check --tpu_zone, --tpu_type and --runtime_version against "
    "`gcloud compute tpus tpu-vm accelerator-types list` and `... versions list`.",
    r"Invalid choice|unrecognized arguments": "Run `gcloud components update`.",
}
# The states of TPUs and of queued resources. Any other is on its way to one of these.
_PHASES = {
    "ACCEPTED": "queued",
    "WAITING_FOR_RESOURCES": "queued",
    "READY": "ready",
    "PREEMPTED": "preempted",
    "TERMINATED": "preempted",  # By maintenance.
    "UNKNOWN": "preempted",  # After a failed repair.
    "FAILED": "failed",
    **dict.fromkeys(("STOPPED", "DELETING", "SUSPENDING", "SUSPENDED"), "gone"),
}
_IN_TRANSIT = ("PROVISIONING", "SUSPENDING", "DELETING")  # The service refuses to delete these.


class Tpu(NamedTuple):
    phase: str  # queued, starting, ready, preempted, failed or gone.
    deletable: bool = True
    error: str = ""


def configured() -> tuple[str | None, str | None]:
    """The project and the zone of gcloud's own configuration."""
    config = json.loads(_run(["gcloud", "config", "list", "--format=json"]))
    return config.get("core", {}).get("project"), config.get("compute", {}).get("zone")


def describe(name: str, project: str, zone: str) -> tuple[str, str]:
    """The type and the runtime version of a TPU that is ready for work."""
    for node in _list("tpu-vm", project, zone):
        if _name(node) == name:
            if node["state"] != "READY":
                raise UserError(f"The TPU {name} is {node['state']}. Start it, or leave out --tpu.")
            return node["acceleratorType"], node["runtimeVersion"]
    raise UserError(f"There is no TPU {name} in {zone} of {project}. Leave out --tpu to rent one.")


def tpus(job: JobSpec) -> dict[str, Tpu]:
    """The job's TPUs that exist or are queued for, by name."""
    found = {}
    if job.queued:
        requests = _list("queued-resources", job.project, job.zone)
        states = {_name(r): r["state"] for r in requests if job.created(_name(r))}
        found = {name: _from_request(state) for name, state in states.items()}
        if not any(state["state"] == "ACTIVE" for state in states.values()):
            return found
    # A request stays ACTIVE for a while after its TPU is preempted, so the TPU has the last word.
    for node in _list("tpu-vm", job.project, job.zone):
        name = _name(node)
        if job.created(name) or name == job.borrowed_tpu:
            request = found.get(name, Tpu("starting"))
            if request.phase == "starting":
                found[name] = Tpu(_phase(node), request.deletable and _is_settled(node))
    return found


def start_command(job: JobSpec, attempt: int) -> list[str]:
    name = job.tpu_name(attempt)
    if job.borrowed_tpu:
        return _command(job, "tpu-vm", "ssh", name, "--worker=0", "--command=sudo bash -s")
    flags = [
        f"--accelerator-type={job.tpu_type}",
        f"--metadata-from-file=startup-script={SCRIPT}",
        f"--labels=tputrain-job={job.name}",
        "--scopes=https://www.googleapis.com/auth/cloud-platform",
        *([f"--service-account={job.service_account}"] if job.service_account else []),
        *(["--spot"] if job.spot else []),
    ]
    if not job.queued:
        return _command(job, "tpu-vm", "create", name, f"--version={job.runtime_version}", *flags)
    deadline = datetime.fromtimestamp(job.deadline, timezone.utc)
    flags = [
        f"--node-id={name}",
        f"--runtime-version={job.runtime_version}",
        f"--valid-until-time={deadline:%Y-%m-%dT%H:%M:%SZ}",
        *flags,
    ]
    return _command(job, "queued-resources", "create", name, *flags)


def delete_command(job: JobSpec, name: str) -> list[str]:
    if not job.created(name):
        raise ValueError(f"The job {job.name} did not create the TPU {name}.")
    if job.queued:
        return _command(job, "queued-resources", "delete", name, "--force")
    return _command(job, "tpu-vm", "delete", name)


def start(job: JobSpec, attempt: int, script: str) -> None:
    _run(start_command(job, attempt), script, harmless="ALREADY_EXISTS")


def delete(job: JobSpec, name: str) -> None:
    _run(delete_command(job, name), harmless="NOT_FOUND")


def _from_request(state: dict[str, Any]) -> Tpu:
    taken = state["state"].startswith("SUSPEND") and state.get("stateInitiator") == "SERVICE"
    error = state.get("failedData", {}).get("error", {}).get("message", "")
    return Tpu("preempted" if taken else _phase(state), _is_settled(state), error)


def _phase(resource: dict[str, Any]) -> str:
    return _PHASES.get(resource.get("state", ""), "starting")


def _is_settled(resource: dict[str, Any]) -> bool:
    return resource.get("state") not in _IN_TRANSIT


def _name(resource: dict[str, Any]) -> str:
    return resource["name"].rpartition("/")[2]


def _list(group: str, project: str, zone: str) -> list[dict[str, Any]]:
    return json.loads(_run(_in_zone(project, zone, group, "list", "--format=json")))


def _command(job: JobSpec, *words: str) -> list[str]:
    return _in_zone(job.project, job.zone, *words)


def _in_zone(project: str, zone: str, *words: str) -> list[str]:
    return [
        "gcloud",
        "compute",
        "tpus",
        *words,
        f"--zone={zone}",
        f"--project={project}",
        "--quiet",
    ]


def _run(command: list[str], script: str = "", harmless: str | None = None) -> str:
    """Raises `UserError` for a refusal, and `Failure` for what may pass if tried again."""
    _log.debug("%s", shlex.join(command))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, SCRIPT).write_text(script, encoding="utf-8")
        try:
            done = subprocess.run(
                command,
                input=script,
                cwd=folder,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except FileNotFoundError:
            raise UserError(
                "`job` needs gcloud on the PATH. Install the Google Cloud CLI "
                "(https://cloud.google.com/sdk/docs/install), then run `gcloud auth login`."
            ) from None
        except subprocess.TimeoutExpired:
            raise Failure(f"`{shlex.join(command)}` did not answer.") from None
    if done.returncode == 0 or (harmless and harmless in done.stderr):
        return done.stdout
    message = " ".join(done.stderr.split("ERROR: ", 1)[-1].split())
    for pattern, advice in _ADVICE.items():
        if re.search(pattern, message) and "per minute" not in message:  # A rate limit passes.
            raise UserError(f"{message}\n{advice}")
    raise Failure(message)
