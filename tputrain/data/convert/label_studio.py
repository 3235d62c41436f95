"""Label Studio's JSON and JSON-MIN exports. Each control of the labelling form is a column."""

from __future__ import annotations

import collections
import dataclasses
import posixpath
import re
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from hparams.errors import UserError, abbreviate
from tputrain.api.base import as_list
from tputrain.data.convert import advice, rows, table
from tputrain.data.convert.listing import Listing, Skipped
from tputrain.data.convert.source import Source

_BOOKKEEPING = (
    "id",
    "annotator",
    "annotation_id",
    "created_at",
    "updated_at",
    "lead_time",
    "agreement",
)
_UPLOADED = re.compile(r"(?:.*/)?upload/(?:\d+/)?[0-9a-f]{8}-(.+)")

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


def read(source: Source, content: Any) -> Listing | None:
    if not isinstance(content, list):
        return None
    chosen = list(as_list(source.request.label_column))
    try:
        if any(map(is_task, content)):
            tasks = [_task(task) for task in content]
            controls = collections.Counter(key for t in tasks for a in t.answers for key in a)
            chosen = chosen or [_only_control(controls, source.path)]
            # What was imported under a control's name is not the annotator's answer.
            tasks = [
                _Task({key: x for key, x in data.items() if key not in controls}, answers)
                for data, answers in tasks
            ]
        elif any(
            isinstance(row, dict) and {"annotation_id", "annotator"} <= row.keys()
            for row in content
        ):
            tasks = _from_rows(content)
        else:
            return None
    except (AttributeError, KeyError, TypeError) as error:
        raise UserError(
            f"{source.path} is not as Label Studio exports it ({error!r}). "
            "Export it again as JSON.",
            code="bad_annotation",
        ) from None

    records, doubts = [], []
    for data, answers in tasks:
        votes = [{key: x for key, x in a.items() if key in chosen or not chosen} for a in answers]
        agreed = bool(votes) and all(vote == votes[0] for vote in votes)
        records.append(data | (answers[0] if answers else {}))
        doubts.append("" if agreed else "its annotations disagree" if votes else "not annotated")
    _find_images(records, source)
    kept = [record for record, doubt in zip(records, doubts, strict=True) if not doubt]
    if not kept:
        raise UserError(
            f"No task in {source.path} has annotations that agree. Label some first.",
            code="no_labels",
        )
    # Ticking nothing is an answer only where several boxes may be ticked.
    for key in chosen:
        if any(isinstance(x := record.get(key), list) and len(x) > 1 for record in kept):
            kept = [{**record, key: record.get(key, [])} for record in kept]
    request = dataclasses.replace(source.request, label_column=chosen or None)
    labelled = table.of_records(source.path, kept, unit="annotated task")
    listing = rows.listing(dataclasses.replace(source, request=request), labelled)
    skipped = [
        Skipped(file.name, doubt)
        for record, doubt in zip(records, doubts, strict=True)
        for value in (record.values() if doubt else ())
        if _is_path(value)
        for _, file in source.images.find(value)[:1]
    ]
    return dataclasses.replace(listing, skipped=listing.skipped + skipped)


def _task(task: Fields) -> _Task:
    """A skipped task's annotation and a model's predictions are no labels."""
    made = task.get("annotations") or task.get("completions") or []
    made = [annotation for annotation in made if not annotation.get("was_cancelled")]
    made = [annotation for annotation in made if annotation.get("ground_truth")] or made
    answers = []
    for annotation in made:
        answer = collections.defaultdict(set)
        for result in annotation["result"]:
            if (labels := _labels(result.get("value"))) is not None:
                answer[result["from_name"]].update(labels)
        answers.append({control: sorted(labels) for control, labels in answer.items()})
    return _Task(task["data"], answers)


def _labels(value: Any) -> list[str] | None:
    """Those of a result that is about the whole image. One about a region also has its place."""
    match value:
        case {"choices": list(choices)} | {"taxonomy": list(choices)} if len(value) == 1:
            return sorted("/".join(x) if isinstance(x, list) else str(x) for x in choices)
        case [{"taxonomy": _} as only]:
            return _labels(only)
    return None


def _only_control(uses: collections.Counter[str], path: str) -> str:
    if not uses:
        raise UserError(
            f"{path} has no choices that are about a whole image. For the kinds of object in "
            "each image, export the project as COCO.",
            code="no_image_level_labels",
        )
    [(commonest, _)] = uses.most_common(1)
    if len(uses) > 1:
        raise advice.Mendable(
            f"{path} has answers to several questions: {abbreviate(list(uses))}. Name one:",
            code="ambiguous_label_column",
            label_column=[commonest],
        )
    return commonest


def _from_rows(content: list[Fields]) -> list[_Task]:
    """JSON-MIN has a row for each annotation, with the task's data and the answers side by side."""
    tasks: dict[Any, _Task] = {}
    for at, row in enumerate(content):
        fields = {key: x for key, x in row.items() if key not in _BOOKKEEPING}
        fields = {key: x if (labels := _labels(x)) is None else labels for key, x in fields.items()}
        task = tasks.setdefault(row.get("id", (at,)), _Task(fields, []))
        task.answers.extend([fields] * (row.get("annotation_id") not in (None, "")))
    return list(tasks.values())


def _is_path(value: Any) -> bool:
    return isinstance(value, str) and bool(posixpath.splitext(value)[1])


def _find_images(records: list[Fields], source: Source) -> None:
    """Turns the addresses that the server gives images into the paths of the user's own files."""
    places = [(record, key) for record in records for key, x in record.items() if _is_path(x)]
    for record, key in places:
        if not source.images.has(record[key]) and re.match(r"/|\w+://[^\[\]]*$", record[key]):
            address = urlsplit(record[key])
            record[key] = parse_qs(address.query).get("d", [unquote(address.path)])[0]
    # An upload gets a prefix. Two that had one name before cannot be told apart by it.
    uploads = [(x, key, found[1]) for x, key in places if (found := _UPLOADED.fullmatch(x[key]))]
    times = collections.Counter(name for _, _, name in uploads)
    for record, key, name in uploads:
        if times[name] == 1 and not source.images.has(record[key]):
            record[key] = name
