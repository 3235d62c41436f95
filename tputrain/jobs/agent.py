"""Runs on the TPU VM: `run` installs and trains, and `delete` gives the TPU back.

This file travels in the startup script and uses the standard library alone, so the TPU is deleted
even if the bucket cannot be read, the install fails or the image's gcloud is not there yet.
ledger.py describes the files that it writes.
"""

from __future__ import annotations

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

GRACE_SECONDS = 300  # For the trainer to write a checkpoint once told to stop.
TIMED_OUT = "The job passed --max_hours. Submit it again to go on from its last checkpoint."
_LOG = Path("log.txt")
_RESULT = Path("result.json")  # Where the trainer leaves the message of its error.
_NETWORK_ERRORS = (OSError, http.client.HTTPException)


class Cloud:
    """The VM's metadata, the job's folder and the TPU API. Google's usual variables move them."""

    def __init__(self, job: dict[str, Any]) -> None:
        self._metadata = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
        self._storage = os.environ.get("STORAGE_EMULATOR_HOST", "https://storage.googleapis.com")
        api = os.environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU", "https://tpu.googleapis.com/")
        self._zone = f"{api}v2/projects/{job['project']}/locations/{job['zone']}"
        self._bucket, self._folder = job["folder"].split("/", 3)[2:]
        self._pause = job["poll_seconds"] / 10

    def metadata(self, path: str) -> str:
        url = f"http://{self._metadata}/computeMetadata/v1/instance/{path}"
        return (self._send(Request(url, headers={"Metadata-Flavor": "Google"})) or b"").decode()

    def read(self, name: str) -> bytes | None:
        url = f"{self._storage}/download/storage/v1/b/{self._bucket}/o/{self._key(name)}"
        return self._call("GET", f"{url}?alt=media")

    def write(self, name: str, content: bytes) -> None:
        url = f"{self._storage}/upload/storage/v1/b/{self._bucket}/o"
        self._call("POST", f"{url}?uploadType=media&name={self._key(name)}", content)

    def tpu_api(self, method: str, path: str) -> bytes | None:
        return self._call(method, f"{self._zone}/{path}")

    def _key(self, name: str) -> str:
        return quote(f"{self._folder}/{name}", safe="")

    def _call(self, method: str, url: str, body: bytes | None = None) -> bytes | None:
        token = json.loads(self.metadata("service-accounts/default/token"))["access_token"]
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "text/plain"}
        return self._send(Request(url, body, headers, method=method))

    def _send(self, request: Request, tries: int = 5) -> bytes | None:
        """None means that there is no such thing."""
        try:
            with urlopen(request, timeout=60) as reply:
                return reply.read()
        except _NETWORK_ERRORS as error:
            code = error.code if isinstance(error, HTTPError) else 503
            if code == 404:
                return None
            if tries == 1 or (code < 500 and code != 429):
                raise
        time.sleep(self._pause)
        return self._send(request, tries - 1)


class Ended(Exception):
    def __init__(self, state: str, reason: str, exit_code: int = 1) -> None:
        self.outcome = {"state": state, "reason": reason, "exit_code": exit_code}


class Agent:
    def __init__(self, job: dict[str, Any]) -> None:
        self.job, self.cloud = job, Cloud(job)
        self.uploaded_bytes = 0
        self.shutting_down = False

    def run(self) -> None:
        if self.cloud.metadata("attributes/agent-worker-number") not in ("", "0"):
            # One host drives a pod. The others stand by to delete it, should that host die.
            time.sleep(max(0, self.job["deadline"] + 2 * GRACE_SECONDS - time.time()))
            return
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "shutting_down", True))
        try:
            self._check_ending()
            self._report("installing")
            self._check_permission()
            self._install()
            self._train()
        except Ended as ended:
            self._end(ended.outcome)
        except Exception as error:
            _add_to_log(traceback.format_exc())
            self._end(Ended("failed", f"The job's agent failed: {error!r}").outcome)

    def _check_ending(self) -> None:
        if self.shutting_down:
            raise SystemExit(1)  # A preemption or a reboot: neither ends the job.
        if time.time() > self.job["deadline"]:
            raise Ended("timed_out", TIMED_OUT)
        with contextlib.suppress(*_NETWORK_ERRORS):
            if self.cloud.read("outcome.json"):
                raise Ended("stopped", "The job was ended from outside.")

    def _check_permission(self) -> None:
        """Better to fail now, while the submitter is likely still there to delete the TPU."""
        if not self.job["resource"]:
            return
        try:  # Deleting what does not exist answers 404 with the permission, and 403 without.
            self.cloud.tpu_api("DELETE", f"{self.job['resource']}-absent")
        except HTTPError as error:
            if error.code == 403:
                account = self.cloud.metadata("service-accounts/default/email")
                grant = (
                    f"gcloud projects add-iam-policy-binding {self.job['project']} "
                    f"--member=serviceAccount:{account} --role=roles/tpu.admin"
                )
                raise Ended("failed", f"The TPU could not delete itself. Run: {grant}", 2) from None

    def _install(self) -> None:
        wheel = Path(self.job["wheel"])
        wheel.write_bytes(self.cloud.read(wheel.name) or b"")
        command = ["bash", "install.sh", "venv", wheel.name, *self.job["packages"]]
        if self._execute("installing", ["timeout", "30m", *command]):
            raise Ended("failed", "The install failed. `tputrain job logs` shows why.")

    def _train(self) -> None:
        trainer = ["env", f"TPUTRAIN_RESULT_FILE={_RESULT.absolute()}", "venv/bin/tputrain"]
        for _ in range(self.job["max_restarts"] + 1):
            _RESULT.unlink(missing_ok=True)
            code = self._execute("training", [*trainer, *self.job["command"]])
            if code == 0:
                raise Ended("finished", "The run is complete.", 0)
            if code != 2:  # The loss of a pod's other hosts shows here before it does in the API.
                time.sleep(2 * self.job["poll_seconds"])
                self._check_ending()
                if self._is_preempted():
                    raise Ended("preempted", "The TPU was preempted.")
            if code != 75:
                reason = f"The trainer exited with code {code}. `tputrain job logs` shows more."
                if _RESULT.exists():
                    reason = json.loads(_RESULT.read_bytes())["error"]
                raise Ended("failed", reason, 2 if code == 2 else 1)
        raise Ended("failed", "The trainer was interrupted more often than --max_restarts allows.")

    def _is_preempted(self) -> bool:
        with contextlib.suppress(*_NETWORK_ERRORS):
            if self.cloud.read(f"{self.job['attempt']}-preempted"):
                return True
            node = json.loads(self.cloud.tpu_api("GET", f"nodes/{self.job['tpu']}") or b"{}")
            in_repair = node.get("health") == "UNHEALTHY_MAINTENANCE"
            return in_repair or node.get("state") in ("PREEMPTED", "TERMINATED", "REPAIRING")
        return False

    def _execute(self, state: str, command: list[str]) -> int:
        """Runs `command` to its end, or to the job's."""
        self._check_ending()
        _add_to_log(f"{state} on {self.job['tpu']}")
        with _LOG.open("ab") as log:
            process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            while process.poll() is None:
                self._check_ending()
                with contextlib.suppress(*_NETWORK_ERRORS):
                    self._report(state)
                next_poll = time.time() + self.job["poll_seconds"]
                while time.time() < next_poll and process.poll() is None and not self.shutting_down:
                    time.sleep(0.1)
        finally:
            for number, seconds in ((signal.SIGTERM, GRACE_SECONDS), (signal.SIGKILL, 10)):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(seconds)
            with contextlib.suppress(*_NETWORK_ERRORS):
                self._report(state)
        if process.returncode:
            self._check_ending()
        return process.returncode

    def _report(self, state: str) -> None:
        log = _LOG.read_bytes()
        if len(log) > self.uploaded_bytes:
            self.cloud.write(f"{self.job['attempt']}-log.txt", log)
            self.uploaded_bytes = len(log)
        self._write(f"{self.job['attempt']}-report.json", {"state": state})

    def _end(self, outcome: dict[str, Any]) -> None:
        with contextlib.suppress(*_NETWORK_ERRORS):  # The TPU must go, bucket or no bucket.
            if outcome["state"] == "preempted":
                self._write(f"{self.job['attempt']}-preempted", {})
            elif outcome["state"] == "finished" or not self.cloud.read("outcome.json"):
                self._write("outcome.json", outcome)
            self._report("idle")

    def _write(self, name: str, fields: dict[str, Any]) -> None:
        self.cloud.write(name, json.dumps({**fields, "time": time.time()}).encode())


def delete(job: dict[str, Any]) -> None:
    """Never gives up: a request that is still being provisioned refuses at first."""
    while job["resource"]:
        try:
            force = "?force=true" if job["resource"].startswith("queued") else ""
            Cloud(job).tpu_api("DELETE", job["resource"] + force)
            return
        except Exception as error:
            with contextlib.suppress(OSError):  # Nor does a full disk stop it.
                _add_to_log(f"could not delete the TPU: {error!r}")
            time.sleep(job["poll_seconds"])


def _add_to_log(text: str) -> None:
    with _LOG.open("a") as log:
        log.write(f"[{time.strftime('%Y-%m-%d %H:%M:%S', time.gmtime())} UTC] {text}\n")


if __name__ == "__main__":
    settings = json.loads(Path("job.json").read_text())
    if sys.argv[1] == "run":
        Agent(settings).run()
    else:
        delete(settings)
