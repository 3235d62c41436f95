"""Moved into `training.monitor`. Delete this file once its importers have followed."""

from training.monitor import Display

__all__ = ["Display"]
