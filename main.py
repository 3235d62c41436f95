"""tputrain's entry point."""

import faulthandler
import gc
import sys

from tpu_utils import guards
from tputrain import cli, console, streams


def run() -> None:
    console.owns_process = True
    streams.outlive_readers()
    faulthandler.enable(2)
    try:
        exit_code = cli.main(sys.argv[1:])
    except Exception:  # A process that is one of several must still leave through `exit_process`.
        console.print_traceback()
        exit_code = 1
    gc.freeze()  # Or Python would search every module's objects for garbage as it exits.
    guards.exit_process(exit_code)


if __name__ == "__main__":
    run()
