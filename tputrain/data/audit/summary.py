"""From findings to the result, which names files and classes. It has no page yet."""

from __future__ import annotations

from typing import Any

import numpy as np

from input_pipeline.sources import digests
from tpu_utils import storage
from tputrain.api.results import Audited, AuditedImage, SuspectLabel, Twins
from tputrain.data import outputs
from tputrain.data.audit.findings import Findings
from tputrain.data.audit.records import Records
from training import initial


def summarise(records: Records, found: Findings, init_from: str | None, folder: str) -> Audited:
    def named(ids: list[int]) -> str:
        return "|".join(records.source.class_names[i] for i in ids)

    def about(image: int) -> dict[str, Any]:
        split = records.splits[records.split_of[image]].name
        return {"file": found.files[image], "split": split, "label": named(found.labels[image])}

    def num_leaked(is_leaked: np.ndarray) -> int | None:
        return int(is_leaked.sum()) if records.has_train else None

    splits = {split.name: split.num_examples for split in records.splits}
    values: dict[str, Any] = {
        "splits": splits,
        "init_from": init_from,
        "num_eval_images": sum([*splits.values()][records.has_train :]),
        "num_leaked": num_leaked(found.is_leaked),
        "near_duplicates": [
            Twins(
                images=[AuditedImage(**about(image)) for image in twins],
                num_leaked=num_leaked(found.is_leaked[twins]),
            )
            for twins in found.twins
        ],
        "probe_accuracy": found.verdict.accuracy,
        "suspect_labels": [
            SuspectLabel(
                **about(image),
                suggested=named(suggested),
                confidence=round(confidence, 4),
                believed_wrong=is_wrong,
            )
            for image, suggested, confidence, is_wrong in found.verdict.suspects
        ],
        "outliers": None,
        "path": storage.join(folder, outputs.AUDIT_PAGE_NAME),
        "corrections": storage.join(folder, outputs.CORRECTIONS_NAME),
        "groups": storage.join(folder, outputs.GROUPS_NAME),
    }
    if found.verdict.accuracy is None:
        values["suspect_labels"] = None
    elif _may_have_learnt(init_from, records):
        values["probe_accuracy"] = None
    for kind, images in found.flawed.items():
        values[kind] = [AuditedImage(**about(i), measure=round(x, 3)) for i, x in images.items()]
    return Audited(**values, html="")


def _may_have_learnt(init_from: str | None, records: Records) -> bool:
    """Whether the backbone is a run that may have trained on some of the images. Its features
    then hold their labels, wrong ones too, whichever fold they are in."""
    past = initial.inherited_history(init_from)
    if not past.changes:
        return False
    seen = past.has_seen(digests.of_split(records.source, records.pooled))
    return seen is None or bool(seen.any())
