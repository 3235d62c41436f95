from hparams import resolve
from hparams.errors import UserError
from tpu_utils import devices, lazy, storage
from tputrain.actions import early, settings
from tputrain.actions.checking import required, warn_unused
from tputrain.api.requests import Audit, OnDevice
from tputrain.api.results import Audited
from tputrain.data import outputs


def run(request: Audit) -> Audited:
    data_dir = storage.absolute(required(request, "data_dir"))
    folder = storage.absolute(required(request, "output"))
    if outputs.is_inside(folder, data_dir):
        raise UserError(
            f"The audit would write among the data in {data_dir}. Choose another --output."
        )
    outputs.check_audit_folder(folder)
    if init_from := str(request.init_from or "") or None:
        placement = settings.place(request.narrowed(OnDevice))
    else:
        warn_unused(request, "image_size", "engine", "use_tpu")
        placement = devices.stay_off_tpu()
    choices = resolve.Choices(user=settings.user_overrides(request))
    if placement.is_alone:
        early.check_data(choices)
        early.check_weights(choices.user.get("train.ft_init_ckpt"))
    lazy.import_tensorflow()
    device = settings.connect(placement) if init_from else None

    from tputrain.actions import photos
    from tputrain.data.audit import embeddings, findings, summary, tables
    from tputrain.data.audit.records import Records
    from tputrain.reports.audit import with_page

    with photos.for_a_look(choices) as choices:
        records = Records.open(resolve.data_config(choices))
        embed = embeddings.embedder(records, choices, device) if device else None
        found = findings.find(records, embed)
        result = summary.summarise(records, found, init_from, folder)
        result = with_page(result, records, found, data_dir)
    tables.write(result)
    storage.write_bytes(result.path, result.html.encode())
    return result
