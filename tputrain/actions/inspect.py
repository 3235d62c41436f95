import dataclasses
import logging

from hparams import resolve
from hparams.errors import UserError
from tpu_utils import access, lazy, storage, topologies
from tputrain.actions import early, settings
from tputrain.actions.checking import warn_unused
from tputrain.api.requests import Inspect
from tputrain.api.results import Inspection

_log = logging.getLogger(__name__)


def run(request: Inspect) -> Inspection:
    if request.preview is not None and not str(request.preview).lower().endswith(".png"):
        raise UserError(f"--preview takes the name of a .png file, not {request.preview!r}.")
    grid, folder = (
        storage.absolute(x) if x else None for x in (request.preview, request.preview_dir)
    )
    if folder:
        access.probe(folder, write=True)
    else:
        warn_unused(request, "preview_count", *("tpu_type", "model_name", "init_from") * (not grid))
    topology = topologies.parse(request.tpu_type) if request.tpu_type else None
    choices = settings.choices(request)
    early.check_data(choices)
    lazy.import_tensorflow()

    from tpu_utils.runtime import Device
    from tputrain.actions import photos
    from tputrain.data import inspection, preview

    with photos.for_a_look(choices) as choices:
        found = inspection.inspect(resolve.data_config(choices), sample=request.sample)
        if not found.splits:
            raise UserError(f"{found.problems[0].message} {found.problems[0].fix}".rstrip())
        if (grid or folder) and found.ok:
            preview.of_run(choices, Device.like(topology), grid, folder, request.preview_count)
            return dataclasses.replace(found, preview=grid, preview_dir=folder)
    if grid or folder:
        _log.warning("No preview is drawn until the errors are mended.")
    return found
