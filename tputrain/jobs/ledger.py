"""A job's state, as files in its bucket.

    job.json            the latest submission of this name
    ID/N-requested      TPU number N was asked for
    ID/N-ready          when a supervisor first saw it running
    ID/N-report.json    its agent's heartbeat
    ID/N-log.txt        its output
    ID/N-log-H.txt      that of its host number H, where every host trains
    ID/N-installed-H    that host is ready to train
    ID/N-trained-H      its trainer has succeeded
    ID/N-done-H         it has ended for good, in whatever way
    ID/N-tpu_logs/H/    libtpu's own logs
    ID/N-preempted      it was lost, and N + 1 is due
    ID/outcome.json     how the job ended; an agent that finds this stops

Files are added and never removed, so a writer that is killed, or a second supervisor, cannot set
the job back. The agent, which cannot import this module, uses the same names.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

from hparams.errors import UserError
from tpu_utils import buckets, storage
from tputrain.jobs import spec
from tputrain.jobs.spec import JobSpec
from training.run import archive


class LedgerState(NamedTuple):
    attempt: int
    requested: bool
    ready: dict[str, Any] | None
    report: dict[str, Any] | None
    outcome: dict[str, Any] | None


class Ledger:
    def __init__(self, job: JobSpec) -> None:
        self._files = buckets.GcsFolder(job.folder)
        self._model_dir = job.model_dir

    def read(self) -> LedgerState:
        names = self._files.checksums()
        attempt = 0
        while f"{attempt}-preempted" in names:
            attempt += 1
        wanted = (f"{attempt}-ready", f"{attempt}-report.json", "outcome.json")
        ready, report, outcome = (_read(self._files, n) if n in names else None for n in wanted)
        requested = f"{attempt}-requested" in names or report is not None
        return LedgerState(attempt, requested, ready, report, outcome)

    def mark(self, attempt: int, event: str) -> None:
        self._add(f"{attempt}-{event}")

    def end(self, state: str, reason: str, exit_code: int = 1) -> None:
        self._add("outcome.json", state=state, reason=reason, exit_code=exit_code)

    def log(self, last_attempt: int) -> str:
        parts = (self._files.read(f"{n}-log.txt") or b"" for n in range(last_attempt + 1))
        return b"".join(parts).decode(errors="replace")

    def other_hosts_logs(self) -> str:
        found = (re.fullmatch(r"(\d+)-log-(\d+)\.txt", name) for name in self._files.checksums())
        logs = sorted((int(each[1]), int(each[2]), each[0]) for each in found if each)
        return "".join(
            f"\n==> Host {host} of TPU number {attempt} <==\n"
            + (self._files.read(name) or b"").decode(errors="replace")
            for attempt, host, name in logs
        )

    def training(self) -> dict[str, Any]:
        """The newest checkpoint's step, and the scores of the run's model so far."""
        run = buckets.open_folder(self._model_dir)
        step = re.search(rb'^model_checkpoint_path: ".*-(\d+)"', run.read("checkpoint") or b"")
        evaluations = (_read(run, "metrics.json") or {}).get("evaluations") or [None]
        best = _read(buckets.open_folder(storage.join(self._model_dir, "archive")), "best.json")
        is_chosen = best and archive.chooses_model(best["split"])
        scores = best if is_chosen else evaluations[-1]
        return {"step": int(step[1]) if step else None, "eval": scores}

    def _add(self, name: str, **fields: Any) -> None:
        """The first writer wins."""
        content = json.dumps({**fields, "time": time.time()}).encode()
        self._files.write_version(name, content, replacing=0)


def save(job: JobSpec) -> None:
    home = buckets.open_folder(spec.home(job.name, job.model_dir))
    home.write("job.json", json.dumps(dataclasses.asdict(job), indent=2).encode())
    with contextlib.suppress(OSError):  # Without the reminder, the user passes --model_dir.
        _reminder(job.name).parent.mkdir(parents=True, exist_ok=True)
        _reminder(job.name).write_text(job.model_dir, encoding="utf-8")


def find(name: str, model_dir: str) -> JobSpec | None:
    fields = _read(buckets.open_folder(spec.home(name, model_dir)), "job.json")
    return JobSpec(**fields) if fields else None


def load(name: str, model_dir: str | None) -> JobSpec:
    if not model_dir and _reminder(name).exists():
        model_dir = _reminder(name).read_text(encoding="utf-8")
    if not model_dir:
        raise UserError(
            f"No job {name} was submitted from this machine. Check --name, or add the job's "
            "--model_dir=gs://... to find it in its bucket.",
            code="no_job",
        )
    job = find(name, model_dir)
    if job is None:
        raise UserError(
            f"There is no job at {spec.home(name, model_dir)}. Check --name and --model_dir.",
            code="no_job",
        )
    return job


def _reminder(name: str) -> Path:
    """Holds the `model_dir` of a job submitted from this machine."""
    return Path(storage.cache_folder("jobs", name))


def _read(folder: buckets.Folder, name: str) -> Any:
    return json.loads(folder.read(name) or b"null")
