"""Reads how far a job's run has come, from its bucket and without loading TensorFlow."""

from __future__ import annotations

import re
from typing import Any

from tpu_utils import buckets, storage
from tputrain.jobs.ledger import read_json
from training.run import archive


def last_checkpoint_step(model_dir: str) -> int | None:
    checkpoint_state = buckets.open_folder(model_dir).read("checkpoint") or b""
    match = re.search(rb'^model_checkpoint_path: ".*-(\d+)"', checkpoint_state)
    return int(match[1]) if match else None


def stored_scores(model_dir: str) -> dict[str, Any] | None:
    """Returns the scores of the run's model so far: the best on validation, otherwise the last."""
    best = read_json(buckets.open_folder(storage.join(model_dir, "archive")), "best.json")
    if best and archive.chooses_model(best["split"]):
        return best
    metrics = read_json(buckets.open_folder(model_dir), "metrics.json") or {}
    evaluations = metrics.get("evaluations")
    return evaluations[-1] if evaluations else None
