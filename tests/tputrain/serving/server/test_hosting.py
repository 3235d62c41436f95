"""`serve` as Cloud Run, Vertex AI and the Dockerfile start it."""

import json
import signal
import socket

import pytest

from tests.conftest import ROOT, finish, raises, start, tputrain
from tests.runs import wait_for
from tests.tputrain.serving.server.conftest import (
    FILES,
    TFLITE,
    Client,
    b64,
    copy_version,
    serving,
)
from tpu_utils.installation import PACKAGES
from tputrain import cli
from tputrain.serving.server import hosting

INSTANCES = {"instances": [b64(FILES[0])], "parameters": {}}
VERTEX_PATH = "/v1/endpoints/12/deployedModels/34"


@pytest.fixture
def export(tmp_path):
    (tmp_path / "shapes").mkdir()
    copy_version(tmp_path / "shapes/1", TFLITE)
    return tmp_path / "shapes"


@pytest.mark.parametrize(
    ("variables", "port"),
    [
        ({}, 8501),
        ({"PORT": "9000", "AIP_HTTP_PORT": ""}, 9000),
        ({"PORT": "9000", "AIP_HTTP_PORT": "8080"}, 8080),
    ],
)
def test_the_port_comes_from_the_environment(variables, port, monkeypatch):
    monkeypatch.setattr("os.environ", variables)
    assert hosting.port() == port


@pytest.mark.parametrize(
    ("name", "value"),
    [("PORT", "tcp://web:80"), ("AIP_PREDICT_ROUTE", "predict"), ("AIP_HEALTH_ROUTE", "/{a}")],
)
def test_a_bad_variable_is_named(name, value, monkeypatch):
    monkeypatch.setattr("os.environ", {name: value})
    with raises("bad_environment_variable") as raised:
        hosting.port()
        hosting.routes()
    assert name in str(raised.value)


def test_a_name_that_no_route_could_hold_is_refused(export):
    assert tputrain("serve", export_dir=export, port=0, name="a/b").refusal == "bad_flag_value"


@pytest.mark.parametrize(
    ("predict", "health"),
    [
        (f"{VERTEX_PATH}:predict", VERTEX_PATH),
        ("/predict", "/health"),
        ("/v1/models/other:predict", "/v1/models/shapes"),
        ("/", "/"),
        ("/invoke", "/invoke"),
    ],
)
def test_the_services_routes_answer_beside_our_own(export, predict, health):
    with serving(export, hosting.Routes(predict, health)) as client:
        expected = client.post("/v1/models/shapes:predict", json=INSTANCES).json()
        assert client.post(predict, json=INSTANCES).json() == expected
        assert client.get(health).status_code == 200
        (uploaded,) = client.post("/predict", FILES[0]).json()["predictions"]
        assert uploaded["class_name"] == expected["predictions"][0]["class_names"]
        assert "model_version_status" in client.get("/v1/models/shapes").json()
        assert "<title>" in client.get("/").text


def test_vertex_ais_variables_need_no_flag_and_keep_it_on_loopback(export):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    variables = {
        "AIP_HTTP_PORT": str(port),
        "AIP_STORAGE_URI": f"{export}/",
        "AIP_PREDICT_ROUTE": f"{VERTEX_PATH}:predict",
        "AIP_HEALTH_ROUTE": VERTEX_PATH,
    }
    server = start("serve", name="tiles", env=variables)

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(is_listening, server)
        client = Client(port)
        assert client.get(VERTEX_PATH).json()["model"] == "tiles"
        reply = client.post(f"{VERTEX_PATH}:predict", json=INSTANCES).json()
        assert reply == client.post("/v1/models/tiles:predict", json=INSTANCES).json()
        assert len(reply["predictions"]) == 1
    finally:
        server.send_signal(signal.SIGTERM)
        outcome = finish(server)
    assert f"http://127.0.0.1:{port}" in outcome.err


def test_the_image_gets_every_package_and_serves_as_another_user_than_root():
    assert {f"!{name}" for name in PACKAGES} <= set((ROOT / ".dockerignore").read_text().split())
    lines = (ROOT / "Dockerfile").read_text().splitlines()
    last = dict(line.split(" ", 1) for line in lines if line and not line.startswith("#"))
    assert int(last["USER"]) > 0
    _, *arguments = json.loads(last["ENTRYPOINT"])
    request = cli.parse(arguments).request
    assert (request.command(), request.port) == ("serve", None)
