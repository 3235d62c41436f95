"""Moved into `training.planning`. Delete this file once its importers have followed."""

from training.planning import describe

__all__ = ["describe"]
