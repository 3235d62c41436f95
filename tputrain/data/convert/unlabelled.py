"""`convert --labels=none`: lists images that have no labels, for `train --unlabelled_dir`.

They all go into one split. Their table keeps each image's thumbnail, so that `train` can find the
near-duplicates of its evaluation images without decoding these again.
"""

from __future__ import annotations

import dataclasses

from hparams.errors import UserError
from input_pipeline.manifest import UNLABELLED
from tputrain.api.base import as_list
from tputrain.api.requests import LABELS, SPLITS, Convert
from tputrain.data.convert import corrections, listing, table
from tputrain.data.convert.classes import Classes
from tputrain.data.convert.doubts import AmbiguousInput, Reading
from tputrain.data.convert.inputs import Inputs
from tputrain.data.convert.plan import Labelled
from tputrain.data.convert.table import Listing

NO_LABELS = "none"  # The value of --labels.


def is_requested(request: Convert) -> bool:
    return as_list(request.labels) == [NO_LABELS]


def check_flags(request: Convert) -> None:
    """Refuses the flags that make no sense without labels and splits."""
    if request.extend:
        raise AmbiguousInput(
            "A folder of unlabelled images cannot be extended. Give all the images as --input.",
            Reading("To convert them all anew", extend=False, overwrite=True),
            code="conflicting_flags",
        )
    for name in request.given():
        field = request.fields()[name]
        is_for_labelled_images = field.metadata.get("group") in (LABELS, SPLITS)
        if name in ("seed", "corrections"):
            continue
        if is_for_labelled_images or name in ("split", "record_format"):
            raise AmbiguousInput(
                f"--{name} is of no use with --labels={NO_LABELS}.",
                Reading("Without it", **{name: field.default}),
                code="inapplicable_flag",
            )


def read(opened: Inputs, request: Convert) -> Labelled:
    """Lists every image. Of the corrections, only those that exclude an image apply."""
    images = opened.images
    if not len(images):  # They may be arrays, or inside Parquet files.
        data_sets = listing.of_data_sets(opened, dataclasses.replace(request, labels=None), ())
        if data_sets is None:
            raise UserError(f"{opened.path} holds no images.", code="no_images")
        images = data_sets.table.select(table.ADDRESS.names)

    no_class = table.strings([table.pack([])] * len(images))
    listed = table.labelled(images, no_class, split=table.strings([UNLABELLED] * len(images)))
    missing = [entry for one in opened.all for entry in one.missing]
    exclusions = [
        decision._replace(label="", was="", split=None)
        for decision in corrections.read(opened, request)
        if decision.exclude is not None
    ]
    return Labelled(
        Listing(listed, {}, ["Labels: none"], missing), Classes([], {}), exclusions, opened.stores
    )
