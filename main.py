"""tputrain's entry point: parse, dispatch, exit code."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import sys
import traceback
from collections.abc import Sequence

from hparams import urls
from hparams.errors import Failure, GateFailed, Interrupted, UserError
from tpu_utils import guards
from tputrain import actions, console, streams
from tputrain.cli import parsing

_EXIT_CODES = {UserError: 2, GateFailed: 3, Interrupted: 75, Failure: 1}


def main(argv: Sequence[str]) -> int:
    verbose = "--verbose" in argv  # Until the flags have been read.
    try:
        call = parsing.parse(argv)
        if isinstance(call, str):
            print(call)
            return 0
        console.set_up(verbose := call.flags.verbose)
        call.warn_of_repeats()
        # Whatever a library or a user's model prints must not get into the result.
        with contextlib.redirect_stdout(sys.stderr):
            result = actions.run(call.request)
    except (UserError, GateFailed, Interrupted, Failure, KeyboardInterrupt) as error:
        if verbose:
            traceback.print_exc()
        if isinstance(error, KeyboardInterrupt):
            error = Interrupted("Interrupted. Run the same command again to go on.")
        message = urls.redact_text(str(error))
        print(message if isinstance(error, Interrupted) else f"Error: {message}", file=sys.stderr)
        guards.record_error(message)
        return next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))
    command = actions.module_for(call.request, "tputrain.cli")
    print(json.dumps(result.to_json()) if call.flags.json else command.describe(result))
    return command.exit_code(call.request, result) if hasattr(command, "exit_code") else 0


def run() -> None:
    console.owns_process = True
    streams.outlive_readers()
    faulthandler.enable(2)
    try:
        code = main(sys.argv[1:])
    except Exception:
        traceback.print_exc()
        code = 1
    guards.leave(code)


if __name__ == "__main__":
    run()
