"""Puts a comparison into words. It does not import TensorFlow, so printing a result is quick."""

from __future__ import annotations

from hparams.errors import abbreviate
from tputrain.api.results import ClassChange, Page

METRIC_NAMES = {"acc_top1": "top-1", "sample_f1": "mean F1"}
_MAX_CLASSES_NAMED = 5


def in_words(page: Page) -> str:
    """Returns the verdict's sentence, and then one for each reason to doubt it."""
    assert page.runs and page.metric and page.difference is not None
    old, new = page.runs
    points = abs(100 * page.difference)
    direction = "higher" if page.difference > 0 else "lower"
    change = f"{points:.1f} points {direction}" if page.difference else "the same"
    if page.interval is None:
        finding = f"{new.name} gets no verdict against {old.name} with --max_images"
    elif page.interval[0] > 0:
        finding = f"{new.name} is better than {old.name}"
    elif page.interval[1] < 0:
        finding = f"{new.name} is worse than {old.name}"
    else:
        finding = f"{new.name} is not clearly better or worse than {old.name}"

    unknown = [run.name for run in page.runs if run.scores and run.scores.num_seen is None]
    chosen = [run.name for run in page.runs if run.scores and run.scores.chose_model]
    images = f"{page.num_examples:,} images"
    if not unknown:
        images += " that neither was trained on"
    sentences = [f"{finding}: its {METRIC_NAMES[page.metric]} is {change}, on {images}."]
    if unknown:
        sentences.append(f"It is not known whether {' or '.join(unknown)} was trained on them.")
    if len(chosen) == 2:
        sentences.append("Both checkpoints were chosen on these images, which favours both.")
    elif chosen:
        sentences.append(f"The checkpoint of {chosen[0]} was chosen on these, which favours it.")
    num_untested = len(_untested_classes(page))
    if num_untested:
        sentences.append(f"There is no image to compare on for {num_untested:,} of the classes.")
    if page.removed_classes:
        sentences.append(f"This leaves out the classes that {new.name} no longer has.")
    return " ".join(sentences)


def gate(page: Page) -> str | None:
    """Says whether --margin was met."""
    if page.margin is None:
        return None
    assert page.difference is not None
    loss = f"a loss of more than {100 * page.margin:g} points"
    if page.not_worse:
        return f"Passed: the interval rules out {loss}."
    text = f"Not passed: the interval does not rule out {loss}."
    if page.difference > -page.margin:
        text += " More images would make it narrower."
    return text


def remarks(page: Page) -> list[str]:
    """Says which images were left out, which belong together, and which had other labels."""
    assert page.left_out is not None
    counts = {
        "that one of the models was trained on": page.left_out.trained_on,
        "in a group with a training image": page.left_out.in_trained_group,
        "of a class that only one model has": page.left_out.of_other_class,
    }
    reasons = [f"{count:,} {reason}" for reason, count in counts.items() if count]
    lines = []
    if reasons:
        lines.append(f"Images left out: {'; '.join(reasons)}.")
    if page.num_groups != page.num_examples:
        lines.append(
            f"The images are in {page.num_groups:,} group(s), which makes the intervals wider."
        )
    if page.num_relabelled:
        lines.append(
            f"{page.num_relabelled:,} of the images have other labels in a run's own data. Both "
            "models are scored on the same labels."
        )
    return lines


def describe(page: Page) -> list[str]:
    assert page.verdict and page.difference is not None and page.classes is not None
    difference = f"Difference: {format_points(page.difference)} points"
    if page.interval:
        difference += f" (95% interval {' to '.join(map(format_points, page.interval))})"
    lines = [page.verdict, f"{difference}. Fixed {page.num_fixed:,}, broke {page.num_broken:,}."]
    lost = [row for row in page.classes if (row.difference or 0) < 0]
    gained = [row for row in reversed(page.classes) if (row.difference or 0) > 0]
    for heading, rows in (("Recall gained", gained), ("Recall lost", lost)):
        if rows:
            lines.append(f"{heading}: {_list_changes(rows)}")
    if page.added_classes:
        lines.append(f"New classes: {', '.join(page.added_classes)}")
    if page.removed_classes:
        lines.append(f"Removed classes: {', '.join(page.removed_classes)}")
    untested = _untested_classes(page)
    if untested:
        lines.append(f"Classes with no image: {abbreviate(untested)}")
    return lines + remarks(page)


def _untested_classes(page: Page) -> list[str]:
    return [row.class_name for row in page.classes or [] if not row.num_examples]


def format_points(difference: float) -> str:
    return f"{100 * difference:+.1f}" if difference else "0.0"


def _list_changes(rows: list[ClassChange]) -> str:
    parts = [
        f"{row.class_name} from {row.old_recall:.1%} to {row.new_recall:.1%}"
        for row in rows[:_MAX_CLASSES_NAMED]
    ]
    if len(rows) > _MAX_CLASSES_NAMED:
        parts.append(f"and {len(rows) - _MAX_CLASSES_NAMED} more")
    return ", ".join(parts)
