"""A checkpoint's answer for each evaluation image, as a CSV file."""

from __future__ import annotations

import string
from collections.abc import Iterable
from typing import Any

from tputrain.data import outputs, spreadsheet
from tputrain.reports.answers import Answer, Classifier
from training.evaluation.evaluator import Evaluator


def write(path: str, evaluator: Evaluator, prefix: str) -> None:
    config, source = evaluator.config, evaluator.source
    answers = (answer for answer, _ in Classifier(evaluator.leakage, config, source, prefix))
    write_answers(path, answers, source.class_names)


def write_answers(path: str, answers: Iterable[Answer], names: tuple[str, ...]) -> None:
    """One row to each image, sorted by file."""
    rows = (_row(answer, names) for answer in sorted(answers, key=_by_file))
    spreadsheet.write(path, outputs.ANSWER_COLUMNS, rows)


def _by_file(answer: Answer) -> tuple[str, int, str]:
    """SHARD:9 comes before SHARD:10."""
    return answer.file.rstrip(string.digits), len(answer.file), answer.file


def _row(answer: Answer, names: tuple[str, ...]) -> dict[str, Any]:
    return {
        "file": answer.file,
        "label": "|".join(names[label] for label in answer.labels),
        "answer": None if answer.guess is None else names[answer.guess],
        "probability": None if answer.guess is None else answer.probability,
        "correct": answer.is_correct,
        "seen": answer.seen,
    }
