"""What a job is. Written once at submission, and never changed."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from hparams.errors import UserError
from tpu_utils import storage, topologies
from tputrain.jobs import agent, runtimes


@dataclass(frozen=True)
class JobSpec:
    name: str
    id: str  # Random, so that no TPU but ours has it in its name.
    model_dir: str
    arguments: list[str]  # Of `tputrain train`, less the ones that name the TPU.
    project: str
    zone: str
    tpu_type: str
    runtime_version: str
    borrowed_tpu: str | None  # The user's own TPU, which is never created or deleted.
    spot: bool
    queued: bool
    service_account: str | None
    max_restarts: int
    deadline: float  # In seconds since the epoch, so that it holds across TPUs and machines.
    poll_seconds: float
    # The records of earlier releases lack the rest.
    compute_engine: bool = False
    network: str | None = None
    subnetwork: str | None = None
    internal_ips: bool = False
    reservation: str | None = None
    packages: list[str] | None = None  # The pins of the release that staged its code.

    @property
    def topology(self) -> topologies.Topology:
        return topologies.parse(self.tpu_type)

    @property
    def engine(self) -> str:
        return next(x for x in self.arguments if x.startswith("--engine=")).partition("=")[2]

    @property
    def trainers(self) -> int:
        """How many hosts run the trainer."""
        return self.topology.hosts if self.engine == "jax" else 1

    @property
    def reservation_owner(self) -> str | None:
        """The project that shares its reservation with this one."""
        owner = re.match(r"projects/([^/]+)/", self.reservation or "")
        return owner[1] if owner and owner[1] != self.project else None

    @property
    def folder(self) -> str:
        """Where this submission's state is. A later one of the same name has its own."""
        return storage.join(home(self.name, self.model_dir), self.id)

    def tpu_name(self, attempt: int) -> str:
        return self.borrowed_tpu or f"{self.name}-{self.id}-{attempt}"

    def created(self, tpu_name: str) -> bool:
        return bool(re.fullmatch(rf"{self.name}-{self.id}-\d+", tpu_name))

    def is_like(self, other: JobSpec) -> bool:
        """Whether the same command line, at another time, gave both."""
        return replace(self, id=other.id, deadline=other.deadline, packages=other.packages) == other

    def train_command(self) -> list[str]:
        if self.engine == "jax":
            return ["train", *self.arguments, "--use_tpu"]
        is_served = runtimes.serves_tensorflow(self.runtime_version)
        return ["train", *self.arguments, agent.POD_FLAG if is_served else "--tpu=local"]


def home(name: str, model_dir: str) -> str:
    """The folder of the job called `name`, in `model_dir`'s bucket."""
    return storage.join(bucket_of(model_dir, "model_dir"), "tputrain-jobs", name)


def bucket_of(path: str, flag: str) -> str:
    bucket = re.match(r"gs://[^/]+", path)
    if not bucket:
        raise UserError(
            f"--{flag}={path} is not in Cloud Storage, and the TPU's own disk is deleted with it. "
            "Write gs://BUCKET/FOLDER.",
            code="not_in_bucket",
        )
    return bucket[0]


def checked_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,29}", name):
        raise UserError(
            f"--name={name} cannot be part of a TPU's name. Start with a letter, and use up to 30 "
            "lower-case letters, digits and hyphens.",
            code="bad_job_name",
        )
    return name
