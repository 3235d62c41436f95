"""Loopback stand-ins for Cloud Storage and S3, as fixtures.

    from tests.cloud_storage import gcs, s3  # noqa: F401

Both set this process's environment, which its children inherit. google-cloud-storage is sent here
by STORAGE_EMULATOR_HOST. TensorFlow's client has Google's addresses built in, so the server is also
its HTTPS proxy, and answers the tunnelled requests itself. It forwards nothing. It runs in another
process, because some of TensorFlow's file calls hold the interpreter's lock while they wait.
"""

import contextlib
import datetime
import functools
import http.server
import json
import multiprocessing
import os
import ssl
import threading
import uuid
from multiprocessing.managers import BaseManager, NamespaceProxy
from typing import NamedTuple

import pytest

from tests.gcs_api import CloudStorage

_HOSTS = ("www.googleapis.com", "storage.googleapis.com")

# TensorFlow reads these once, as it loads.
os.environ.setdefault("GCS_RETRY_CONFIG_INIT_DELAY_TIME_US", "1000")
os.environ.setdefault("GCS_RETRY_CONFIG_MAX_DELAY_TIME_US", "1000")
os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "1")


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    scheme = "http"

    def do_CONNECT(self):
        if self.path.partition(":")[0] not in _HOSTS:
            self.send_error(403)
            return
        self.send_response(200)
        self.end_headers()
        super().finish()
        self.request = self.server.tls.wrap_socket(self.request, server_side=True)
        self.setup()
        self.scheme = "https"
        self.close_connection = False

    def do_GET(self):
        body = self._body()
        origin = f"{self.scheme}://{self.headers['Host']}"
        reply = self.server.storage.answer(self.command, self.path, self.headers, body, origin)
        content = json.dumps(reply.body).encode() if isinstance(reply.body, dict) else reply.body
        self.send_response(reply.status)
        for name, value in {**reply.headers, "Content-Length": len(content)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_DELETE = do_GET

    def _body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []  # As TensorFlow sends a file.
        while size := int(self.rfile.readline() or b"0", 16):
            chunks.append(self.rfile.read(size + 2)[:size])
        self.rfile.readline()
        return b"".join(chunks)

    def handle(self):
        with contextlib.suppress(OSError):  # Tests kill clients in mid-request.
            super().handle()

    def finish(self):
        super().finish()
        self.request.close()

    def log_message(self, *_):
        pass


def _write_certificate(path):
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tputrain tests")])
    now = datetime.datetime.now(datetime.timezone.utc)
    day = datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName(list(map(x509.DNSName, _HOSTS))), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.write_bytes(certificate.public_bytes(pem) + private)


class _Served(CloudStorage):
    def __init__(self, certificate):
        super().__init__()
        _write_certificate(certificate)
        server = self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        server.socket.listen(128)
        server.storage = self
        server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.tls.load_cert_chain(certificate)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        self.env = {
            "STORAGE_EMULATOR_HOST": address,
            "https_proxy": address,
            "no_proxy": "127.0.0.1,localhost",
            "CURL_CA_BUNDLE": str(certificate),
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "token",
        }

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class _Remote(NamespaceProxy):
    """The attributes and methods of a `_Served` in the server's process."""

    _exposed_ = (*NamespaceProxy._exposed_, "url", "put", "delete", "names", "fail", "stop")

    def __getattr__(self, name):
        if name in self._exposed_:
            return lambda *args, **kwargs: self._callmethod(name, args, kwargs)
        return super().__getattr__(name)


class _Manager(BaseManager):
    pass


_Manager.register("serve", _Served, _Remote)


@functools.cache
def _server_process():
    manager = _Manager(ctx=multiprocessing.get_context("spawn"))
    manager.start()
    return manager


@pytest.fixture
def gcs(tmp_path_factory, monkeypatch):
    """A `CloudStorage` that is being served, with its clients' environment as `env`."""
    storage = _server_process().serve(tmp_path_factory.mktemp("tls") / "server.pem")
    for name, value in storage.env.items():
        monkeypatch.setenv(name, value)
    yield storage
    storage.stop()


class S3(NamedTuple):
    bucket: str
    client: object
    env: dict

    def url(self, *names):
        return "/".join([f"s3://{self.bucket}", *names])

    @property
    def objects(self):
        listing = self.client.list_objects_v2(Bucket=self.bucket).get("Contents", ())
        keys = [entry["Key"] for entry in listing]
        return {k: self.client.get_object(Bucket=self.bucket, Key=k)["Body"].read() for k in keys}


@pytest.fixture
def s3(monkeypatch):
    """An empty bucket on a moto server."""
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    env = {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1,localhost",
    }
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    bucket = S3(f"bucket-{uuid.uuid4().hex[:8]}", boto3.Session().client("s3"), env)
    bucket.client.create_bucket(Bucket=bucket.bucket)
    yield bucket
    server.stop()
