"""What a job is. Written once at submission, and never changed."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from hparams.errors import UserError
from tpu_utils import storage, topologies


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
        return replace(self, id=other.id, deadline=other.deadline) == other

    def train_command(self, attempt: int) -> list[str]:
        if topologies.parse(self.tpu_type).hosts == 1 and "-pod" not in self.runtime_version:
            return ["train", *self.arguments, "--tpu=local"]
        place = [f"--tpu_zone={self.zone}", f"--gcp_project={self.project}"]
        return ["train", *self.arguments, f"--tpu={self.tpu_name(attempt)}", *place]


def home(name: str, model_dir: str) -> str:
    """The folder of the job called `name`, in `model_dir`'s bucket."""
    return storage.join(bucket_of(model_dir, "model_dir"), "tputrain-jobs", name)


def bucket_of(path: str, flag: str) -> str:
    bucket = re.match(r"gs://[^/]+", path)
    if not bucket:
        raise UserError(
            f"--{flag}={path} is not in Cloud Storage, and the TPU's own disk is deleted with it. "
            "Write gs://BUCKET/FOLDER."
        )
    return bucket[0]


def checked_name(name: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,29}", name):
        raise UserError(
            f"--name={name} cannot be part of a TPU's name. Start with a letter, and use up to 30 "
            "lower-case letters, digits and hyphens."
        )
    return name
