"""Defines the API's exceptions. They mirror `hparams.errors`, which callers never import."""

from typing import Any


class _Coded(BaseException):
    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code  # Stable from release to release, unlike the message.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.code)


class UserError(_Coded, Exception):
    """A mistake that you can fix. The message gives the cause and the fix."""

    __module__ = "tputrain"


class Failure(_Coded, Exception):
    """A fault that is not in the request, such as a full disk or a loss that is not finite."""

    __module__ = "tputrain"


class GateFailed(_Coded, Exception):
    """A gate that you asked for, such as `max_loss`, was not passed."""

    __module__ = "tputrain"


class Interrupted(_Coded, KeyboardInterrupt):
    """The work stopped with its progress saved. The same call resumes it."""

    __module__ = "tputrain"
