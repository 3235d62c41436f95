"""Serves the labelling page on loopback.

The page writes a user's file, and shows their photos. So a request must name this server as its
host, which a site that has pointed its own name at 127.0.0.1 cannot do, and must come from the
page.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import sys
import threading
import webbrowser
from collections.abc import Iterator
from http import HTTPStatus, server
from importlib import resources
from typing import Any

from hparams.errors import UserError
from tputrain.data import images
from tputrain.data.label.photos import Photos
from tputrain.data.label.tabs import Tabs

ADDRESS = "127.0.0.1"

_MAX_BODY_BYTES = 2**20
_FILES = {
    "/": ("page.html", "text/html; charset=utf-8"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PICTURE = re.compile(r"/(large|small)/([0-9a-f]{16})")  # By its pixel digest, and never a path.
_MAX_SIDES = {"large": 1400, "small": 640}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@contextlib.contextmanager
def serving(
    listener: socket.socket, photos: Photos, tabs: Tabs, stop: threading.Event
) -> Iterator[str]:
    """Serves from other threads, and yields the page's address. The page may set `stop`."""
    with _Server(listener, photos, tabs, stop) as running:
        threading.Thread(target=running.serve_forever, args=(0.1,), daemon=True).start()
        try:
            yield f"http://{running.hosts[0]}"
        finally:
            running.shutdown()


def show(url: str) -> None:
    """Opens the user's browser, if they are at a terminal on a desktop."""
    has_desktop = sys.platform != "linux" or {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys()
    if has_desktop and sys.stderr.isatty():
        webbrowser.open(url)


class _Server(server.ThreadingHTTPServer):
    def __init__(
        self, listener: socket.socket, photos: Photos, tabs: Tabs, stop: threading.Event
    ) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        port = listener.getsockname()[1]
        self.hosts = [f"{ADDRESS}:{port}", f"localhost:{port}"]
        self.photos = photos
        self.image_by_digest = {digest: image for image, digest in enumerate(photos.digests)}
        self.tabs = tabs
        self.stop = stop

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exc_info()[1], ConnectionError):  # A tab may close at any time.
            super().handle_error(request, client_address)


class _Handler(server.BaseHTTPRequestHandler):
    server: _Server
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        picture = _PICTURE.fullmatch(self.path)
        if not self._is_from_page():
            self._refuse(HTTPStatus.FORBIDDEN, f"Open http://{self.server.hosts[0]}.")
        elif self.path in _FILES:
            name, content_type = _FILES[self.path]
            self._send(resources.files(__package__).joinpath(name).read_bytes(), content_type)
        elif picture and picture[2] in self.server.image_by_digest:
            self._send_picture(self.server.image_by_digest[picture[2]], _MAX_SIDES[picture[1]])
        else:
            self._refuse(HTTPStatus.NOT_FOUND, "There is no such page or image.")

    def do_POST(self) -> None:
        length = self.headers.get("Content-Length", "")
        if not self._is_from_page():
            self._refuse(HTTPStatus.FORBIDDEN, "Only the page itself may send answers.")
        elif self.path != "/api":
            self._refuse(HTTPStatus.NOT_FOUND, "Send answers to /api.")
        elif self.headers.get_content_type() != "application/json":  # A form cannot send that.
            self._refuse(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Send JSON.")
        elif not length.isdecimal() or int(length) > _MAX_BODY_BYTES:
            self._refuse(HTTPStatus.BAD_REQUEST, "The length is missing, or too large.")
        else:
            self._act(self.rfile.read(int(length)))

    def log_message(self, format: str, *arguments: Any) -> None:
        """Requests are not logged."""

    def _is_from_page(self) -> bool:
        """Programs send neither of the last two headers. Any site may link to the page."""
        host = self.headers.get("Host")
        site = self.headers.get("Sec-Fetch-Site", "none")
        return (
            host in self.server.hosts
            and self.headers.get("Origin") in (None, f"http://{host}")
            and (site in ("same-origin", "none") or self.path == "/")
        )

    def _act(self, body: bytes) -> None:
        try:
            message = json.loads(body)
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            self._refuse(HTTPStatus.BAD_REQUEST, "Send a JSON object.")
        elif message.get("action") == "stop":
            self._send_json({})
            self.server.stop.set()
        else:
            try:
                view = self.server.tabs.handle(message)
            except UserError as error:
                self._refuse(HTTPStatus.BAD_REQUEST, str(error))
            except OSError as error:
                self._refuse(HTTPStatus.INSUFFICIENT_STORAGE, f"Cannot write the file: {error}.")
            else:
                self._send_json(view)

    def _send_picture(self, image: int, max_side: int) -> None:
        try:
            picture = self.server.photos.picture(image, max_side)
        except (OSError, images.Unreadable):
            self._refuse(HTTPStatus.NOT_FOUND, "The image can no longer be read.")
        else:
            content_type = f"image/{picture.format.lower()}"
            self._send(picture.content, content_type, caching="private, max-age=600")

    def _refuse(self, status: HTTPStatus, message: str) -> None:
        self._send_json({"error": message}, status)

    def _send_json(self, value: Any, status: HTTPStatus = HTTPStatus.OK) -> None:
        self._send(json.dumps(value).encode(), "application/json", status)

    def _send(
        self,
        content: bytes,
        content_type: str,
        status: HTTPStatus = HTTPStatus.OK,
        caching: str = "no-store",
    ) -> None:
        self.send_response(status)
        for name, value in _HEADERS.items():
            self.send_header(name, value)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("Cache-Control", caching)
        self.end_headers()
        self.wfile.write(content)
