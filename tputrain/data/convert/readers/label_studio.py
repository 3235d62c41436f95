"""Label Studio's JSON, JSON-MIN and CSV exports. Each control of its form is a column."""

from __future__ import annotations

import collections
import json
import posixpath
from typing import Any, NamedTuple

from hparams.errors import UserError, abbreviate
from tputrain.api.base import as_list
from tputrain.data.convert import table
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.labels import sheet
from tputrain.data.convert.labels.sheet import Sheet
from tputrain.data.convert.readers.sources import LabelFile
from tputrain.data.convert.table import Skipped

_BOOKKEEPING = (
    "id",
    "annotator",
    "annotation_id",
    "created_at",
    "updated_at",
    "lead_time",
    "agreement",
)
_ROW_KEYS = {"annotation_id", "annotator"}

Fields = dict[str, Any]


class _Task(NamedTuple):
    data: Fields
    answers: list[Fields]  # One to an annotation.


def is_task(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("data"), dict)
        and bool(value.keys() & {"annotations", "completions"})
    )


def from_json(source: LabelFile, content: Any) -> Sheet | None:
    if not isinstance(content, list):
        return None
    controls = as_list(source.request.label_column)
    try:
        if any(map(is_task, content)):
            tasks = [_task(task) for task in content]
            controls = controls or [_only_control(tasks, source.path)]
        elif any(isinstance(x, dict) and x.keys() >= _ROW_KEYS for x in content):
            tasks = _from_rows(content)
        else:
            return None
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(
            f"{source.path} is not as Label Studio exports it ({error!r}). "
            "Export it again as JSON.",
            code="bad_annotation",
        ) from None

    every_control = {key for task in tasks for answer in task.answers for key in answer}
    records = []
    skipped = []
    for data, answers in tasks:
        votes = [
            {k: x for k, x in each.items() if k in controls or not controls} for each in answers
        ]
        if votes and all(vote == votes[0] for vote in votes):
            # What was imported under a control's name is not the annotator's answer.
            records.append({k: x for k, x in data.items() if k not in every_control} | answers[0])
            continue
        reason = "its annotations disagree" if votes else "not annotated"
        for path in filter(_is_path, data.values()):
            skipped += [Skipped(source.images.name(x), reason) for x in source.images.find(path)]
    if not records:
        raise UserError(
            f"No task in {source.path} has annotations that agree. Label some first.",
            code="no_labels",
        )
    # Ticking nothing is an answer only where several boxes may be ticked.
    for key in controls:
        if any(isinstance(x.get(key), list) and len(x[key]) > 1 for x in records):
            records = [{key: [], **record} for record in records]
    return sheet.of_records(
        source.path, records, "annotated task", label_headers=controls, skipped=skipped
    )


def from_csv(source: LabelFile, found: Sheet) -> Sheet | None:
    """It has the rows of JSON-MIN."""
    if not _ROW_KEYS | {"id", "lead_time"} <= set(found.headers):
        return None
    rows = zip(*map(table.values, found.columns), strict=True)
    return from_json(source, [dict(zip(found.headers, map(_parsed, x), strict=True)) for x in rows])


def _parsed(cell: str) -> Any:
    try:
        return json.loads(cell) if cell.startswith(("{", "[")) else cell
    except (ValueError, RecursionError):
        return cell


def _task(task: Fields) -> _Task:
    """A skipped task's annotation and a model's predictions are no labels."""
    made = task.get("annotations") or task.get("completions") or []
    made = [annotation for annotation in made if not annotation.get("was_cancelled")]
    made = [annotation for annotation in made if annotation.get("ground_truth")] or made
    answers = []
    for annotation in made:
        answer = collections.defaultdict(set)
        for result in annotation["result"]:
            labels = _labels(result.get("value"))
            if labels is not None:
                answer[result["from_name"]].update(labels)
        answers.append({control: sorted(labels) for control, labels in answer.items()})
    return _Task(task["data"], answers)


def _labels(value: Any) -> list[str] | None:
    """Returns those of a result about the whole image. One about a region also has its place."""
    match value:
        case {"choices": list(choices)} | {"taxonomy": list(choices)} if len(value) == 1:
            return sorted("/".join(x) if isinstance(x, list) else str(x) for x in choices)
        case [{"taxonomy": _} as only]:
            return _labels(only)
    return None


def _only_control(tasks: list[_Task], path: str) -> str:
    uses = collections.Counter(key for task in tasks for answer in task.answers for key in answer)
    controls = [control for control, _ in uses.most_common()]
    if not controls:
        raise UserError(
            f"{path} has no choices that are about a whole image. For the kinds of object in "
            "each image, export the project as COCO.",
            code="no_image_level_labels",
        )
    if len(controls) > 1:
        raise AmbiguousInput(
            f"{path} has answers to several questions: {abbreviate(controls)}.",
            *(Reading(f"For those to {control}", label_column=control) for control in controls),
            code="ambiguous_label_column",
        )
    return controls[0]


def _from_rows(content: list[Fields]) -> list[_Task]:
    """JSON-MIN has a row for each annotation, with the task's data and the answers side by side."""
    tasks: dict[Any, _Task] = {}
    for position, row in enumerate(content):
        fields = {}
        for key, value in row.items():
            if key not in _BOOKKEEPING:
                labels = _labels(value)
                fields[key] = value if labels is None else labels
        task = tasks.setdefault(row.get("id", (position,)), _Task(fields, []))
        if row.get("annotation_id") not in (None, ""):
            task.answers.append(fields)
    return list(tasks.values())


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(posixpath.splitext(value)[1])
