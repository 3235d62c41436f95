"""The Cloud TPU API: v2 to v6e, pods included, with a queue."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any

from hparams.errors import UserError
from tputrain.jobs import gcloud
from tputrain.jobs.gcloud import Tpu

_ADVICE = {
    r"SERVICE_DISABLED": "Run `gcloud services enable tpu.googleapis.com`.",
    r"PERMISSION_DENIED": "Check --gcp_project and --tpu_zone, and that you have the roles "
    "roles/tpu.admin and roles/iam.serviceAccountUser.",
    r"INVALID_ARGUMENT|NOT_FOUND": "Check --tpu_zone, --tpu_type and --runtime_version against "
    "`gcloud compute tpus tpu-vm accelerator-types list` and `... versions list`.",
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


class CloudTpu(gcloud.Api):
    def tpus(self) -> dict[str, Tpu]:
        job, found = self.job, {}
        if job.queued:
            requests = _list("queued-resources", job.project, job.zone)
            states = {name: each["state"] for name, each in requests.items() if job.created(name)}
            found = {name: self._from_request(state) for name, state in states.items()}
            if not any(state["state"] == "ACTIVE" for state in states.values()):
                return found
        # A request stays ACTIVE for a while after a preemption, so the TPU has the last word.
        for name, node in _list("tpu-vm", job.project, job.zone).items():
            if job.created(name) or name == job.borrowed_tpu:
                request = found.get(name, Tpu("starting"))
                if request.phase == "starting":
                    found[name] = Tpu(_phase(node), request.deletable and _is_settled(node))
        return found

    def was_taken(self, name: str) -> bool:
        return False  # What Google takes stays listed.

    def start_commands(self, attempt: int) -> list[list[str]]:
        job, name = self.job, self.job.tpu_name(attempt)
        if job.borrowed_tpu:  # One host at a time, since each reads the script as its input.
            flags = ["--command=sudo bash -s", *gcloud.optional(internal_ip=job.internal_ips)]
            hosts = range(job.trainers)
            return [self._command("tpu-vm", "ssh", name, f"--worker={n}", *flags) for n in hosts]
        # Only gcloud's alpha track names a reservation: this takes from all of a project's.
        flags = [
            f"--accelerator-type={job.tpu_type}",
            *self._vm_flags(),
            *gcloud.optional(spot=job.spot, reserved=bool(job.reservation)),
            *gcloud.optional(subnetwork=job.subnetwork, internal_ips=job.internal_ips),
        ]
        if not job.queued:
            flags = [f"--version={job.runtime_version}", *flags]
            return [self._command("tpu-vm", "create", name, *flags)]
        deadline = datetime.fromtimestamp(job.deadline, timezone.utc)
        flags = [
            f"--node-id={name}",
            f"--runtime-version={job.runtime_version}",
            f"--valid-until-time={deadline:%Y-%m-%dT%H:%M:%SZ}",
            *flags,
            *gcloud.optional(reservation_host_project=job.reservation_owner),
        ]
        return [self._command("queued-resources", "create", name, *flags)]

    def _deletion(self, name: str) -> list[str]:
        if self.job.queued:
            return self._command("queued-resources", "delete", name, "--force")
        return self._command("tpu-vm", "delete", name)

    def _advice(self) -> dict[str, str]:
        topology, spot = self.job.topology, self.job.spot
        quota = f"the Cloud TPU API's quota of {'preemptible ' * spot}{topology.generation} cores"
        if topology.generation == "v5e" and topology.hosts == 1:
            name = f"{'Preemptible ' * spot}TPU v5 lite pod cores for serving per project per zone"
            quota = f'"{name}", which a v5e of up to 8 chips draws on even for training,'
        remedy = (
            f"Ask for {quota} on the console's Quotas page, delete unused TPUs and queued "
            "resources, or try another zone or type."
        )
        return {r"(?i)quota": remedy, **_ADVICE}

    def _from_request(self, state: dict[str, Any]) -> Tpu:
        taken = state["state"].startswith("SUSPEND") and state.get("stateInitiator") == "SERVICE"
        error = state.get("failedData", {}).get("error", {}).get("message", "")
        phase = "preempted" if taken else _phase(state)
        return Tpu(phase, _is_settled(state), gcloud.advised(error, self._advice()))

    def _command(self, *words: str) -> list[str]:
        return _in_zone(self.job.project, self.job.zone, *words)


def describe(name: str, project: str, zone: str) -> tuple[str, str]:
    """The type and the runtime version of a TPU that is ready for work."""
    node = _list("tpu-vm", project, zone).get(name)
    if node is None:
        raise UserError(
            f"There is no TPU {name} in {zone} of {project}, in the Cloud TPU API. Leave out --tpu "
            "to rent one.",
            code="no_such_tpu",
        )
    if node["state"] != "READY":
        raise UserError(
            f"The TPU {name} is {node['state']}. Start it, or leave out --tpu.",
            code="tpu_not_ready",
        )
    return node["acceleratorType"], node["runtimeVersion"]


def _phase(resource: dict[str, Any]) -> str:
    return _PHASES.get(resource.get("state", ""), "starting")


def _is_settled(resource: dict[str, Any]) -> bool:
    return resource.get("state") not in _IN_TRANSIT


def _list(group: str, project: str, zone: str) -> dict[str, dict[str, Any]]:
    return gcloud.listed(_in_zone(project, zone, group, "list"), _ADVICE)


def _in_zone(project: str, zone: str, *words: str) -> list[str]:
    return gcloud.compute(project, "tpus", *words, f"--zone={zone}")
