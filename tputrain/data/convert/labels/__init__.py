"""Gives the images their labels, from label files or from their paths."""
