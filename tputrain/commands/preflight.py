"""`tputrain preflight`."""

import math

from hparams.errors import UserError
from hparams.resolve import Choices
from tpu_utils import devices, topologies
from tputrain.api.requests import Preflight, Recipe
from tputrain.api.results import Checks, Compiler
from tputrain.checks.checks import Check, failure, table
from tputrain.checks.compiler import environment
from tputrain.checks.setting import Setting
from tputrain.commands.common import early_checks, settings
from tputrain.commands.common.flag_checks import required
from tputrain.jobs import runtimes


def run(request: Preflight) -> Checks | Compiler:
    if request.install_compiler:
        python = environment.install()
        if not request.tpu_type:
            return Compiler(compiler_python=python)
    return check(request)


def refuse_photos(request: Recipe) -> None:
    """A job does not take a folder of images."""
    devices.stay_off_tpu()
    _refuse_photos(settings.choices(request))


def _refuse_photos(choices: Choices) -> None:
    from tputrain.commands.common import image_folders

    image_folders.refuse(choices)


def check(request: Preflight, stages_data: bool = False, max_hours: float | None = None) -> Checks:
    """`stages_data` says that a job will copy the data to its bucket, and `max_hours` is its
    limit."""
    topology = topologies.parse(required(request, "tpu_type"))
    if not environment.find() and request.find_batch_size:
        raise UserError(
            f"--find_batch_size needs the TPU compiler. Run `{environment.INSTALL}`.",
            code="no_compiler",
        )
    if not 0 <= (request.chip_price or 0) < math.inf:
        raise UserError(
            f"--chip_price={request.chip_price} must be dollars a chip-hour, such as 0.5.",
            code="bad_flag_value",
        )
    runtime = request.runtime_version or runtimes.default(topology, request.engine)
    engine = runtimes.engine(topology, runtime, request.engine)
    setting = Setting(topology, runtime, engine, stages_data, max_hours)
    checks = setting.in_full(_checks(request, setting))
    return Checks.from_json(
        {
            "ok": all(each.status != "failed" for each in checks),
            "checks": [each._asdict() for each in checks],
            "hbm_limit_bytes": topology.hbm_bytes,
            **{name: value for each in checks for name, value in each.figures.items()},
        }
    )


def _checks(request: Preflight, setting: Setting) -> list[Check]:
    devices.stay_off_tpu()
    choices = settings.choices(request)
    try:
        early_checks.check_data(choices)
    except UserError as error:
        return [failure("data", error)]
    _refuse_photos(choices)

    from tputrain.checks import suite

    return suite.run(request, choices, setting)


def describe(found: Checks | Compiler) -> str:
    if isinstance(found, Compiler):
        return f"The TPU compiler is ready: {found.compiler_python}"
    return table(found.checks)


def exit_code(request: Preflight, found: Checks | Compiler) -> int:
    return 2 if isinstance(found, Checks) and not found.ok else 0
