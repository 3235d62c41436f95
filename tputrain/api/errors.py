"""What the API raises. The core has twins of these, which a caller's process never imports."""


class UserError(Exception):
    """A mistake that you can mend. The message gives the cause and the fix."""

    __module__ = "tputrain"


class Failure(Exception):
    """A fault that is not in the request, such as a full disk or a loss that is not finite."""

    __module__ = "tputrain"


class GateFailed(Exception):
    """A gate that you asked for, such as `max_loss`, was not passed."""

    __module__ = "tputrain"


class Interrupted(KeyboardInterrupt):
    """The work stopped with its progress saved. The same call goes on with it."""

    __module__ = "tputrain"
