"""tputrain's entry point."""

import faulthandler
import sys

from tpu_utils import guards
from tputrain import cli, console, streams


def run() -> None:
    console.owns_process = True
    streams.outlive_readers()
    faulthandler.enable(2)
    guards.exit_process(cli.main(sys.argv[1:]))


if __name__ == "__main__":
    run()
