"""Opens the socket of a command that serves. That comes first, to report a busy port at once."""

import socket

from hparams.errors import UserError


def listen(host: str, port: int, flags: str = "--port") -> socket.socket:
    """`flags` are those that the user could change."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError, TypeError) as error:
        raise UserError(
            f"Cannot listen on port {port} of {host}: {error}. Give another {flags}.",
            code="cannot_listen",
        ) from error
