"""The errors that the server answers a request with."""

from aiohttp import http, web

from tputrain.data.images import TooLarge, Unreadable

# What aiohttp raises for a request that is not valid HTTP.
MALFORMED_HTTP = (web.RequestPayloadError, http.HttpProcessingError)


class HttpError(Exception):
    """It is answered with `status`, and with `{"error": message}` as in TensorFlow Serving."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def for_unreadable_image(name: str, error: Unreadable) -> HttpError:
    return HttpError(f"{name}: {error}", 413 if isinstance(error, TooLarge) else 400)
