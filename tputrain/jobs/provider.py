"""The interface to a service that rents TPUs. cloud_tpu.py and compute_engine.py implement it."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import NamedTuple

from tputrain.jobs import gcloud
from tputrain.jobs.payload import SHUTDOWN_SCRIPT, STARTUP_SCRIPT
from tputrain.jobs.spec import JobSpec


class NoCapacity(Exception):
    """The zone has no free TPU of this type, and the service has no queue to wait in."""


class Tpu(NamedTuple):
    phase: str  # queued, starting, ready, preempted, failed or gone.
    deletable: bool = True  # False while the service would refuse to delete it.
    error: str = ""  # Why the request for it failed.


class Provider(abc.ABC):
    """Lists, creates and deletes the TPUs of one job."""

    def __init__(self, job: JobSpec) -> None:
        self.job = job

    @abc.abstractmethod
    def tpus(self) -> dict[str, Tpu]:
        """Returns the job's TPUs that exist or are queued, by name."""

    @abc.abstractmethod
    def was_preempted(self, name: str) -> bool:
        """For a TPU that is gone: whether Google took it, rather than a person deleting it."""

    @abc.abstractmethod
    def start_commands(self, attempt: int) -> list[list[str]]:
        """Returns the gcloud commands that start an attempt."""

    @abc.abstractmethod
    def _delete_command(self, name: str) -> list[str]:
        """Returns the gcloud command that deletes a TPU, without checking who owns it."""

    @abc.abstractmethod
    def _permanent_errors(self) -> list[gcloud.PermanentError]:
        """Returns this service's errors that retrying will not fix. The first match is used."""

    def start(self, attempt: int, scripts: Mapping[str, str]) -> None:
        """Starts an attempt. `scripts` has the text of the VM's scripts, by file name."""
        for command in self.start_commands(attempt):
            gcloud.run(
                command,
                self._permanent_errors(),
                files=scripts,
                stdin=scripts[STARTUP_SCRIPT],  # For SSH, on the user's own TPU.
                ignored_errors=r"ALREADY_EXISTS|already exists",
            )

    def delete_command(self, name: str) -> list[str]:
        if not self.job.owns(name):
            raise ValueError(f"The job {self.job.name} did not create the TPU {name}.")
        return self._delete_command(name)

    def delete(self, name: str) -> None:
        command = self.delete_command(name)
        gcloud.run(command, self._permanent_errors(), ignored_errors=r"NOT_FOUND|was not found")

    def _common_create_flags(self) -> list[str]:
        """The flags for creating a VM that are the same in both services."""
        job = self.job
        scripts = f"startup-script={STARTUP_SCRIPT},shutdown-script={SHUTDOWN_SCRIPT}"
        return [
            f"--metadata-from-file={scripts}",
            f"--labels=tputrain-job={job.name}",
            "--scopes=https://www.googleapis.com/auth/cloud-platform",
            *gcloud.optional_flags(service_account=job.service_account, network=job.network),
        ]
