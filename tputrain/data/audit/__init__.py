"""Finds near-duplicates, wrong labels, outliers and poor images in a data set."""
