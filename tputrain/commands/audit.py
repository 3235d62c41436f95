"""`tputrain audit`: finds near-duplicates, poor images and wrong labels in a data set."""

from hparams import resolve
from hparams.errors import UserError, printable
from tpu_utils import devices, storage
from tputrain.api.requests import Audit, OnDevice
from tputrain.api.results import Audited
from tputrain.commands.common import early_checks, settings
from tputrain.commands.common.flag_checks import required, warn_unused
from tputrain.data import outputs

_MAX_SUSPECTS_SHOWN = 5


def run(request: Audit) -> Audited:
    data_dir = storage.absolute(required(request, "data_dir"))
    output_dir = storage.absolute(required(request, "output"))
    if outputs.is_inside(output_dir, data_dir):
        raise UserError(
            f"The audit would write among the data in {data_dir}. Choose another --output.",
            code="output_inside_input",
        )
    outputs.check_audit_folder(output_dir)

    # Only the backbone that --init_from names needs an accelerator.
    init_from = str(request.init_from) if request.init_from else None
    if init_from:
        placement = settings.place(request.copy_as(OnDevice))
    else:
        warn_unused(request, "image_size", "engine", "use_tpu")
        placement = devices.stay_off_tpu()
    choices = resolve.Choices(user=settings.user_overrides(request))
    if placement.is_alone:
        early_checks.check_data(choices)
        early_checks.check_weights(choices.user.get("train.ft_init_ckpt"))
    device = settings.connect(placement) if init_from else None

    # These load TensorFlow, which must wait until the device is chosen.
    from tputrain.commands.common import image_folders
    from tputrain.data.audit import (
        embeddings,
        findings,
        images,
        next_steps,
        review,
        summary,
        tables,
    )
    from tputrain.data.audit.records import Records
    from tputrain.reports.audit import with_page

    review_path = storage.join(output_dir, outputs.CORRECTIONS_NAME)
    earlier_review = review.read(review_path, resolve.data_config(choices).data.encoding)
    with image_folders.for_inspection(choices) as of_records:
        records = Records.open(resolve.data_config(of_records))
        backbone = None
        if device:
            backbone = embeddings.Backbone(records, records.pooled.num_examples, of_records, device)
        reviewed = review.apply(earlier_review, images.read(records), records.source.class_names)
        values = backbone.embed(records) if backbone else None
        found = findings.find(reviewed, values, records.source.num_classes, records.is_multi_label)

        if of_records == choices:
            steps = next_steps.for_records(records.source, review_path)
        else:
            class_names = storage.absolute(request.class_names) if request.class_names else None
            steps = next_steps.for_image_folder(data_dir, review_path, class_names)
        result = summary.summarise(records, reviewed, found, init_from, output_dir, steps)
        result = with_page(result, records, found, data_dir)
    tables.write_corrections(review_path, records, reviewed, found)
    tables.write_groups(result)
    storage.write_bytes(result.path, result.html.encode())
    return result


def describe(result: Audited) -> str:
    splits = ", ".join(f"{count:,} {name}" for name, count in result.splits.items())
    num_duplicates = sum(len(group.images) for group in result.near_duplicates)
    image_counts = (
        f"Blank: {len(result.blank):,}, dark: {len(result.dark):,}, "
        f"blurred: {len(result.blurred):,}"
    )
    if result.outliers is not None:
        image_counts += f", outliers: {len(result.outliers):,}"
    lines = [
        f"Audited {sum(result.splits.values()):,} images: {splits}",
        f"Near-duplicates: {num_duplicates:,} images in {len(result.near_duplicates):,} set(s)",
        *_leakage_lines(result),
        image_counts,
        *_label_lines(result),
    ]
    if result.num_decided:
        lines.append(f"Labels already decided: {result.num_decided:,}")
    if result.num_to_exclude:
        lines.append(
            f"Excluded in corrections.csv, but still in the data: {result.num_to_exclude:,}"
        )
    lines.append("")
    lines.append(f"Review {result.path}, and fill in `label` or `exclude` in corrections.csv.")
    for step in result.next_steps:
        lines.append(f"{step.description}:")
        lines.append(f"  {step.command}")
    if result.leak_advice:
        lines += ["", result.leak_advice]
    return "\n".join(lines)


def _leakage_lines(result: Audited) -> list[str]:
    """Says how many evaluation images have a near-duplicate in the training split."""
    if result.num_leaked is None:
        return ["Leaked: not known, since the data has no training split"]
    if not result.num_eval_images:
        return []
    line = (
        f"Leaked: {result.num_leaked:,} of the {result.num_eval_images:,} evaluation images have "
        "a near-duplicate in training"
    )
    if result.num_leaked:
        line += ", so scores will be too high"
    return [line]


def _label_lines(result: Audited) -> list[str]:
    """Lists the labels that are most likely wrong, or says why labels were not checked."""
    if not result.init_from:
        return ["To check labels and find outliers too, add --init_from=hf://facebook/dinov2-small"]
    if result.suspect_labels is None:
        return [
            "Labels: not checked. That needs at least two classes, and a class whose images are "
            "not all near-duplicates of each other."
        ]
    if result.probe_accuracy is None:
        note = (
            "the --init_from run may have memorised more wrong labels; "
            "use published weights to find those"
        )
    else:
        note = f"a linear probe agrees with {result.probe_accuracy:.1%} of all labels"
    lines = [f"Suspect labels: {len(result.suspect_labels):,} ({note})"]
    for suspect in result.suspect_labels[:_MAX_SUSPECTS_SHOWN]:
        label = suspect.label or "(none)"
        suggested = suspect.suggested or "(none)"
        lines.append(printable(f"  {suspect.file}: {label} -> {suggested}"))
    return lines
