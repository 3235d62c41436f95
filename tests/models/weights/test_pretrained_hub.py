import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from tests.conftest import ROOT

COMMIT = "c" * 40
# The client reads its settings on import, so it runs in a process of its own.
FETCH = """
import sys
from hparams.errors import UserError
from tpu_utils import hub
for location in sys.argv[1:]:
    try:
        print(hub.fetch(location))
    except UserError as error:
        print(error.code, repr(error))
assert "tensorflow" not in sys.modules
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """Has one model, each of whose files holds its own name, as a JSON string."""

    def do_HEAD(self):
        self.server.paths.append(self.path)
        name = json.dumps(self.path.rpartition("/")[2])
        self.send_response(200 if self.path.startswith("/me/net/resolve/") else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(name.encode()).hexdigest()}"')
        self.send_header("Content-Length", str(len(name)))
        self.end_headers()
        return name

    def do_GET(self):
        self.wfile.write(self.do_HEAD().encode())


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_model_is_downloaded_once_and_a_missing_one_is_named(server, tmp_path):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {
        "HF_HOME": str(tmp_path),
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "no_proxy": "127.0.0.1",
    }

    def fetch(*locations):
        command = [sys.executable, "-c", FETCH, *locations]
        return subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()

    folder, missing, malformed = fetch("hf://me/net", "hf://me/other", "hf://me/a--b")
    with open(f"{folder}/model.safetensors") as file:
        assert json.load(file) == "model.safetensors"
    assert missing.startswith("download_failed") and "hf://me/other" in missing
    assert malformed.startswith(("bad_hub_name", "download_failed"))

    server.paths.clear()
    assert fetch("hf://me/net", f"hf://me/net@{COMMIT}", "a/folder") == [folder, folder, "a/folder"]
    assert server.paths == []
