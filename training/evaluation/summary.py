"""Formats scores as text. It does not import TensorFlow, so printing a result is quick."""

from collections.abc import Mapping, Sequence
from typing import Any

_PERCENTAGES = {
    "acc_top1": "top-1",
    "acc_top5": "top-5",
    "balanced_accuracy": "balanced",
    "global_ap": "global AP",
    "mean_ap": "mean AP",
}
_MAX_CLASSES_SHOWN = 20
_UNEVEN_RECALL = 0.1  # The gap between the highest and the lowest class.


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


def full_summary(scores: Mapping[str, Any], always_lists_classes: bool = False) -> str:
    """Adds what top-1 hides: its interval, its baseline, and each recall if they are uneven."""
    lines = [summary(scores)]
    interval = scores.get("intervals", {}).get("acc_top1")
    if interval:
        lines.append(f"The 95% interval of top-1 is {format_interval(interval)}.")
    classes = [row for row in scores["per_class"] if row["num_examples"]]
    if not classes:
        return "\n".join(lines)
    if "acc_majority" in scores:
        commonest = max(classes, key=lambda row: row["num_examples"])["class_name"]
        lines.append(
            f"Always answering the commonest class, {commonest}, would score "
            f"{scores['acc_majority']:.1%}."
        )
    recalls = [row["recall"] for row in classes]
    is_uneven = round(max(recalls) - min(recalls), 6) >= _UNEVEN_RECALL
    if is_uneven:
        lines.append(f"Recall is uneven: from {format_interval([min(recalls), max(recalls)])}.")
    if is_uneven or always_lists_classes:
        lines += _class_table(scores["per_class"])
    return "\n".join(lines)


def format_interval(interval: Sequence[float]) -> str:
    low, high = interval
    return f"{low:.1%} to {high:.1%}"


def format_metrics(scores: Mapping[str, Any], num_classes: int) -> str:
    """Lists the accuracies and the loss on one line."""
    parts = []
    for key, name in _PERCENTAGES.items():
        # With five classes or fewer, top-5 accuracy is always 100%.
        if key == "acc_top5" and num_classes <= 5:
            continue
        if scores.get(key) is not None:
            parts.append(f"{name} {scores[key]:.2%}")
    if scores.get("roc_auc") is not None:
        parts.append(f"ROC AUC {scores['roc_auc']:.3f}")
    if scores["loss"] is None:
        parts.append("loss not finite")
    else:
        parts.append(f"loss {scores['loss']:.4f}")
    return ", ".join(parts)


def _class_table(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    """Returns a line for each class, or for the worst classes if there are many."""
    is_shortened = len(rows) > _MAX_CLASSES_SHOWN
    if is_shortened:
        with_images = [row for row in rows if row["num_examples"]]
        rows = sorted(with_images, key=lambda row: row["recall"])[:_MAX_CLASSES_SHOWN]
    lines = ["precision  recall      95% interval   images  class"]
    for row in rows:
        precision = _percent(row["precision"])
        recall = _percent(row["recall"])
        interval = format_interval(row["recall_interval"]) if row.get("recall_interval") else "-"
        images = f"{row['num_examples']:,}"
        lines.append(
            f"{precision:>9}  {recall:>6}  {interval:>16}  {images:>7}  {row['class_name']}"
        )
    if is_shortened:
        lines.append("These classes have the lowest recall. --json lists them all.")
    return lines


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"
