"""Formats scores as text. It does not import TensorFlow, so printing a result is quick."""

from collections.abc import Mapping
from typing import Any

_PERCENTAGES = {
    "acc_top1": "top-1",
    "acc_top5": "top-5",
    "balanced_accuracy": "balanced",
    "global_ap": "global AP",
    "mean_ap": "mean AP",
}


def summary(scores: Mapping[str, Any]) -> str:
    """Says which checkpoint was scored on which images, and gives its scores."""
    details = f"{scores['num_examples']:,} images"
    if scores.get("probe"):
        checkpoint = "Probe"
    else:
        checkpoint = f"Step {scores['step']}"
        details += f", {scores['weights']} weights"
    if scores.get("tta"):
        details += ", with test-time augmentation"
    if scores.get("chose_model"):
        details += "; the best checkpoint was selected on this split"

    num_classes = len(scores["per_class"])
    text = f"{checkpoint}, {scores['split']} ({details}): {format_metrics(scores, num_classes)}"
    if scores["without_seen"]:
        unseen = format_metrics(scores["without_seen"], num_classes)
        text += f"\nWithout the {scores['num_seen']:,} that it trained on: {unseen}"
    return text


def format_metrics(scores: Mapping[str, Any], num_classes: int) -> str:
    """Lists the accuracies and the loss on one line."""
    parts = []
    for key, name in _PERCENTAGES.items():
        # With five classes or fewer, top-5 accuracy is always 100%.
        if key == "acc_top5" and num_classes <= 5:
            continue
        if scores.get(key) is not None:
            parts.append(f"{name} {scores[key]:.2%}")
    if scores["loss"] is None:
        parts.append("loss not finite")
    else:
        parts.append(f"loss {scores['loss']:.4f}")
    return ", ".join(parts)
