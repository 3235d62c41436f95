"""Runs gcloud, and says what a job needs of an API that rents TPUs."""

from __future__ import annotations

import abc
import json
import logging
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hparams.errors import Failure, UserError
from tputrain.jobs.spec import JobSpec

_log = logging.getLogger(__name__)

STARTUP, SHUTDOWN = "startup.sh", "shutdown.sh"  # Commands run in a scratch folder that has these.
_TIMEOUT_SECONDS = 3600  # Creating a large pod takes many minutes.
# Else a listing that fails is a warning and an empty list, as if the job's VM were gone.
_PROPERTIES = {"CLOUDSDK_COMPUTE_ALLOW_PARTIAL_ERROR": "false"}
# Refusals that trying again will not change, each with its remedy. The first match counts.
_ADVICE = {
    r"gcloud auth login|UNAUTHENTICATED": "Run `gcloud auth login`.",
    r"Invalid choice|unrecognized arguments": "Run `gcloud components update`.",
    r"(?i)externalIpAccess": "The project forbids external addresses. Pass --internal_ips.",
    r"(?i)(network|subnet).*(not found|not exist|invalid)|(invalid|not found).*(network|subnet)": (
        "Give --network, and --subnetwork in the TPU's region. `gcloud compute networks subnets "
        "list` shows the project's; many have no `default`."
    ),
    r"(?i)reservation.*(not found|not exist|invalid)|(invalid|not found).*reservation": (
        "Check --reservation, and that it is for this zone and this type of TPU."
    ),
}


class NoCapacity(Exception):
    """The zone has no such TPU free, and the API keeps no queue."""


class Tpu(NamedTuple):
    phase: str  # queued, starting, ready, preempted, failed or gone.
    deletable: bool = True
    error: str = ""


class Api(abc.ABC):
    """One job's view of an API. The supervisor knows no more than this."""

    def __init__(self, job: JobSpec) -> None:
        self.job = job

    @abc.abstractmethod
    def tpus(self) -> dict[str, Tpu]:
        """The job's TPUs that exist or are queued for, by name."""

    @abc.abstractmethod
    def was_taken(self, name: str) -> bool:
        """Whether a TPU that is gone was taken by Google, and not removed by someone."""

    @abc.abstractmethod
    def start_commands(self, attempt: int) -> list[list[str]]: ...

    @abc.abstractmethod
    def _deletion(self, name: str) -> list[str]: ...

    @abc.abstractmethod
    def _advice(self) -> dict[str, str]: ...

    def delete_command(self, name: str) -> list[str]:
        if not self.job.created(name):
            raise ValueError(f"The job {self.job.name} did not create the TPU {name}.")
        return self._deletion(name)

    def start(self, attempt: int, scripts: Mapping[str, str]) -> None:
        for command in self.start_commands(attempt):
            run(command, self._advice(), scripts, harmless=r"ALREADY_EXISTS|already exists")

    def delete(self, name: str) -> None:
        run(self.delete_command(name), self._advice(), harmless=r"NOT_FOUND|was not found")

    def _vm_flags(self) -> list[str]:
        """Those that both APIs spell alike."""
        job = self.job
        return [
            f"--metadata-from-file=startup-script={STARTUP},shutdown-script={SHUTDOWN}",
            f"--labels=tputrain-job={job.name}",
            "--scopes=https://www.googleapis.com/auth/cloud-platform",
            *optional(service_account=job.service_account, network=job.network),
        ]


def optional(**values: str | bool | None) -> list[str]:
    """A flag for each value that is set."""
    flags = {f"--{name.replace('_', '-')}": value for name, value in values.items() if value}
    return [flag if value is True else f"{flag}={value}" for flag, value in flags.items()]


def compute(project: str, *words: str) -> list[str]:
    return ["gcloud", "compute", *words, f"--project={project}", "--quiet"]


def listed(command: list[str], advice: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """What a `list` command finds, by name."""
    found = json.loads(run([*command, "--format=json"], advice))
    return {each["name"].rpartition("/")[2]: each for each in found}


def configured() -> tuple[str | None, str | None]:
    """The project and the zone of gcloud's own configuration."""
    config = json.loads(run(["gcloud", "config", "list", "--format=json"], {}))
    return config.get("core", {}).get("project"), config.get("compute", {}).get("zone")


def advised(message: str, advice: Mapping[str, str]) -> str:
    """`message`, with the remedy if it is a refusal."""
    for pattern, remedy in (*_ADVICE.items(), *advice.items()):
        if re.search(pattern, message) and "per minute" not in message:  # A rate limit passes.
            return f"{message}\n{remedy}"
    return message


def run(
    command: list[str],
    advice: Mapping[str, str],
    scripts: Mapping[str, str] | None = None,
    harmless: str | None = None,
) -> str:
    """Raises `UserError` for a refusal, and `Failure` for what may pass if tried again."""
    _log.debug("%s", shlex.join(command))
    scripts = scripts or {}
    with tempfile.TemporaryDirectory() as folder:
        for name, script in scripts.items():
            Path(folder, name).write_text(script, encoding="utf-8")
        try:
            done = subprocess.run(
                command,
                input=scripts.get(STARTUP, ""),
                cwd=folder,
                env=os.environ | _PROPERTIES,
                capture_output=True,
                encoding="utf-8",
                errors="replace",
                timeout=_TIMEOUT_SECONDS,
            )
        except FileNotFoundError:
            raise UserError(
                "`job` needs gcloud on the PATH. Install the Google Cloud CLI "
                "(https://cloud.google.com/sdk/docs/install), then run `gcloud auth login`.",
                code="no_gcloud",
            ) from None
        except subprocess.TimeoutExpired:
            raise Failure(
                f"`{shlex.join(command)}` did not answer.", code="gcloud_timeout"
            ) from None
    if done.returncode == 0 or (harmless and re.search(harmless, done.stderr)):
        return done.stdout
    message = " ".join(done.stderr.split("ERROR: ", 1)[-1].split())
    if (refusal := advised(message, advice)) != message:
        raise UserError(refusal, code="gcloud_refused")
    raise Failure(message, code="gcloud_failed")
