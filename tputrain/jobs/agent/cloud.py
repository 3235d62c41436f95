"""An HTTP client for the VM's metadata server, the job's folder, and the API that owns the TPU.

Google's usual environment variables override the addresses.
"""

from __future__ import annotations

import http.client
import json
import os
import time
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import Request, urlopen

NETWORK_ERRORS = (OSError, http.client.HTTPException)


class Cloud:
    def __init__(self, job: dict[str, Any]) -> None:
        self._metadata_host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
        self._storage = os.environ.get("STORAGE_EMULATOR_HOST", "https://storage.googleapis.com")
        if job["compute_engine"]:
            api = _endpoint("COMPUTE", "https://compute.googleapis.com/compute/v1/")
            self._zone_url = f"{api}projects/{job['project']}/zones/{job['zone']}"
        else:
            api = _endpoint("TPU", "https://tpu.googleapis.com/")
            self._zone_url = f"{api}v2/projects/{job['project']}/locations/{job['zone']}"
        self._bucket, _, self._folder = job["folder"][len("gs://") :].partition("/")
        self._retry_seconds = job["poll_seconds"] / 10

    def metadata(self, path: str) -> str:
        """Returns a value of the VM's metadata, or "" if there is none."""
        url = f"http://{self._metadata_host}/computeMetadata/v1/instance/{path}"
        value = self._send(Request(url, headers={"Metadata-Flavor": "Google"}))
        return value.decode() if value else ""

    def read(self, name: str) -> bytes | None:
        """Returns a file of the job's folder, or None if it does not exist."""
        url = f"{self._storage}/download/storage/v1/b/{self._bucket}/o/{self._object_name(name)}"
        return self._send_with_token("GET", f"{url}?alt=media")

    def write(self, name: str, content: bytes) -> None:
        """Writes a file in the job's folder."""
        url = f"{self._storage}/upload/storage/v1/b/{self._bucket}/o"
        query = f"uploadType=media&name={self._object_name(name)}"
        self._send_with_token("POST", f"{url}?{query}", content)

    def api(self, method: str, path: str) -> dict[str, Any] | None:
        """Calls the API on a resource in the job's zone. Returns None if it does not exist."""
        reply = self._send_with_token(method, f"{self._zone_url}/{path}")
        return json.loads(reply) if reply else None

    def _object_name(self, name: str) -> str:
        return quote(f"{self._folder}/{name}", safe="")

    def _send_with_token(self, method: str, url: str, body: bytes | None = None) -> bytes | None:
        token = json.loads(self.metadata("service-accounts/default/token"))["access_token"]
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "text/plain"}
        return self._send(Request(url, body, headers, method=method))

    def _send(self, request: Request, tries: int = 5) -> bytes | None:
        """Returns the reply's body, or None for 404. Retries errors that may be temporary."""
        try:
            with urlopen(request, timeout=60) as reply:
                return reply.read()
        except HTTPError as error:
            if error.code == 404:
                return None
            is_temporary = error.code >= 500 or error.code == 429
            if tries == 1 or not is_temporary:
                raise
        except NETWORK_ERRORS:
            if tries == 1:
                raise
        time.sleep(self._retry_seconds)
        return self._send(request, tries - 1)


def _endpoint(api: str, default: str) -> str:
    return os.environ.get(f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{api}", default)
