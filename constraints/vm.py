"""Writes the package versions for TPU VMs to tputrain/jobs/pins/.

Run it as `python -m constraints.vm`. Existing pins are kept, unless you add `--upgrade`.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tpu_utils import wheels
from tputrain.jobs import pins


def resolve(name: str, output: Path, *uv_options: str) -> None:
    """Resolves the requirements of one stack for the VM's platform, and writes them to `output`."""
    stack = pins.STACKS[name]
    with tempfile.TemporaryDirectory() as scratch:
        requirements = Path(scratch, "wanted.in")
        requirements.write_text(
            "\n".join([stack.tensorflow, *stack.others, *wheels.requirements()])
        )
        excluded = Path(scratch, "excluded.in")
        excluded.write_text("libtpu")  # `pins.STACKS` gives its version.
        command = [
            sys.executable,
            "-m",
            "uv",
            "pip",
            "compile",
            str(requirements),
            *uv_options,
            "--quiet",
            "--no-header",
            "--no-annotate",
            f"--output-file={output}",
            f"--python={sys.executable}",
            f"--python-version={stack.python}",
            "--python-platform=x86_64-manylinux_2_31",
            f"--excludes={excluded}",
        ]
        if stack.is_on_image:
            command.append("--no-emit-package=tensorflow")
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    for stack_name in pins.STACKS:
        resolve(stack_name, pins.path(stack_name), *sys.argv[1:])
