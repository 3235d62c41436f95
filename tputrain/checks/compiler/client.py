"""Sends a program to the compiler's process, and reads its answer."""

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

# The number of cores in each of the slices below. A larger slice changes only the all-reduces.
MAX_REPLICAS = 8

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
# The worker does not inherit these. They would change the answer, or load another library.
_REMOVED_VARIABLE_PREFIXES = ("TPU_", "LIBTPU_", "JAX_", "XLA_", "PJRT_", "MEGASCALE_")
_WORKER_VARIABLES = {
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
    """The compiler's answer. All figures are per core."""

    fits: bool
    hbm_bytes: int  # The memory that the program needs.
    limit_bytes: int  # The memory that a program may use.
    flops: float | None = None  # None if the program does not fit.
    cached: bool = False
    listing: str | None = None  # The optimised HLO as text, with `study_layout`.


class JaxLoop(NamedTuple):
    """The JAX engine's loop around a step: the last arguments of `jax_programs.with_arguments`."""

    steps: int  # Per call.
    is_rows: tuple[bool, ...] = ()  # For each result of evaluation, whether it is per example.
    eval_steps: int = 0


def compile_hlo(
    hlo: bytes,
    generation: str,
    replicas: int,
    description: str,
    *,
    jax_loop: JaxLoop | None = None,
    signature: tuple = (),
    study_layout: bool = False,
) -> Compiled:
    """Compiles a serialised HLO module, or finds the answer in the cache.

    `description` is shown in the progress bar. With `jax_loop`, the JAX engine's whole loop is
    compiled, which needs `signature`: the fields of `tracing.Hlo` that follow the program.
    `study_layout` forces uint8 arguments into row-major order, and also returns the listing.
    """
    python = environment.find()
    if python is None:
        raise UserError(
            f"The TPU compiler is not installed. Run `{environment.INSTALL}`.", code="no_compiler"
        )
    request = {
        "slice": _SLICES[generation],
        "replicas": replicas,
        "jax_loop": jax_loop,
        "signature": signature if jax_loop else None,
        "study_layout": study_layout,
        "cache": storage.cache_folder("compiled"),
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "program.pb").write_bytes(hlo)
        (folder / "request.json").write_text(json.dumps(request))
        _run_worker(python, folder, description)
        answer = json.loads((folder / "answer.json").read_text())
    if "rejected" in answer:
        reason = textwrap.shorten(answer["rejected"], 600)
        raise Rejected(f"The TPU compiler rejected the program: {reason}")
    return Compiled(**answer)


def _run_worker(python: str, folder: Path, description: str) -> None:
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_REMOVED_VARIABLE_PREFIXES)
    }
    env = inherited | _WORKER_VARIABLES
    command = [python, "-I", str(_WORKER), str(folder)]
    log_path = folder / "log"
    with (
        log_path.open("wb") as log,
        subprocess.Popen(command, env=env, stdout=log, stderr=log) as process,
        progress.bar(description, None, "s", bar_format="{desc}: {elapsed}", leave=False) as bar,
    ):
        try:
            while not _ends_within_a_second(process):
                bar.update()
        finally:
            process.kill()  # For Ctrl-C, which the compiler's threads would ignore for minutes.
    if process.returncode == -signal.SIGKILL:
        raise Failure(
            "The compiler was killed, probably because this machine ran out of memory. Free some "
            "memory and try again.",
            code="compiler_killed",
        )
    if process.returncode:
        last_lines = " ".join(log_path.read_text(errors="replace").splitlines()[-3:])
        raise Failure(
            f"The compiler in {python} exited with code {process.returncode}: {last_lines}\n"
            f"Unset {environment.VARIABLE} if it is set, and run `{environment.INSTALL}`.",
            code="compiler_crashed",
        )


def _ends_within_a_second(process: subprocess.Popen) -> bool:
    try:
        process.wait(timeout=1)
    except subprocess.TimeoutExpired:
        return False
    return True
