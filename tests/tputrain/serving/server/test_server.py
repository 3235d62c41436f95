import contextlib
import gc
import gzip
import io
import re
import shutil
import signal
import socket
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from tests.conftest import finish, start, tputrain
from tests.tputrain.serving.photos import damaged_jpeg, encoded
from tests.tputrain.serving.server.conftest import (
    FILES,
    LIMITS,
    PREDICT,
    RELEASE,
    SAVED_MODEL,
    TFLITE,
    Client,
    b64,
    copy_version,
    eventually,
    serving,
)
from tputrain.serving.server import app, lifecycle, uploads

QUEUE = "tputrain_queue_images"


def top(reply):
    return reply.json()["predictions"][0]


@contextlib.contextmanager
def held(client):
    """Keeps the model busy with a first request. Yields a pool, and the later batches' sizes."""
    release, sizes, run = threading.Event(), [], client.runtime.run

    def slowly(images, signature):
        sizes.append(len(images))
        release.wait()
        return run(images, signature)

    # In this order, `run` stays patched until every request is answered.
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(LIMITS.queue) as pool:
        patch.setattr(client.runtime, "run", slowly)
        pool.submit(client.post, "/predict", FILES[0])
        eventually(lambda: sizes)
        sizes.clear()
        try:
            yield pool, sizes
        finally:
            release.set()


def test_an_upload_is_answered_as_by_predict(client):
    paths = sorted(RELEASE.glob("images/validation/*/0000.png"))
    expected = tputrain("predict", *paths, export_dir=RELEASE / "export", top_k=2).json
    names = ["a.png", "ü 1.png", "c", "d.png", "notes.txt"]
    files = [("file", pair) for pair in zip(names, [*FILES, b"text"], strict=True)]
    reply = client.post("/predict?top_k=2", files=files).json()
    *rows, bad = reply["predictions"]
    assert reply["version"] == 7 and bad.keys() == {"file", "error"}
    assert [row["file"] for row in reply["predictions"]] == names
    rows.append(top(client.post("/predict?top_k=2", encoded(Image.open(paths[0]), "TIFF"))))
    for row, other in zip(rows, expected["predictions"] * 2, strict=False):
        assert row.keys() == other.keys()
        for ours, theirs in zip(row["top_k"], other["top_k"], strict=True):
            assert ours == pytest.approx(theirs, abs=1e-6)


def test_a_format_that_takes_pixels_is_served_alike(client, tmp_path):
    shutil.copytree(TFLITE, tmp_path / "shapes/1")
    body = {"inputs": [b64(file) for file in FILES]}
    expected = client.post(PREDICT, json=body).json()["outputs"]
    with serving(tmp_path / "shapes") as lite:
        found = lite.post(PREDICT, json=body).json()["outputs"]
        assert lite.post("/predict", damaged_jpeg()).status_code == 400
    np.testing.assert_allclose(*(x.pop("probabilities") for x in (found, expected)), atol=1e-5)
    assert found == expected


def test_a_wrong_upload_is_explained(client):
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    for reply, message in [
        (client.post("/predict"), "the file is empty"),
        (client.post("/predict", files={"file": ("a.jpg", b"text")}), "a.jpg: not an image"),
        (client.post("/predict", files={"file": (None, "cat.jpg")}), "-F file=@cat.jpg"),
        (client.post("/predict", b"--x\r\nno", headers=form), "cannot be read"),
        (client.post("/predict?top_k=0", FILES[0]), "at least 1"),
    ]:
        assert reply.status_code == 400 and message in reply.json()["error"]


def test_malformed_http_gets_400_and_stays_out_of_the_log(client, caplog, monkeypatch):
    monkeypatch.setattr(lifecycle._log, "handlers", [caplog.handler])
    for encoding in ("gzip", "br"):
        assert (
            client.post(PREDICT, b"{}", headers={"Content-Encoding": encoding}).status_code == 400
        )
    assert client.get("/predict").headers["Allow"] == "POST"
    assert not [record for record in caplog.records if record.exc_info]


@pytest.mark.both_stacks
def test_waiting_requests_share_a_batch_and_a_bad_image_fails_alone(client):
    alone = [top(client.post("/predict", file)) for file in FILES]
    with held(client) as (pool, sizes), pytest.MonkeyPatch.context() as patch:
        submitted = []
        submit = app.Batcher.submit

        def submit_and_record(*arguments):
            futures = submit(*arguments)
            submitted.append(futures)
            return futures

        patch.setattr(app.Batcher, "submit", submit_and_record)
        replies = []
        for file in [FILES[0], damaged_jpeg(), *FILES[1:]]:
            replies.append(pool.submit(client.post, "/predict", file))
            eventually(lambda: len(submitted) == len(replies))
    bad = replies.pop(1).result()
    assert bad.status_code == 400 and "damaged" in bad.json()["error"]
    assert [top(reply.result()) for reply in replies] == [pytest.approx(a, abs=1e-6) for a in alone]
    assert sizes[0] == LIMITS.batch_size


def test_a_full_queue_answers_503_while_the_model_is_still_busy(client):
    with held(client) as (pool, _):
        waiting = pool.submit(client.post, PREDICT, json={"instances": [b64(FILES[0])] * 6})
        eventually(lambda: client.metric(QUEUE) == 7)
        assert client.post(PREDICT, json={"instances": [b64(FILES[0])] * 2}).status_code == 503
        with client.begin(len(FILES[0]), FILES[0]):
            eventually(lambda: client.metric(QUEUE) == 8)
            refused = client.post("/predict", FILES[0])
            assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
            assert "--max_queue" in refused.json()["error"] and client.get("/health").ok
        eventually(lambda: client.metric(QUEUE) == 7)  # The client that left holds no place.
    assert waiting.result().ok and client.metric(QUEUE) == 0


def test_what_is_over_a_limit_gets_413(client):
    large, wide = bytes(LIMITS.body_bytes + 1), encoded(Image.new("1", (1001, 1000)), "PNG")
    for reply, message in [
        (client.post(PREDICT, large), "100,000 bytes"),
        (client.post(PREDICT, iter([large])), "100,000 bytes"),
        (client.post(PREDICT, gzip.compress(large), headers={"Content-Encoding": "gzip"}), "bytes"),
        (client.post("/predict", files={"file": io.BytesIO(large)}), "100,000 bytes"),
        (client.post("/predict", wide[:50]), "1,000,000 pixels"),
        (client.post(PREDICT, json={"inputs": [b64(wide)]}), "1,000,000 pixels"),
        (client.post(PREDICT, json={"inputs": [b64(FILES[0])] * 9}), "9 images"),
    ]:
        assert reply.status_code == 413 and message in reply.json()["error"]
    with client.begin(10**12) as connection:  # From the header alone.
        assert connection.recv(12) == b"HTTP/1.1 413"
    assert client.post("/predict", encoded(Image.new("1", (1000, 1000)), "PNG")).ok


def test_a_stalled_upload_and_a_failing_model_cost_only_their_request(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(client.runtime, "run", lambda *_: 1 / 0)
        assert client.post("/predict", FILES[0]).status_code == 500
        patch.setattr(uploads, "BODY_SECONDS", 0.05)
        with client.begin(10) as connection:
            assert connection.recv(12) == b"HTTP/1.1 408"
    assert client.post("/predict", FILES[0]).ok and client.metric(QUEUE) == 0


def test_metrics_count_requests_and_images(client):
    names = 'tputrain_requests_total{code="200",route="v1"}', "tputrain_batch_size_sum"
    before = [client.metric(name) for name in names]
    client.post(PREDICT, json={"instances": [b64(FILES[0])] * 3})
    assert [client.metric(name) - n for name, n in zip(names, before, strict=True)] == [1, 3]
    assert client.metric("tputrain_model_version") == 7


@pytest.mark.parametrize(
    "source", [TFLITE, pytest.param(SAVED_MODEL, marks=pytest.mark.slow)], ids=["tflite", "saved"]
)
def test_versions_come_and_go_and_no_request_fails(tmp_path, source):
    folder = tmp_path / "shapes"
    folder.mkdir()
    copy_version(folder / "1", source, class_names=["old"] * 4)
    replies, done = [], threading.Event()

    def states():
        found = client.get("/v1/models/shapes").json()["model_version_status"]
        return {each["version"]: (each["state"], each["status"]["error_code"]) for each in found}

    def ask():
        while not done.wait(0.03):
            replies.append(client.post("/predict", FILES[0]))

    with serving(folder) as client, ThreadPoolExecutor() as pool:
        asking = pool.submit(ask)
        first = weakref.ref(client.runtime._model)
        client.runtime.cycle = client.runtime  # Now only a collection can free it.
        # A frozen object is not listed, and no collection has to scan it.
        assert not any(tracked is first() for tracked in gc.get_objects())
        try:
            eventually(lambda: replies)
            (folder / "2").mkdir()  # A copy in progress, by hand.
            shutil.copytree(folder / "1/assets.extra", folder / "2/assets.extra")
            (folder / "2/saved_model.pb").write_bytes(b"part")
            eventually(lambda: states() == {"1": ("AVAILABLE", "OK"), "2": ("END", "UNKNOWN")})
            shutil.rmtree(folder / "2")
            copy_version(folder / "2", source, class_names=["new"] * 4)
            eventually(lambda: replies[-1].json()["version"] == 2 and not first())
            assert states() == {"1": ("END", "OK"), "2": ("AVAILABLE", "OK")}
            shutil.rmtree(folder / "2")
            eventually(lambda: replies[-1].json()["version"] == 1)
        finally:
            done.set()
        asking.result()
    answers = {(reply.json()["version"], top(reply)["class_name"]) for reply in replies}
    assert answers == {(1, "old"), (2, "new")}


def test_the_command_listens_on_loopback_and_drains_on_sigterm(tmp_path):
    process = start("serve", export_dir=shutil.copytree(TFLITE, tmp_path / "export/1"), port=0)
    try:
        line = next(line for line in process.stderr if line.startswith("Serving"))
        client = Client(int(re.search(r"1 of export at http://127.0.0.1:(\d+)", line)[1]))
        with client.begin(len(FILES[0]), FILES[0][:10]) as connection:
            eventually(lambda: client.metric("tputrain_uploads") == 1)
            process.send_signal(signal.SIGTERM)
            next(line for line in process.stderr if line.startswith("Stopping"))
            with pytest.raises(ConnectionRefusedError):
                client.begin(0)
            connection.sendall(FILES[0][10:])
            reply = connection.makefile("rb").read()
        assert reply.startswith(b"HTTP/1.1 200") and b'"class_name": "circle"' in reply
    except BaseException:
        process.kill()
        raise
    assert finish(process).json["requests"] >= 2


def test_mistakes_at_the_start(tmp_path, monkeypatch):
    assert tputrain("serve", export_dir=tmp_path, port=0).refusal == "no_export"
    assert tputrain("serve", export_dir=tmp_path, host="").refusal == "bad_flag_value"
    assert tputrain("serve", export_dir=tmp_path, port=70000).refusal == "cannot_listen"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert tputrain("serve", export_dir=tmp_path, port=port).refusal == "cannot_listen"
    monkeypatch.setitem(sys.modules, "aiohttp", None)
    outcome = tputrain("serve", export_dir=tmp_path)
    assert outcome.refusal == "missing_extra"
    assert "pip install '.[serve]'" in outcome.error


def test_a_connection_is_kept_only_if_its_body_was_read(client):
    assert "Connection" not in client.post("/predict", FILES[0]).headers
    assert client.post("/v1/models/other:predict", FILES[0]).headers["Connection"] == "close"


def test_a_batch_that_tensorflow_cancels_is_run_again_in_parts(client, monkeypatch):
    def at_most_two(self, images):
        if len(images) > 2:
            raise tf.errors.CancelledError(None, None, "Function was cancelled")
        return tf.constant(images)

    monkeypatch.setattr("tputrain.serving.runtimes._SavedModelRuntime._batch", at_most_two)
    reply = client.post(PREDICT, json={"instances": [b64(FILES[0])] * 3})
    assert reply.ok and len(reply.json()["predictions"]) == 3
