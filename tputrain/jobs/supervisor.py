"""Brings the cloud in line with a job's ledger: rents, replaces and deletes TPUs.

Nothing is kept in memory between steps, so any machine can take over at any moment.
"""

from __future__ import annotations

import logging
import sys
import time
from typing import NamedTuple

from hparams.errors import Failure, UserError, warn
from tputrain.jobs import agent, gcloud, payload
from tputrain.jobs.cloud_tpu import CloudTpu
from tputrain.jobs.compute_engine import ComputeEngine
from tputrain.jobs.gcloud import Tpu
from tputrain.jobs.ledger import Ledger, LedgerState
from tputrain.jobs.spec import JobSpec

_log = logging.getLogger(__name__)

SILENCE_SECONDS = 20 * 60  # A running TPU whose agent says nothing for this long is given up.
MAX_FAILURES = 20  # Steps in a row.


class Status(NamedTuple):
    state: str
    reason: str | None
    exit_code: int | None  # None until the job has ended.
    attempt: int
    tpus: list[str]  # Those that the job still holds or waits for.

    @property
    def settled(self) -> bool:
        return self.exit_code is not None and not self.tpus


def api_of(job: JobSpec) -> gcloud.Api:
    return ComputeEngine(job) if job.compute_engine else CloudTpu(job)


class Supervisor:
    def __init__(self, job: JobSpec) -> None:
        self.job = job
        self.api = api_of(job)
        self.ledger = Ledger(job)

    def step(self, rent: bool) -> Status:
        """Records what has happened, deletes what is not needed and, if `rent`, rents what is."""
        before = self.ledger.read()
        tpus = self.api.tpus()
        # An agent writes its outcome before it deletes its TPU, so this second reading explains
        # a TPU that is missing. If the job has moved on meanwhile, the list is too old to judge by.
        record = self.ledger.read()
        unmoved = (record.attempt, record.requested) == (before.attempt, before.requested)
        if unmoved and not record.outcome:
            self._judge(record, tpus.get(self.job.tpu_name(record.attempt)))
            record = self.ledger.read()
        held = [name for name, tpu in tpus.items() if self._keep_or_delete(record, name, tpu)]
        current = self.job.tpu_name(record.attempt)
        # A replacement waits for the old TPU to go, since that one counts against the quota.
        is_due = not (record.outcome or record.requested) and set(held) <= {self.job.borrowed_tpu}
        if rent and is_due and record.attempt <= self._replacements:
            if not self._start(record.attempt):
                return self.step(rent=False)  # A refused request can leave something behind.
            record, held = record._replace(requested=True), [current]
        if ending := record.outcome:
            attempt = min(record.attempt, self._replacements)
            return Status(ending["state"], ending["reason"], ending["exit_code"], attempt, held)
        return Status(_state(record, tpus.get(current)), None, None, record.attempt, held)

    def watch(self, show_log: bool = True) -> Status:
        """Supervises until the job has ended and its TPUs are gone."""
        state, shown, failures = "", 0, 0
        while True:
            try:
                status = self.step(rent=True)
                log = self.ledger.log(status.attempt) if show_log else ""
            except Failure as error:
                failures += 1
                if failures == MAX_FAILURES:
                    raise Failure(
                        f"{error}\n`tputrain job status --name={self.job.name} --watch` goes on.",
                        code=error.code,
                    ) from error
                warn(f"{error} Trying again.", code="retrying")
            else:
                sys.stderr.write(log[shown:])
                if status.settled:
                    return status
                if status.state != state:
                    waiting = "" if status.exit_code is None else "; waiting for its TPU"
                    _log.info("Job %s: %s%s.", self.job.name, status.state, waiting)
                state, shown, failures = status.state, max(shown, len(log)), 0
            time.sleep(self.job.poll_seconds)

    def stop(self) -> Status:
        self.ledger.end("stopped", "Stopped by `tputrain job stop`.")
        return self.watch(show_log=False)

    @property
    def _replacements(self) -> int:
        return 0 if self.job.borrowed_tpu else self.job.max_restarts

    def _judge(self, record: LedgerState, tpu: Tpu | None) -> None:
        name = self.job.tpu_name(record.attempt)
        if time.time() > self.job.deadline:
            self.ledger.end("timed_out", agent.TIMED_OUT)
        elif record.attempt > self._replacements:
            self.ledger.end(
                "failed",
                f"The TPU was preempted, and no restart is left of {self._replacements}. Submit "
                "the job again to go on from its last checkpoint.",
            )
        elif not record.requested:
            # Its submitter died before saying so. One that is starting may yet be refused.
            if tpu and tpu.phase != "starting" and not self.job.borrowed_tpu:
                self.ledger.mark(record.attempt, "requested")
        elif self._was_preempted(name, tpu):
            warn(f"The TPU {name} was preempted.", code="tpu_preempted")
            self.ledger.mark(record.attempt, "preempted")
        elif tpu is None or tpu.phase == "gone":
            self.ledger.end(
                "failed",
                f"The TPU {name} went away without a word. Someone deleted or stopped it, or its "
                f"service account cannot write to {self.job.folder}.",
            )
        elif tpu.phase == "failed":
            self.ledger.end("failed", f"The request for {name} failed: {tpu.error}")
        elif tpu.phase == "ready":
            self._listen(record, name)

    def _was_preempted(self, name: str, tpu: Tpu | None) -> bool:
        if tpu is None or tpu.phase == "gone":
            return self.api.was_taken(name)
        return tpu.phase == "preempted"

    def _listen(self, record: LedgerState, name: str) -> None:
        heard = record.report or record.ready
        if not heard:
            self.ledger.mark(record.attempt, "ready")
        elif time.time() - heard["time"] < SILENCE_SECONDS:
            return
        elif record.report:
            warn(f"The TPU {name} has gone silent, and counts as preempted.", code="tpu_silent")
            self.ledger.mark(record.attempt, "preempted")
        else:
            self.ledger.end(
                "failed",
                f"The TPU {name} never reported. Check that its service account can write to "
                f"{self.job.folder}.",
            )

    def _keep_or_delete(self, record: LedgerState, name: str, tpu: Tpu) -> bool:
        """Whether the job still holds the TPU afterwards."""
        if name == self.job.tpu_name(record.attempt):
            if not record.outcome:
                return True
            busy = tpu.phase == "ready" and record.report and record.report["state"] != "idle"
            if busy and time.time() < record.outcome["time"] + agent.GRACE_SECONDS:
                return True  # The trainer is writing its last checkpoint.
        if not self.job.created(name):
            return False
        if tpu.deletable:
            _log.info("Deleting the TPU %s.", name)
            self.api.delete(name)
        return not tpu.deletable

    def _start(self, attempt: int) -> bool:
        verb = "Starting on" if self.job.borrowed_tpu else "Asking for"
        _log.info("%s the %s TPU %s.", verb, self.job.tpu_type, self.job.tpu_name(attempt))
        try:
            self.api.start(attempt, payload.scripts(self.job, attempt))
        except gcloud.NoCapacity as lack:
            _log.info("%s A supervisor asks again until --max_hours.", lack)
            return False
        except UserError as refusal:
            self.ledger.end("failed", str(refusal), exit_code=2)
            return False
        self.ledger.mark(attempt, "requested")
        return True


def _state(record: LedgerState, tpu: Tpu | None) -> str:
    if not record.requested:
        return "preempted" if record.attempt else "pending"
    if record.report:
        return record.report["state"]
    return "queued" if tpu and tpu.phase == "queued" else "starting"
