import dataclasses
import logging

from hparams import resolve
from hparams.errors import UserError
from tpu_utils import storage, topologies
from tputrain.actions import settings
from tputrain.actions.checking import warn_unused
from tputrain.api.requests import Inspect
from tputrain.api.results import Inspection

_log = logging.getLogger(__name__)


def run(request: Inspect) -> Inspection:
    if request.preview is None:
        warn_unused(request, "tpu_type", "model_name", "init_from")
    elif not str(request.preview).lower().endswith(".png"):
        raise UserError(f"--preview takes the name of a .png file, not {request.preview!r}.")
    topology = topologies.parse(request.tpu_type) if request.tpu_type else None
    choices = settings.choices(request)

    from tpu_utils.runtime import Device
    from tputrain.actions import photos
    from tputrain.data import audit, preview

    with photos.for_a_look(choices) as choices:
        found = audit.audit(resolve.data_config(choices), sample=request.sample)
        if not found.splits:
            raise UserError(f"{found.problems[0].message} {found.problems[0].fix}".rstrip())
        if request.preview and found.ok:
            path = storage.absolute(request.preview)
            storage.write_bytes(path, preview.of_run(choices, Device.like(topology)))
            return dataclasses.replace(found, preview=path)
    if request.preview:
        _log.warning("No preview is drawn until the errors are mended.")
    return found
