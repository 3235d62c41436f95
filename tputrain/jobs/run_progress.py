"""Reads how far a job's run has come, from its bucket and without loading TensorFlow."""

from __future__ import annotations

import re
from typing import Any

from tpu_utils import buckets, storage
from tputrain.jobs.ledger import read_json
from training.run import archive, upgrade


def last_checkpoint_step(model_dir: str) -> int | None:
    checkpoint_state = buckets.open_folder(model_dir).read("checkpoint") or b""
    match = re.search(rb'^model_checkpoint_path: ".*-(\d+)"', checkpoint_state)
    return int(match[1]) if match else None


def stored_scores(model_dir: str) -> dict[str, Any] | None:
    """Returns the scores of the run's model so far: the best on validation, otherwise the last."""
    stored_best = read_json(buckets.open_folder(storage.join(model_dir, "archive")), "best.json")
    best = upgrade.best_scores(stored_best) if stored_best else None
    if best and archive.chooses_model(best["split"]):
        return best
    stored_metrics = read_json(buckets.open_folder(model_dir), "metrics.json") or {}
    evaluations = upgrade.metrics(stored_metrics, lambda: best)["evaluations"]
    return evaluations[-1] if evaluations else None
