from tputrain.api.results import Scores
from training.description import summary

_MOST_CLASSES = 20


def describe(scores: Scores) -> str:
    classes, note = scores.per_class, []
    if len(classes) > _MOST_CLASSES:
        present = [row for row in classes if row.num_examples]
        classes = sorted(present, key=lambda row: row.recall or 0)[:_MOST_CLASSES]
        note = ["These classes have the lowest recall. --json lists them all."]
    rows = [
        f"{_percent(c.precision):>9}  {_percent(c.recall):>6}  {c.num_examples:>7,}  {c.class_name}"
        for c in classes
    ]
    header = "precision  recall   images  class"
    return "\n".join([summary(scores.to_json()), "", header, *rows, *note])


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"
