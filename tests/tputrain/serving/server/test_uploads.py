"""Bodies that stall, break off, come all at once, or hold images that have no file name."""

import base64
import contextlib
import gc
import logging
import socket
import struct
import time
import tracemalloc

import pytest
from PIL import Image

from tests.tputrain.serving.photos import encoded
from tests.tputrain.serving.server.conftest import FILES, LIMITS, PREDICT, b64, eventually
from tests.tputrain.serving.server.test_server import QUEUE, held, top
from tputrain.serving.server import app, uploads

UPLOADS, SPOOLED, BUFFERED = "tputrain_uploads", "tputrain_spool_bytes", "tputrain_buffer_bytes"
LARGE = FILES[0].ljust(90_000, b"\0")  # Decoders ignore what follows a PNG's end.
FORM = "multipart/form-data; boundary=x"
FORM_START = b'--x\r\nContent-Disposition: form-data; name="file"; filename="a.png"\r\n\r\n'


@pytest.fixture(autouse=True)
def nothing_stays_held(client):
    yield
    eventually(lambda: not any(map(client.metric, (UPLOADS, SPOOLED, BUFFERED, QUEUE))))


def status(connection):
    return int(connection.recv(12).split()[1])


@pytest.mark.parametrize("sent", [0, 10, 89_999])
def test_stalled_uploads_keep_no_good_request_out(client, sent):
    with contextlib.ExitStack() as stack:
        for _ in range(128):
            stack.enter_context(client.begin(90_000, LARGE[:sent]))
        assert client.get("/health").ok
        assert client.post("/predict", LARGE).ok
        assert client.post(PREDICT, json={"instances": [b64(FILES[0])] * LIMITS.queue}).ok
        assert client.metric(SPOOLED) <= LIMITS.spool_bytes


def test_room_is_made_by_dropping_an_upload_that_only_trickles(client):
    with contextlib.ExitStack() as stack:
        started = []
        for count in range(1, 7):
            started.append(stack.enter_context(client.begin(90_000, LARGE[:80_000])))
            eventually(lambda count=count: client.metric(SPOOLED) == count * 80_000)
        started[0].sendall(b"\0")
        eventually(lambda: client.metric(SPOOLED) == 480_001)
        assert client.post("/predict", LARGE).ok
        assert status(started[0]) == 503
        for connection in started[1:]:
            connection.sendall(LARGE[80_000:])
            assert status(connection) == 200


def test_stalled_uploads_do_not_use_up_the_file_descriptors(client, monkeypatch):
    monkeypatch.setattr(uploads, "_max_uploads", lambda: 1)
    with client.begin(10) as stalled:
        eventually(lambda: client.metric(UPLOADS) == 1)
        assert client.post("/predict", FILES[0]).ok and status(stalled) == 503


def test_bodies_wait_for_memory_and_all_are_answered(client, monkeypatch):
    monkeypatch.setattr(uploads, "_IN_MEMORY_BYTES", 1000)
    expected = top(client.post("/predict", FILES[0]))
    with held(client) as (pool, _):
        replies = []
        for count in range(2, 9):
            replies.append(pool.submit(client.post, "/predict", LARGE))
            eventually(lambda count=count: client.metric(QUEUE) == count)
        assert client.metric(BUFFERED) == len(FILES[0]) + 2 * len(LARGE)
        assert client.metric(SPOOLED) == 5 * len(LARGE)
    assert [top(reply.result()) for reply in replies] == [pytest.approx(expected, abs=1e-6)] * 7


def test_a_spool_that_is_full_of_whole_bodies_answers_503(client):
    full = FILES[0].ljust(LIMITS.body_bytes, b"\0")
    with held(client) as _, contextlib.ExitStack() as stack:
        for count in range(2, 8):
            stack.enter_context(client.begin(len(full), full))
            eventually(lambda count=count: client.metric(QUEUE) == count)
        refused = client.post("/predict", FILES[0])
        assert refused.status_code == 503 and "--max_spool_mb" in refused.json()["error"]
        stack.close()  # Clients that leave while they wait give their room back.
        eventually(lambda: client.metric(QUEUE) == 1)
        assert client.metric(BUFFERED) == len(FILES[0])


def test_a_body_that_cannot_be_stored_gets_503(client, monkeypatch, tmp_path):
    monkeypatch.setattr(uploads, "_IN_MEMORY_BYTES", 10_000)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "gone"))
    refused = client.post("/predict", LARGE)
    assert refused.status_code == 503 and "cannot store" in refused.json()["error"]
    assert client.post("/predict", FILES[0]).ok


@pytest.mark.parametrize("fault", ["json", "base64", "image", "rest_image", "client_leaves"])
def test_a_failed_request_frees_its_body_without_the_garbage_collector(client, fault):
    text = b"!" * 90_000
    bodies = {"json": b'{"a": "' + text, "base64": b'{"inputs": [{"b64": "%s"}]}' % text}
    bodies["rest_image"] = b'{"inputs": [{"b64": "%s"}]}' % (b"A" * 90_000)

    def fail():
        if fault == "client_leaves":
            with client.begin(len(LARGE), LARGE):
                eventually(lambda: client.metric(BUFFERED) > len(LARGE))
            eventually(lambda: client.metric(QUEUE) == 1)
        elif fault == "image":
            assert client.post("/predict", text).status_code == 400
        else:
            assert client.post(PREDICT, bodies[fault]).status_code == 400

    with held(client) if fault == "client_leaves" else contextlib.nullcontext():
        gc.disable()
        tracemalloc.start()
        try:
            for _ in range(10):
                fail()
            kept = [trace for trace in tracemalloc.take_snapshot().traces if trace.size >= 66_000]
        finally:
            tracemalloc.stop()
            gc.enable()
    assert len(kept) < 5


def test_only_a_few_images_are_decoded_ahead_of_the_model(client, monkeypatch):
    """A small WebP file may become a large PNG, which the bodies' budget does not count."""
    decoded = []
    prepare = app.ImagePreparer.prepare

    def record_and_prepare(preparer, content):
        decoded.append(content)
        return prepare(preparer, content)

    monkeypatch.setattr(app.ImagePreparer, "prepare", record_and_prepare)
    with held(client) as (pool, _):
        first = pool.submit(client.post, PREDICT, json={"instances": [b64(FILES[0])] * 5})
        eventually(lambda: len(decoded) > LIMITS.batch_size)
        second = pool.submit(client.post, PREDICT, json={"instances": [b64(FILES[0])] * 2})
        eventually(lambda: client.metric(QUEUE) == 8)
        assert client.get("/health").ok and len(decoded) == 1 + LIMITS.batch_size
    assert [len(reply.result().json()["predictions"]) for reply in (first, second)] == [5, 2]


@pytest.mark.parametrize("is_reset", [False, True])
@pytest.mark.parametrize(
    ("path", "content_type"), [("/predict", "image/png"), ("/predict", FORM), (PREDICT, "")]
)
def test_a_client_that_leaves_in_mid_upload_is_not_logged(
    client, monkeypatch, path, content_type, is_reset
):
    records = []
    monkeypatch.setattr("logging.Logger.callHandlers", lambda _, record: records.append(record))
    for pause in (0, 0.05):
        with client.begin(90_000, FORM_START + LARGE[:5000], path, content_type) as connection:
            time.sleep(pause)
            if is_reset:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert client.post("/predict", FILES[0]).ok
    assert not [record.getMessage() for record in records if record.levelno >= logging.WARNING]


BLACK = Image.new("RGB", (8, 8))
NAMELESS = {
    "untyped": (None, FILES[1]),
    "typed": (None, FILES[1], "image/png"),
    "empty_name": ("", FILES[1], "application/octet-stream"),
    "called_text": (None, FILES[1], "text/plain; charset=ISO-8859-1"),
    "valid_utf8": (None, encoded(BLACK, "BMP")),
    "ascii": (None, b"P2 1 1 255 0\n"),
}


@pytest.mark.parametrize("kind", NAMELESS)
def test_an_image_with_no_file_name_is_answered(client, kind):
    field = NAMELESS[kind]
    expected = pytest.approx(top(client.post("/predict", field[1])) | {"file": "photo"}, abs=1e-6)
    assert top(client.post("/predict", files={"photo": field})) == expected
    form = [("file", ("a.png", FILES[0])), ("photo", field)]
    first, second = client.post("/predict", files=form).json()["predictions"]
    assert first["file"] == "a.png" and second == expected


def test_a_field_that_was_meant_as_an_image_gets_an_error_and_other_fields_no_row(client):
    form = [
        ("comment", (None, "Grüße")),
        ("old", (None, "Grüße".encode("latin-1"), "text/plain; charset=latin-1")),
        ("filename", (None, "a.png")),
        ("file", ("", b"", "application/octet-stream")),  # A browser's, with no file chosen.
        ("file", ("a.png", FILES[0])),
        ("file", (None, "cat.jpg")),  # curl's, with no @.
        ("damaged", (None, FILES[0][:20])),
        ("canvas", (None, "data:image/png;base64," + b64(FILES[0])["b64"])),
    ]
    rows = client.post("/predict", files=form).json()["predictions"]
    assert [row["file"] for row in rows] == ["a.png", "file", "damaged", "canvas"]
    assert ["error" in row for row in rows] == [False, True, True, True]


def test_a_forms_transfer_encoding_is_undone(client):
    def form(encoding):
        field = ("a.png", base64.b64encode(LARGE[:50_000]), "image/png")
        return {"file": (*field, {"Content-Transfer-Encoding": encoding})}

    assert top(client.post("/predict", files=form("base64")))["class_name"] == "circle"
    assert client.post("/predict", files=form("rot13")).status_code == 400
