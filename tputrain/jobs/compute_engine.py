"""Compute Engine: single hosts of v5p, v6e and TPU7x, which Google deletes at a set time."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping
from typing import Any

from hparams.errors import Failure, UserError
from tpu_utils.topologies import Topology
from tputrain.jobs import agent, gcloud
from tputrain.jobs.gcloud import Tpu

MAX_HOURS = 119 * 24  # A run-time limit may be 120 days.
_MACHINES = {"v5p": "ct5p-hightpu", "v6e": "ct6e-standard", "tpu7x": "tpu7x-standard"}
_IMAGE_PROJECT = "ubuntu-os-accelerator-images"
_ADVICE = {
    r"(?i)quota": "Ask for this TPU's quota under Compute Engine API on the console's Quotas page "
    "(the Cloud TPU API's does not count, and spot TPUs have their own), or try another zone.",
    r"SERVICE_DISABLED|has not been used in project": "Run `gcloud services enable "
    "compute.googleapis.com`.",
    r"(?i)permission|does not have access": "Check --gcp_project, and that you have the roles "
    "roles/compute.instanceAdmin.v1 and roles/iam.serviceAccountUser.",
    r"Invalid value|was not found": "Check --gcp_project, --tpu_zone, --tpu_type and "
    "--runtime_version against `gcloud compute machine-types list` and `gcloud compute images "
    f"list --project={_IMAGE_PROJECT}`.",
}
_NO_CAPACITY = r"RESOURCE_POOL_EXHAUSTED|does not have enough resources"
_PHASES = {"RUNNING": "ready", **dict.fromkeys(("TERMINATED", "STOPPED", "SUSPENDED"), "gone")}
# It is being deleted or stopped, and the next look tells which.
_IN_TRANSIT = ("PENDING_STOP", "STOPPING", "DEPROVISIONING")
_TAKINGS = [
    f"compute.instances.{x}" for x in ("preempted", "terminateOnHostMaintenance", "hostError")
]


def machine_type(topology: Topology) -> str:
    if topology.generation not in _MACHINES:
        raise UserError(
            f"Compute Engine has TPU {', '.join(_MACHINES)}, and not {topology.api_name}. Leave "
            "out --compute_engine.",
            code="not_on_compute_engine",
        )
    if topology.hosts > 1:
        remedy = "Use tpu7x-8" if topology.generation == "tpu7x" else "Leave out --compute_engine"
        raise UserError(
            f"{topology.api_name} has {topology.hosts} hosts, and a job rents only single hosts "
            f"from Compute Engine. {remedy}.",
            code="pod_on_compute_engine",
        )
    return f"{_MACHINES[topology.generation]}-{topology.chips}t"


class ComputeEngine(gcloud.Api):
    def tpus(self) -> dict[str, Tpu]:
        instances = self._list("instances", f"labels.tputrain-job={self.job.name}")
        return {
            name: Tpu(_PHASES.get(each["status"], "starting"), each["status"] not in _IN_TRANSIT)
            for name, each in instances.items()
            if self.job.created(name)
        }

    def was_taken(self, name: str) -> bool:
        """A preempted VM is deleted, so only the zone's operations remember it."""
        return any(
            each["operationType"] in _TAKINGS and each["targetLink"].endswith(f"/{name}")
            for each in self._list("operations", f"targetLink~/{name}$").values()
        )

    def start_commands(self, attempt: int) -> list[list[str]]:
        job = self.job
        image = [f"--image-family={job.runtime_version}", f"--image-project={_IMAGE_PROJECT}"]
        machine = machine_type(job.topology)
        flags = [
            f"--machine-type={machine}",
            *["--threads-per-core=1"] * (machine == "ct6e-standard-8t"),  # Google requires it.
            *([f"--image={job.runtime_version}"] if "/" in job.runtime_version else image),
            "--boot-disk-size=100GB",  # The image's own 10 GB would not hold the packages.
            "--instance-termination-action=DELETE",
            "--maintenance-policy=TERMINATE",
            "--no-restart-on-failure",  # A restart would set the limit's clock back.
            *self._vm_flags(),
            *gcloud.optional(subnet=job.subnetwork, no_address=job.internal_ips),
            *gcloud.optional(provisioning_model=job.spot and "SPOT"),
        ]
        if job.reservation:
            # Google documents no run-time limit for these, and bills a reservation used or not.
            flags += ["--reservation-affinity=specific", f"--reservation={job.reservation}"]
            flags += ["--provisioning-model=RESERVATION_BOUND"]
        else:  # The agent gets the time to end the job in good order first.
            seconds = math.ceil(max(0, job.deadline - time.time()) + 2 * agent.GRACE_SECONDS)
            flags += [f"--max-run-duration={seconds}s"]
        return [self._command("create", job.tpu_name(attempt), *flags)]

    def start(self, attempt: int, scripts: Mapping[str, str]) -> None:
        try:
            super().start(attempt, scripts)
        except (Failure, UserError) as error:
            if not re.search(_NO_CAPACITY, str(error)):
                raise
            message = f"{self.job.zone} has no {self.job.tpu_type} free."
            if self.job.queued:
                raise gcloud.NoCapacity(message) from None
            raise UserError(
                f"{message} Try another zone, or leave out --noqueued.", code="no_capacity"
            ) from None

    def _deletion(self, name: str) -> list[str]:
        return self._command("delete", name)

    def _advice(self) -> dict[str, str]:
        return _ADVICE

    def _command(self, *words: str) -> list[str]:
        return gcloud.compute(self.job.project, "instances", *words, f"--zone={self.job.zone}")

    def _list(self, group: str, wanted: str) -> dict[str, dict[str, Any]]:
        flags = (f"--zones={self.job.zone}", f"--filter={wanted}")
        return gcloud.listed(gcloud.compute(self.job.project, group, "list", *flags), _ADVICE)
