"""Finds a data set, whoever wrote it, checks it, and describes it as a `Source`."""

from input_pipeline.sources.opening import class_counts, open_source, shard_labels

__all__ = ["class_counts", "open_source", "shard_labels"]
