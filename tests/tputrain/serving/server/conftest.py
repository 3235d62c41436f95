import base64
import contextlib
import json
import shutil
import socket
import threading
import time

import pytest
import requests

from tests.conftest import ROOT
from tputrain.serving.server import lifecycle, repository
from tputrain.serving.server.admission import Limits
from tputrain.serving.server.hosting import Routes

RELEASE = ROOT / "tests/released/a28edab"
SAVED_MODEL = RELEASE / "export/1"
TFLITE = ROOT / "tests/tputrain/serving/a28edab_tflite"  # It loads far more quickly.
FILES = [path.read_bytes() for path in sorted(RELEASE.glob("images/validation/*/0000.png"))]
LIMITS = Limits(
    body_bytes=100_000,
    spool_bytes=500_000,
    buffer_bytes=200_000,
    pixels=1_000_000,
    queue=8,
    decoded=6,
    batch_size=4,
)
PREDICT = "/v1/models/shapes:predict"


def b64(content):
    return {"b64": base64.b64encode(content).decode()}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def copy_version(folder, source=SAVED_MODEL, **changes):
    """Copies one of the first release's exports, with changes to its description."""
    staged = shutil.copytree(source, folder.with_name("staged"))
    path = staged / "assets.extra/tputrain.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    staged.rename(folder)


class Client:
    def __init__(self, port, models=None):
        self.port, self.url, self._models = port, f"http://127.0.0.1:{port}", models

    @property
    def runtime(self):
        return self._models.current.runtime

    def request(self, method, path, **more):
        with requests.Session() as session:
            session.trust_env = False  # No proxy.
            return session.request(method, self.url + path, timeout=120, **more)

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, data=None, **more):
        return self.request("POST", path, data=data, **more)

    def metric(self, name):
        lines = self.get("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{name} "))

    def begin(self, length, start=b"", path="/predict", content_type="image/png"):
        """A connection whose upload is under way."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: {content_type}\r\n"
        head += f"Content-Length: {length}\r\n\r\n"
        connection.sendall(head.encode() + start)
        return connection


@contextlib.contextmanager
def serving(export_dir, routes=None):
    """A server in this process."""
    stop, models = threading.Event(), repository.Repository(str(export_dir))
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        patch.setattr(repository, "_POLL_SECONDS", 0.1)
        arguments = models, listener, LIMITS, routes or Routes(), stop
        thread = threading.Thread(target=lifecycle.serve, args=arguments)
        thread.start()
        try:
            yield Client(listener.getsockname()[1], models)
        finally:
            stop.set()
            thread.join()


@pytest.fixture(scope="package")
def client(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "shapes"
    folder.mkdir()
    copy_version(folder / "7")
    with serving(folder) as client:
        yield client
