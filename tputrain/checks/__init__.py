"""Finds a run's mistakes before a TPU is rented. suite.py lists the checks."""
