"""Fits the labels of an extension to those that the folder has."""

from __future__ import annotations

from collections.abc import Sequence

from hparams.errors import UserError, abbreviate, printable, warn
from tputrain.data.convert import advice
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.earlier import Earlier
from tputrain.data.convert.survey import Item

_FEW = 5


def check_first_id(found: Classes, earlier: Earlier) -> None:
    """For --class_names without the --first_id that the folder was converted with."""
    old, meant = earlier.manifest.class_names, earlier.settings.labels
    ids = [label for label in found.ids if label.isdecimal() and label in meant]
    shifts = {found.ids[label] - meant[label] for label in ids}
    if len(shifts) == 1 and min(shifts) > 0 and all(found.ids[x] == int(x) for x in ids):
        raise advice.Mendable(
            f"The label {ids[0]} is {old[meant[ids[0]]]!r} in {earlier.target.path}, and "
            f"{found.names[found.ids[ids[0]]]!r} here. If these labels do count from 0, add "
            "--first_id=0. If they count as before:",
            code="class_ids_changed",
            first_id=min(shifts),
        )


def as_before(found: Classes, earlier: Earlier, is_named: bool) -> Classes:
    """A label means what it meant, though its class has been named or renamed since."""
    old, meant = earlier.manifest.class_names, earlier.settings.labels
    names = [*old, *(name for name in found.names[len(old) :] if name not in meant)]
    folded = {name.casefold(): name for name in old}
    for name in () if is_named else names[len(old) :]:
        if twin := folded.get(name.casefold()):
            raise UserError(
                f"{name!r} differs only in case from {twin!r} in {earlier.target.path}. Spell "
                "them alike, or list both in --class_names if they are two classes.",
                code="similar_class_names",
            )
    places = {**meant, **{name: class_id for class_id, name in enumerate(names)}}
    ids = {label: i if i < len(old) else places[found.names[i]] for label, i in found.ids.items()}
    for label in ids if is_named else ():
        if label in meant and ids[label] >= len(old):
            raise UserError(
                f"The label {label} is {old[meant[label]]!r} in {earlier.target.path}, and "
                f"{names[ids[label]]!r} here. To rename a class, edit class_names in its "
                "manifest.json first.",
                code="class_ids_changed",
            )
    return Classes(names, ids if is_named else {x: meant.get(x, i) for x, i in ids.items()})


def check_changes(earlier: Earlier, items: Sequence[Item], classes: Classes) -> None:
    relabelled, replaced, known = [], [], 0
    for item in items:
        name, stored = printable(item.example.file.name), earlier.matches(item)
        known += bool(stored)
        if stored and classes.of(item.example.labels) not in [x.class_ids for x in stored]:
            relabelled.append(name)
        elif not stored and earlier.namesakes(item):
            replaced.append(name)
    if known < len(items) and len(relabelled) > max(known / 2, _FEW):
        raise UserError(
            f"{len(relabelled):,} of the {known:,} images that {earlier.target.path} has already "
            f"have other labels here, such as {relabelled[0]}, so the new ones would not fit them. "
            "Give the flags that the folder was converted with, or convert into a new one.",
            code="labels_changed",
        )
    fix = "To change what is there, convert into a new folder."
    if relabelled:
        warn(
            f"{len(relabelled):,} image(s) are in {earlier.target.path} with other labels, which "
            f"they keep: {abbreviate(relabelled)}. {fix}",
            code="labels_changed",
        )
    if replaced:
        warn(
            f"{len(replaced):,} image(s) have the names of other images in {earlier.target.path}, "
            f"and are added beside those: {abbreviate(replaced)}. {fix}",
            code="images_changed",
        )
