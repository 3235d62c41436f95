from collections.abc import Sequence

from tputrain.api.requests import Predict
from tputrain.api.results import Answer, DemoRun, Prediction, Predictions


def describe(found: Predictions | DemoRun) -> str:
    lines = []
    for row in found.predictions:
        ranked: Sequence[Answer | Prediction] = row.top_k or (row,)
        answers = (f"{each.class_name} {each.probability:.1%}" for each in ranked)
        lines.append(f"{row.file}: " + (f"error: {row.error}" if row.error else ", ".join(answers)))
    return "\n".join(lines)


def exit_code(request: Predict, found: Predictions) -> int:
    return 2 if all(row.error for row in found.predictions) else 0
