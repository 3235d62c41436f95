"""A checkpoint's prediction for each evaluation image, as a CSV file."""

from __future__ import annotations

import string
from collections.abc import Iterable
from typing import Any

from tputrain.data import outputs, spreadsheet
from tputrain.reports.answers import Answer, EvaluationPass
from training.evaluation.evaluator import Evaluator


def write(path: str, evaluator: Evaluator, prefix: str) -> None:
    """Classifies the evaluation split with the checkpoint at `prefix`, and writes the CSV file."""
    evaluation = EvaluationPass(evaluator.leakage, evaluator.config, evaluator.source, prefix)
    answers = (answer for answer, _ in evaluation)
    write_answers(path, answers, evaluator.source.class_names)


def write_answers(path: str, answers: Iterable[Answer], class_names: tuple[str, ...]) -> None:
    """Writes one row for each image, sorted by file name."""
    probability_columns = spreadsheet.probability_columns(class_names)
    rows = []
    for answer in sorted(answers, key=_file_sort_key):
        row = _row(answer, class_names)
        if answer.predicted is not None and answer.probabilities is not None:
            row |= zip(probability_columns, answer.probabilities.tolist(), strict=True)
        rows.append(row)
    spreadsheet.write(path, [*outputs.ANSWER_COLUMNS, *probability_columns], rows)


def _file_sort_key(answer: Answer) -> tuple[str, int, str]:
    """Sorts by file name, with a trailing number in numeric order: SHARD:9 before SHARD:10."""
    return answer.file.rstrip(string.digits), len(answer.file), answer.file


def _row(answer: Answer, class_names: tuple[str, ...]) -> dict[str, Any]:
    return {
        "file": answer.file,
        "label": "|".join(class_names[label] for label in answer.labels),
        "answer": None if answer.predicted is None else class_names[answer.predicted],
        "probability": None if answer.predicted is None else answer.probability,
        "correct": answer.is_correct,
        "seen": answer.seen,
    }
