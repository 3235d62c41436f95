"""Checks, without a TPU, that a run will compile and fit on one. It takes `train`'s flags.

Looks at the plan and the data, runs one step on the CPU, and compiles the steps with the TPU's own
compiler, which --install_compiler sets up. Exits with 2 if a check fails."""

from __future__ import annotations

import functools

from absl.flags import FlagValues

from commands import Result, run_flags, train
from commands.run_flags import number, switch, text
from hparams.errors import UserError
from tpu_utils import devices, topologies
from tpu_utils.compiler import environment
from tpu_utils.jobs import runtimes

_FIGURES = (
    *("hbm_bytes", "eval_hbm_bytes", "flops"),
    *("suggested_grad_accum_steps", "largest_batch_size"),
)


def define(flags: FlagValues) -> None:
    text(flags, "tpu_type", "The TPU to check for, such as v4-8 or v5e-16.")
    text(flags, "runtime_version", "The VM's image; by default the one that suits the TPU.")
    switch(flags, "find_batch_size", "Search for the largest batch that fits.")
    switch(flags, "install_compiler", "Download the TPU compiler into an environment of its own.")
    number(flags, "target_rate", "Images/s that the hosts must supply; else 1,000 a core.", None)
    train.define(flags)


def run(flags: FlagValues, arguments: list[str]) -> Result:
    if flags.install_compiler:
        python = environment.install()
        if not flags.tpu_type:
            return Result({"compiler_python": python}, f"The TPU compiler is ready: {python}")
    tpu_type = run_flags.required(flags, "tpu_type")
    if not environment.find() and flags.find_batch_size:
        raise UserError(f"--find_batch_size needs the TPU compiler. Run `{environment.INSTALL}`.")
    return check(
        flags, tpu_type, flags.runtime_version, search=flags.find_batch_size, rate=flags.target_rate
    )


def check(
    flags: FlagValues,
    tpu_type: str,
    runtime: str | None,
    *,
    stages_data: bool = False,
    search: bool = False,
    rate: int | None = None,
) -> Result:
    """Checks the run that `train`'s flags describe."""
    topology = topologies.parse(tpu_type)
    runtime = runtime or runtimes.default(topology)
    engine = runtimes.engine(topology, runtime, flags.engine)
    devices.find(use_tpu=False)  # Keeps TensorFlow off a TPU that this machine may have.
    request = run_flags.request(flags)

    from serving.export import Destination
    from training.preflight import suite
    from training.preflight.checks import table

    check_export = functools.partial(Destination, flags.export_dir, flags.export_format, engine)
    setting = suite.Setting(
        topology, runtime, engine, flags.model_dir, flags.export_dir, stages_data, check_export
    )
    checks = suite.run(request, setting, search=search, rate=rate)
    statuses = [each.status for each in checks]
    failed, skipped = statuses.count("failed"), statuses.count("skipped")
    data = {
        "ok": not failed,
        "checks": [
            {key: getattr(each, key) for key in ("name", "status", "detail", "fix")}
            for each in checks
        ],
        "hbm_limit_bytes": topology.hbm_bytes,
        **dict.fromkeys(_FIGURES),
        **{name: value for each in checks for name, value in each.figures.items()},
    }
    verdict = f"{failed} check(s) failed" if failed else "No check failed"
    verdict += f", and {skipped} did not run." if skipped else "."
    return Result(data, f"{table(checks)}\n\n{verdict}", 2 if failed else 0)
