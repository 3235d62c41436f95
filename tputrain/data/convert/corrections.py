"""Applies what people decided about single images: a label, a split, or to leave it out.

Decisions come from tputrain-corrections.csv, from --corrections, and from the folder's own table,
which keeps them. Only a filled `label`, `split` or `exclude` is a decision.
"""

from __future__ import annotations

import collections
import dataclasses
import logging
import posixpath
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from hparams.errors import UserError, abbreviate, unknown, warn
from input_pipeline.split_names import SPLITS, split_named
from tputrain.api.base import as_list
from tputrain.api.requests import Convert
from tputrain.data.class_names import tidy
from tputrain.data.convert import identity, table
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.inputs import Inputs
from tputrain.data.convert.labels import columns
from tputrain.data.convert.labels.file_index import FileIndex
from tputrain.data.convert.readers import review
from tputrain.data.convert.readers.sources import text_of
from tputrain.data.convert.split import TOO_FEW_TO_SCORE

FILE_NAME = "tputrain-corrections.csv"
NO_CLASS = "[]"  # As a label: the image shows none of the classes.

_log = logging.getLogger(__name__)
_EXCLUDED = "excluded"


class Decision(NamedTuple):
    """A row of a corrections file."""

    path: str
    line: int
    folder: str  # Where its file's name starts.
    file: str
    label: str  # Blank if none was decided.
    exclude: bool | None
    was: str  # The label that the image had when the row was written, if the row says.
    pixel_digest: int  # 0 if the row does not say.
    split: str | None
    ignores_folders: bool  # Whether the row says that the input's folders are not classes.

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    @property
    def is_blank(self) -> bool:
        return not self.label and self.exclude is None and not self.split


@dataclasses.dataclass
class _State:
    """All that has been decided about one image."""

    given: str | None  # The input's packed class ids.
    labels: str | None = None  # The decided ones.
    was: list[str] | None = None  # The names of the input's, when those were decided.
    excluded: str | None = None  # The reason.
    split: str | None = None
    conflict: UserError | None = None  # A later row may still settle it.
    own_row: Decision | None = None  # That of the input's own file, if it gave the labels.


def read(opened: Inputs, request: Convert) -> list[Decision]:
    """Returns the rows of the input's own corrections, and then those of --corrections."""
    own = [file for file in opened.others if posixpath.basename(file.name) == FILE_NAME]
    sources = [(opened.path_of(file), file, posixpath.dirname(file.name)) for file in own]
    for path in as_list(request.corrections):
        file = opened.file(path)
        if not any((file.name, file.size) == (other.name, other.size) for other in own):
            sources.append((path, file, ""))
    decisions = []
    for path, file, folder in sources:
        text = text_of(file, path, request.encoding)
        for line, row in review.rows(text, path, ["label", "exclude"]):
            place = f"{path}, line {line}"
            decision = Decision(
                path=path,
                line=line,
                folder=folder,
                file=row["file"],
                label=row.get("label", ""),
                exclude=_truth_in(row, "exclude", place),
                was=row.get("was", ""),
                pixel_digest=int(review.digest_in(row) or "0", 16),
                split=_split_in(row, place),
                ignores_folders=bool(_truth_in(row, "ignore_folders", place)),
            )
            decisions.append(decision)
    return decisions


def _truth_in(row: dict[str, str], column: str, place: str) -> bool | None:
    if not row.get(column):
        return None
    value = columns.one_hot_value(row[column])
    if value not in (0, 1):
        raise UserError(
            f"{place}: {column} is {row[column]!r}, not true or false.", code="bad_cell"
        )
    return value == 1


def _split_in(row: dict[str, str], place: str) -> str | None:
    # In the file of an earlier release's `audit`, the column says where the image was found.
    is_of_earlier_audit = "suggested" in row and "pixel_digest" not in row
    if not row.get("split") or is_of_earlier_audit:
        return None
    split = split_named(row["split"])
    if split is None:
        raise UserError(
            f"{place}: split is {row['split']!r}. Write one of {', '.join(SPLITS)}, or nothing.",
            code="bad_cell",
        )
    return split


def labels_in(decisions: list[Decision]) -> dict[str, str]:
    """Returns each label that is given to an image, and where it is first written."""
    origins: dict[str, str] = {}
    for decision in decisions:
        if not decision.exclude:
            for label in _names(decision.label):
                origins.setdefault(label, decision.place)
    return origins


def apply(
    found: pa.Table, decisions: list[Decision], classes: Classes
) -> tuple[pa.Table, list[str]]:
    """Also returns sentences that say what was applied. No class changes its id."""
    ids = classes.ids | {tidy(name): class_id for class_id, name in enumerate(classes.names)}
    states = dict(_remembered(found, classes, ids))
    taken = [f"Corrections: {len(states):,} that the folder has kept"] if states else []
    by_path = collections.defaultdict(list)
    for decision in decisions:
        by_path[decision.path].append(decision)
    for path, rows in by_path.items():
        decided = _located(found, rows)
        for row, decision in decided.items():
            state = states.setdefault(row, _State(found["labels"][row].as_py()))
            is_in_input = found["store"][row].is_valid
            _decide(state, decision, classes, ids, is_in_input)
        num_excluded = sum(bool(decision.exclude) for decision in decided.values())
        num_labelled = sum(bool(x.label) and not x.exclude for x in decided.values())
        taken.append(f"Corrections: {path} labels {num_labelled:,} and excludes {num_excluded:,}")
    for state in states.values():
        if state.conflict and not state.excluded:
            raise state.conflict
    return _with_states(found, states), taken


def _remembered(
    found: pa.Table, classes: Classes, ids: dict[str, int]
) -> Iterator[tuple[int, _State]]:
    rows = np.flatnonzero(table.is_set(found["decision"]))
    for position, row in zip(rows.tolist(), table.rows(found.take(rows)), strict=True):
        state = _State(row["labels"], excluded=_EXCLUDED if row["decision"] == "exclude" else None)
        if row["was"] is not None:
            state.labels = row["earlier_labels"]
            state.was = table.unpack(row["was"])
            allowed = (None, state.labels, _class_ids(state.was, ids))
            if row["store"] is not None and (state.labels is None or state.given not in allowed):
                state.conflict = _conflict("An earlier correction", row["file"], state, classes)
        yield position, state


def _decide(
    state: _State, decision: Decision, classes: Classes, ids: dict[str, int], is_in_input: bool
) -> None:
    if decision.exclude is False and state.excluded and not is_in_input:
        warn(
            f"{decision.place}: {decision.file} comes back only with an --input that has it.",
            code="missing_images",
        )
    if decision.exclude is not None:
        state.excluded = f"{_EXCLUDED} by {decision.place}" if decision.exclude else None
    state.split = decision.split or state.split
    if not decision.label:
        return
    names = [decision.label] if decision.label in ids else _names(decision.label)
    labels = _class_ids(names, ids)
    if labels is None:
        if decision.exclude:
            return
        name = next(name for name in names if name not in ids)
        raise UserError(
            f"{decision.place}: {unknown('class', name, classes.names[:1000])}",
            code="unknown_class",
        )

    stated_was = [decision.was] if decision.was in ids else _names(decision.was)
    if state.own_row and state.labels not in (labels, _class_ids(stated_was, ids)):
        raise UserError(
            f"{decision.place}: {state.own_row.place} gives this image another label. Keep one.",
            code="conflicting_rows",
        )
    state.own_row = decision if decision.path.endswith(FILE_NAME) else None
    if not decision.was and labels == state.labels:
        return  # The table has this decision already, with the label that it replaced.
    # A row may have been written after an earlier decision had changed the label.
    continues = state.was is not None and state.labels in (labels, _class_ids(stated_was, ids))
    allowed = [None, labels, _class_ids(stated_was, ids)]
    if continues:
        allowed.append(_class_ids(state.was or [], ids))
    has_moved = bool(decision.was) and is_in_input and state.given not in allowed
    if has_moved:
        state.was = stated_was
    elif state.was is None or state.conflict:
        state.was = classes.names_of(state.given or "")
    state.labels = labels
    state.conflict = _conflict(decision.place, decision.file, state, classes) if has_moved else None


def _conflict(origin: str, file: str, state: _State, classes: Classes) -> UserError:
    def shown(names: list[str]) -> str:
        return repr("|".join(names))

    if state.labels is None:
        return UserError(
            f"{origin} gave {file} a class that the input no longer has. In a row of {FILE_NAME}, "
            "give that image a `label`, or exclude it.",
            code="conflicting_decision",
        )
    decided = shown(classes.names_of(state.labels))
    given = shown(classes.names_of(state.given or ""))
    return UserError(
        f"{origin} labels {file} {decided}, in place of {shown(state.was or [])}, and the "
        f"input now has it as {given}. Say which is right, in a row of {FILE_NAME} with that "
        f"`label`, and with {given} as `was`.",
        code="conflicting_decision",
    )


def _located(found: pa.Table, rows: list[Decision]) -> dict[int, Decision]:
    """Finds the image of each decision of one file, by its name, or else by its pixels."""
    index = FileIndex(found["file"])
    digests = table.to_numpy(found["pixel_digest"])
    by_name = [_named_image(found, index, digests, decision) for decision in rows]
    # Of identical files, one that has a row of its own is not the moved file of another row.
    is_free = ~np.isin(np.arange(len(found)), [row for row in by_name if row is not None])
    wanted = np.array([decision.pixel_digest for decision in rows], np.uint64)
    by_digest: dict[int, list[int]] = collections.defaultdict(list)
    for free in np.flatnonzero(is_free & np.isin(digests, wanted) & (digests != 0)).tolist():
        by_digest[int(digests[free])].append(free)

    located: dict[int, Decision] = {}
    absent: list[str] = []
    for decision, row in zip(rows, by_name, strict=True):
        if decision.is_blank:
            continue
        if row is None and by_digest[decision.pixel_digest]:
            row = by_digest[decision.pixel_digest].pop(0)
        if row is None:
            if index.has(decision.file, decision.folder):
                raise _other_pixels(decision)
            absent.append(decision.file)
            continue
        first = located.setdefault(row, decision)
        if (
            first.label
            and decision.label
            and set(_names(first.label)) != set(_names(decision.label))
        ):
            raise UserError(
                f"{decision.place}: line {first.line} gives this image another label. Keep one.",
                code="conflicting_rows",
            )
        if first.split and decision.split not in (None, first.split):
            raise UserError(
                f"{decision.place}: line {first.line} gives this image another split. Keep one.",
                code="conflicting_rows",
            )
        located[row] = decision._replace(
            label=decision.label or first.label,
            exclude=first.exclude or decision.exclude,
            split=decision.split or first.split,
        )
    if absent:
        path = rows[0].path
        cause = f"{path} has {len(absent):,} file(s) that the input lacks: {abbreviate(absent)}."
        if not located and not path.endswith(FILE_NAME):
            raise UserError(
                f"{cause} Give --input as it was when the data was converted.",
                code="no_matching_images",
            )
        warn(cause, code="missing_images")
    return located


def _named_image(
    found: pa.Table, index: FileIndex, digests: np.ndarray, decision: Decision
) -> int | None:
    rows = index.find(decision.file, decision.folder)
    if decision.pixel_digest:  # An image that has not been decoded has 0.
        rows = [row for row in rows if int(digests[row]) in (0, decision.pixel_digest)]
    rows = [row for row in rows if found["store"][row].is_valid] or rows[-1:]
    if len(rows) > 1 and not decision.is_blank:
        names = abbreviate([table.name_at(found, row) for row in rows])
        raise UserError(
            f"{decision.place}: {decision.file} could be any of {names}. Write its whole path.",
            code="ambiguous_file_name",
        )
    return rows[0] if rows else None


def _other_pixels(decision: Decision) -> UserError:
    return UserError(
        f"{decision.place} is about other pixels than {decision.file} has now. If that is the same "
        "picture, edited, clear the row's pixel_digest. If it is another, delete the row.",
        code="conflicting_decision",
    )


def _with_states(found: pa.Table, states: dict[int, _State]) -> pa.Table:
    found = table.with_columns(found, decided_split=None)
    changes: dict[str, dict[int, str | None]] = collections.defaultdict(dict)
    for row, state in states.items():
        changes["decided_split"][row] = state.split
        skipped = found["skipped"][row].as_py()
        if skipped and skipped.startswith((_EXCLUDED, TOO_FEW_TO_SCORE)):
            skipped = None if found["store"][row].is_valid else identity.ABSENT
        if state.was is not None:
            changes["labels"][row] = state.labels
            changes["was"][row] = table.pack(state.was)
            # It was skipped only for lack of a label, if it could be read. A dry run reads none.
            if (
                state.given is None
                and found["store"][row].is_valid
                and found["width"][row].as_py() != 0
            ):
                skipped = None
        changes["skipped"][row] = state.excluded or skipped
        changes["decision"][row] = (
            "exclude" if state.excluded else ("label" if state.was is not None else None)
        )
    return table.with_columns(found, **{x: table.replace(found[x], changes[x]) for x in changes})


def _names(cell: str) -> list[str]:
    return [] if cell == NO_CLASS else [name.strip() for name in cell.split("|") if name.strip()]


def _class_ids(names: list[str], ids: dict[str, int]) -> str | None:
    return table.pack(ids[name] for name in names) if set(names) <= ids.keys() else None
