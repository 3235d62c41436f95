"""Moved into `training.planning`. Delete this file once its importers have followed."""

from training.planning import Plan, Work

__all__ = ["Plan", "Work"]
