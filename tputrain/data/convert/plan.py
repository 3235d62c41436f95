"""The middle stages: from a listing to the table that is to be written. Nothing is written yet."""

from __future__ import annotations

import dataclasses
import logging

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hparams.errors import UserError, abbreviate, warn
from input_pipeline import pixel_range
from input_pipeline.split_names import SPLITS
from tputrain.api.requests import Convert
from tputrain.data import images, near_duplicates
from tputrain.data.convert import (
    corrections,
    examine,
    group,
    identity,
    scaling,
    split,
    table,
    tasks,
)
from tputrain.data.convert.checks import coverage
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.corrections import Decision
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.earlier import Earlier
from tputrain.data.convert.scaling import Scaling
from tputrain.data.convert.split import Shares
from tputrain.data.convert.stores import Arrays, Stores
from tputrain.data.convert.table import Listing

_log = logging.getLogger(__name__)
_MIN_WEIGHT = 2.0**-126  # Less is 0 as a float32.


@dataclasses.dataclass(frozen=True)
class Labelled:
    """What is known before any image is decoded. The listing's labels are class ids."""

    listing: Listing
    classes: Classes
    decisions: list[Decision]
    stores: Stores


@dataclasses.dataclass(frozen=True)
class Plan:
    labelled: Labelled
    table: pa.Table
    options: images.Options
    scaling: Scaling
    earlier: Earlier | None  # Set if the table has its rows.
    shares: Shares | None = None  # None where the input's own splits are kept.
    num_near_duplicates: int | None = None

    @property
    def classes(self) -> Classes:
        return self.labelled.classes

    @property
    def is_of_arrays(self) -> bool:
        return any(isinstance(store, Arrays) for store in self.labelled.stores.all)


def make(labelled: Labelled, request: Convert, earlier: Earlier | None, run: tasks.Runner) -> Plan:
    """Plans a conversion into the folder of `earlier`, or with --extend an addition to it."""
    listed = labelled.listing.table
    may_draw = _is_drawn(listed, request) or request.extend
    is_small = table.is_kept(listed).sum() <= near_duplicates.MAX_IMAGES
    is_split = not request.split or len(split.parse(request.split)) > 1
    plan = _examined(labelled, request, earlier, may_draw and is_small and is_split, run)

    found = plan.table
    if request.resplit and not request.extend:
        found = table.with_columns(found, last_split=None, decided_split=None)
    shares = shares_to_draw(found, request, plan.earlier)
    eval_share = min(shares.values()) if shares and len(shares) > 1 else None
    if not shares and _has_answers_with_splits(found):
        # Near-duplicates still count as one in an interval, and in cross-validation.
        eval_share = min(split.parse(split.DEFAULT).values())
    _check_decided_groups(found, request)
    if shares and plan.earlier and request.extend and request.group_column != "none":
        _check_new_groups(found, plan.earlier)
    keeps_groups = request.extend or request.group_column != "none"
    found, num_near_duplicates = group.group(found, plan.earlier, eval_share, keeps_groups)
    table.release_memory()
    if shares:
        counts_known = plan.earlier is None or not request.extend or shares == plan.earlier.shares
        found = split.at_random(found, shares, request.seed, counts_known)
    else:
        found = split.as_given(found)
    if has_too_few_answers_to_score(found, request):
        found, shares = split.without_validation(found), None
    if not request.extend:
        _check_filled(found, shares, request, plan.earlier)
    _check_training_images(found, listed, labelled.classes)
    return dataclasses.replace(
        plan, table=found, shares=shares, num_near_duplicates=num_near_duplicates
    )


def for_scoring(labelled: Labelled, request: Convert, name: str, only_its_own: bool) -> Plan:
    """Puts all the images in the split of this name, or only those that the input has in it.

    No pixel range is inferred, since the model would not be served with it. Near-duplicates are
    grouped as for a default split, since they are not independent trials.
    """
    if only_its_own:
        listed = labelled.listing.table
        listed = listed.filter(table.equals(listed["split"], name))
        names = set(table.values(labelled.listing.table["file"])) - set(
            table.values(listed["file"])
        )
        labelled = dataclasses.replace(
            labelled,
            listing=dataclasses.replace(labelled.listing, table=listed),
            decisions=[decision for decision in labelled.decisions if decision.file not in names],
        )
    is_small = table.is_kept(labelled.listing.table).sum() <= near_duplicates.MAX_IMAGES
    plan = _examined(labelled, request, None, is_small, tasks.run_here, infers_range=False)
    eval_share = min(split.parse(split.DEFAULT).values()) if is_small else None
    found, _ = group.group(plan.table, None, eval_share, keeps_groups=False)
    splits = pc.if_else(table.is_kept(found), name, None)
    return dataclasses.replace(plan, table=table.with_columns(found, split=splits))


def without_labels(labelled: Labelled, request: Convert, run: tasks.Runner) -> Plan:
    """Keeps one copy of each image, in the one split that the listing gives them all."""
    plan = _examined(labelled, request, earlier=None, makes_thumbnails=True, run=run)
    found = plan.table
    firsts = group.firsts(table.to_numpy(found["pixel_digest"]) * table.is_kept(found))
    found = table.skip(found, firsts != np.arange(len(found)), "a copy of another image")
    splits = pc.if_else(table.is_kept(found), found["split"], None)
    return dataclasses.replace(plan, table=table.with_columns(found, split=splits))


def for_labelling(labelled: Labelled, request: Convert, eval_share: float) -> Plan:
    """Checks and groups the images, with or without labels, and puts none in a split."""
    plan = _examined(labelled, request, earlier=None, makes_thumbnails=True, run=tasks.run_here)
    found, _ = group.group(plan.table, None, eval_share, keeps_groups=True)
    return dataclasses.replace(plan, table=found)


def shares_to_draw(found: pa.Table, request: Convert, earlier: Earlier | None) -> Shares | None:
    """Returns None where the input's own splits are kept. A lone training split counts as none."""
    is_drawn = _is_drawn(found, request)
    if (
        request.extend
        and earlier
        and not (request.split or request.resplit or earlier.settings.shares)
    ):
        is_drawn = not table.distinct(table.kept(found, "split"))
    if _has_answers_with_splits(found):
        is_drawn = request.resplit  # An answer without a split is then for training.
    if not is_drawn:
        if request.split:
            present = table.distinct(split.stated(found))
            given = ", ".join(x for x in SPLITS if x in present)
            raise AmbiguousInput(
                f"--split={request.split} would be ignored: the input has splits ({given}).",
                Reading("To keep them", split=None),
                Reading("To pool them, and split at random", resplit=True),
                code="input_has_splits",
            )
        return None

    keeps_splits = earlier is not None and (request.extend or not request.resplit)
    if not request.split:
        # Answers that were too few to score may be enough by now.
        if earlier and keeps_splits and (earlier.settings.shares or not _has_only_answers(found)):
            return earlier.shares
        _log.info(
            "Drawing train/validation as %s within each class; `convert --split` sets that.",
            split.DEFAULT,
        )
    shares = split.parse(request.split or split.DEFAULT)
    if (
        earlier
        and keeps_splits
        and not request.extend
        and shares != (earlier.settings.shares or shares)
    ):
        raise AmbiguousInput(
            f"--split={request.split} would hardly count: the images that {earlier.folder.path} "
            "has keep their splits, unless you add --resplit.",
            Reading("To split them anew", resplit=True),
            code="input_has_splits",
        )
    return shares


def _is_drawn(found: pa.Table, request: Convert) -> bool:
    return request.resplit or set(table.distinct(table.kept(found, "split"))) <= {"train"}


def _has_only_answers(found: pa.Table) -> bool:
    """Whether every label is a person's answer about an image that the input gives none."""
    return bool(table.equals(table.kept(found, "was"), "").all())


def _has_answers_with_splits(found: pa.Table) -> bool:
    return _has_only_answers(found) and bool(table.is_set(found["decided_split"]).any())


def _check_decided_groups(found: pa.Table, request: Convert) -> None:
    """Refuses corrections whose splits would divide a group that the input names."""
    is_new = table.is_set(found["decided_split"]) & ~table.is_set(found["last_split"])
    is_new &= table.is_set(found["store"])
    if not is_new.any():
        return
    groups = group.firsts_of(found["group"])
    affected = found.filter(np.isin(groups, groups[is_new]))
    affected = table.with_columns(affected, split=split.settled(affected))
    coverage.check_groups_within_splits(affected, request)


def has_too_few_answers_to_score(found: pa.Table, request: Convert) -> bool:
    count = int(table.equals(found["split"], "validation").sum())
    if request.split or not _has_only_answers(found) or count >= split.MIN_ANSWERS_TO_SCORE:
        return False
    _log.info(
        "There is no validation split, and so no score: that needs %d answers in it. `tputrain "
        "label` collects them.",
        split.MIN_ANSWERS_TO_SCORE,
    )
    return True


def _examined(
    labelled: Labelled,
    request: Convert,
    earlier: Earlier | None,
    makes_thumbnails: bool,
    run: tasks.Runner,
    infers_range: bool = True,
) -> Plan:
    """Decodes the images, recognises those that the folder has had, and applies the decisions."""
    stores = labelled.stores
    stated = pixel_range.parse(request.pixel_range) if request.pixel_range else None
    bands = images.parse_bands(request.bands) if request.bands else None
    options = images.Options(request.max_side, stated, bands)
    earlier_range = None
    if earlier and request.extend:
        earlier_range = scaling.of_folder(earlier.manifest, earlier.settings, stated, stores.all)
        options = _as_before(options, earlier)._replace(scale=stated or earlier_range)

    found = labelled.listing.table
    # A decision may give a label to an image that has none, and may know it only by its pixels.
    has_decisions = labelled.decisions or (
        earlier and table.is_set(earlier.table["decision"]).any()
    )
    wanted = table.is_kept(found) | (~table.is_set(found["labels"]) & bool(has_decisions))
    found, levels = examine.examine(found, wanted, stores, options, makes_thumbnails, run)

    table.release_memory()
    joined = identity.join(found, earlier, labelled.classes, request.extend) if earlier else None
    if joined is None:
        earlier = None
        joined = identity.as_new(found)
    found, taken = corrections.apply(joined, labelled.decisions, labelled.classes)
    for line in taken:
        _log.info("%s", line)

    settled = Scaling()
    if stated or infers_range:
        settled = scaling.choose_range(found, levels, stores.all, stated, earlier_range)
    else:
        scaling.warn_of_lone_ranges(found, levels)
    if not table.is_kept(found).any():
        name, reason = table.name_at(found, 0), found["skipped"][0]
        raise UserError(f"Every image is left out. {name}: {reason}.", code="all_excluded")
    return Plan(labelled, found, options._replace(scale=settled.scale), settled, earlier)


def _as_before(options: images.Options, earlier: Earlier) -> images.Options:
    bands = tuple(earlier.manifest.bands) if earlier.manifest.bands else None
    if options.bands not in (None, bands):
        raise UserError(
            f"{earlier.folder.path} was converted with other --bands, and a data set takes one "
            "choice. Leave the flag out, or convert all the images into a new folder.",
            code="bands_mismatch",
        )
    return options._replace(max_side=options.max_side or earlier.settings.max_side, bands=bands)


def _check_new_groups(found: pa.Table, earlier: Earlier) -> None:
    is_new = table.is_kept(found) & ~table.is_set(found["last_split"])
    is_grouped = 2 * group.is_stated(earlier.table["group"]).sum() > len(earlier.table)
    if is_grouped and is_new.any() and not (is_new & table.is_set(found["group"])).any():
        raise AmbiguousInput(
            f"The images in {earlier.folder.path} have groups, and the new ones have none, so a "
            "group could cross the splits. If they have groups, give --group_column or "
            "--group_from.",
            Reading("If they have none", group_column="none"),
            code="missing_groups",
        )


def _check_filled(
    found: pa.Table, shares: Shares | None, request: Convert, earlier: Earlier | None
) -> None:
    empty = [name for name in shares or () if name not in table.distinct(found["split"])]
    if not empty:
        return
    sizes = list(table.counts(table.kept(found, "labels")).values())
    all_for_training = Reading(
        "To train on all the images", split="100", resplit=bool(earlier) or request.resplit
    )
    if 2 * sizes.count(1) > len(sizes):
        raise AmbiguousInput(
            f"Most classes have one image, so the {empty[0]} split would be empty. The labels may "
            "come from the wrong column or folder: see --label_column, --class_from and --dry_run.",
            all_for_training,
            code="one_image_per_class",
        )
    readings = [all_for_training]
    if earlier and not request.resplit:
        readings.insert(0, Reading("To split anew the images that the folder has", resplit=True))
    elif request.labels and request.group_column != "none" and table.is_set(found["group"]).any():
        readings.append(Reading("To drop the label file's groups", group_column="none"))
    raise AmbiguousInput(
        f"The {empty[0]} split would be empty: each class has too few different images or groups. "
        "Add some, or give it a larger share with --split.",
        *readings,
        code="empty_split",
    )


def _check_training_images(found: pa.Table, listed: pa.Table, classes: Classes) -> None:
    is_train = table.equals(found["split"], "train")
    if not is_train.any() and table.equals(table.kept(listed, "split"), "train").any():
        raise AmbiguousInput(
            "No training image is left: each is excluded, or is in another split too.",
            Reading("To pool the splits, and split at random", resplit=True),
            code="empty_split",
        )
    present = table.labels_in(found["labels"].filter(is_train))
    has_weight = np.nan_to_num(table.to_numpy(found["weight"])) >= _MIN_WEIGHT
    weighted = table.labels_in(found["labels"].filter(is_train & has_weight))
    if present and not weighted:
        raise UserError(
            "Every training image has the weight 0, so nothing would be learnt. Give weights "
            "above 0, or leave the weights out.",
            code="zero_weights",
        )
    if present - weighted:
        names = classes.names_of(table.pack(map(int, present - weighted)))
        warn(
            f"Every training image has the weight 0 in these classes: {abbreviate(names)}.",
            code="zero_weights",
        )
