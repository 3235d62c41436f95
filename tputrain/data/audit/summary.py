"""Turns the findings into the command's result, which names files and classes."""

from __future__ import annotations

from input_pipeline.sources import digests
from tpu_utils import storage
from tputrain.api.results import Audited, AuditedImage, NearDuplicates, NextStep, SuspectLabel
from tputrain.data import outputs
from tputrain.data.audit.findings import Findings
from tputrain.data.audit.images import Images
from tputrain.data.audit.records import Records
from training import initial


def summarise(
    records: Records,
    images: Images,
    findings: Findings,
    init_from: str | None,
    output_dir: str,
    next_steps: list[NextStep],
) -> Audited:
    """Returns the result without its page."""

    def audited(image: int, measure: float | None = None) -> AuditedImage:
        return AuditedImage(
            file=images.files[image],
            split=records.split_name(image),
            label=records.label_text(images.labels[image]),
            measure=measure,
        )

    flawed = {}
    for flaw, measures in findings.flawed.items():
        flawed[flaw] = [audited(image, round(measure, 3)) for image, measure in measures.items()]
    duplicate_sets = [
        NearDuplicates(
            images=[audited(image) for image in members],
            num_leaked=num_leaked if records.has_train else None,
        )
        for members, num_leaked in zip(findings.duplicate_sets, findings.leaks_by_set, strict=True)
    ]
    suspects = [
        SuspectLabel(
            file=images.files[suspect.image],
            split=records.split_name(suspect.image),
            label=records.label_text(images.labels[suspect.image]),
            suggested=records.label_text(suspect.suggested),
            confidence=round(suspect.confidence, 4),
            believed_wrong=suspect.believed_wrong,
        )
        for suspect in findings.label_check.suspects
    ]

    accuracy = findings.label_check.accuracy
    has_checked_labels = accuracy is not None
    if has_checked_labels and _may_have_trained_on(init_from, records):
        accuracy = None
    eval_splits = records.splits[1:] if records.has_train else records.splits
    return Audited(
        splits={split.name: split.num_examples for split in records.splits},
        init_from=init_from,
        num_eval_images=sum(split.num_examples for split in eval_splits),
        num_leaked=findings.num_leaked if records.has_train else None,
        num_decided=int((images.is_decided & ~images.is_excluded).sum()),
        num_to_exclude=int(images.is_excluded.sum()),
        near_duplicates=duplicate_sets,
        probe_accuracy=accuracy,
        suspect_labels=suspects if has_checked_labels else None,
        outliers=flawed.get("outliers"),
        blank=flawed["blank"],
        dark=flawed["dark"],
        blurred=flawed["blurred"],
        path=storage.join(output_dir, outputs.AUDIT_PAGE_NAME),
        corrections=storage.join(output_dir, outputs.CORRECTIONS_NAME),
        groups=storage.join(output_dir, outputs.GROUPS_NAME),
        next_steps=next_steps,
        html="",
    )


def _may_have_trained_on(init_from: str | None, records: Records) -> bool:
    """Whether the backbone is a run that may have trained on some of the images.

    Its features then hold their labels, wrong ones too, whichever fold they are in.
    """
    history = initial.inherited_history(init_from)
    if not history.changes:
        return False
    seen = history.has_seen(digests.of_split(records.source, records.pooled))
    return seen is None or bool(seen.any())
