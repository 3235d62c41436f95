"""Labelled images, in any of the usual layouts, to sharded TFRecords. Start at `pipeline`."""
