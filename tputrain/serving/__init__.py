"""Exports, their self-check, and prediction with them."""
