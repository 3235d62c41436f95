"""Hands a program to the compiler's process, and reads its answer."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import tempfile
import textwrap
from pathlib import Path
from typing import NamedTuple

from hparams.errors import Failure, UserError
from tpu_utils import progress, storage
from tputrain.checks.compiler import environment

MOST_REPLICAS = 8  # Of the slices below. A larger one changes only the cross-replica sums.

_WORKER = Path(__file__).with_name("worker.py")
_SLICES = {
    "v2": "v2:2x2",
    "v3": "v3:2x2",
    "v4": "v4:2x2x2",
    "v5e": "v5e:2x4",
    "v5p": "v5p:2x2x2",
    "v6e": "v6e:2x4",
    "tpu7x": "tpu7x:2x2x1",
}
# Settings for a real TPU, or for another JAX, would change the answer or load another library.
_FOREIGN_SETTINGS = ("TPU_", "LIBTPU_", "JAX_", "XLA_", "PJRT_", "MEGASCALE_")
_SETTINGS = {
    "JAX_PLATFORMS": "cpu",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "TPU_LOG_DIR": "disabled",
    # With these three, libtpu does not ask Google's metadata server where it is.
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5litepod-8",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


class Rejected(Exception):
    """The program cannot run on a TPU at any batch size."""


class Compiled(NamedTuple):
    fits: bool
    hbm_bytes: int  # Of one core.
    limit_bytes: int  # What the compiler may use of it.
    flops: float | None = None  # Of one core. Unknown if the program does not fit.
    cached: bool = False
    listing: str | None = None


class Loop(NamedTuple):
    """What `jax_programs.with_arguments` takes, after the step and the mesh."""

    steps: int
    is_rows: tuple[bool, ...] = ()
    eval_steps: int = 0


def compile_hlo(
    hlo: bytes,
    generation: str,
    replicas: int,
    title: str,
    *,
    looped: tuple[tuple, Loop] | None = None,
    study_layout: bool = False,
) -> Compiled:
    """Compiles a serialised HLO module, or finds the answer in the cache.

    With `looped`, the rest of its `tracing.Hlo` and a loop, it compiles the JAX engine's program.
    `study_layout` pins uint8 arguments to the host's row-major order, and asks for the listing.
    """
    python = environment.find()
    if python is None:
        raise UserError(
            f"The TPU compiler is not installed. Run `{environment.INSTALL}`.", code="no_compiler"
        )
    request = {
        "slice": _SLICES[generation],
        "replicas": replicas,
        "looped": looped,
        "study_layout": study_layout,
        "cache": storage.cache_folder("compiled"),
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "program.pb").write_bytes(hlo)
        (folder / "request.json").write_text(json.dumps(request))
        _run(python, folder, title)
        answer = json.loads((folder / "answer.json").read_text())
    if "rejected" in answer:
        raise Rejected(f"The TPU compiler refused it: {textwrap.shorten(answer['rejected'], 600)}")
    return Compiled(**answer)


def _run(python: str, folder: Path, title: str) -> None:
    env = {
        name: text for name, text in os.environ.items() if not name.startswith(_FOREIGN_SETTINGS)
    }
    command, log = [python, "-I", str(_WORKER), str(folder)], folder / "log"
    with (
        log.open("wb") as output,
        subprocess.Popen(command, env=env | _SETTINGS, stdout=output, stderr=output) as process,
        progress.bar(title, None, "s", bar_format="{desc}: {elapsed}", leave=False) as bar,
    ):
        try:
            while not _has_ended(process):
                bar.update()
        finally:
            process.kill()  # After Ctrl-C. The compiler's threads would not notice for minutes.
    if process.returncode == -signal.SIGKILL:
        raise Failure(
            "The compiler was killed, likely for want of memory. Free some and try again.",
            code="compiler_killed",
        )
    if process.returncode:
        words = " ".join(log.read_text(errors="replace").splitlines()[-3:])
        raise Failure(
            f"The compiler in {python} ended with code {process.returncode}: {words}\n"
            f"Unset {environment.VARIABLE} if it is set, and run `{environment.INSTALL}`.",
            code="compiler_crashed",
        )


def _has_ended(process: subprocess.Popen) -> bool:
    try:
        process.wait(timeout=1)
    except subprocess.TimeoutExpired:
        return False
    return True
