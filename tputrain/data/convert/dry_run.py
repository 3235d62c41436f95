"""`--dry_run`: what a conversion would take. It decodes no image and writes nothing."""

from __future__ import annotations

import array
import collections
from collections.abc import Sequence

from hparams.errors import printable
from input_pipeline.split_names import SPLITS
from tputrain.api.results import Conversion
from tputrain.data.convert import parts
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.listing import Example, Listing
from tputrain.data.spool import Selection

_SAMPLES = 5  # Of each split.


def result(
    listing: Listing, classes: Classes, shares: dict[str, float] | None, data_dir: str
) -> Conversion:
    members: dict[str | None, array.array] = collections.defaultdict(lambda: array.array("i"))
    for at, example in enumerate(listing.examples):
        members[None if shares else example.split].append(at)
    counts = {name: len(members[name]) for name in SPLITS if name in members}
    if shares:
        counts = {name: round(share * len(listing.examples)) for name, share in shares.items()}
        counts[min(counts, key=SPLITS.index)] += len(listing.examples) - sum(counts.values())
    samples = [
        {
            "file": printable(example.file.name),
            "labels": [classes.names[class_id] for class_id in classes.of(example.labels)],
            "split": split,
            "group": printable(example.group) or None,
            "weight": example.weight,
        }
        for split in (None, *SPLITS)
        for example in _spread(Selection(listing.examples, members[split]))
    ]
    return Conversion(
        data_dir=data_dir,
        classes=classes.names,
        splits=counts,
        shards={},
        skipped=parts.reported(sorted(listing.skipped)),
        duplicates=[],
        already_done=False,
        pixel_range=None,
        split_drawn=len(shares or ()) > 1 or None,
        dry_run=True,
        taken=list(map(printable, listing.taken)),
        samples=samples,
    )


def _spread(examples: Sequence[Example]) -> list[Example]:
    last = len(examples) - 1
    places = {last * step // (_SAMPLES - 1) for step in range(_SAMPLES)}
    return [examples[at] for at in sorted(places)] if examples else []
