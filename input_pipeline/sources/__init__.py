"""Finds a data set, whoever wrote it, checks it, and describes it as a `Source`.

`opening.open_source` goes through these steps:

1. `locate` finds the kind of data, and returns its `Catalog`: the list of its files and splits.
   The kinds are in `converted`, `foreign`, `tfds_catalog` and `synthetic`.
2. `findings` checks the files against the catalog, and reads them with `scan` if necessary.
3. `labels` works out the label offset and the class names.

`digests` and `identity` identify images and splits by their content.
"""

from input_pipeline.sources.opening import class_counts, open_source, shard_labels

__all__ = ["class_counts", "open_source", "shard_labels"]
