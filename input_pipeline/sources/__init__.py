"""Finds a data set, whoever wrote it, checks it, and describes it as a `Source`."""

from typing import TYPE_CHECKING

from tpu_utils.lazy import import_on_first_use

if TYPE_CHECKING:
    from input_pipeline.sources.opening import class_counts, open_source, shard_labels

__all__ = ["class_counts", "open_source", "shard_labels"]
import_on_first_use(__name__, class_counts="opening", open_source="opening", shard_labels="opening")
