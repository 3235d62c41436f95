"""Holds the code that several commands share."""
