"""The forms are those of TensorFlow Serving's api_rest.md, json_tensor.cc and handler tests."""

import base64
import gzip
import io
import json

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import json_format
from PIL import Image
from tensorflow.core.protobuf import meta_graph_pb2
from tensorflow.python.tools import saved_model_utils

from tests.tputrain.serving.server.conftest import FILES, PREDICT, RELEASE, b64

ENCODED = [b64(file) for file in FILES]
PIXELS = np.stack([Image.open(io.BytesIO(file)).resize((16, 16)) for file in FILES])


@pytest.fixture(scope="module")
def direct():
    model = tf.saved_model.load(str(RELEASE / "export/1"))

    def call(signature, images):
        return {k: v.numpy() for k, v in model.signatures[signature](tf.constant(images)).items()}

    return call


def assert_same(columns, expected):
    assert columns.keys() == {"classes", "class_names", "probabilities"}
    assert columns["classes"] == expected["classes"].tolist()
    assert columns["class_names"] == [name.decode() for name in expected["class_names"]]
    np.testing.assert_allclose(columns["probabilities"], expected["probabilities"], atol=1e-6)


@pytest.mark.parametrize("instances", [ENCODED, [{"image_bytes": each} for each in ENCODED]])
def test_rows_get_rows(client, direct, instances):
    ((key, rows),) = client.post(PREDICT, json={"instances": instances}).json().items()
    assert key == "predictions"
    assert_same({k: [row[k] for row in rows] for k in rows[0]}, direct("serving_default", FILES))


@pytest.mark.parametrize("inputs", [ENCODED, {"image_bytes": ENCODED}])
def test_columns_get_columns(client, direct, inputs):
    reply = client.post(PREDICT, json={"inputs": inputs, "signature_name": ""})
    assert reply.headers["Content-Type"] == "application/json"
    assert_same(reply.json()["outputs"], direct("serving_default", FILES))


@pytest.mark.parametrize("key, answer", [("instances", "predictions"), ("inputs", "outputs")])
def test_an_only_output_has_no_name(client, direct, key, answer):
    reply = client.post(PREDICT, json={key: ENCODED, "signature_name": "embeddings"})
    expected = direct("embeddings", FILES)["embeddings"]
    np.testing.assert_allclose(reply.json()[answer], expected, atol=1e-5)


def test_decoded_images_go_to_their_own_signature(client, direct):
    body = {"inputs": PIXELS.tolist(), "signature_name": "images:serving_default"}
    found = client.post(PREDICT, json=body).json()["outputs"]
    assert_same(found, direct("images:serving_default", PIXELS))


def test_every_spelling_of_a_request_gets_one_answer(client):
    body = json.dumps({"instances": ENCODED[:1]}).encode()
    wrapped = base64.encodebytes(FILES[0] + b"\0" * ((1 - len(FILES[0])) % 3)).decode()
    replies = [
        client.post(PREDICT, body),
        client.post("/v1/models/shapes/versions/7:predict", body),
        client.post("/V1/Models/sh%61pes:predict", body),
        client.post(PREDICT, gzip.compress(body), headers={"Content-Encoding": "gzip"}),
        client.post(PREDICT, iter([body[:9], body[9:]])),
        client.post(PREDICT, json={"instances": [{"b64": wrapped.replace("=", "")}]}),
        *(
            client.post(PREDICT, body, headers={"Content-Type": kind})
            for kind in ("application/x-www-form-urlencoded", "multipart/form-data", "image/png")
        ),
    ]
    assert all(reply.ok for reply in replies) and len({reply.text for reply in replies}) == 1


@pytest.mark.parametrize("path", ["/v1/models/shapes", "/v1/models/shapes/versions/7"])
def test_status(client, path):
    status = {"error_code": "OK", "error_message": ""}
    expected = [{"version": "7", "state": "AVAILABLE", "status": status}]
    assert client.get(path).json() == {"model_version_status": expected}


def test_metadata_has_the_saved_models_own_signatures(client):
    found = client.get("/v1/models/shapes/metadata").json()
    assert found["model_spec"] == {"name": "shapes", "signature_name": "", "version": "7"}
    stored = saved_model_utils.get_meta_graph_def(str(RELEASE / "export/1"), "serve").signature_def
    served = found["metadata"]["signature_def"]["signature_def"]
    assert served.keys() == {name for name in stored if not name.startswith("__")}
    for name, text in served.items():
        ours, theirs = json_format.ParseDict(text, meta_graph_pb2.SignatureDef()), stored[name]
        for signature in (ours, theirs):
            for tensor in [*signature.inputs.values(), *signature.outputs.values()]:
                tensor.ClearField("name")
        assert ours == theirs


@pytest.mark.parametrize(
    "line, status, message",
    [
        ("POST /v1/models/half:predict", 404, "Servable not found for request: Latest(half)"),
        ("POST /v1/models/shapes/versions/6:predict", 404, "Specific(shapes, 6)"),
        ("GET /v1/models/half/metadata", 404, "Latest(half)"),
        ("GET /v1/models/half", 404, "Could not find any versions of model half"),
        ("GET /v1/models/shapes/versions/6", 404, "Could not find version 6 of model shapes"),
        ("POST /v1/models/shapes/labels/new:predict", 400, "servable version label: new"),
        ("POST /v1/models/shapes:classify", 400, "are for :predict"),
        ("GET /v1/models", 400, "Missing model name"),
        ("GET /v1/models/shapes:predict", 400, "Malformed request: GET /v1/models/shapes:predict"),
        ("POST /v1/models/shapes/metadata", 400, "Malformed request"),
        ("POST /v1/models/shapes/versions/HELLO:predict", 400, "Malformed request"),
        ("DELETE /v1/foo", 400, "Malformed request"),
        ("GET /predict", 405, "Method Not Allowed"),
        ("GET /app.py", 404, "Not Found"),
    ],
)
def test_a_wrong_address(client, line, status, message):
    reply = client.request(*line.split())
    assert (reply.status_code, list(reply.json())) == (status, ["error"])
    assert message in reply.json()["error"]


def of_pixels(pixels):
    return {"signature_name": "images:embeddings", "instances": pixels}


@pytest.mark.parametrize(
    "body, message",
    [
        (b"", "JSON Parse error: The document is empty"),
        (FILES[0], "A plain file goes to /predict"),
        (b"[" * 50_000, "JSON Parse error"),
        ([], "not an object"),
        ({}, "Missing 'inputs' or 'instances' key"),
        ({"inputs": ENCODED, "instances": ENCODED}, "only one of"),
        ({"instances": []}, "to be a list"),
        ({"inputs": ENCODED[0]}, "to be a list"),
        ({"inputs": {"image": ENCODED}}, "Missing named input: image_bytes"),
        ({"instances": [{"image_bytes": ENCODED[0]}, ENCODED[0]]}, "keys must be equal to"),
        ({"instances": [ENCODED]}, '{"b64"'),
        ({"instances": [{"b64": 1}]}, '{"b64"'),
        ({"instances": [str(RELEASE / "images/train/circle/0000.png")]}, "opens no path"),
        ({"instances": [{"b64": "_9j_4A"}]}, "Unable to base64 decode"),
        ({"instances": [{"b64": "\ud800"}]}, "Unable to base64 decode"),
        ({"instances": [ENCODED[0], b64(FILES[0][:60])]}, "Image 1: truncated or damaged"),
        ({"instances": ENCODED, "signature_name": 100}, "must be a string value"),
        ({"instances": ENCODED, "signature_name": "x"}, '"x" not found in signature def'),
        (of_pixels(PIXELS[:1, 1:].tolist()), "[batch, 16, 16, 3]"),
        (of_pixels((PIXELS[:1] / 255).tolist()), "integers from 0 to 255"),
        (of_pixels((PIXELS[:1].astype(int) + 256).tolist()), "integers from 0 to 255"),
        (of_pixels([[[1]], [2]]), "integers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_body(client, body, message):
    reply = client.post(PREDICT, body if isinstance(body, bytes) else json.dumps(body))
    assert reply.status_code == 400 and message in reply.json()["error"]
