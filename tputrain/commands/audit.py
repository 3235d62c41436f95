"""`tputrain audit`."""

from hparams import resolve
from hparams.errors import UserError, printable
from tpu_utils import devices, storage
from tputrain.api.requests import Audit, OnDevice
from tputrain.api.results import Audited
from tputrain.commands.common import early_checks, settings
from tputrain.commands.common.flag_checks import required, warn_unused
from tputrain.data import outputs

_MOST_SUSPECTS = 5


def run(request: Audit) -> Audited:
    data_dir = storage.absolute(required(request, "data_dir"))
    folder = storage.absolute(required(request, "output"))
    if outputs.is_inside(folder, data_dir):
        raise UserError(
            f"The audit would write among the data in {data_dir}. Choose another --output.",
            code="output_among_data",
        )
    outputs.check_audit_folder(folder)
    if init_from := str(request.init_from or "") or None:
        placement = settings.place(request.copy_as(OnDevice))
    else:
        warn_unused(request, "image_size", "engine", "use_tpu")
        placement = devices.stay_off_tpu()
    choices = resolve.Choices(user=settings.user_overrides(request))
    if placement.is_alone:
        early_checks.check_data(choices)
        early_checks.check_weights(choices.user.get("train.ft_init_ckpt"))
    device = settings.connect(placement) if init_from else None

    from tputrain.commands.common import image_folders
    from tputrain.data.audit import embeddings, findings, summary, tables
    from tputrain.data.audit.records import Records
    from tputrain.reports.audit import with_page

    with image_folders.for_a_look(choices) as choices:
        records = Records.open(resolve.data_config(choices))
        embed = embeddings.embedder(records, choices, device) if device else None
        found = findings.find(records, embed)
        result = summary.summarise(records, found, init_from, folder)
        result = with_page(result, records, found, data_dir)
    tables.write(result)
    storage.write_bytes(result.path, result.html.encode())
    return result


def describe(found: Audited) -> str:
    splits = ", ".join(f"{count:,} {name}" for name, count in found.splits.items())
    twins = sum(len(each.images) for each in found.near_duplicates)
    lines = [
        f"Audited {sum(found.splits.values()):,} images: {splits}",
        f"Near-duplicates: {twins:,} images in {len(found.near_duplicates):,} set(s)",
    ]
    if found.num_leaked is None:
        lines.append("Leaked: not known, since the data has no training split")
    elif found.num_eval_images:
        harm = ", so scores will flatter the model" * bool(found.num_leaked)
        lines.append(
            f"Leaked: {found.num_leaked:,} of the {found.num_eval_images:,} evaluation images have "
            f"a near-duplicate in training{harm}"
        )
    kinds = ["blank", "dark", "blurred"]
    if found.outliers is not None:
        kinds.append("outliers")
    lines += [", ".join(f"{kind}: {len(getattr(found, kind)):,}" for kind in kinds).capitalize()]
    lines += [
        *_labels(found),
        "",
        f"Review {found.path}, and edit corrections.csv beside it.",
        "Then run `tputrain convert` on the images as before, into a new --data_dir, and add:",
        f"  {found.convert_flags}",
    ]
    return "\n".join(lines)


def _labels(found: Audited) -> list[str]:
    if not found.init_from:
        return ["To check labels and find outliers too, add --init_from=hf://facebook/dinov2-small"]
    if found.suspect_labels is None:
        return [
            "Labels: not checked. That takes two classes, and a class with images in two groups."
        ]
    wrong = [each for each in found.suspect_labels if each.believed_wrong]
    if found.probe_accuracy is None:
        agreement = "this run may have learnt others; published weights would find them"
    else:
        agreement = f"the probe agrees with {found.probe_accuracy:.1%} of all"
    return [
        f"Labels believed wrong: {len(wrong):,} ({agreement})",
        *(
            printable(f"  {x.file}: {x.label or '(none)'} -> {x.suggested or '(none)'}")
            for x in wrong[:_MOST_SUSPECTS]
        ),
    ]
