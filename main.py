"""tputrain's entry point: parse, dispatch, exit code."""

from __future__ import annotations

import contextlib
import json
import sys
import traceback
from collections.abc import Sequence

from commands import cli, console, streams
from hparams.errors import Failure, Interrupted, UserError

_EXIT_CODES = {UserError: 2, Interrupted: 75, Failure: 1}


def main(argv: Sequence[str]) -> int:
    verbose = "--verbose" in argv  # Until the flags have been read.
    try:
        call = cli.parse(argv)
        if isinstance(call, str):
            print(call)
            return 0
        console.set_up(verbose := call.flags.verbose)
        # Whatever a library or a user's model prints must not get into the result.
        with contextlib.redirect_stdout(sys.stderr), console.explained_errors():
            result = call.run()
    except (UserError, Interrupted, Failure, KeyboardInterrupt) as error:
        if verbose:
            traceback.print_exc()
        if isinstance(error, KeyboardInterrupt):
            error = Interrupted("Interrupted. Run the same command again to go on.")
        print(error if isinstance(error, Interrupted) else f"Error: {error}", file=sys.stderr)
        return next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind))
    print(json.dumps(result.data) if call.flags.json else result.text)
    return result.exit_code


def run() -> None:
    console.owns_process = True
    streams.outlive_readers()
    sys.exit(main(sys.argv[1:]))


if __name__ == "__main__":
    run()
