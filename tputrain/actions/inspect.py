import dataclasses
import logging
import posixpath

from hparams import resolve
from hparams.errors import UserError
from tpu_utils import lazy, storage, topologies
from tputrain.actions import early, settings
from tputrain.actions.checking import output_file, warn_unused
from tputrain.api.requests import Inspect
from tputrain.api.results import Inspection
from tputrain.data import outputs

_log = logging.getLogger(__name__)


def run(request: Inspect) -> Inspection:
    if request.preview is not None and not str(request.preview).lower().endswith(".png"):
        raise UserError(f"--preview takes the name of a .png file, not {request.preview!r}.")
    grid = output_file(request, "preview")
    folder = storage.absolute(request.preview_dir) if request.preview_dir else None
    if folder:
        outputs.check_preview_folder(folder)
    else:
        warn_unused(request, "preview_count", *("tpu_type", "model_name", "init_from") * (not grid))
    topology = topologies.parse(request.tpu_type) if request.tpu_type else None
    choices = settings.choices(request)
    early.check_data(choices)
    lazy.import_tensorflow()

    from tpu_utils.runtime import Device
    from tputrain.actions import photos
    from tputrain.data import inspection, preview

    if grid:
        _check_apart_from_images(posixpath.dirname(grid), "preview", choices)
    if folder:
        _check_apart_from_images(folder, "preview_dir", choices)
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


def _check_apart_from_images(folder: str, flag: str, choices: resolve.Choices) -> None:
    """In a folder below --data_dir, previews would be taken for images of a class."""
    from tputrain.data.convert import photo_folder

    data = resolve.data_config(choices).data
    top = data.data_dir
    if not top or outputs.is_inside(top, folder):
        return
    if outputs.is_inside(folder, top) and photo_folder.find(data):
        raise UserError(f"--{flag} would add to the images in {top}. Choose another --{flag}.")
