"""Looks at the labelled table for signs that the input was misread, and refuses it.

A rule never guesses. It names the cause, and gives the flags for each way to read the input.
"""
